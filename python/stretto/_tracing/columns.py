"""Records operations that take some of a value's columns, or repeat them.

No kernel moves columns, so these lines exist only in the trace. pieces.py resolves them.
"""

from collections.abc import Sequence
from typing import Any

from stretto._tracing.errors import unsupported
from stretto._tracing.traced import COLUMNS, WIDTHS, Traced


def with_columns(value: Traced, name: str, width: int, *parameters: int) -> Any:
    """Records the line `name value parameters`, whose result is `width` wide."""
    trace = value.trace
    trace.use_parts()
    traits = value.traits & ~WIDTHS | trace.trait_of(width)

    def moved(number: int) -> int:
        return trace.append(" ".join([name, *map(str, (number, *parameters))]), width)

    result = trace.wrap(moved(value.number), traits, value.ndim, value.dtype)
    if value.integer is not None:
        exact = moved(value.integer.exact())
        result.integer = value.integer._replace(number=result.number, exact=lambda: exact)
    return result


def _width_to_divide(name: str, value: Traced, dim: int) -> int:
    if dim not in (-1, value.ndim - 1) or not value.traits & COLUMNS:
        raise unsupported(
            f"`{name}` can work only along the product's columns, but was given dim={dim} of a value "
            f"that has {value.ndim} dimension(s).",
            "Pass dim=-1 and a value that has columns, or apply it to the call's result.",
        )
    return int(value.width)


def sliced(value: Traced, columns: slice) -> Any:
    width = _width_to_divide("a slice", value, -1)
    chosen = range(width)[columns]
    if len(chosen) == 0 or chosen.step < 0:
        raise unsupported(
            f"A part of a value of width {width} is empty or runs backward.", "Take at least one column."
        )
    if len(chosen) == width:
        return value.alias(value.traits, value.ndim, value.dtype)
    part = with_columns(value, "slice", len(chosen), chosen.start, chosen.step)
    value.is_aliased = part.is_aliased = True
    return part


def split(
    tensor: Any,
    split_size_or_sections: int | Sequence[int] | None = None,
    dim: int = 0,
    *,
    split_size: int | Sequence[int] | None = None,
    split_sizes: Sequence[int] | None = None,
) -> tuple[Any, ...]:
    """Each of PyTorch's spellings has its own name for the sizes."""
    width, given = _width_to_divide("split", tensor, dim), split_size_or_sections or split_size or split_sizes
    if isinstance(given, Sequence):
        sizes = [int(each) for each in given]
    else:
        size = int(given or 0)
        sizes = [min(size, width - first) for first in range(0, width, size)] if size > 0 else []
    if sum(sizes) != width or min(sizes, default=0) <= 0:
        raise unsupported(
            f"`split` cannot divide a width of {width} into {given}.",
            "Pass positive sizes that add up to it.",
        )
    return tuple(sliced(tensor, slice(sum(sizes[:i]), sum(sizes[: i + 1]))) for i in range(len(sizes)))


def chunk(input: Any, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    width = _width_to_divide("chunk", input, dim)
    if chunks <= 0:
        raise unsupported(f"`chunks` is {chunks}.", "Pass a positive number.")
    return split(input, -(-width // chunks), dim)


def narrow(input: Any, dim: int, start: int, length: int) -> Any:
    width = _width_to_divide("narrow", input, dim)
    first = start + width if start < 0 else start
    if not 0 <= first < first + length <= width:
        raise unsupported(
            f"`narrow` cannot take {length} column(s) from {start} of {width}.", "Stay within the width."
        )
    return sliced(input, slice(first, first + length))


def glu(input: Any, dim: int = -1) -> Any:
    width = _width_to_divide("glu", input, dim)
    first, second = split(input, [width // 2] * 2, dim)
    return first * second.sigmoid()


def repeat_interleave(input: Any, repeats: int, dim: int | None = None) -> Any:
    if dim is None or isinstance(repeats, Traced) or int(repeats) <= 0:
        raise unsupported(
            "`repeat_interleave` can only repeat each column equally.", "Pass a positive number and dim=-1."
        )
    width = _width_to_divide("repeat_interleave", input, dim)
    return with_columns(input, "stretch", width * int(repeats), int(repeats))
