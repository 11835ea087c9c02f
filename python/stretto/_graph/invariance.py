"""Finds the work in a fused graph whose result for a token may depend on the rest of its batch."""

import inspect
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from stretto._graph import calls
from stretto._graph.nodes import (
    CASTS,
    LEAVES_TENSORS_ALONE,
    RESHAPES,
    changes_mode,
    is_last_axis,
    is_tensor,
    name_of,
    value_of,
    width_of,
)
from stretto._graph.products import is_dequantized

# These move or choose values, or are rounded as IEEE 754 prescribes.
_EXACT = {
    *CASTS,
    *RESHAPES,
    *("getitem", "setitem", "chunk", "split", "unbind", "narrow", "cat", "stack", "contiguous", "clone"),
    *("copy", "detach", "transpose", "permute", "T", "mT", "t", "squeeze", "unsqueeze", "expand"),
    *("expand_as", "repeat", "repeat_interleave", "gather", "scatter", "masked_fill", "where", "one_hot"),
    *("empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "tensor", "bool", "int", "long"),
    *("gt", "ge", "lt", "le", "eq", "ne", "invert", "and", "or", "maximum", "minimum", "clamp", "relu"),
    *("add", "sub", "mul", "div", "iadd", "isub", "imul", "itruediv", "neg", "abs", "square", "sqrt"),
    *("floor", "ceil", "round", "floordiv", "mod"),
}
# On the CPU these have only a vector loop. The others also have a scalar one, which rounds differently.
_ELEMENTWISE_ON_CPU = {"exp", "log", "tanh", "erf", "sin", "cos"}
_ELEMENTWISE = {*_ELEMENTWISE_ON_CPU, "sigmoid", "silu", "gelu", "softplus", "pow", "rsqrt", "reciprocal"}
_ALONG_A_ROW = {"softmax", "max", "min", "amax", "amin", "argmax", "topk"}
_SUMS = {"sum", "mean"}
# On a GPU, PyTorch gives a longer row more threads when there are few rows, which changes its order of sums.
_WARP = 32
_NORMS = {"layer_norm", "rms_norm"}
_PRODUCTS = {"linear", "addmm", "matmul", "mm", "bmm", "baddbmm", "einsum"}
_DROPOUT = "dropout, which is random"


class Invariance(NamedTuple):
    # The work that is not known to be independent of the batch. Each item completes "it has ...".
    on_cpu: tuple[str, ...]
    on_gpu: tuple[str, ...]
    # Fusion drops roundings, so two graphs of one module round alike only if they agree in this.
    fusions: tuple[tuple[str, ...], ...]


def _is_along_a_row(node: Node) -> bool:
    position = 2 if name_of(node) == "topk" else 1
    default = -1 if name_of(node) == "topk" else None
    axis = node.args[position] if len(node.args) > position else node.kwargs.get("dim", default)
    source: Any = node.args[0] if node.args else None
    return is_tensor(source) and is_last_axis(axis, source)


def _is_invariant(node: Node, name: str, is_cpu: bool) -> bool:
    if name in _EXACT or name in (_ELEMENTWISE_ON_CPU if is_cpu else _ELEMENTWISE):
        return True
    if name == "pow" and node.args[1:] == (2,):
        return True
    if name in _SUMS and _is_along_a_row(node):
        return is_cpu or (width_of(node.all_input_nodes[0]) or _WARP + 1) <= _WARP
    return (name in _ALONG_A_ROW and _is_along_a_row(node)) or (name in _NORMS and is_cpu)


def _in_stock_node(node: Node, name: str, is_cpu: bool) -> str | None:
    name = name.removesuffix("_")
    if _is_invariant(node, name, is_cpu):
        return None
    if "dropout" in name:
        return _DROPOUT
    kind = "a product" if name in _PRODUCTS else "a norm" if name in _NORMS else "an operation"
    return f"{kind} that is left to PyTorch (`{name}`), whose result may depend on the rest of the batch"


def _arguments_of(node: Node) -> dict[str, Any]:
    function: Any = node.target
    return dict(zip(inspect.signature(function).parameters, node.args, strict=False))


def _in_our_call(node: Node, is_cpu: bool) -> str | None:
    given = _arguments_of(node)
    # These are the arguments that `products.described` makes, and the keywords of attention.
    adapters = [each[3] for each in given["weights"][0]] if "weights" in given else []
    if any(each and each[3] for each in adapters) or given.get("kwargs", {}).get("dropout"):
        return _DROPOUT
    if node.target is calls.norm and given["gain"] is None:
        return _in_stock_node(node, "rms_norm", is_cpu)
    return None


def _in_node(node: Node, is_cpu: bool) -> str | None:
    if node.op not in ("call_function", "call_method") or changes_mode(node):
        return None
    if any(map(is_dequantized, node.all_input_nodes)):
        return "quantized weights"
    if hasattr(node.target, LEAVES_TENSORS_ALONE):
        return _in_our_call(node, is_cpu)
    value = value_of(node)
    if not any(map(is_tensor, value if isinstance(value, tuple | list) else [value])):
        return None
    if (name := name_of(node)) is None:
        return "a function that Stretto calls as it is, such as a recurrence"
    return _in_stock_node(node, name, is_cpu)


def _batch_dependent_work(graph: Graph, is_cpu: bool) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (_in_node(each, is_cpu) for each in graph.nodes))))


def _fusion_at(node: Node) -> tuple[str, ...] | None:
    """The name of one of the pass's calls, and the source of its epilogue if it has one."""
    function: Any = node.target
    if not hasattr(function, LEAVES_TENSORS_ALONE) or not function.__module__.startswith(f"{__package__}."):
        return None
    return function.__name__, _arguments_of(node).get("source", "")


def invariance_of(graph: Graph) -> Invariance:
    fusions = tuple(sorted(filter(None, map(_fusion_at, graph.nodes))))
    return Invariance(_batch_dependent_work(graph, True), _batch_dependent_work(graph, False), fusions)
