"""Records changes of shape: a last dimension of 1 that comes or goes, and views by heads."""

import math
from collections.abc import Sequence
from typing import Any

from stretto._tracing import columns, reductions
from stretto._tracing.errors import EpilogueError, unsupported
from stretto._tracing.traced import COLUMNS, ROWS, SQUEEZED, UNSQUEEZED, Traced


def _cannot(name: str) -> EpilogueError:
    return unsupported(
        f"`{name}` cannot run in an epilogue, except to go between [..., N] and [..., heads, head size].",
        "Reshape before or after the call.",
    )


def _same(value: Traced) -> Any:
    return value.keeping_heads(lambda flat: flat.alias(flat.traits, flat.ndim, flat.dtype))


def _flat(value: Traced) -> Any:
    return _same(value if value.heads is None else value.flattened())


def unsqueeze(input: Traced, dim: int) -> Any:
    position = dim - input.ndim - 1 if dim >= 0 else dim
    if input.heads is not None or position < -input.ndim - 1 or dim > input.ndim:
        raise _cannot("unsqueeze")
    traits = input.traits
    if position == -1 and not traits & UNSQUEEZED:
        return input.alias(
            traits & ~SQUEEZED | (UNSQUEEZED if traits & ROWS else 0), input.ndim + 1, input.dtype
        )
    if position < -1 and not traits & ROWS:
        return input.alias(traits, input.ndim + 1, input.dtype)
    if position < -2 or traits & SQUEEZED:
        raise _cannot("unsqueeze")
    return _same(input).by_heads(*((input.width, 1) if position == -1 else (1, input.width)))


def squeeze(input: Traced, dim: int | None = None) -> Any:
    is_last = dim in (-1, input.ndim - 1)
    if is_last and input.heads is not None and input.heads[1] == 1:
        return _flat(input)
    if not is_last or input.traits & SQUEEZED or tuple(input.sizes[-1:]) != (1,):
        raise unsupported(
            "An epilogue can only squeeze(-1) a last dimension of 1.", "Reshape before or after the call."
        )
    return reductions.reduce("amax", 0, input, -1, keepdim=False)


def _with_last_sizes(name: str, flat: Traced, sizes: Sequence[int]) -> Any:
    """Gives the last dimension of `flat` one size or two, of which one may be -1."""
    width, known = flat.width, math.prod(each for each in sizes if each != -1)
    found = [width // known if each == -1 and known > 0 else each for each in sizes]
    is_valid = list(sizes).count(-1) <= 1 and min(found, default=0) > 0 and math.prod(found) == width
    if not is_valid or len(found) > 2 or not flat.traits & COLUMNS:
        raise _cannot(name)
    return flat if len(found) == 1 else flat.by_heads(int(found[0]), int(found[1]))


def view(name: str) -> Any:
    def apply(input: Traced, *sizes: Any, shape: Sequence[int] | None = None) -> Any:
        wanted = shape or (sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)
        if tuple(wanted) == tuple(input.sizes):
            return _same(input)
        flat = _flat(input)
        lead = tuple(flat.sizes[:-1])
        fits = len(wanted) > len(lead) and all(
            new in (-1, old) for new, old in zip(wanted, lead, strict=False)
        )
        if not fits or list(wanted).count(-1) > 1:
            raise _cannot(name)
        return _with_last_sizes(name, flat, wanted[len(lead) :])

    return apply


def view_as(input: Traced, other: Any) -> Any:
    if not isinstance(input, Traced):
        raise _cannot("view_as")
    return _same(input) if other is input else view("view_as")(input, tuple(other.shape))


def unflatten(input: Traced, dim: int, sizes: Sequence[int]) -> Any:
    if dim not in (-1, input.ndim - 1) or input.heads is not None:
        raise _cannot("unflatten")
    return _with_last_sizes("unflatten", _same(input), sizes)


def flatten(input: Traced, start_dim: int = 0, end_dim: int = -1) -> Any:
    first, last = (each - input.ndim if each >= 0 else each for each in (start_dim, end_dim))
    if first == last == -1:
        return input
    if (first, last) != (-2, -1) or input.heads is None:
        raise _cannot("flatten")
    return _flat(input)


def indexed(value: Traced, index: Any) -> Any:
    """Takes a slice of the last dimension, or adds a dimension with None."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if all(each is None or each is Ellipsis or isinstance(each, slice) for each in entries):
        at = entries.index(Ellipsis) if Ellipsis in entries else len(entries)
        entries[at : at + 1] = [slice(None)] * (value.ndim - sum(isinstance(each, slice) for each in entries))
        slices = [each for each in entries if each is not None]
        if len(slices) == value.ndim and all(each == slice(None) for each in slices[:-1]):
            is_whole = not slices or slices[-1] == slice(None)
            result = _same(value) if is_whole else columns.sliced(value, slices[-1])
            for position, each in enumerate(entries):
                result = unsqueeze(result, position) if each is None else result
            return result
    raise unsupported(
        "An epilogue can slice a value only along its last dimension, as in `z[..., :64]`.",
        "For one column of each row use `gather`. For some of the rows, index `x` before the call.",
    )
