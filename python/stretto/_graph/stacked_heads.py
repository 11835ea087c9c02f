"""Turns a merged projection that is viewed as [..., parts, heads, size] and unbound into a cut one."""

import operator
from typing import Any

import torch
from torch.fx import Node

from stretto._graph.nodes import (
    arguments_of,
    is_reshape_of,
    is_same,
    name_of,
    only_user,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.products import product_from


def cut_stacked_heads(node: Node) -> None:
    """Both spellings give the same views, but only the second shows the other rules several products."""
    if (product := product_from(node)) is None or (view := only_user(whole := product.output)) is None:
        return
    unbind, graph = only_user(view), node.graph
    if unbind is None or name_of(unbind) != "unbind" or not is_reshape_of(view, whole):
        return
    found, lead = arguments_of(unbind, "input", dim=0), shape_of(whole)[:-1]
    if found is None or found[1] not in (-3, len(lead)) or not is_same(shape_of(view)[:-3], lead):
        return
    parts, size = list(unbind.users), width_of(view)
    if not size or not all(name_of(each) == "getitem" and type(each.args[1]) is int for each in parts):
        return

    def added(value: Any, target: Any, *args: Any) -> Node:
        new = graph.call_function(target, args)
        new.meta = {**unbind.meta, "example_value": value}
        return new

    with graph.inserting_before(unbind):
        flat = tuple(each.flatten(-2) for each in value_of(unbind))
        cut = added(flat, torch.chunk, whole, len(flat), -1)
        for part in parts:
            index: Any = part.args[1]
            columns = added(flat[index], operator.getitem, cut, index)
            part.replace_all_uses_with(added(value_of(part), torch.unflatten, columns, -1, (-1, size)))
    for each in [*parts, unbind, view]:
        graph.erase_node(each)
