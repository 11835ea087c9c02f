"""The two fused halves of a pre-norm decoder layer. The caller's own attention goes between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto import _runtime
from stretto._arguments import (
    as_matrix,
    autocast_dtype,
    broadcast_rows,
    check_floating,
    check_input,
    check_shape,
    check_vector,
    gemm_weight,
    needs_gradient,
    shape_only,
)
from stretto._runtime import Spec, Tensors, like

Biases = Sequence[Tensor | None]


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
    cos: Tensor,
    sin: Tensor,
    *,
    eps: float = 1e-6,
    biases: Biases = (None, None, None),
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
) -> AttentionInputs:
    """RMS norm of x, its q, k and v projections, and rotate-half RoPE on q and k.

    Args:
        x: [..., H], the residual stream. It may be fp32 while the weights have 16 bits.
        gain: [H], the norm's weight.
        w_q, w_k, w_v: [heads x head size, H].
        cos, sin: [..., head size], broadcast to the tokens. They get no gradient.
        eps: added to the mean square, in every norm.
        biases: those of q, k and v.
        q_gain, k_gain: [head size], both or neither. With them, each head of q and k gets an RMS norm before
            RoPE, as in Qwen3.
    """
    check_input("x", x)
    check_floating("w_q", w_q, x)
    lead, width, dtype = tuple(x.shape[:-1]), x.shape[-1], autocast_dtype(x) or w_q.dtype
    check_floating("gain", gain, x)
    check_shape("gain", gain, (width,), "the width of x")
    weights = [
        gemm_weight(name, w, x, dtype, width) for name, w in (("w_q", w_q), ("w_k", w_k), ("w_v", w_v))
    ]
    widths = [weight.shape[0] for weight in weights]
    cos, sin = _rope_table("cos", cos, x), _rope_table("sin", sin, x)
    head_size = cos.shape[-1]
    if (
        head_size == 0
        or head_size % 2
        or sin.shape[-1] != head_size
        or any(each % head_size for each in widths)
    ):
        raise ValueError(
            f"`cos` and `sin` are {head_size} and {sin.shape[-1]} wide, but must both be the head size: "
            f"an even number that divides the widths of q, k and v, {widths}."
        )
    _check_biases(biases, widths, x)
    _check_head_gains(q_gain, k_gain, head_size, x)
    bias = None
    if any(each is not None for each in biases):
        bias = torch.cat(
            [gain.new_zeros(n) if each is None else each for each, n in zip(biases, widths, strict=True)]
        )

    inputs = (as_matrix(x), gain, *weights, bias, cos, sin, q_gain, k_gain)
    keeps_z = q_gain is not None and needs_gradient(*inputs)
    q, k, v, residual = _runtime.apply(_BeforeAttention, eps, keeps_z, *inputs)
    q, k, v = (part.view(*lead, part.shape[-1] // head_size, head_size) for part in (q, k, v))
    return AttentionInputs(q, k, v, residual.view(x.shape))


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
    biases: Biases = (None, None, None, None),
) -> Tensor:
    """`h + down(silu(gate(n)) * up(n))`, where `h = residual + out(attention)` and n is its RMS norm.

    Args:
        attention: [..., heads x head size].
        residual: [..., H]. It may be fp32 while the weights have 16 bits, and the result then is too.
        w_out, w_gate, w_up, w_down: as in `nn.Linear`.
        gain: [H], the norm's weight.
        eps: added to the mean square.
        biases: those of out, gate, up and down.
    """
    check_input("attention", attention)
    check_input("residual", residual, attention)
    check_shape(
        "attention", attention, (*residual.shape[:-1], None), "the tokens of `residual`, heads flattened"
    )
    width, dtype = residual.shape[-1], autocast_dtype(attention) or attention.dtype
    check_floating("gain", gain, attention)
    check_shape("gain", gain, (width,), "the width of `residual`")
    w_out = gemm_weight("w_out", w_out, attention, dtype, attention.shape[-1], width)
    w_gate = gemm_weight("w_gate", w_gate, attention, dtype, width)
    inner = w_gate.shape[0]
    w_up = gemm_weight("w_up", w_up, attention, dtype, width, inner)
    w_down = gemm_weight("w_down", w_down, attention, dtype, inner, width)
    _check_biases(biases, (width, inner, inner, width), attention)

    inputs = (w_gate, w_up, as_matrix(attention).to(dtype), w_out, gain, w_down, *biases)
    y: Tensor = _runtime.apply(
        _AfterAttention, eps, needs_gradient(residual, *inputs), as_matrix(residual), *inputs
    )
    return y.view(residual.shape)


def _check_biases(biases: Biases, widths: Sequence[int], first: Tensor) -> None:
    if not isinstance(biases, tuple | list) or len(biases) != len(widths):
        raise ValueError(
            f"`biases` must be a tuple of {len(widths)}, with None for a projection that has no bias."
        )
    for position, width in enumerate(widths):
        check_vector(f"biases[{position}]", biases[position], width, first, "its projection's output width")


def _check_head_gains(q_gain: Tensor | None, k_gain: Tensor | None, head_size: int, x: Tensor) -> None:
    if (q_gain is None) != (k_gain is None):
        given, missing = ("q_gain", "k_gain") if k_gain is None else ("k_gain", "q_gain")
        raise ValueError(
            f"`{given}` is given but `{missing}` is None. Pass both or neither; for a norm without a "
            f"weight, pass {head_size} ones."
        )
    for name, gain in (("q_gain", q_gain), ("k_gain", k_gain)):
        check_vector(name, gain, head_size, x, "the head size, which is the width of `cos`")


def _rope_table(name: str, table: Tensor, x: Tensor) -> Tensor:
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
    return as_matrix(found[0])


def _split_rows(packed: Tensor | None, weights: Sequence[Tensor], wanted: Sequence[bool]) -> Tensors:
    """One GEMM finds the gradients of weights that share an input, as the rows of one matrix."""
    if packed is None:
        return [None] * len(weights)
    parts = packed.split([weight.shape[0] for weight in weights])
    return [part if want else None for part, want in zip(parts, wanted, strict=True)]


def _packed_gradient(weights: Sequence[Tensor], wanted: Sequence[bool]) -> Spec | None:
    shape = (sum(weight.shape[0] for weight in weights), weights[0].shape[1])
    return (shape, weights[0].dtype) if any(wanted) else None


class _BeforeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, keeps_z: bool, *inputs: Any) -> tuple[Tensor, ...]:
        x, weights = inputs[0], inputs[2:5]
        widths = [weight.shape[0] for weight in weights]
        tokens, dtype = x.shape[0], weights[0].dtype
        qk_spec = ((tokens, widths[0] + widths[1]), dtype) if keeps_z else None
        specs = [((tokens, sum(widths)), dtype), ((tokens, 1), torch.float32), qk_spec]
        qkv, scale, separate_qk = _runtime.run("before_attention", list(inputs), specs, [eps])
        ctx.save_for_backward(*inputs, qkv, scale)
        ctx.eps = eps
        q, k, v = qkv.split(widths, dim=1)
        if keeps_z:
            q, k = separate_qk.split(widths[:2], dim=1)
        return q, k, v, x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        _runtime.refuse_double_backward("before_attention")
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        weights = saved[2:5]
        specs = [
            *[like(saved[i], wanted[i]) for i in (0, 1, 5, 8, 9)],
            _packed_gradient(weights, wanted[2:5]),
        ]
        dx, d_gain, d_bias, d_q_gain, d_k_gain, d_packed = _runtime.run(
            "before_attention_backward", [*saved, *upstream], specs, [ctx.eps]
        )
        d_weights = _split_rows(d_packed, weights, wanted[2:5])
        return (None, None, dx, d_gain, *d_weights, d_bias, None, None, d_q_gain, d_k_gain)


class _AfterAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, trains: bool, residual: Tensor, *inputs: Any) -> Tensor:
        w_gate, w_up, attention, *rest = inputs
        tokens = residual.shape[0]
        stream = (residual.shape, torch.promote_types(residual.dtype, attention.dtype))
        kept = ((tokens, 2 * w_gate.shape[0]), attention.dtype) if trains else None
        specs = [stream, ((tokens, 1), torch.float32), kept, stream]
        *state, y = _runtime.run("after_attention", [*inputs, residual], specs, [eps])
        if trains:
            trains_w_out = ctx.needs_input_grad[6]
            ctx.save_for_backward(
                w_gate, w_up, attention if trains_w_out else shape_only(attention), *rest, *state
            )
            ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _runtime.refuse_double_backward("after_attention")
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
        gate_up, gate_up_wanted = saved[:2], wanted[:2]
        h = saved[10]
        specs = [like(h), _packed_gradient(gate_up, gate_up_wanted)]
        specs += [like(saved[i], wanted[i]) for i in range(2, 10)]
        d_residual, dw_gate_up, *others = _runtime.run(
            "after_attention_backward", [*saved, dy], specs, [ctx.eps]
        )
        d_residual = d_residual if ctx.needs_input_grad[2] else None
        return (None, None, d_residual, *_split_rows(dw_gate_up, gate_up, gate_up_wanted), *others)
