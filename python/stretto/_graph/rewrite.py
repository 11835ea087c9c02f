"""Replaces a part of a graph by one call, if nothing else in the graph can tell the difference.

Dynamo's graphs are not functional. So no work moves across a change of a tensor or of a mode, and only
the nodes that were replaced are erased.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from stretto._graph.nodes import (
    CASTS,
    dtype_of,
    has_effects,
    is_floating,
    is_tensor,
    name_of,
    value_of,
    written_by,
)

_MAY_COME_EARLIER = {
    "add",
    "mul",
    "exp",
    "getitem",
    "unsqueeze",
    "cat",
    "repeat_interleave",
    "complex",
    *CASTS,
}


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def _between(inputs: Iterable[Node], outputs: Sequence[Node]) -> set[Node]:
    """The outputs, and the tensors that they are computed from, as far back as the inputs."""
    ends, found, pending = set(inputs), set[Node](), list(outputs)
    while pending:
        node = pending.pop()
        is_size = isinstance(value_of(node), int | torch.SymInt | torch.Size)
        if not (node in found or node in ends or node.op in ("placeholder", "get_attr") or is_size):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_used_outside(costly: Iterable[Node], inside: set[Node], outputs: Sequence[Node]) -> bool:
    seen, pending = set(outputs), list(costly)
    while pending:
        node = pending.pop()
        if node not in inside:
            return True
        if node not in seen:
            seen.add(node)
            pending += node.users
    return False


def _rounds_on_purpose(inside: set[Node], others: Iterable[Node]) -> bool:
    """Fusion drops the roundings to the model's own dtypes, but must keep a cast to any other."""
    usual = {torch.float32} | {dtype_of(each) for each in others if is_floating(each)}
    return any(is_floating(each) and dtype_of(each) not in usual for each in inside)


def is_ever_written(nodes: Sequence[Node]) -> bool:
    """Stretto's operations save other tensors for the backward pass than PyTorch's do."""
    writes = [tensor for each in nodes[0].graph.nodes for tensor in written_by(each)]
    written = {StorageWeakRef(each.untyped_storage()) for each in writes}
    return any(
        is_tensor(each) and StorageWeakRef(value_of(each).untyped_storage()) in written for each in nodes
    )


def _at_or_after(place: Node, nodes: Iterable[Node]) -> set[Node]:
    """Those of the nodes, and of what they are computed from, that come too late for a call at `place`."""
    return {
        found
        for each in nodes
        if each >= place
        for found in (each, *_at_or_after(place, each.all_input_nodes))
    }


def _place(inside: set[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Node | None:
    """The node before which the call can go. It moves a late gain or table up there."""
    last = max(outputs)
    place = min([last.next, *(user for each in outputs for user in each.users if user not in inside)])
    node = min(inside)
    while node is not last.next:
        if has_effects(node):
            return None
        node = node.next
    late = sorted(_at_or_after(place, inputs))
    if any(each in inside or name_of(each) not in _MAY_COME_EARLIER for each in late) or place in late:
        return None
    for each in late:
        place.prepend(each)
    return place


def replace(
    outputs: Sequence[Node],
    costly: Sequence[Node],
    function: Callable[..., Any],
    *args: Any,
    extra_result: Node | None = None,
) -> list[Node] | None:
    """Makes `function(*args)` compute `outputs`. Returns the nodes of its results, or None if it cannot.

    Args:
        outputs: the nodes to replace. `function` returns a tuple with a tensor for each.
        costly: nodes whose work the call repeats. It is made only if they can all go.
        extra_result: a node that stays, and whose value `function` also returns, after the others.
    """
    inputs = nodes_in(args)
    inside = _between(inputs, outputs)
    if _is_used_outside(costly, inside, outputs) or _rounds_on_purpose(inside, [*inputs, *costly, *outputs]):
        return None
    if (place := _place(inside, inputs, outputs)) is None or is_ever_written([*outputs, *inputs]):
        return None

    graph, originals = place.graph, [*outputs] if extra_result is None else [*outputs, extra_result]
    with graph.inserting_before(place):
        call = graph.call_function(function, args)
        results = [graph.call_function(operator.getitem, (call, index)) for index in range(len(originals))]
    call.meta = {**outputs[0].meta, "example_value": tuple(map(value_of, originals))}
    for original, result in zip(originals, results, strict=True):
        result.meta = dict(original.meta)
    for output, result in zip(outputs, results, strict=False):
        output.replace_all_uses_with(result)
    for node in sorted(inside, reverse=True):
        if not node.users:
            graph.erase_node(node)
    return results
