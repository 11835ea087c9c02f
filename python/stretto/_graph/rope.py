"""Recognises RoPE by its effect on each column, as it is written with slices, joins or complex numbers.

Each value between a head and its rotation is followed symbolically. An element is a sum of terms, and a term
is a column of the head, perhaps times a column of a table.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from stretto._graph.nodes import (
    CASTS,
    RESHAPES,
    cast_input,
    dtype_of,
    either_order,
    is_floating,
    is_reshape_of,
    is_same,
    is_tensor,
    name_of,
    operands_of,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.rewrite import nodes_in

_CUTS_AND_JOINS = {"getitem", "chunk", "split", "unbind", "cat", "stack"}
_TABLE_OPERATIONS = {"unsqueeze", "repeat_interleave", "complex", *_CUTS_AND_JOINS, *CASTS}


class Rope(NamedTuple):
    output: Node
    cos: Node
    sin: Node
    is_interleaved: bool
    has_entry_per_pair: bool  # Otherwise the tables have one for each rotated column.


class TailRope(NamedTuple):
    rope: Rope
    size: int
    separates_pairs: bool  # If so, the tail's even columns move before its odd ones, and `rope` follows that.


class _Term(NamedTuple):
    column: int
    sign: int = 1
    table: Node | None = None
    entry: int = 0
    is_imaginary: bool = False  # Which part of the entry it takes, if the table is complex.


class _Follower:
    """A value is a tensor of positions in `sums`. It has size one along the axes of tokens and heads."""

    def __init__(self, head: Node, head_axis: int) -> None:
        self._lead, self._head_axis = shape_of(head)[:-1], head_axis
        self.sums: list[tuple[_Term, ...]] = []
        self.values: dict[Node, Any] = {}
        self._complex: dict[Node, Tensor] = {}  # These have a last axis for the real and imaginary parts.
        self.values[head] = self._new([(_Term(column),) for column in range(width_of(head) or 0)], head)

    def _own_shape(self, node: Node) -> list[int]:
        return [1] * len(self._lead) + [int(each) for each in shape_of(node)[len(self._lead) :]]

    def _new(self, sums: list[tuple[_Term, ...]], node: Node) -> Tensor:
        self.sums += sums
        return torch.arange(len(self.sums) - len(sums), len(self.sums), device="cpu").view(
            self._own_shape(node)
        )

    def sums_of(self, node: Node) -> list[tuple[_Term, ...]]:
        return [self.sums[each] for each in self.values[node].flatten().tolist()]

    def _is_table(self, table: Any, node: Node) -> bool:
        if not is_tensor(table) or table in self.values or table in self._complex:
            return False
        is_alike = is_floating(table) if is_floating(node) else dtype_of(table) == torch.complex64
        if not is_alike or value_of(table).requires_grad or value_of(table).is_conj():
            return False
        shape = shape_of(table)
        is_shared = len(shape) < -self._head_axis or is_same(shape[self._head_axis], 1)
        return is_shared and len(shape_of(node)) == len(self._lead) + 1 and width_of(table) == width_of(node)

    def _arithmetic(self, node: Node) -> list[tuple[_Term, ...]] | None:
        def negated(source: Node) -> list[tuple[_Term, ...]]:
            return [tuple(term._replace(sign=-term.sign) for term in each) for each in self.sums_of(source)]

        if found := operands_of(node, "neg", 1):
            return negated(found[0])
        found = operands_of(node, "add") or operands_of(node, "sub")
        if found and all(each in self.values and is_same(shape_of(each), shape_of(node)) for each in found):
            second = negated(found[1]) if name_of(node) == "sub" else self.sums_of(found[1])
            return [left + right for left, right in zip(self.sums_of(found[0]), second, strict=True)]
        for own, table in either_order(node, "mul"):
            if own in self.values and self._is_table(table, node) and is_same(shape_of(own), shape_of(node)):
                sums = list(enumerate(self.sums_of(own)))
                if all(term.table is None for _, each in sums for term in each):
                    return [tuple(term._replace(table=table, entry=at) for term in each) for at, each in sums]
        return None

    def _complex_product(self, node: Node) -> Tensor | None:
        for own, table in either_order(node, "mul"):
            if (
                own in self._complex
                and self._is_table(table, node)
                and is_same(shape_of(own), shape_of(node))
            ):
                pairs, start = self._complex[own].reshape(-1, 2).tolist(), len(self.sums)
                if any(term.table is not None for pair in pairs for at in pair for term in self.sums[at]):
                    return None
                for entry, (real, imaginary) in enumerate(pairs):
                    for straight, crossed, sign in ((real, imaginary, -1), (imaginary, real, 1)):
                        with_cos = [each._replace(table=table, entry=entry) for each in self.sums[straight]]
                        with_sin = [
                            _Term(each.column, each.sign * sign, table, entry, True)
                            for each in self.sums[crossed]
                        ]
                        self.sums.append((*with_cos, *with_sin))
                return torch.arange(start, len(self.sums), device="cpu").view(self._complex[own].shape)
        return None

    def _follow_complex(self, node: Node) -> bool:
        found = operands_of(node, "view_as_complex", 1)
        value = self.values.get(found[0]) if found else self._complex_product(node)
        if value is not None:
            self._complex[node] = value
        return value is not None

    def _keeps_tokens_and_heads(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return all(map(self._keeps_tokens_and_heads, value))
        count = len(self._lead)
        return (
            isinstance(value, Tensor)
            and value.dim() > count
            and is_same(tuple(value.shape[:count]), self._lead)
        )

    def _moved(self, node: Node) -> Any:
        """Runs an operation that only moves elements, on their positions."""
        index = node.args[1] if name_of(node) == "getitem" else ()
        has_list = isinstance(index, list) or (
            isinstance(index, tuple) and any(isinstance(each, list) for each in index)
        )
        if has_list or not all(each in self.values for each in node.all_input_nodes):
            return None
        args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
        target: Any = node.target
        return (
            getattr(args[0], target)(*args[1:], **kwargs)
            if node.op == "call_method"
            else target(*args, **kwargs)
        )

    def follow(self, node: Node) -> bool:
        name = name_of(node)
        source: Any = node.args[0] if node.args else None
        if not self._keeps_tokens_and_heads(value_of(node)):
            return False
        if is_tensor(node) and dtype_of(node).is_complex:
            return self._follow_complex(node)
        if name == "view_as_real":
            value = self._complex.get(source)
        elif name in _CUTS_AND_JOINS:
            value = self._moved(node)
        elif name in RESHAPES and source in self.values and is_reshape_of(node, source):
            value = self.values[source].reshape(self._own_shape(node))
        elif cast_input(node) or name == "contiguous":
            value = self.values.get(source)
        else:
            sums = self._arithmetic(node)
            value = None if sums is None else self._new(sums, node)
        if value is not None:
            self.values[node] = value
        return value is not None


def _as_rope(output: Node, sums: list[tuple[_Term, ...]]) -> Rope | None:
    rotated = sum(len(each) == 2 for each in sums)
    if rotated == 0 or rotated % 2 or len(sums[0]) != 2:
        return None
    (_, _, cos, *_), (partner, _, sin, *_) = sorted(sums[0], key=lambda term: term.column)
    half = rotated // 2
    if cos is None or sin is None or width_of(cos) != width_of(sin) or width_of(cos) not in (half, rotated):
        return None
    is_interleaved, is_per_pair = partner != half, width_of(cos) == half
    for column, found in enumerate(sums):
        other, pair = (
            (column ^ 1, column // 2) if is_interleaved else ((column + half) % rotated, column % half)
        )
        entry, sign = pair if is_per_pair else column, int(math.copysign(1, column - other))
        wanted = {_Term(column, 1, cos, entry), _Term(other, sign, sin, entry, dtype_of(sin).is_complex)}
        if len(found) != len({*found}) or {*found} != (wanted if column < rotated else {_Term(column)}):
            return None
    return Rope(output, cos, sin, is_interleaved, is_per_pair)


def _heads_after(head: Node, head_axis: int) -> Iterator[tuple[Node, list[tuple[_Term, ...]]]]:
    """Each node of the shape of `head` that can be followed from it, and what its columns hold."""
    follower, pending = _Follower(head, head_axis), set(head.users)
    while pending:
        pending.remove(node := min(pending))
        if follower.follow(node):
            pending |= {*node.users}
            if is_floating(node) and is_same(shape_of(node), shape_of(head)):
                yield node, follower.sums_of(node)


def ropes_after(head: Node, head_axis: int) -> Iterator[Rope]:
    """Each node that is the rotation of `head`, of [..., head size]. `head_axis` counts from the end."""
    return filter(None, itertools.starmap(_as_rope, _heads_after(head, head_axis)))


def tail_ropes_after(head: Node, head_axis: int) -> Iterator[TailRope]:
    """As `ropes_after`, where only the last columns are rotated."""
    for node, sums in _heads_after(head, head_axis):
        size = sum(len(each) == 2 for each in sums)
        start = len(sums) - size
        if not (start and size) or sums[:start] != [(_Term(column),) for column in range(start)]:
            continue
        for separates_pairs in (False, True):
            columns = range(start, len(sums))
            order = [*columns[::2], *columns[1::2]] if separates_pairs else columns
            places = {column: place for place, column in enumerate(order)}
            tail = [
                tuple(term._replace(column=places.get(term.column, -1)) for term in each)
                for each in sums[start:]
            ]
            if (rope := _as_rope(node, tail)) is not None:
                yield TailRope(rope, size, separates_pairs)


def is_same_table(first: Node, second: Node) -> bool:
    """Code that rotates q and k in separate calls prepares the tables twice."""
    if first is second or name_of(first) not in _TABLE_OPERATIONS or name_of(first) != name_of(second):
        return first is second
    arguments = [(each.args, each.kwargs) for each in (first, second)]
    constants = [map_arg(each, lambda _: None) for each in arguments]
    return constants[0] == constants[1] and all(map(is_same_table, *map(nodes_in, arguments)))
