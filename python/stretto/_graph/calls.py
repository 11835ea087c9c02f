"""What the nodes of a fused graph call. A node's arguments can only be tensors, constants and tuples."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stretto._core.arguments import autocast_dtype
from stretto._graph.nodes import LEAVES_TENSORS_ALONE
from stretto._graph.recomputing import is_dropped
from stretto._ops.layer.after_attention import Gains, second_half
from stretto._ops.layer.before_attention import first_half
from stretto._ops.layer.merged_weights import split_rows
from stretto._ops.layer.norm import rms_norm
from stretto._ops.layer.projections import Adapter, Norms, Projection
from stretto._ops.linear import linear as gemm
from stretto._ops.linear.dequantized import dequantized
from stretto._ops.loss.cross_entropy import linear_cross_entropy
from stretto._ops.moe.moe import moe
from stretto._ops.recurrent.gated_norm import gated_rms_norm

Function = TypeVar("Function", bound=Callable[..., Any])


def in_graph(function: Function) -> Function:
    setattr(function, LEAVES_TENSORS_ALONE, True)
    return function


@torch.compiler.allow_in_graph
@in_graph
def dequantize(
    format: str, parts: Sequence[Any], shape: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return dequantized(format, parts, shape, block, dtype)


def _parts(
    weight: Tensor, is_transposed: bool, bias: Any, adapter: Any, sizes: Sequence[int]
) -> list[Projection]:
    whole = Projection(weight.T if is_transposed else weight, bias, adapter and Adapter(*adapter))
    if not sizes:
        return [whole]
    none = [None] * len(sizes)
    adapters = [Adapter(adapter[0], b, *adapter[2:]) for b in adapter[1].split(sizes)] if adapter else none
    return list(
        map(
            Projection, split_rows(whole.weight, sizes), none if bias is None else bias.split(sizes), adapters
        )
    )


def projections(described: Any) -> list[Projection]:
    """Reads the result of `products.described`."""
    weights, order = described
    parts = [_parts(*each) for each in weights]
    return [parts[whole][part] for whole, part in order]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def rope_table(
    part: int, table: Tensor, head_axis: int | None, is_interleaved: bool, has_entry_per_pair: bool
) -> Tensor:
    """`part` is 0 for the cosines and 1 for the sines, both of which a complex table holds."""
    table = torch.view_as_real(table)[..., part] if table.is_complex() else table
    table = table if head_axis is None else table.squeeze(head_axis)
    if not has_entry_per_pair:
        return table
    return torch.stack([table, table], -1).flatten(-2) if is_interleaved else torch.cat([table, table], -1)


def laid_out(
    heads: Tensor, swaps: bool, is_contiguous: str | None, dtype: torch.dtype, is_rounded: bool
) -> Tensor:
    """`swaps` puts the heads before the tokens. It may have to be contiguous "before" or "after" that."""
    # Under autocast, fp32 tables make q and k fp32, only for attention to round them again.
    heads = heads if heads.dtype == dtype or (is_rounded and autocast_dtype(heads)) else heads.to(dtype)
    heads = heads.contiguous() if is_contiguous == "before" else heads
    heads = heads.transpose(-3, -2) if swaps else heads
    return heads.contiguous() if is_contiguous == "after" else heads


@in_graph
def before_attention(
    x: Tensor,
    weights: Any,
    gains: Sequence[Tensor | None],
    norms: tuple[float, float],
    norms_each_head: bool,
    rope: Any,
    head_size: int,
    layouts: Sequence[Any],
    precision: str | None,
) -> tuple[Tensor, ...]:
    """Returns q, k, v and x."""
    cos, sin = (None, None) if rope is None else (rope_table(part, *rope[part], *rope[2:]) for part in (0, 1))
    *heads, residual = first_half(
        x,
        gains[0],
        projections(weights),
        cos,
        sin,
        Norms(*norms),
        gains[1:],
        head_size=head_size,
        interleaved=rope is not None and rope[2],
        norms_each_head=norms_each_head,
        precision=precision,
    )
    return *[laid_out(each, *layout) for each, layout in zip(heads, layouts, strict=True)], residual


@in_graph
def after_attention(
    attended: Tensor,
    residual: Tensor,
    weights: Any,
    gains: Sequence[Tensor | None],
    norms: tuple[float, float],
    gating: str,
    dtype: torch.dtype,
    precision: str | None,
    recomputes: bool,
) -> tuple[Tensor]:
    products = projections(weights)
    recomputes |= is_dropped(attended, 2 * products[1].weight.shape[0])
    y = second_half(
        attended,
        residual,
        products,
        Gains(*gains),
        Norms(*norms),
        gating=gating,
        recomputes=recomputes,
        precision=precision,
    )
    return (_as(y, dtype),)


@in_graph
def norm(x: Tensor, gain: Tensor | None, eps: float, offset: float, dtype: torch.dtype) -> tuple[Tensor]:
    y = F.rms_norm(x, x.shape[-1:], eps=eps) if gain is None else rms_norm(x, gain, eps, offset)
    return (_as(y, dtype),)


@in_graph
def gated_norm(x: Tensor, z: Tensor, gain: Tensor, options: Any, dtype: torch.dtype) -> tuple[Tensor]:
    """`options` are those of `gated_rms_norm`, in its order."""
    return (_as(gated_rms_norm(_as(x, torch.promote_types(x.dtype, dtype)), z, gain, *options), dtype),)


def _biases(products: Sequence[Projection]) -> list[Tensor]:
    return [each.bias for each in products if each.bias is not None]


def linear(
    x: Tensor,
    weights: Any,
    epilogue: Callable[..., Any],
    operands: Sequence[Tensor],
    precision: str | None,
    dtype: torch.dtype,
) -> tuple[Tensor]:
    products = projections(weights)
    factors = [each.weight for each in products]
    return (
        gemm.linear(
            x, factors, epilogue, *_biases(products), *operands, out_dtype=dtype, precision=precision
        ),
    )


def mlp(
    x: Tensor,
    weights: Any,
    activation: Callable[..., Any],
    operands: Sequence[Tensor],
    precision: str | None,
    recomputes: bool,
) -> tuple[Tensor]:
    *products, last = projections(weights)
    rest = *_biases(products), *operands

    # A checkpoint saves its tensor arguments through autograd, but would hold on to a list of them.
    def run(x: Tensor, w_out: Tensor, *w_in: Tensor) -> Tensor:
        return gemm.mlp(x, list(w_in), activation, w_out, *rest, precision=precision)

    arguments = x, last.weight, *[each.weight for each in products]
    recomputes |= is_dropped(x, sum(each.weight.shape[0] for each in products))
    if recomputes and torch.is_grad_enabled():
        y = checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False)
    else:
        y = run(*arguments)
    return (y if last.bias is None else y + last.bias.to(y.dtype),)


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


@in_graph
def experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    w13: Tensor,
    w2: Tensor,
    gating: str,
    dtype: torch.dtype,
    precision: str | None,
    recomputes: bool,
) -> tuple[Tensor]:
    """The scores scale the experts' inputs, so each route is a token of its own. Weights are [E, K, N]."""
    routed = x.unsqueeze(1) * scores.gather(1, ids).unsqueeze(2)
    arguments = routed, ids.unsqueeze(2), routed.new_ones(*ids.shape, 1), w13.mT, w2.mT
    options: Any = {"activation": None if gating == "silu" else _geglu, "precision": precision}
    recomputes |= is_dropped(routed, w13.shape[2])
    if recomputes and torch.is_grad_enabled():
        y = checkpoint(moe, *arguments, **options, use_reentrant=False, preserve_rng_state=False)
    else:
        y = moe(*arguments, **options)
    return (_as(y.squeeze(1) if y.shape[1] == 1 else y.sum(1), dtype),)


@in_graph
def cross_entropy(
    x: Tensor,
    weights: Any,
    target: Tensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    dtype: torch.dtype,
) -> tuple[Tensor]:
    ((weight, bias, _),) = projections(weights)
    loss = linear_cross_entropy(
        x.flatten(0, -2),
        weight,
        target,
        bias=bias,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return (_as(loss, dtype),)
