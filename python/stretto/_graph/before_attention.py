"""Finds the half of a layer before attention: a norm, three projections into heads, head norms and RoPE."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stretto._graph import calls
from stretto._graph.heads import Heads, after_swap, layout_of, table_of
from stretto._graph.nodes import (
    dtype_of,
    is_reshape_of,
    is_same,
    name_of,
    only_user,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.norms import Norm, norm_after, norm_at
from stretto._graph.options import Options
from stretto._graph.products import Product, described, parts_of, product_from, siblings_of
from stretto._graph.rewrite import replace
from stretto._graph.rope import Rope, is_same_table, ropes_after
from stretto._graph.strides import allow_other_strides


class _Branch(NamedTuple):
    """What follows one projection. `output` is after its norm and its RoPE, where it has those."""

    product: Product
    output: Heads
    norm: Norm | None = None
    norms_each_head: bool = True
    rope: Rope | None = None


def _stages(product: Product) -> Iterator[_Branch]:
    """Ever longer readings of what follows the projection."""
    norm = norm_after(product.output)
    flat = product.output if norm is None else norm.output
    view = only_user(flat)
    if view is None or not is_reshape_of(view, flat) or not is_same(shape_of(view)[:-2], shape_of(flat)[:-1]):
        return
    if not width_of(view):
        return
    yield (branch := _Branch(product, after_swap(Heads(view, -2)), norm, norm is None))
    if norm is None and (norm := norm_after(branch.output.node)) is not None:
        yield (
            branch := branch._replace(output=after_swap(branch.output._replace(node=norm.output)), norm=norm)
        )
    for rope in ropes_after(*branch.output):
        yield branch._replace(output=branch.output._replace(node=rope.output), rope=rope)


def _are_alike(q: _Branch, k: _Branch) -> bool:
    """The kernel treats q and k in the same way, but for their gains."""
    if (q.norm is None) != (k.norm is None) or (q.rope is None) != (k.rope is None):
        return False
    if q.norm and k.norm:
        settings = [
            (norm.eps, norm.offset, each.norms_each_head) for each, norm in ((q, q.norm), (k, k.norm))
        ]
        if settings[0] != settings[1] or q.norm.gain is None or k.norm.gain is None:
            return False
    if q.rope and k.rope:
        has_same_tables = is_same_table(q.rope.cos, k.rope.cos) and is_same_table(q.rope.sin, k.rope.sin)
        return has_same_tables and q.rope[3:] == k.rope[3:] and q.output.axis == k.output.axis
    return True


def _fuse(branches: tuple[_Branch, _Branch, _Branch], norm: Norm | None, options: Options) -> bool:
    q, k, _ = branches
    norms = [each for each in (norm, q.norm, k.norm) if each is not None]
    x, dtype = q.product.x if norm is None else norm.x, dtype_of(q.product.node)
    if len({(each.eps, each.offset) for each in norms}) > 1 or any(each.gain is None for each in norms):
        return False
    outputs, layouts = (
        [each.output.node for each in branches],
        tuple(layout_of(each.output) for each in branches),
    )
    if (
        not (norms or q.rope)
        or dtype_of(x) not in (dtype, torch.float32)
        or None in layouts
        or not all(each.users for each in outputs)
    ):
        return False
    rope: Any = q.rope and (
        table_of(q.rope.cos, q.output.axis),
        table_of(q.rope.sin, q.output.axis),
        *q.rope[3:],
    )
    keeps_gradients = value_of(x).requires_grad and value_of(q.product.node).requires_grad
    results = replace(
        outputs,
        [each.node for each in norms] + [each.product.node for each in branches],
        calls.before_attention,
        x,
        described([each.product for each in branches]),
        tuple(each and each.gain for each in (norm, q.norm, k.norm)),
        (norms[0].eps, norms[0].offset) if norms else (1.0, 0.0),
        q.norms_each_head,
        rope,
        width_of(outputs[0]),
        layouts,
        options.precision,
        extra_result=x,
    )
    if results is None:
        return False
    for each in results[:3]:
        allow_other_strides(each)
    if not keeps_gradients:
        return True
    # The backward pass then adds the gradient of the residual connection inside a GEMM.
    for user in [each for each in x.users if each > results[3] and name_of(each) == "add"]:
        user.replace_input_with(x, results[3])
    return True


def fuse_before_attention(node: Node, options: Options) -> bool:
    """`node` is the first of the three projections. Takes in as much as the kernel can."""
    first = product_from(node)
    siblings = [] if first is None else [product_from(each) for each in siblings_of(first) if each >= node]
    readings = [list(_stages(part)) for each in siblings if each is not None for part in parts_of(each)]
    readings = [each for each in readings if each][:3]
    if first is None or len(readings) != 3 or len({width_of(each[0].output.node) for each in readings}) != 1:
        return False
    # v is the last of those without RoPE. Any norm of its own stays in the graph.
    plain = min(reversed(readings), key=lambda each: (each[-1].rope is not None, each[-1].norm is not None))
    of_q, of_k = (each for each in readings if each is not plain)
    pairs = [(q, k) for q in reversed(of_q) for k in reversed(of_k) if _are_alike(q, k)]
    norm = norm_at(first.x)
    return plain[0].norm is None and any(
        _fuse((q, k, plain[0]), each, options)
        for q, k in pairs
        for each in ([norm, None] if norm else [None])
    )
