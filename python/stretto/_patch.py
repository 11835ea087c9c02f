"""`patch`, `unpatch`, `explain` and the `register_` functions. They import transformers only when called."""

import math
import numbers
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from stretto._core.precision import TRAINING_FORMATS, check_precision

if TYPE_CHECKING:
    from transformers import Trainer

    from stretto._patching.integration import Integration
    from stretto._patching.report import Report

Model = TypeVar("Model", bound=nn.Module)
ModelOrTrainer = TypeVar("ModelOrTrainer", bound="nn.Module | Trainer")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be a torch.nn.Module, such as LlamaForCausalLM, but is {type(model).__name__}."
        )


def _models_in(model: object) -> list[nn.Module]:
    """The models that a call applies to: `model` itself, or a trainer's policy and its reference model."""
    if isinstance(model, nn.Module):
        return [model]
    from stretto.hf._trainers import is_trainer, models_of

    if not is_trainer(model):
        raise TypeError(
            "`model` must be a torch.nn.Module, such as LlamaForCausalLM, or a transformers or TRL trainer, "
            f"but is {type(model).__name__}."
        )
    return models_of(model)


def _integration_for(model: nn.Module) -> "Integration":
    homes = {kind.__module__ for each in {*map(type, model.modules())} for kind in each.__mro__}
    has_experts = any("is_concatenated" in vars(each) for each in model.modules())
    if has_experts or any(
        each.startswith(("transformers.models.", "transformers.modeling_")) for each in homes
    ):
        from stretto.hf._models import TRANSFORMERS

        return TRANSFORMERS
    from stretto._patching.integration import Integration

    return Integration()


def _checked_budget(budget: object, recompute: str | None, model: nn.Module) -> int:
    if not isinstance(budget, numbers.Real) or not 2**20 <= float(budget) < math.inf:
        raise ValueError(
            f"`memory_budget` is {budget!r}, but must be a number of bytes from 2**20, such as 60 * 2**30."
        )
    if recompute is not None:
        raise ValueError("`recompute` makes every layer recompute, and `memory_budget` only some. Pass one.")
    if not _integration_for(model).knows_layers:
        raise ValueError(
            f"`memory_budget` needs the layers of a transformers model, and {type(model).__name__} has none. "
            'Pass recompute="mlp".'
        )
    return int(float(budget))


def patch(
    model: ModelOrTrainer,
    *,
    precision: str | None = None,
    logits: str = "lazy",
    recompute: str | None = None,
    memory_budget: int | None = None,
    attention: str = "stretto",
    padding: str = "skip",
    strict: bool = False,
) -> ModelOrTrainer:
    """Makes a model run its layers and its loss on Stretto. In place; returns `model`.

    Parameters, their names and the state dict stay as they are. Each layer is traced in its first call, and
    fused by what it computes. What Stretto does not know runs as it is written.

    Args:
        model: any module, or a transformers trainer, whose model and reference model are then patched alike.
        precision: None, to compute in the model's own dtype or that of autocast. "fp8" or "mxfp8" rounds
            the operands of the layers' and experts' GEMMs to that format, forward and backward. The head and
            routers stay as they are.
        logits: with labels or in training, "lazy" computes `output.logits` only if it is read. "eager" always
            computes them, also at padding, and the loss from them, as the unpatched model does.
        recompute: "mlp" keeps no gate and up, a layer's largest saved tensor, and repeats their GEMM in the
            backward pass.
        memory_budget: the bytes that a training step of a transformers model may have allocated on its GPU,
            weights and optimizer included. Only as many layers as that takes recompute their MLP.
        attention: "stretto" puts `stretto.attention` in the place of `sdpa`, and leaves any other
            implementation alone. "stock" keeps `sdpa`.
        padding: in training, "skip" runs the layers on the tokens of a padded batch alone, once a step has
            shown that the loss does not use the padding. "keep" always computes the outputs there too.
        strict: raises `FusionError` in place of each warning, here or in the call that cannot be fused.
    """
    models = _models_in(model)
    check_precision(precision, TRAINING_FORMATS)
    if logits not in ("lazy", "eager"):
        raise ValueError(f'`logits` is {logits!r}, but must be "lazy" or "eager".')
    if recompute not in (None, "mlp"):
        raise ValueError(f'`recompute` is {recompute!r}, but must be "mlp" or None.')
    if memory_budget is not None:
        memory_budget = _checked_budget(memory_budget, recompute, models[0])
    if attention not in ("stretto", "stock"):
        raise ValueError(f'`attention` is {attention!r}, but must be "stretto" or "stock".')
    if padding not in ("skip", "keep"):
        raise ValueError(f'`padding` is {padding!r}, but must be "skip" or "keep".')
    if not isinstance(strict, bool):
        raise TypeError(f"`strict` is {strict!r}, but must be True or False.")
    from stretto._patching.install import patch_models
    from stretto._patching.state import Options

    if not isinstance(model, nn.Module):
        from stretto.hf._trainers import check_can_be_patched

        check_can_be_patched(model)
    options = Options(
        precision,
        lazy_logits=logits == "lazy",
        recomputes_mlp=recompute == "mlp",
        strict=strict,
        replaces_sdpa=attention == "stretto",
        skips_padding=padding == "skip" and logits == "lazy",
        memory_budget=memory_budget,
    )
    patch_models(models, _integration_for(models[0]), options)
    return model


def unpatch(model: ModelOrTrainer) -> ModelOrTrainer:
    """Undoes `patch`. In place; returns `model`."""
    models = _models_in(model)
    from stretto._patching.install import unpatch_model

    for each in models:
        unpatch_model(each, _integration_for(each))
    return model


def explain(model: "nn.Module | Trainer") -> "Report":
    """A printable report of what is fused, what is not, and why. Call it under your training's autocast."""
    policy = _models_in(model)[0]
    from stretto._patching.report import report_on

    return report_on(policy, _integration_for(policy))


def register_experts() -> None:
    """Lets any transformers model with experts be given `experts_implementation="stretto"`."""
    from transformers.integrations.moe import ExpertsInterface

    from stretto.hf._experts import IMPLEMENTATION, experts_forward

    ExpertsInterface.register(IMPLEMENTATION, experts_forward)


def register_attention() -> None:
    """Lets any transformers model be given `attn_implementation="stretto"`."""
    from stretto.hf._attention import register

    register()
