"""An `autograd.Function` in an epilogue. Its backward pass is traced too, and replaces the derived one.

Autograd sees each proxy as a leaf tensor, so `Function.apply` runs as usual and gives its result a `grad_fn`
node. When the epilogue first uses that result, the node is called on a proxy for the result's gradient, which
traces `backward`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stretto._tracing.errors import unsupported

if TYPE_CHECKING:
    from stretto._tracing.trace import Trace
    from stretto._tracing.traced import Traced


def edge_of(tensor: Tensor) -> tuple[Any, int]:
    """A tensor's `grad_fn`, which may be None, and the index of the tensor among that node's outputs."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.grad_fn, tensor.output_nr


def _input_at(trace: Trace, edge: tuple[Any, int], function: Any) -> Any:
    """The proxy for the input of `function` that one of its autograd edges leads to."""
    if hasattr(edge[0], "variable"):
        return trace.value_of(edge[0].variable)
    for tensor in (*trace.made_unseen, *[tensor for tensor, _ in trace.captured], *function.saved_tensors):
        if tensor is not None and edge_of(tensor) == edge:
            return trace.value_of(tensor)
    raise unsupported(
        f"{_name_of(function)} is given a captured tensor that the epilogue does not read.",
        "Pass it as an operand.",
    )


def _name_of(function: Any) -> str:
    return type(function).__name__.removesuffix("Backward")


def _width_in(trace: Trace, traits: int) -> int:
    """The one width among these traits. It is 0 if they have none, and -1 if they have several."""
    widths = trace.widths_in(traits)
    return -1 if len(widths) > 1 else sum(widths)


def with_own_gradients(trace: Trace, result: Traced) -> int:
    """Traces the `backward` of the autograd.Function that returned `result`.

    Returns the number of a line that has the value of `result` and passes its gradient through that
    `backward`.
    """
    function, position = edge_of(result)
    if function in trace.functions:
        raise unsupported(
            f"The epilogue uses several results of {_name_of(function)} with gradients, but may use one.",
            "Split it into several functions, or call ctx.mark_non_differentiable.",
        )
    trace.functions.append(function)
    # Only `backward` may pass a gradient, even if `forward` turned gradients on.
    number = trace.append(f"detach {result.number}")
    inputs = [_input_at(trace, edge, function) for edge in function.next_functions if edge[0] is not None]
    sources = [(each.number, each.traits) for each in inputs]
    with torch.no_grad():
        upstream = trace.add(
            f"upstream {number}", result.traits, result.ndim, result.dtype, _width_in(trace, result.traits)
        )
        upstream_number, given = upstream.number, []
        for each in range(len(function._input_metadata)):
            given.append(upstream if each == position else trace.add("constant 0", 0, 0, result.dtype))
        trace.is_in_backward = True
        returned = function.apply(*given)
        trace.is_in_backward = False

    gradients, needed = (
        list(returned) if isinstance(returned, tuple) else [returned],
        function.needs_input_grad,
    )
    if len(gradients) < len(needed) or any(each is not None for each in gradients[len(needed) :]):
        raise unsupported(
            f"{_name_of(function)}.backward gave {len(gradients)} gradient(s) for {len(needed)} input(s).",
            "Return one for each, or None.",
        )
    wanted = [gradient for gradient, is_needed in zip(gradients, needed, strict=False) if is_needed]
    for (source, traits), gradient in zip(sources, wanted, strict=True):
        if gradient is not None:
            found = trace.value_of(gradient)
            if traits & ~found.traits & trace.AXES:
                raise unsupported(
                    f"{_name_of(function)}.backward returned a gradient that is smaller than its input.",
                    "Give it the input's shape.",
                )
            number = trace.append(
                f"with_gradient {number} {source} {found.number} {upstream_number}",
                _width_in(trace, result.traits | traits | found.traits),
            )
    return number
