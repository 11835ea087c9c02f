"""Runs the loss of TRL's distillation trainers on `linear_distillation_loss`, if the student is patched.

`DistillationTrainer` gives both heads' operands to one function, which we replace. The others call both
models and pass the logits to a method. For them both heads return lazy logits during `compute_loss`, and we
replace that method. All replacements are for the whole process, and pass on every call that is not ours.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from stretto._core.arguments import autocast_dtype
from stretto._core.saving_hooks import without_saving_hooks
from stretto._patching.obstacles import Obstacle, parameter_obstacle
from stretto._patching.rehearsal import compile_ahead
from stretto._patching.state import Patch, patch_of
from stretto._patching.zero import is_partitioned
from stretto.hf._causal_lm import HEAD, lazy_heads
from stretto.hf._lazy_logits import LazyLogits
from stretto.hf._lm_head import head_obstacle, head_of
from stretto.hf._logit_forms import divergence, fused_divergence
from stretto.hf._trainers import calling_trainer
from stretto.hf._trl import unknown_argument

_WITH_OPERANDS = "trl.trainer.distillation_trainer"
_WITH_LOGITS = {
    "trl.experimental.gkd.gkd_trainer": "GKDTrainer",
    "trl.experimental.gold.gold_trainer": "GOLDTrainer",
    "trl.experimental.iw_opd.iw_opd_trainer": "IWOPDTrainer",
}
_OF_EACH_MODEL = ("hidden_states", "lm_head_weight", "lm_head_bias", "logit_scale", "final_logit_softcapping")
_OPERANDS = {
    *(f"{model}_{name}" for model in ("student", "teacher") for name in _OF_EACH_MODEL),
    *("completion_mask", "beta", "temperature", "num_items_in_batch"),
}
_LOGITS = {"student_logits", "teacher_logits", "labels", "beta", "temperature", "num_items_in_batch"}


def _language_model(model: object) -> Any:
    """The model that owns the head, inside whatever PEFT, DDP or torch.compile have put around it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((each for each in modules if isinstance(each, PreTrainedModel) and head_of(each)), None)


def _patch_with_fused_loss(model: Any) -> Patch | None:
    patch = None if model is None else patch_of(model)
    return patch if patch is not None and patch.target == HEAD and patch.options.lazy_logits else None


def _divided(total: Tensor, by: Tensor | float) -> Tensor:
    return total / (by.to(total.device) if isinstance(by, Tensor) else by)


def _head_obstacle(model: str, given: dict[str, Any]) -> Obstacle | None:
    weight = given[f"{model}_lm_head_weight"]
    if given[f"{model}_logit_scale"] <= 0:
        return Obstacle(f"the {model}'s logit_scale is not positive", "Correct the model's config.")
    if is_partitioned(weight):
        return Obstacle(f"DeepSpeed ZeRO-3 has divided the {model}'s head", None)
    return None if isinstance(weight, DTensor) else parameter_obstacle(f"the {model}'s head", weight)


def _operands(model: str, given: dict[str, Any]) -> tuple[Any, ...]:
    hidden, weight, bias, scale, cap = (given[f"{model}_{name}"] for name in _OF_EACH_MODEL)
    weight, bias = (each.full_tensor() if isinstance(each, DTensor) else each for each in (weight, bias))
    if (size := given.get("vocab_size")) is not None:
        weight, bias = weight[:size], None if bias is None else bias[:size]
    # Under autocast the weight stays as it is, so that an fp32 one gets a gradient that was never rounded.
    return hidden, weight if autocast_dtype(hidden) else weight.to(hidden.dtype), bias, scale, cap


def _from_operands(signature: inspect.Signature, given: dict[str, Any]) -> Any:
    """Returns the loss, the sum of the student's entropies, and the number of tokens."""
    student = _language_model(getattr(calling_trainer(), "model", None))
    if (patch := _patch_with_fused_loss(student)) is None:
        return None
    obstacle = unknown_argument(signature, given, {*_OPERANDS, "vocab_size"})
    patch.note(obstacle := obstacle or _head_obstacle("student", given) or _head_obstacle("teacher", given))
    if obstacle is not None:
        return None
    mask = given["completion_mask"] != 0
    inputs = (*_operands("student", given), *_operands("teacher", given), mask)
    inputs += (given["beta"], given["temperature"])
    compile_ahead(patch, fused_divergence, head_of(student), *inputs)
    with without_saving_hooks():
        total, entropy = fused_divergence(head_of(student), *inputs)
    count, items = mask.sum(), given["num_items_in_batch"]
    return _divided(total, count.clamp(min=1) if items is None else items), entropy, count


def _from_logits(signature: inspect.Signature, given: dict[str, Any]) -> Tensor | None:
    student, teacher, labels = given["student_logits"], given["teacher_logits"], given["labels"]
    # `add_tail` matters only with a `top_k`, which must be at its default.
    if type(student) is not LazyLogits or unknown_argument(signature, given, {*_LOGITS, "add_tail"}):
        return None
    mask = None if labels is None else labels != -100
    if (total := student.fused_with(teacher, divergence, mask, given["beta"], given["temperature"])) is None:
        return None
    if (items := given["num_items_in_batch"]) is None:
        items = max(len(student), 1) if mask is None else mask.sum().clamp(min=1)
    return _divided(total, items)


def _is_ours(function: Any) -> bool:
    return getattr(function, "is_strettos", False)


def _in_front_of(theirs: Any, required: Collection[str], ours: Callable[..., Any]) -> Any:
    """Returns a function that calls `theirs` if `ours` gives None, or else None if `theirs` will not do."""
    if theirs is None or _is_ours(theirs):
        return None
    signature = inspect.signature(theirs)
    if not all(name in signature.parameters for name in required):
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @functools.wraps(theirs)
    def function(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        found = ours(signature, bound.arguments)
        return theirs(*args, **kwargs) if found is None else found

    function.is_strettos = True
    return function


def _with_lazy_logits(theirs: Any) -> Any:
    @functools.wraps(theirs)
    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        student, teacher = _language_model(self.model), _language_model(getattr(self, "teacher_model", None))
        patch = _patch_with_fused_loss(student)
        if patch is None or teacher is None or head_obstacle(student) is not None:
            return theirs(self, *args, **kwargs)
        if any(is_partitioned(each) for model in (student, teacher) for each in head_of(model).parameters()):
            return theirs(self, *args, **kwargs)
        if (obstacle := head_obstacle(teacher)) is not None:
            patch.note(obstacle._replace(reason=f"the teacher's {obstacle.reason}"))
            return theirs(self, *args, **kwargs)
        with lazy_heads(patch, [head_of(student), head_of(teacher)]):
            return theirs(self, *args, **kwargs)

    return compute_loss


def take_over_distillation() -> None:
    """Replaces the functions of those trainers that have been imported."""
    module: Any = sys.modules.get(_WITH_OPERANDS)
    if ours := _in_front_of(getattr(module, "_chunked_divergence_loss", None), _OPERANDS, _from_operands):
        module._chunked_divergence_loss = ours
    for name, kind in _WITH_LOGITS.items():
        trainer: Any = getattr(sys.modules.get(name), kind, None)
        if ours := _in_front_of(getattr(trainer, "generalized_jsd_loss", None), _LOGITS, _from_logits):
            trainer.generalized_jsd_loss = staticmethod(ours)
            trainer.compute_loss = _with_lazy_logits(trainer.compute_loss)
