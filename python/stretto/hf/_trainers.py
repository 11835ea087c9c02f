"""A trainer's policy and reference model must round alike, or their difference is taken for a reward."""

import inspect
import sys
from typing import Any

from torch import nn


def is_trainer(thing: object) -> bool:
    # Importing the trainer takes seconds, and none can exist before that.
    return isinstance(thing, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def _reference_of(trainer: Any) -> nn.Module | None:
    reference = getattr(trainer, "ref_model", None)
    return reference if isinstance(reference, nn.Module) else None


def models_of(trainer: Any) -> list[nn.Module]:
    return [each for each in (trainer.model, _reference_of(trainer)) if each is not None]


def check_can_be_patched(trainer: Any) -> None:
    if trainer.model_init is not None:
        raise ValueError(
            "The trainer has a `model_init`, so it will replace its model with an unpatched one. Call "
            "stretto.patch on the model inside `model_init`."
        )
    if getattr(trainer.args, "precompute_ref_log_probs", False):
        raise ValueError(
            "The trainer has `precompute_ref_log_probs=True`, so its reference log-probabilities exist "
            "already, and a patched policy would round differently. Call stretto.patch on the model, and on "
            "any `ref_model`, before you create the trainer."
        )


def calling_trainer() -> Any:
    """The trainer that this thread is running, or None. It leaves no trace on its models."""
    frame = inspect.currentframe()
    while frame is not None:
        is_library = frame.f_globals.get("__name__", "").startswith(("transformers.trainer", "trl."))
        if is_library and is_trainer(trainer := frame.f_locals.get("self")):
            return trainer
        frame = frame.f_back
    return None


def reference_for(policy: nn.Module) -> nn.Module | None:
    """The reference model of the trainer that is calling `policy`, if there is one."""
    trainer = calling_trainer()
    reference = _reference_of(trainer)
    is_policy = reference is not None and any(each is policy for each in trainer.model.modules())
    return reference if is_policy else None
