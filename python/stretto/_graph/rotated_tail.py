"""Fuses a projection with RoPE on the last columns of each head, as in low-rank attention."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stretto import fn
from stretto._graph import calls
from stretto._graph.epilogues import is_tuned
from stretto._graph.heads import Heads, after_swap, layout_of, table_of
from stretto._graph.nodes import is_reshape_of, is_same, only_user, shape_of, width_of
from stretto._graph.options import Options
from stretto._graph.products import described, plain_product
from stretto._graph.rewrite import replace
from stretto._graph.rope import tail_ropes_after
from stretto._graph.strides import allow_other_strides
from stretto._ops.linear.linear import linear

# The tuned GEMM takes these. Each must also divide the head, as the kernel sees heads of that size.
_TAIL_SIZES = (32, 64, 128)


def _rotating_halves(z: Tensor, is_tail: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.where(is_tail > 0, fn.rope(z, cos, sin), z)


def _rotating_pairs(z: Tensor, is_tail: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.where(is_tail > 0, fn.rope(z, cos, sin, interleaved=True), z)


def _with_separated_pairs(weight: Tensor, head_size: int, tail_size: int) -> Tensor:
    """A copy in which the even rows of each tail come before the odd ones."""
    rest, tail = weight.unflatten(0, (-1, head_size)).split([head_size - tail_size, tail_size], 1)
    return torch.cat([rest, tail.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2)], 1).flatten(0, 1)


@calls.in_graph
def product_with_rotated_tail(
    x: Tensor,
    weights: Any,
    rope: Any,
    head_size: int,
    tail_size: int,
    separates_pairs: bool,
    layout: Any,
    precision: str | None,
) -> tuple[Tensor]:
    ((weight, _, _),) = calls.projections(weights)
    if separates_pairs:
        weight = _with_separated_pairs(weight, head_size, tail_size)
    is_tail = x.new_zeros(weight.shape[0] // head_size, head_size)
    is_tail[:, -tail_size:] = 1
    cos, sin = (calls.rope_table(part, *rope[part], *rope[2:]) for part in (0, 1))
    epilogue = _rotating_pairs if rope[2] else _rotating_halves
    rows = linear(x, weight, epilogue, is_tail.flatten(), cos, sin, precision=precision)
    return (calls.laid_out(rows.unflatten(-1, (-1, head_size)), *layout),)


def fuse_rotated_tail(node: Node, options: Options) -> bool:
    product = plain_product(node)
    if product is None or product.bias is not None or not is_tuned(product):
        return False
    flat, view = product.output, only_user(product.output)
    if view is None or not is_reshape_of(view, flat) or not is_same(shape_of(view)[:-2], shape_of(flat)[:-1]):
        return False
    heads, head_size = after_swap(Heads(view, -2)), width_of(view)
    for rope, tail_size, separates_pairs in tail_ropes_after(*heads) if head_size else ():
        layout = layout_of(heads._replace(node=rope.output))
        if layout is None or tail_size not in _TAIL_SIZES or (head_size or 0) % tail_size:
            continue
        tables = table_of(rope.cos, heads.axis), table_of(rope.sin, heads.axis), *rope[3:]
        arguments = tables, head_size, tail_size, separates_pairs, layout, options.precision
        results = replace(
            [rope.output], [node], product_with_rotated_tail, product.x, described([product]), *arguments
        )
        if results is not None:
            allow_other_strides(results[0])
            return True
    return False
