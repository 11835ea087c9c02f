"""The language-model head and its loss, without a tokens x vocabulary buffer."""

from collections.abc import Collection
from typing import Literal, NamedTuple, Unpack, overload

from torch import Tensor

from stretto._core.arguments import as_number, as_result, autocast_dtype, needs_gradient, shape_only
from stretto._core.autograd import Differentiable, call, trained_among
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments
from stretto._ops.loss.lm_head import (
    HeadOptions,
    backward_multiplications,
    forward_multiplications,
    lm_head_options,
    lm_head_tensors,
    spreading_bad_labels,
)


class LossMetrics(NamedTuple):
    """None has a gradient. The last three have the shape of `target`, and are zero for an ignored token."""

    accuracy: Tensor  # fp32: the mean of `correct` over the tokens that are not ignored.
    correct: Tensor  # bool: whether the token's label is the likeliest, and the first of several.
    logprob: Tensor  # fp32, of the token's label.
    entropy: Tensor  # fp32, in nats.


class _Options(HeadOptions, total=False):
    reduction: str
    ignore_index: int
    label_smoothing: float
    z_loss: float
    class_weights: Tensor | None


@overload
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, return_metrics: Literal[True], **options: Unpack[_Options]
) -> tuple[Tensor, LossMetrics]: ...
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    chunk_tokens: int | None = None,
    class_weights: Tensor | None = None,
    return_metrics: bool = False,
) -> Tensor | tuple[Tensor, LossMetrics]:
    """`F.cross_entropy(x @ weight.T + bias, target)` in fp32, with the classes along the last dimension.

    A label outside [0, V) raises IndexError. docs/loss.md says when it does so on a GPU.

    Args:
        x: [..., H].
        weight: [V, H].
        target: [...], integer labels.
        bias: [V].
        reduction: "mean" over the tokens that are not ignored, "sum" or "none".
        ignore_index: tokens with this label add nothing to the loss or the gradients, and cost no GEMM work.
        label_smoothing: as in PyTorch.
        z_loss: adds this times logsumexp squared to each token's loss.
        softcap: replaces each logit z by `softcap * tanh(z / softcap)`.
        chunk_tokens: how many tokens' logits exist at once. By default up to 4096, within 1.25 GiB.
        class_weights: [V], the `weight` of `F.cross_entropy`. The z-loss is not weighted.
        return_metrics: returns the loss and its `LossMetrics`, which take no further GEMM.
    """
    if isinstance(class_weights, Tensor) and needs_gradient(class_weights):
        raise ValueError("`class_weights` requires a gradient, which Stretto does not compute. Detach it.")
    tensors = lm_head_tensors(x, weight, bias, target)
    options = {
        **lm_head_options(ignore_index, softcap, chunk_tokens),
        **{f"trains_{name}": True for name in trained_among(tensors)},
        "reduction": reduction,
        "label_smoothing": as_number("label_smoothing", label_smoothing),
        "z_loss": as_number("z_loss", z_loss),
        "finds_metrics": bool(return_metrics),
    }
    loss, *metrics = call(
        _CROSS_ENTROPY, {**tensors, "class_weights": class_weights}, options, autocast_dtype(x)
    )
    loss = spreading_bad_labels(loss, target, weight.shape[0], ignore_index)
    loss = loss.view(target.shape) if reduction == "none" else loss
    if not return_metrics:
        return loss
    accuracy, *by_token = (each.detach() for each in metrics)
    return loss, LossMetrics(accuracy.view(()), *(each.view(target.shape) for each in by_token))


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(arguments)
    loss, saved = outputs["loss"], {**outputs, **dict.fromkeys(("loss", *LossMetrics._fields))}
    metrics = [outputs[name] for name in LossMetrics._fields] if arguments["finds_metrics"] else []
    is_early = outputs.get("early_x") is not None or outputs.get("early_weight") is not None
    if is_early and autocast_dtype(loss) is not None:
        # The gradients are known up to a factor, so autocast's copy of the weight can go.
        saved["weight"] = shape_only(arguments["weight"])
    return (loss if arguments["reduction"] == "none" else as_result(loss, ()), *metrics), saved


_FORWARD = Operation("cross_entropy", forward_multiplications)
_BACKWARD = BackwardOperation("cross_entropy_backward", backward_multiplications)
_CROSS_ENTROPY = Differentiable("linear_cross_entropy", _forward, _BACKWARD, ["d_loss"], ["weight"])
