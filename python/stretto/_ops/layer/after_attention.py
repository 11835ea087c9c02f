"""The fused half of a decoder layer after attention."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from stretto._core.arguments import (
    as_result,
    autocast_dtype,
    check_floating,
    check_input,
    check_shape,
    shape_only,
    with_even_rows,
)
from stretto._core.autograd import Differentiable, call, is_any_trained
from stretto._core.operation import BackwardOperation, Operation, rows_of
from stretto._core.precision import TRAINING_FORMATS, check_precision
from stretto._core.runtime import Arguments
from stretto._ops.layer.projections import (
    Norms,
    Projection,
    add_projections,
    backward_multiplications,
    forward_multiplications,
    with_biases,
)

_WEIGHTS = ("w_out", "w_gate", "w_up", "w_down")


class Gains(NamedTuple):
    """None where the layer has no such norm."""

    after_attention: Tensor | None = None
    before_mlp: Tensor | None = None
    after_mlp: Tensor | None = None


def after_attention(
    attention: Tensor,
    residual: Tensor,
    w_out: Tensor,
    gain: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    eps: float = 1e-6,
    biases: Sequence[Tensor | None] = (None, None, None, None),
    precision: str | None = None,
) -> Tensor:
    """`h + down(silu(gate(n)) * up(n))`, where `h = residual + out(attention)` and n is its RMS norm.

    Args:
        attention: [..., heads x head size].
        residual: [..., H]. It may be fp32 while the weights have 16 bits, and the result then is too.
        w_out, w_gate, w_up, w_down: as in `nn.Linear`.
        gain: [H], the norm's weight.
        eps: added to the mean square.
        biases: those of out, gate, up and down.
        precision: "fp8" or "mxfp8", as for `stretto.linear`.
    """
    check_floating("gain", gain)
    check_precision(precision, TRAINING_FORMATS)
    projections = with_biases((w_out, w_gate, w_up, w_down), biases)
    return second_half(
        attention, residual, projections, Gains(before_mlp=gain), Norms(eps), precision=precision
    )


def second_half(
    attention: Tensor,
    residual: Tensor,
    projections: Sequence[Projection],
    gains: Gains,
    norms: Norms,
    *,
    gating: str = "silu",
    recomputes: bool = False,
    precision: str | None = None,
) -> Tensor:
    """`gating` may also be "gelu_tanh". With `recomputes`, backward repeats the GEMM of gate and up."""
    check_input("attention", attention)
    check_input("residual", residual, attention)
    check_shape(
        "attention", attention, (*residual.shape[:-1], None), "the tokens of `residual`, heads flattened"
    )
    autocast, rows, stream = autocast_dtype(attention), with_even_rows(attention), with_even_rows(residual)
    tensors = {
        "attention": rows if autocast is None else rows.to(autocast),
        "residual": stream,
        "out_gain": gains.after_attention,
        "gain": gains.before_mlp,
        "down_gain": gains.after_mlp,
    }
    options = {**norms.options(), "gating": gating, "precision": precision, "recomputes": recomputes}
    add_projections(_WEIGHTS, projections, rows_of(rows), tensors, options)
    options["training"] = is_any_trained(tensors)
    (y,) = call(_AFTER_ATTENTION, tensors, options, autocast)
    return y if stream is residual else as_result(y, residual.shape)


def _forward(arguments: Arguments, wanted: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(arguments)
    # The backward pass reads only the shape of the residual, which h shares.
    saved = {**outputs, "y": None, "residual": outputs["h"]}
    if len(wanted) > 0 and "w_out" not in wanted and "w_out_lora_a" not in wanted:
        saved["attention"] = shape_only(arguments["attention"])
    return (outputs["y"],), saved


def _forward_multiplications(call: Arguments) -> int:
    return rows_of(call["attention"]) * forward_multiplications(call, _WEIGHTS)


def _backward_multiplications(call: Arguments) -> int:
    of_out = backward_multiplications(call, _WEIGHTS[:1], "attention" in call["wanted"])
    return rows_of(call["attention"]) * (of_out + backward_multiplications(call, _WEIGHTS[1:], True))


_FORWARD = Operation(
    "after_attention", _forward_multiplications, shaped_like={"y": "residual", "h": "residual"}
)
_BACKWARD = BackwardOperation(
    "after_attention_backward", _backward_multiplications, {"d_w_gate_up": ("w_gate", "w_up")}
)
_AFTER_ATTENTION = Differentiable(
    "after_attention", _forward, _BACKWARD, ["d_y"], _WEIGHTS, lambda d_y: [with_even_rows(d_y)]
)
