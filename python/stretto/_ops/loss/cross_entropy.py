"""The language-model head and its loss, without a tokens x vocabulary buffer."""

from collections.abc import Collection

from torch import Tensor

from stretto._core.arguments import as_number, as_result, autocast_dtype, shape_only
from stretto._core.autograd import Differentiable, call, trained_among
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments
from stretto._ops.loss.lm_head import (
    backward_multiplications,
    forward_multiplications,
    lm_head_options,
    lm_head_tensors,
    spreading_bad_labels,
)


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
) -> Tensor:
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
    """
    tensors = lm_head_tensors(x, weight, bias, target)
    options = {
        **lm_head_options(ignore_index, softcap, chunk_tokens),
        **{f"trains_{name}": True for name in trained_among(tensors)},
        "reduction": reduction,
        "label_smoothing": as_number("label_smoothing", label_smoothing),
        "z_loss": as_number("z_loss", z_loss),
    }
    (loss,) = call(_CROSS_ENTROPY, tensors, options, autocast_dtype(x))
    loss = spreading_bad_labels(loss, target, weight.shape[0], ignore_index)
    return loss.view(target.shape) if reduction == "none" else loss


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(arguments)
    loss, saved = outputs["loss"], {**outputs, "loss": None}
    is_early = outputs.get("early_x") is not None or outputs.get("early_weight") is not None
    if is_early and autocast_dtype(loss) is not None:
        # The gradients are known up to a factor, so autocast's copy of the weight can go.
        saved["weight"] = shape_only(arguments["weight"])
    return (loss if arguments["reduction"] == "none" else as_result(loss, ()),), saved


_FORWARD = Operation("cross_entropy", forward_multiplications)
_BACKWARD = BackwardOperation("cross_entropy_backward", backward_multiplications)
_CROSS_ENTROPY = Differentiable("linear_cross_entropy", _forward, _BACKWARD, ["d_loss"], ["weight"])
