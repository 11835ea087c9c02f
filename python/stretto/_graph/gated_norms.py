"""Finds the gated RMS norm that follows a recurrence, with its gate after the norm or before it."""

from typing import Any, NamedTuple

from torch.fx import Node

from stretto._graph import calls
from stretto._graph.nodes import (
    CASTS,
    RESHAPES,
    after_casts,
    before_casts,
    before_widening,
    dtype_of,
    either_order,
    is_floating,
    is_in_place,
    is_reshape_of,
    is_same,
    name_of,
    only_user,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.norms import Norm, norm_from, with_gain
from stretto._graph.rewrite import replace


class _Gate(NamedTuple):
    """`product` is `x * activation(z)`."""

    product: Node
    x: Node
    activation: Node
    z: Node


def _gates_of(product: Any) -> list[_Gate]:
    found = []
    for x, gate in either_order(product, "mul"):
        activation = before_casts(gate)
        if name_of(activation) in ("silu", "sigmoid") and activation.args and not is_in_place(activation):
            z = before_widening(activation.args[0])
            if is_floating(x) and is_floating(z) and is_same(shape_of(x), shape_of(z)):
                found.append(_Gate(product, x, activation, z))
    return found


def _is_from_outside(node: Node) -> bool:
    """Whether it is an input or the result of a recurrence. After a product, a gate is an epilogue."""
    if name_of(node) == "cat":
        return all(map(_is_from_outside, node.all_input_nodes))
    if name_of(node) in {"getitem", "contiguous", *CASTS, *RESHAPES}:
        return _is_from_outside(node.all_input_nodes[0])
    return name_of(node) is None


def _over_whole_rows(norm: Norm) -> Norm | None:
    """For a norm of groups, into which rows were reshaped: those rows, with the gain that follows."""
    groups, joined = norm.x, only_user(norm.output)
    if norm.gain is not None or not groups.args or joined is None:
        return None
    rows: Any = groups.args[0]
    if not (is_reshape_of(groups, rows) and is_reshape_of(joined, norm.output)):
        return None
    if not (
        is_same(shape_of(groups)[:-2], shape_of(rows)[:-1]) and is_same(shape_of(joined), shape_of(rows))
    ):
        return None
    unit = after_casts(joined)
    for own, gain in either_order(only_user(unit), "mul"):
        if own is unit and (gained := with_gain(norm._replace(x=before_widening(rows)), gain)) is not None:
            return gained._replace(output=after_casts(next(iter(unit.users))))
    return None


def _replace(norm: Norm, gate: _Gate, x: Node, output: Node, group_size: int | None) -> bool:
    if norm.gain is None or norm.offset != 0 or not value_of(output).is_contiguous():
        return False
    options = norm.eps, group_size, x is norm.x, name_of(gate.activation)
    costly = [norm.node, gate.activation, gate.product]
    arguments = x, gate.z, norm.gain, options, dtype_of(output)
    return replace([output], costly, calls.gated_norm, *arguments) is not None


def fuse_gated_norm(node: Node) -> bool:
    """For the node at which a norm scales its input."""
    if (norm := norm_from(node)) is None:
        return False
    for gate in _gates_of(only_user(norm.output)):
        if gate.x is norm.output and _replace(norm, gate, norm.x, after_casts(gate.product), None):
            return True
    whole = _over_whole_rows(norm) or norm
    group_size = None if whole is norm else width_of(norm.x)
    return any(
        _is_from_outside(gate.x) and _replace(whole, gate, before_widening(gate.x), whole.output, group_size)
        for gate in _gates_of(whole.x)
    )
