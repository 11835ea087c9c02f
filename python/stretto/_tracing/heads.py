"""Values that are viewed as [..., heads, head size].

The program has no such dimension. A view is a shape around a flat value of width heads x head size, where
either size may be 1. Only what this file, shapes.py and reductions.py handle can take a view, since asking
it for its line or its traits raises.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stretto._tracing.errors import unsupported
from stretto._tracing.traced import COLUMNS, ROWS, SQUEEZED, Traced


def _as_heads(argument: Tensor, view: Traced) -> tuple[Any, tuple[int, int]]:
    """A tensor that meets `view`, as a flat value and the sizes of its last two dimensions."""
    if isinstance(argument, Traced) and argument.heads is not None:
        return argument.flattened(), argument.heads
    # An operand's role was chosen for the flat shape, so its tensor is bound again.
    tensor = vars(argument).get("source", argument) if isinstance(argument, Traced) else argument
    if not isinstance(tensor, Traced):
        heads, size = (1, 1, *tensor.shape)[-2:]
        return view.trace.value_of(tensor.flatten(-2) if tensor.dim() > 1 else tensor), (heads, size)
    if tensor.traits & SQUEEZED or (tensor.traits & ROWS and tensor.ndim > 1):
        raise unsupported(
            "A value whose last two dimensions are not heads meets one that is viewed by heads.",
            "Give it those dimensions with `unsqueeze` or `unflatten`, or flatten the other.",
        )
    flat = tensor if tensor.ndim <= 1 else tensor.alias(tensor.traits, tensor.ndim - 1, tensor.dtype)
    return flat, (1, tensor.width)


def _broadcast(flat: Any, own: tuple[int, int], heads: int, size: int) -> Any:
    if own == (heads, size) or not flat.traits & COLUMNS:
        return flat
    if own == (heads, 1):
        return flat.repeat_interleave(size, -1)
    if own == (1, size):
        return flat.tiled(heads * size)
    raise unsupported(
        f"An epilogue cannot broadcast the last dimensions {list(own)} to {[heads, size]}.",
        "Give the value a size for each head, for each column of a head, or for both.",
    )


def elementwise(record: Callable[[Sequence[Any]], Any], arguments: Sequence[Any], view: Traced) -> Any:
    """Calls `record` on flat values of one width, and views its result. `view` is one of the arguments."""
    found = {i: _as_heads(each, view) for i, each in enumerate(arguments) if isinstance(each, Tensor)}
    heads, size = (max(own[axis] for _, own in found.values()) for axis in (0, 1))
    flat = [_broadcast(*found[i], heads, size) if i in found else each for i, each in enumerate(arguments)]
    return record(flat).by_heads(heads, size)
