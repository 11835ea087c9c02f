"""The pass over a graph. Whatever no rule knows stays in the graph, and still runs."""

from collections.abc import Callable, Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from stretto._graph.after_attention import fuse_after_attention
from stretto._graph.attention import fuse_attention
from stretto._graph.before_attention import fuse_before_attention
from stretto._graph.dense_experts import fuse_dense_experts
from stretto._graph.dequantizing import (
    dequantize_first,
    dequantize_last,
    has_own_kernels,
    is_quantized_product,
)
from stretto._graph.epilogues import fuse_epilogue
from stretto._graph.exact import take_activation, take_product
from stretto._graph.gated_heads import divide_gated_heads
from stretto._graph.gated_norms import fuse_gated_norm
from stretto._graph.latent_heads import fuse_latent_heads
from stretto._graph.loss import fuse_loss
from stretto._graph.nodes import dtype_of, is_floating, is_residual_sum, name_of, value_of
from stretto._graph.norms import fuse_norm
from stretto._graph.options import Options
from stretto._graph.products import plain_product, product_from
from stretto._graph.rotated_tail import fuse_rotated_tail
from stretto._graph.simplify import simplify
from stretto._graph.stacked_heads import cut_stacked_heads

OptionsOf = Callable[[Node], Options | None]  # None for a node that is to stay as it is.
_MULTIPLICATIONS = {"linear", "addmm", "matmul", "mm", "bmm", "einsum", "scaled_dot_product_attention"}
_CHOICES = {"topk", "argmax", "sort", "argsort"}


def _routers(graph: Graph) -> set[Node]:
    """The products whose results choose among experts. Any other rounding could change that choice."""
    found, seen = set[Node](), set[Node]()
    pending = [each for each in graph.nodes if name_of(each) in _CHOICES and not is_floating(each)]
    while pending:
        node = pending.pop()
        if name_of(node) in _MULTIPLICATIONS:
            found.add(node)
        elif node not in seen and name_of(node) is not None and not is_residual_sum(node):
            seen.add(node)
            pending += node.all_input_nodes
    return found


def _adapters(graph: Graph) -> dict[Node, torch.dtype]:
    """The products of the adapters, each with the dtype of its base product."""
    products = filter(None, map(product_from, graph.nodes))
    return {node: dtype_of(each.node) for each in products if each.adapter for node in each.adapter.products}


def _joins_a_residual(node: Node) -> bool:
    return any(
        is_residual_sum(user) or (name_of(user) in ("mul", "dropout") and _joins_a_residual(user))
        for user in node.users
    )


def _chosen(graph: Graph, options_of: OptionsOf) -> Iterator[tuple[Node, Options]]:
    """Skips the nodes that are erased while it runs."""
    for node in list(graph.nodes):
        if not node._erased and is_floating(node) and (options := options_of(node)) is not None:
            is_slower = value_of(node).is_cuda and dtype_of(node) == torch.float32 and plain_product(node)
            if not (options.is_for_inductor and is_slower):
                yield node, options


def _fuse_graph(graph: Graph, options_of: OptionsOf) -> None:
    simplify(graph)
    if has_own_kernels(graph):
        # The other products are adapters and routers, which stay as they are.
        for node, _ in _chosen(graph, options_of):
            fuse_norm(node)
        return
    dequantize_first(graph)
    # Three rules copy a weight for the backward pass to keep, which would undo the gain of quantizing it.
    quantized = {*filter(is_quantized_product, graph.nodes)}
    for node, _ in _chosen(graph, options_of):
        if node not in quantized:
            divide_gated_heads(node)
    for node, _ in _chosen(graph, options_of):
        cut_stacked_heads(node)
    for node, options in _chosen(graph, options_of):
        if not (options.is_for_inductor or options.precision or options.is_exact or node in quantized):
            fuse_latent_heads(node)
    adapters = _adapters(graph)
    stock = _routers(graph) | {*adapters}
    for last in [each for each in graph.nodes if plain_product(each) and each not in stock][-1:]:
        own = options_of(last)
        if own and own.precision and own.has_head and not _joins_a_residual(last):
            stock.add(last)
    for node, _ in _chosen(graph, options_of):
        fuse_loss(node)
    for rule in (fuse_dense_experts, fuse_before_attention, fuse_rotated_tail, fuse_after_attention):
        for node, options in _chosen(graph, options_of):
            if node not in stock and not (rule is fuse_rotated_tail and node in quantized):
                rule(node, options)
    for node, options in _chosen(graph, options_of):
        if not options.is_for_inductor:
            fuse_gated_norm(node)
    for node, options in _chosen(graph, options_of):
        if node not in stock:
            fuse_epilogue(node, stock, options)
    for node, options in _chosen(graph, options_of):
        if not options.is_for_inductor:
            fuse_norm(node)
        elif options.takes_attention:
            fuse_attention(node)
    for node, options in _chosen(graph, options_of):
        if options.is_exact:
            take_product(node, adapters.get(node))
            take_activation(node)
    dequantize_last(graph)


def _checkpointed(module: GraphModule) -> list[GraphModule]:
    """Other graphs inside a graph, such as a `score_mod`, must stay as they are."""
    calls = [
        each
        for each in module.graph.nodes
        if getattr(each.target, "__name__", "") == "tag_activation_checkpoint"
    ]
    return [getattr(module, each.args[0].target) for each in calls]


def fuse(module: GraphModule, options_of: OptionsOf) -> None:
    """Changes a graph from Dynamo in place."""
    for inner in _checkpointed(module):
        fuse(inner, options_of)
    _fuse_graph(module.graph, options_of)
    module.graph.lint()  # type: ignore[no-untyped-call]
    module.recompile()
