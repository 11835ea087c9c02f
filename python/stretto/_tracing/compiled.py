"""Traces epilogues under torch.compile, in two phases.

First Dynamo runs the epilogue on its own fake tensors, so the Python code sees the shapes and dtypes of real
ones. This file calls that phase "describing". Dynamo records the epilogue's operations between a call of
`begin` and one of the operation's closing function, such as `_end_in_graph` of `linear`.

Then Dynamo's graph is run or lowered. Now `begin` returns proxies, so the recorded operations write the
program, and the closing function runs it.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import get_current_node
from torch._guards import TracingContext
from torch._higher_order_ops.wrap import wrap
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode

from stretto._tracing.epilogue import first_positions, open_trace
from stretto._tracing.integers import is_integer
from stretto._tracing.trace import Input
from stretto._tracing.traced import Traced
from stretto._tracing.true_types import with_true_types


class _State(threading.local):
    open_in: weakref.ref[TracingContext] | None = None  # The compilation that is inside an epilogue, if any.
    graph: weakref.ref[torch.fx.Graph]  # Where Dynamo records the latest epilogue.


_state = _State()


@torch.compiler.assume_constant_result
def is_in_epilogue() -> bool:
    """Whether Dynamo is now between `begin` and the closing function."""
    context = TracingContext.try_get()
    return context is not None and _state.open_in is not None and _state.open_in() is context


@torch.compiler.assume_constant_result
def changes_to_captured_tensors() -> int:
    """Counts the changes in place, so far, of the tensors that the epilogue has read from outside."""
    graph: Any = _state.graph()
    values = [each.meta.get("example_value") for each in graph.find_nodes(op="placeholder")]
    return sum(each._version for each in values if isinstance(each, Tensor) and not each.is_inference())


def is_describing() -> bool:
    """Whether Dynamo is calling a function of the graph, only to learn the shapes of its results."""
    return get_current_node() is not None  # type: ignore[no-untyped-call]


def as_one_node(body: Callable[[], Any]) -> Any:
    """Runs `body` as one node of Dynamo's graph, because a graph break after `begin` would lose the trace.

    If Dynamo cannot trace part of `body`, all of it runs eagerly.
    """
    return wrap(body)


@torch.compiler.allow_in_graph
def begin(
    like: Tensor,
    shapes: list[list[int]],
    dtypes: list[torch.dtype],
    trained: list[bool],
    positions: list[int],
    takes_parts: bool,
    *operands: Tensor,
) -> list[Any]:
    """Returns a value for each input and then for each tensor operand.

    The inputs come as three lists, since a node of Dynamo's graph takes only plain containers. `positions`
    says where each of `operands` stands among all the operands, which include numbers.
    """
    inputs = [Input(*each) for each in zip(map(tuple, shapes), dtypes, trained, strict=True)]
    if not is_describing():
        values = open_trace(inputs, [like], dict(zip(positions, operands, strict=True)), takes_parts)
        introduce_to_tracer(values)
        return values
    _state.open_in = weakref.ref(TracingContext.get())
    _state.graph = weakref.ref(get_current_node().graph)  # type: ignore[no-untyped-call,union-attr]
    tiles = [
        like.detach().new_empty(each.shape, dtype=each.dtype).requires_grad_(each.requires_grad).clone()
        for each in inputs
    ]
    return [*tiles, *map(_copy_of, operands)]


def introduce_to_tracer(values: list[Any]) -> None:
    """Registers a dummy FX node for every value of the trace, present and future.

    PyTorch's tracer looks up the node of each tensor that an autograd.Function keeps on `ctx`, and would fail
    on a value that has none.
    """
    if (mode := get_proxy_mode()) is None:
        return
    tracer = mode.tracer
    nowhere = _ProxyTensor(torch.fx.Proxy(torch.fx.Graph().placeholder("value")), None)
    make = values[0].trace.value_type

    def introduced(value: Any) -> Any:
        tracer.tensor_tracker[value] = nowhere
        return value

    values[0].trace.value_type = lambda *arguments: introduced(make(*arguments))
    for value in values:
        if isinstance(value, Traced):
            introduced(value)


def _copy_of(operand: Tensor) -> Tensor:
    """A copy for Dynamo to track, which is still an `nn.Parameter` to `isinstance` if the operand is."""
    copy = operand.clone()
    vars(copy)["_is_param"] = isinstance(operand, torch.nn.Parameter)
    return copy


def call_epilogue(
    epilogue: Callable[..., Any],
    inputs: Sequence[Input],
    like: Tensor,
    operands: Sequence[Any],
    takes_parts: bool = False,
) -> tuple[Any, Any]:
    """Calls the epilogue under Dynamo. Returns its first argument, which holds the trace, and its results.

    `like` is a tensor on the call's device, which the epilogue must not change.
    """
    firsts = first_positions(operands)
    positions = [
        position
        for position, each in enumerate(operands)
        if isinstance(each, Tensor) and firsts[position] == position
    ]
    values = begin(
        like,
        [list(each.shape) for each in inputs],
        [each.dtype for each in inputs],
        [each.requires_grad for each in inputs],
        positions,
        takes_parts,
        *[operands[position] for position in positions],
    )
    arguments = list(operands)
    for position, value in zip(positions, values[len(inputs) :], strict=True):
        arguments[position] = value
    if not torch.compiler.is_dynamo_compiling():
        epilogue = with_true_types(epilogue)
    return values[0], epilogue(*values[: len(inputs)], *[arguments[each] for each in firsts])


def _is_from_integer_operand(node: Any, seen: set[Any]) -> bool:
    """Whether a node of Dynamo's graph is an integer that depends on an integer operand.

    This must agree with `Integer.is_from_operand`, which decides a result's dtype when the program is traced.
    """
    if node in seen or not is_integer(node.meta["example_value"].dtype):
        return False
    seen.add(node)
    tensors = [each for each in node.all_input_nodes if isinstance(each.meta.get("example_value"), Tensor)]
    return not tensors or any(_is_from_integer_operand(each, seen) for each in tensors)


def _has_several_values_a_row(value: Tensor, product: Tensor) -> bool:
    lead = product.shape[:-1]
    return (
        value.dim() > len(lead)
        and math.prod(value.shape[len(lead) :]) > 1
        and value.shape[: len(lead)] == lead
    )


def described_dtypes(product: Tensor, values: Sequence[Tensor]) -> list[torch.dtype]:
    """Predicts the dtype that `close_trace` will give each of an epilogue's results, `values`.

    Call it from the closing function, whose second argument must be `values`. `product` is any of the inputs.
    """
    nodes = get_current_node().args[1]  # type: ignore[no-untyped-call,union-attr]
    return [
        value.dtype
        if value.dtype == torch.bool
        or _has_several_values_a_row(value, product)
        or math.prod(value.shape) == math.prod(product.shape)
        or _is_from_integer_operand(node, set())
        else torch.float32
        for value, node in zip(values, nodes, strict=True)  # type: ignore[arg-type]
    ]


def described(shape: Sequence[int], dtype: torch.dtype, like: Tensor, is_trained: bool) -> Tensor:
    """Makes a fake result for the closing function to return while describing, and ends the epilogue."""
    _state.open_in = None
    empty = like.detach().new_empty(shape, dtype=dtype)
    return empty.requires_grad_(is_trained and dtype.is_floating_point).clone()
