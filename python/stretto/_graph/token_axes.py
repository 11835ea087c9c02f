"""Finds the axes of each tensor that count tokens, in a graph whose work on a token ignores the other tokens.

A rule takes a node that reads tokens, and returns the axes of its result. It may change the node's arguments,
which are then those for a batch of one row without padding. A node that has no rule may mix tokens, or depend
on where they lie.
"""

import dataclasses
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from stretto._graph.dequantizing import function_of
from stretto._graph.nodes import CASTS, RESHAPES, is_in_place, is_same, is_tensor, name_of, shape_of, value_of
from stretto._graph.rewrite import nodes_in

# Those of the batch and of the sequence, or the one into which both were flattened. They count from the end.
Axes = tuple[int, ...]
# A list is for several results, and None for a result without tokens.
Layout = Axes | list[Axes | None] | None


class MixesTokensError(Exception):
    """The graph is not known to treat each token alone."""


def require(condition: Any) -> None:
    if not condition:
        raise MixesTokensError


@dataclasses.dataclass
class Walk:
    """What the visits of one graph's nodes share."""

    sizes: tuple[Any, ...]  # Of the batch and of the sequence.
    layouts: dict[Node, Any]  # Of the nodes so far that have tokens.
    tokens: Node  # The new graph's first input, which is a `_patching.padding.Tokens`.
    on_tokens: Callable[..., Node]  # Adds a node that calls one of its methods.
    # Each takes those tokens, and must hold before a call. They ask what Dynamo's guards do not see.
    conditions: list[Callable[[Any], bool]] = dataclasses.field(default_factory=list)


class Visit:
    """A node, with the target and the arguments that its copy will have."""

    def __init__(self, node: Node, walk: Walk) -> None:
        self.node, self.walk, self.op, self.target = node, walk, node.op, node.target
        self.args: Any = list(node.args)
        self.kwargs: Any = dict(node.kwargs)

    def axes_of(self, value: Any) -> Axes:
        found = self.walk.layouts.get(value) if isinstance(value, Node) else None
        require(type(found) is tuple)
        return found  # type: ignore[return-value]

    def has_tokens(self, values: Any) -> bool:
        return any(each in self.walk.layouts for each in nodes_in(values))

    def fitted(self, value: Any, axes: Axes) -> Any:
        """An operand that meets tokens on these axes. If it varies along them, its padding is dropped."""
        if self.has_tokens(value):
            require(self.axes_of(value) == axes)
            return value
        if not isinstance(value, Node) or not isinstance(value_of(value), torch.Tensor):
            return value
        shape = shape_of(value)
        is_shared = all(-axis > len(shape) or is_same(shape[axis], 1) for axis in axes)
        return value if is_shared else self.walk.on_tokens("select", value, axes)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def by_name(self) -> dict[str, Any]:
        """The arguments of one of Stretto's calls. Changes to the result become the node's."""
        self.kwargs |= zip(inspect.signature(self.target).parameters, self.args, strict=False)  # type: ignore[arg-type]
        self.args = []
        return self.kwargs

    def call_instead(self, function: Callable[..., Any], *args: Any) -> None:
        self.op, self.target, self.args, self.kwargs = "call_function", function, list(args), {}


Rule = Callable[[Visit], Layout]
RULES: dict[Any, Rule] = {}  # By the name of one of PyTorch's operations, or by one of Stretto's functions.


def rule_for(*keys: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(keys, rule))
        return rule

    return register


def _from_the_end(axis: Any, rank: int) -> int:
    require(type(axis) is int)
    return int(axis - rank if axis >= 0 else axis)


def _first(visit: Visit) -> tuple[Axes, int]:
    """The axes and the rank of the first argument."""
    return visit.axes_of(first := visit.argument(0, "input")), len(shape_of(first))


def _same_for_each_result(visit: Visit, axes: Axes) -> Layout:
    value = value_of(visit.node)
    return [axes] * len(value) if isinstance(value, tuple | list) else axes


@rule_for(
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "square", "reciprocal", "sqrt", "rsqrt", "floordiv"),
    *("iadd", "isub", "imul", "itruediv", "exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"),
    *("sigmoid", "relu", "leaky_relu", "silu", "gelu", "softplus", "logsigmoid", "mish", "elu", "dropout"),
    *("clamp", "minimum", "maximum", "where", "masked_fill", "gt", "ge", "lt", "le", "eq", "ne", "invert"),
    *("and", "or", "bool", "int", "long", "contiguous", "clone", "detach", "zeros_like", "ones_like"),
)
def elementwise(visit: Visit) -> Layout:
    axes = visit.axes_of(next(each for each in visit.node.all_input_nodes if each in visit.walk.layouts))
    require(is_tensor(visit.node))
    visit.args, visit.kwargs = map_arg((visit.args, visit.kwargs), lambda each: visit.fitted(each, axes))
    return axes


@rule_for(*CASTS)
def _cast(visit: Visit) -> Layout:
    """A second tensor gives only its dtype."""
    return visit.walk.layouts.get(visit.args[0])


@rule_for("size")
def _size(visit: Visit) -> Layout:
    """The code goes on to see the sizes of the padded batch."""
    (axes, _), axis = _first(visit), visit.argument(1, "dim")
    whole = visit.walk.on_tokens("padded_size", visit.args[0], axes)
    visit.call_instead(operator.getitem, whole, slice(None) if axis is None else axis)
    return None


@rule_for("linear", "matmul", "layer_norm", "rms_norm")
def _with_weights(visit: Visit) -> Layout:
    (axes, _), name = _first(visit), name_of(visit.node)
    require(max(axes) < -1 and not visit.has_tokens((visit.args[1:], visit.kwargs)))
    if name in ("linear", "matmul"):
        require(len(shape_of(visit.argument(1, "weight" if name == "linear" else "other"))) == 2)
    else:
        require(max(axes) < -len(visit.argument(1, "normalized_shape")))
    return axes


@rule_for("addmm")
def _addmm(visit: Visit) -> Layout:
    require(len(visit.args) == 3 and visit.axes_of(visit.args[1]) == (-2,))
    require(not visit.has_tokens(visit.args[2]))
    visit.args[0] = visit.fitted(visit.args[0], (-2,))
    return (-2,)


# The position of each one's `dim`, and its default.
_ALONG_AN_AXIS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("softmax", "log_softmax", "sum", "mean", "amax", "amin", "max", "min"), (1, None)),
    **dict.fromkeys(("argmax", "gather", "scatter", "unflatten"), (1, None)),
    **dict.fromkeys(("cat", "stack", "unbind"), (1, 0)),
    **dict.fromkeys(("chunk", "split"), (2, 0)),
    "topk": (2, -1),
    "repeat_interleave": (2, None),
}


@rule_for(*_ALONG_AN_AXIS)
def _along_an_axis(visit: Visit) -> Layout:
    """The axis must come after those of the tokens, which then keep their places from the start."""
    name, tensors = str(name_of(visit.node)).removesuffix("_"), visit.node.all_input_nodes
    tensors = [each for each in tensors if isinstance(value_of(each), torch.Tensor)]
    axes, rank = visit.axes_of(tensors[0]), len(shape_of(tensors[0]))
    require(all(visit.axes_of(each) == axes and len(shape_of(each)) == rank for each in tensors))
    position, default = _ALONG_AN_AXIS[name]
    along = visit.argument(position, "dim", default)
    along = along if isinstance(along, tuple | list) else [along]
    full = rank + (name == "stack")
    require(along and all(_from_the_end(each, full) + full > max(axes) + rank for each in along))
    value = value_of(visit.node)
    new_rank = (value[0] if isinstance(value, tuple | list) else value).dim()
    return _same_for_each_result(visit, tuple(each + rank - new_rank for each in axes))


def _moved(axes: Axes, rank: int, sources: Sequence[int | None]) -> Axes:
    """`sources` has, for each axis of the result, the argument's axis that it was, counted from the start."""
    require(all(each + rank in sources for each in axes))
    return tuple(sources.index(each + rank) - len(sources) for each in axes)


@rule_for("transpose")
def _transpose(visit: Visit) -> Layout:
    axes, rank = _first(visit)
    first, second = (_from_the_end(visit.argument(1 + each, f"dim{each}"), rank) for each in (0, 1))
    return tuple({first: second, second: first}.get(each, each) for each in axes)


@rule_for("unsqueeze", "squeeze")
def _axis_of_one(visit: Visit) -> Layout:
    (axes, rank), new_rank = _first(visit), len(shape_of(visit.node))
    axis = _from_the_end(visit.argument(1, "dim"), longer := max(rank, new_rank)) + longer
    sources: list[int | None] = list(range(rank))
    if new_rank > rank:
        sources.insert(axis, None)
    else:
        require(new_rank < rank and sources.pop(axis) is not None)
    return _moved(axes, rank, sources)


@rule_for("getitem")
def _getitem(visit: Visit) -> Layout:
    whole, index = visit.args
    if type(results := visit.walk.layouts.get(whole)) is list:
        require(type(index) is int)
        return results[index]  # type: ignore[no-any-return]
    axes, rank = _first(visit)
    index = list(index) if type(index) is tuple else [index]
    require(all(each is None or each is ... or type(each) in (int, slice) for each in index))
    at = index.index(...) if ... in index else len(index)
    index[at : at + 1] = [slice(None)] * (rank - sum(type(each) in (int, slice) for each in index))
    sources, axis = list[int | None](), 0
    for each in index:
        if type(each) is not int:
            sources.append(axis if each == slice(None) else None)
        axis += each is not None
    return _moved(axes, rank, sources)


def _sizes_without_padding(visit: Visit, axes: Axes, of_tokens: Sequence[int]) -> list[int]:
    sizes: Any = [
        each.node.maybe_as_int() if type(each) is torch.SymInt else each for each in shape_of(visit.node)
    ]
    for axis, size in zip(axes, of_tokens[-len(axes) :], strict=True):
        sizes[axis] = size
    require(None not in sizes)
    return list(sizes)


@rule_for(*(RESHAPES - {"unflatten"}))
def _reshape(visit: Visit) -> Layout:
    """An axis of tokens stays one if as many elements come before it, and its size is the same."""
    (axes, _), (batch, length) = _first(visit), visit.walk.sizes
    old, new = shape_of(visit.args[0]), shape_of(visit.node)
    require(value_of(visit.node).dtype == value_of(visit.args[0]).dtype)
    starts = [math.prod(old[:axis]) for axis in axes]
    starts = starts if len(axes) == 2 else [starts[0], starts[0] * batch]

    def find(start: Any, size: Any) -> int | None:
        places = range(-len(new), 0)
        return next((at for at in places if is_same((math.prod(new[:at]), new[at]), (start, size))), None)

    found: Any = find(starts[0], batch), find(starts[1], length)
    if None in found:
        found = (find(starts[0], batch * length),)
        require(found[0] is not None and is_same(starts[1], starts[0] * batch))
    visit.call_instead(torch.reshape, visit.args[0], _sizes_without_padding(visit, found, (1, -1)))
    return found  # type: ignore[no-any-return]


@rule_for("expand")
def _expand(visit: Visit) -> Layout:
    axes, _ = _first(visit)
    visit.call_instead(torch.Tensor.expand, visit.args[0], _sizes_without_padding(visit, axes, (-1, -1)))
    return axes


def _check_write(visit: Visit) -> None:
    """An input's tokens are a copy. And a reshape may share memory in one batch, and copy it in another."""
    visit.axes_of(target := visit.argument(0, "input"))
    graph, shared = visit.node.graph, []
    for node in graph.nodes:
        if node.op == "placeholder":
            shared.append(node)
        elif node < visit.node and name_of(node) in (*RESHAPES, "contiguous"):
            shared += [node, node.args[0]]
    storages = {StorageWeakRef(value_of(each).untyped_storage()) for each in shared if is_tensor(each)}
    require(StorageWeakRef(value_of(target).untyped_storage()) not in storages)


def layout_at(visit: Visit) -> Layout:
    """Applies the node's rule, and checks its answer against the shape that Dynamo found."""
    node, name = visit.node, name_of(visit.node)
    rule = RULES.get(function_of(node) if name is None else name.removesuffix("_"))
    require(rule is not None and node.op != "call_module" and "out" not in node.kwargs)
    if name is not None and is_in_place(node):
        _check_write(visit)
    layout = rule(visit)  # type: ignore[misc]
    if type(layout) is tuple:
        require(is_tensor(node) and -min(layout) <= len(shape_of(node)))
        sizes = visit.walk.sizes if len(layout) == 2 else (math.prod(visit.walk.sizes),)
        require(is_same(tuple(shape_of(node)[each] for each in layout), sizes))
    return layout
