"""Divides a projection whose heads each hold a query and a gate, so that the other rules see two."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stretto._graph.calls import in_graph
from stretto._graph.nodes import is_reshape_of, is_same, only_user, shape_of, value_of, width_of
from stretto._graph.products import parts_along_columns, plain_product
from stretto._graph.rewrite import is_ever_written


@in_graph
def _by_part(rows: Tensor, head_size: int) -> tuple[Tensor, ...]:
    """Copies the rows for the first half of each head, and those for the second."""
    return tuple(rows.unflatten(0, (-1, 2, head_size)).transpose(0, 1).flatten(1, 2).unbind())


def divide_gated_heads(node: Node) -> None:
    product, view = plain_product(node), only_user(node)
    if product is None or product.is_transposed or product.output is not node or view is None:
        return
    if not is_reshape_of(view, node) or not is_same(shape_of(view)[:-2], shape_of(node)[:-1]):
        return
    parts, graph = parts_along_columns(view) or [], node.graph
    if len(parts) != 2 or not (size := width_of(parts[0])) or width_of(parts[1]) != size:
        return
    # The new parts have other strides, which only a reshape hides.
    outputs = [user for each in parts if (user := only_user(each)) is not None and is_reshape_of(user, each)]
    flat = (*shape_of(node)[:-1], (width_of(node) or 0) // 2)
    has_known_shapes = all(
        is_same(shape_of(each), flat) or is_same(shape_of(each), shape_of(parts[0])) for each in outputs
    )
    if len(outputs) != 2 or not has_known_shapes or is_ever_written([node, *outputs]):
        return

    def added(like: Node, shape: Any, target: Any, *args: Any) -> Node:
        new = graph.call_function(target, args)
        value = None if shape is None else value_of(like).new_empty(shape)
        new.meta = {**node.meta, "example_value": value}
        return new

    def halves(whole: Node | None) -> list[Node | None]:
        if whole is None:
            return [None, None]
        both = added(whole, None, _by_part, whole, size)
        return [
            added(whole, (flat[-1], *shape_of(whole)[1:]), operator.getitem, both, index) for index in (0, 1)
        ]

    with graph.inserting_before(node):
        for output, weight, bias in zip(outputs, halves(product.weight), halves(product.bias), strict=True):
            new = added(node, flat, F.linear, product.x, weight, bias)
            if not is_same(shape_of(output), flat):
                new = added(node, shape_of(output), torch.unflatten, new, -1, (-1, size))
            output.replace_all_uses_with(new)
    for each in dict.fromkeys([*outputs, *parts, *view.users, view, node]):
        graph.erase_node(each)
