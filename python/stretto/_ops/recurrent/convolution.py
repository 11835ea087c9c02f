"""The short causal convolution before a recurrence."""

from typing import Any

from torch import Tensor

from stretto._core.arguments import check_floating
from stretto._core.autograd import call
from stretto._ops.recurrent.arguments import check_if_given, ignore_tuning
from stretto._ops.recurrent.operation import CAUSAL_CONV


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    **tuning: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolves each channel along the tokens.

    Args:
        x: [B, T, C].
        weight: [C, W], whose last tap meets the current token.
        bias: [C].
        residual: like `x`. It is added after the activation.
        initial_state: [N, C, W], the inputs before each of the N sequences. The oldest reaches no output.
        output_final_state: also returns each sequence's last W inputs.
        activation: None, or "silu", which may also be called "swish".
        cu_seqlens: boundaries that divide a batch of one into sequences.
        tuning: options that have no effect.

    Returns:
        The output, which is like `x`, and the final states or None.
    """
    ignore_tuning("causal_conv1d", tuning)
    check_floating("x", x)
    check_if_given("residual", residual, x, x.shape, "the shape of x")
    if activation not in (None, "silu", "swish"):
        raise ValueError(f'`activation` is {activation!r}, but must be None or "silu".')
    check_floating("weight", weight, x)
    tensors = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
    }
    options = {"applies_silu": activation is not None, "returns_final_state": bool(output_final_state)}
    out, *state = call(CAUSAL_CONV, tensors, options)
    return out if residual is None else (out + residual).to(x.dtype), state[0] if state else None
