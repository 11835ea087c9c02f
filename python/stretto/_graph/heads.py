"""A projection's result as heads: how they are laid out, and how a table of RoPE fits them."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from stretto._graph.nodes import (
    cast_input,
    changes_mode,
    dtype_of,
    name_of,
    only_user,
    operands_of,
    shape_of,
    value_of,
)
from stretto._graph.strides import KEEP_STRIDES, escapes


class Heads(NamedTuple):
    node: Node
    axis: int  # That of the heads: -2, or -3 once they are swapped with the tokens.


def after_swap(heads: Heads) -> Heads:
    user, rank = only_user(heads.node), len(shape_of(heads.node))
    found = operands_of(user, "transpose", 3)
    is_swap = found is not None and {each % rank - rank for each in found[1:] if type(each) is int} == {
        -3,
        -2,
    }
    return Heads(user, -5 - heads.axis) if user and is_swap else heads


def _only_feeds_attention(node: Node) -> bool:
    """Whether autocast will round it to 16 bits before anything else can see its dtype."""

    def rounds(user: Node) -> bool:
        name = name_of(user)
        if name in (*KEEP_STRIDES, "expand", "contiguous"):
            return dtype_of(user) != torch.float32 if cast_input(user) else _only_feeds_attention(user)
        is_outside = name is None and user.op == "call_function"
        return is_outside or name in ("scaled_dot_product_attention", "matmul")

    return all(map(rounds, node.users)) and not any(map(changes_mode, node.graph.nodes))


def layout_of(heads: Heads) -> tuple[Any, ...] | None:
    """As `calls.laid_out` takes it, or None if strides that it cannot give are needed."""
    value, is_swapped = value_of(heads.node), heads.axis == -3
    dense = {"before": value.transpose(-3, -2) if is_swapped else value, "after": value}
    choices: list[Any] = (
        [when for when, each in dense.items() if each.is_contiguous()] if escapes(heads.node) else [None]
    )
    return (is_swapped, choices[0], value.dtype, _only_feeds_attention(heads.node)) if choices else None


def table_of(table: Node, head_axis: int) -> tuple[Node, int | None]:
    """A table, and the axis that it has for the heads, if it has one."""
    rank, found = len(shape_of(table)), operands_of(table, "unsqueeze")
    if found is not None and found[1] in (head_axis, rank + head_axis):
        return found[0], None
    return table, head_axis if rank >= -head_axis else None
