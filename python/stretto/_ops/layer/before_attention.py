"""The fused half of a decoder layer before attention."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from stretto._core.arguments import (
    as_integer,
    autocast_dtype,
    broadcast_rows,
    check_floating,
    check_input,
    needs_gradient,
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

_WEIGHTS = ("w_q", "w_k", "w_v")


class AttentionInputs(NamedTuple):
    """q, k and v are [..., heads, head size]. `residual` is x: using it saves a pass in the backward."""

    q: Tensor
    k: Tensor
    v: Tensor
    residual: Tensor


def before_attention(
    x: Tensor,
    gain: Tensor,
    w_q: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    head_size: int | None = None,
    interleaved: bool = False,
    eps: float = 1e-6,
    biases: Sequence[Tensor | None] = (None, None, None),
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    precision: str | None = None,
) -> AttentionInputs:
    """RMS norm of x, its q, k and v projections, and RoPE on q and k.

    Args:
        x: [..., H], the residual stream. It may be fp32 while the weights have 16 bits.
        gain: [H], the norm's weight.
        w_q, w_k, w_v: [heads x head size, H].
        cos, sin: [..., rotated columns], broadcast to the tokens, or both None for no RoPE. RoPE gives
            `z * cos + rotate(z) * sin`, so they have an entry for each column. They get no gradient.
        head_size: by default the width of the tables. If they are narrower, they rotate the first columns of
            each head, and the rest pass through.
        interleaved: whether RoPE pairs the columns 2j and 2j + 1. Otherwise it is rotate-half, which pairs
            the two halves of the rotated columns.
        eps: added to the mean square, in every norm.
        biases: those of q, k and v.
        q_gain, k_gain: [head size], both or neither. With them, each head of q and k gets an RMS norm before
            RoPE, as in Qwen3.
        precision: "fp8" or "mxfp8", as for `stretto.linear`.
    """
    check_floating("gain", gain)
    check_precision(precision, TRAINING_FORMATS)
    projections = with_biases((w_q, w_k, w_v), biases)
    return first_half(
        x,
        gain,
        projections,
        cos,
        sin,
        Norms(eps),
        (q_gain, k_gain),
        head_size=head_size,
        interleaved=interleaved,
        precision=precision,
    )


def first_half(
    x: Tensor,
    gain: Tensor | None,
    projections: Sequence[Projection],
    cos: Tensor | None,
    sin: Tensor | None,
    norms: Norms,
    qk_gains: Sequence[Tensor | None] = (None, None),
    *,
    head_size: int | None = None,
    interleaved: bool = False,
    norms_each_head: bool = True,
    precision: str | None = None,
) -> AttentionInputs:
    """Without a gain x gets no norm. Unless `norms_each_head`, a norm of q or k spans all its heads."""
    check_input("x", x)
    rows = with_even_rows(x)
    tensors: Arguments = {"x": rows, "gain": gain, "q_gain": qk_gains[0], "k_gain": qk_gains[1]}
    tensors |= {"cos": _rope_table("cos", cos, x), "sin": _rope_table("sin", sin, x)}
    options = {**norms.options(), "norms_each_head": norms_each_head, "precision": precision}
    head_size = as_integer(head_size)
    options |= {"head_size": head_size, "interleaved": interleaved}
    add_projections(_WEIGHTS, projections, rows_of(x), tensors, options)
    options["training"] = is_any_trained(tensors)
    q, k, v, residual = call(_BEFORE_ATTENTION, tensors, options, autocast_dtype(x))
    if rows is not x:
        q, k, v, residual = (each.unflatten(0, x.shape[:-1]) for each in (q, k, v, residual))
    return AttentionInputs(q, k, v, residual)


def _rope_table(name: str, table: Tensor | None, x: Tensor) -> Tensor | None:
    if table is None:
        return None
    check_input(name, table, x)
    if needs_gradient(table):
        raise ValueError(
            f"`{name}` requires a gradient, which this function does not compute. Use stretto.fn.rope."
        )
    found = broadcast_rows(table, tuple(x.shape[:-1]))
    if found is None:
        raise ValueError(
            f"`{name}` has shape {list(table.shape)}, but must broadcast to x's tokens, {list(x.shape[:-1])}."
        )
    return with_even_rows(found[0])


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs, x = _FORWARD(arguments), arguments["x"]
    size = arguments["head_size"] or arguments["cos"].shape[-1]
    counts = [arguments[name].shape[0] // size for name in _WEIGHTS]
    q, k, v = outputs["qkv"].view(*x.shape[:-1], sum(counts), size).split_with_sizes(counts, -2)
    if (separate := outputs.get("separate_qk")) is not None:
        q, k = separate.view(*x.shape[:-1], sum(counts[:2]), size).split_with_sizes(counts[:2], -2)
    return (q, k, v, x.view_as(x)), {**outputs, "separate_qk": None}


def _as_matrices(d_q: Tensor, d_k: Tensor, d_v: Tensor, d_residual: Tensor) -> list[Tensor]:
    tokens = rows_of(d_residual)
    heads = [each.reshape(tokens, each.shape[-2] * each.shape[-1]) for each in (d_q, d_k, d_v)]
    return [*heads, with_even_rows(d_residual)]


def _forward_multiplications(call: Arguments) -> int:
    return rows_of(call["x"]) * forward_multiplications(call, _WEIGHTS)


def _backward_multiplications(call: Arguments) -> int:
    reaches_input = "x" in call["wanted"] or "gain" in call["wanted"]
    return rows_of(call["x"]) * backward_multiplications(call, _WEIGHTS, reaches_input)


_FORWARD = Operation("before_attention", _forward_multiplications)
_BACKWARD = BackwardOperation("before_attention_backward", _backward_multiplications, {"d_w_qkv": _WEIGHTS})
_BEFORE_ATTENTION = Differentiable(
    "before_attention", _forward, _BACKWARD, ["d_q", "d_k", "d_v", "d_residual"], _WEIGHTS, _as_matrices
)
