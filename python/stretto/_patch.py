"""`patch`, `unpatch`, `explain` and `register_experts`. Only a call imports transformers."""

from typing import TYPE_CHECKING, TypeVar

from torch import nn

from stretto._precision import TRAINING_FORMATS, check_precision

if TYPE_CHECKING:
    from stretto.hf._report import Report

Model = TypeVar("Model", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be a torch.nn.Module, such as LlamaForCausalLM, but is {type(model).__name__}."
        )


def patch(
    model: Model, *, precision: str | None = None, logits: str = "lazy", recompute: str | None = None
) -> Model:
    """Makes a transformers model run its decoder layers and its loss on Stretto. In place; returns `model`.

    Parameters, their names and the state dict stay as they are. Whatever cannot be fused runs stock, and
    `explain` says why.

    Args:
        model: a Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Gemma2, Gemma3 or OLMo2, or a module that
            contains one.
        precision: None, to compute in the model's own dtype or that of autocast. "fp8" or "mxfp8" rounds
            the operands of the layers' and experts' GEMMs to that format, forward and backward. The head and
            routers stay as they are.
        logits: with labels, "lazy" computes `output.logits` only if it is read. "eager" always computes
            them, and the loss from them, as the stock model does.
        recompute: "mlp" keeps no gate and up, a layer's largest saved tensor, and repeats their GEMM in the
            backward pass.
    """
    check_model(model)
    check_precision(precision, TRAINING_FORMATS)
    if logits not in ("lazy", "eager"):
        raise ValueError(f'`logits` is {logits!r}, but must be "lazy" or "eager".')
    if recompute not in (None, "mlp"):
        raise ValueError(f'`recompute` is {recompute!r}, but must be "mlp" or None.')
    from stretto.hf._patching import patch_model

    patch_model(model, lazy_logits=logits == "lazy", recomputes_mlp=recompute == "mlp", precision=precision)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`. In place; returns `model`."""
    check_model(model)
    from stretto.hf._patching import unpatch_model

    unpatch_model(model)
    return model


def explain(model: nn.Module) -> "Report":
    """A printable report of what is fused, what is not, and why. Call it under your training's autocast."""
    check_model(model)
    from stretto.hf._report import report_on

    return report_on(model)


def register_experts() -> None:
    """Lets any transformers model with experts be given `experts_implementation="stretto"`."""
    from transformers.integrations.moe import ExpertsInterface

    from stretto.hf._experts import IMPLEMENTATION, experts_forward

    ExpertsInterface.register(IMPLEMENTATION, experts_forward)
