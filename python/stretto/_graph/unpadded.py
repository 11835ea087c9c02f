"""Makes a copy of a fused graph that runs on the tokens of a padded batch, and on none of its padding."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node, map_arg

from stretto._graph import calls, epilogues, exact
from stretto._graph.latent_heads import keys_and_values
from stretto._graph.nodes import is_floating, is_same, shape_of
from stretto._graph.rewrite import nodes_in
from stretto._graph.rotated_tail import product_with_rotated_tail
from stretto._graph.token_axes import (
    Axes,
    Layout,
    MixesTokensError,
    Visit,
    Walk,
    layout_at,
    require,
    rule_for,
)

HEADS_FIRST, TOKENS_FIRST = (-4, -2), (-4, -3)
_STREAM = (-3, -2)
# The arguments of Stretto's calls that have a row for each token, or that broadcast to those rows.
_BY_ROW = ("x", "z", "attended", "residual", "ids", "scores", "operands")


class Unpadded(NamedTuple):
    forward: Callable[..., Any]  # It takes a `_patching.padding.Tokens`, and then the graph's inputs.
    stream: int  # Which input is the residual stream, of shape [batch, length, width].
    results: list[Axes | None]
    conditions: list[Callable[[Any], bool]]  # As in `Walk`.


def _rows_of(visit: Visit, *others: str) -> Axes:
    """`others` are further arguments that may have tokens, and that the caller fits."""
    given = visit.by_name()
    by_row = [name for name in _BY_ROW if name in given]
    axes = visit.axes_of(given[by_row[0]])
    require(max(axes) < -1)
    require(not visit.has_tokens([each for name, each in given.items() if name not in (*by_row, *others)]))
    for name in by_row:
        given[name] = map_arg(given[name], lambda each: visit.fitted(each, axes))
    return axes


@rule_for(exact.product, exact.sigmoid, exact.silu)
def _row_by_row(visit: Visit) -> Layout:
    return _rows_of(visit)


@rule_for(
    *(calls.after_attention, calls.norm, calls.gated_norm, calls.experts),
    *(epilogues.product_with_epilogue, epilogues.mlp),
)
def _row_by_row_in_a_tuple(visit: Visit) -> Layout:
    return [_rows_of(visit)]


@rule_for(calls.before_attention, product_with_rotated_tail)
def _into_heads(visit: Visit) -> Layout:
    require(_rows_of(visit, "rope") == _STREAM)
    given, axes = visit.kwargs, {None: _STREAM, -3: HEADS_FIRST, -2: TOKENS_FIRST}
    if (rope := given["rope"]) is not None:
        tables = [(visit.fitted(table, axes[head_axis]), head_axis) for table, head_axis in rope[:2]]
        given["rope"] = (*tables, *rope[2:])
    layouts = given["layouts"] if "layouts" in given else [given["layout"]]
    return [*(HEADS_FIRST if swaps else TOKENS_FIRST for swaps, *_ in layouts), _STREAM]


@rule_for(keys_and_values)
def _from_a_latent(visit: Visit) -> Layout:
    latent, weight, shared, _ = visit.args
    require(visit.axes_of(shared) == HEADS_FIRST and not visit.has_tokens(weight))
    require(max(visit.axes_of(latent)) == -2 and min(visit.axes_of(latent)) == -len(shape_of(latent)))
    return [HEADS_FIRST, HEADS_FIRST]


def _stream_of(graph: Graph) -> Node:
    """The first input that has the shape of a result."""
    results = [each for each in nodes_in(graph.output_node().args) if is_floating(each)]
    for node in graph.find_nodes(op="placeholder"):
        is_alike = is_floating(node) and any(is_same(shape_of(node), shape_of(each)) for each in results)
        if is_alike and len(shape_of(node)) == 3:
            return node  # type: ignore[no-any-return]
    raise MixesTokensError


class _Copier:
    def __init__(self, source: Graph) -> None:
        self.graph, self.stream = Graph(), _stream_of(source)
        self.layouts: dict[Node, Any] = {self.stream: _STREAM}
        tokens = self.graph.placeholder("stretto_tokens")
        self.walk = Walk(shape_of(self.stream)[:2], self.layouts, tokens, self._on_tokens)
        inputs = source.find_nodes(op="placeholder")
        self._copies = {each: self.graph.placeholder(each.name) for each in inputs}
        self._padded_stream = self._copies[self.stream]
        self._copies[self.stream] = self._on_tokens("unpad", self.stream, _STREAM)

    def _copied(self, values: Any) -> Any:
        """A rule's arguments have nodes of both graphs."""
        return map_arg(values, lambda each: each if each.graph is self.graph else self._copies[each])

    def _on_tokens(self, method: str, *args: Any) -> Node:
        return self.graph.call_method(method, (self.walk.tokens, *self._copied(args)))

    def copy(self, node: Node) -> None:
        visit = Visit(node, self.walk)
        if visit.has_tokens(node.all_input_nodes) and (layout := layout_at(visit)) is not None:
            self.layouts[node] = layout
        args, kwargs = self._copied((tuple(visit.args), visit.kwargs))
        self._copies[node] = self.graph.create_node(visit.op, visit.target, args, kwargs, node.name)

    def result(self, node: Any) -> Any:
        """Where it can, the padding keeps the values that it came with."""
        if node not in self.layouts:
            return self._copied(node)
        require(is_floating(node) and len(self.layouts[node]) == 2)
        is_stream = self.layouts[node] == _STREAM and is_same(shape_of(node), shape_of(self.stream))
        return self._on_tokens("result", node, self.layouts[node], self._padded_stream if is_stream else None)


def without_padding(module: GraphModule) -> Unpadded | None:
    """None unless the graph is known to treat each token alone, outside attention."""
    source = module.graph
    results: Any = source.output_node().args[0]
    try:
        require(isinstance(results, tuple | list))
        copier = _Copier(source)
        for node in source.nodes:
            if node.op not in ("placeholder", "output"):
                copier.copy(node)
        copier.graph.output(tuple(map(copier.result, results)))
    except MixesTokensError:
        return None
    return Unpadded(
        GraphModule(module, copier.graph).forward,
        source.find_nodes(op="placeholder").index(copier.stream),
        [copier.layouts.get(each) for each in results],
        copier.walk.conditions,
    )
