"""Keeps each dequantized weight alive only for the call that multiplies it.

A quantized projection is traced as `dequantize` and an ordinary product, so every rule applies to it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from stretto._graph.calls import Function, in_graph
from stretto._graph.nodes import cast_input, dtype_of, has_effects, only_user
from stretto._graph.products import factors_of, is_dequantized
from stretto._ops.linear.dequantized import saving_codes

_WRAPPED = "_stretto_wrapped"  # On a function that takes dequantized weights, the one that it calls.
_OWN_KERNELS = "_stretto_own_kernels"
# AOTAutograd saves a recomputed value after all if its user is in a checkpoint with a higher number.
_LAST_CHECKPOINT = 2**30


def with_own_kernels(function: Function) -> Function:
    """Marks a call that multiplies a few tokens by weights that stay quantized."""
    setattr(function, _OWN_KERNELS, True)
    return in_graph(function)


def has_own_kernels(graph: Graph) -> bool:
    return any(hasattr(each.target, _OWN_KERNELS) for each in graph.nodes)


def function_of(node: Node) -> Any:
    """The node's target, as it was before `dequantize_last` wrapped it."""
    return getattr(node.target, _WRAPPED, node.target)


def is_quantized_product(node: Node) -> bool:
    factors = factors_of(node)
    return factors is not None and is_dequantized(factors[1])


def _share_casts(graph: Graph) -> None:
    """Each quantized product casts its own input, which would hide that q, k and v have the same one."""
    casts: dict[tuple[Node, torch.dtype], Node] = {}
    for node in list(graph.nodes):
        if has_effects(node):
            casts.clear()
        elif (source := cast_input(node)) and (user := only_user(node)) and is_quantized_product(user):
            first = casts.setdefault((source, dtype_of(node)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def dequantize_first(graph: Graph) -> None:
    """A rule may then put its call anywhere, as it can with a weight that is an input of the graph."""
    for node in filter(is_dequantized, list(graph.nodes)):
        max([*graph.find_nodes(op="placeholder"), *node.all_input_nodes]).append(node)
    _share_casts(graph)


@functools.cache
def _saving_codes_in(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        with saving_codes():
            return function(*args, **kwargs)

    call.__name__ = f"{function.__name__}_saving_codes"
    vars(call).update({_WRAPPED: function, "__wrapped__": function})
    return in_graph(call)


def dequantize_last(graph: Graph) -> None:
    """Call this after all rules. Each weight is then dequantized just before its use, in both passes."""
    for node in filter(is_dequantized, list(graph.nodes)):
        # torch.compile ignores hooks on saved tensors, and decides by these marks.
        node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=_LAST_CHECKPOINT)
        if node.users:
            min(node.users).prepend(node)
    for node in graph.nodes:
        if any(map(is_dequantized, node.all_input_nodes)) and callable(node.target):
            node.target = _saving_codes_in(node.target)
