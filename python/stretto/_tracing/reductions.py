"""Records reductions and other operations along a dimension: the last one, or all the others together."""

from collections.abc import Sequence
from typing import Any

import torch

from stretto._tracing import columns, integers
from stretto._tracing.elementwise import record, result_dtype, trace_of
from stretto._tracing.errors import unsupported
from stretto._tracing.traced import (
    ALL_ROWS,
    COLUMNS,
    OTHER_WIDTHS,
    ROWS,
    SQUEEZED,
    TRAINED,
    UNSQUEEZED,
    WIDTHS,
    Traced,
)

Dims = int | Sequence[int] | None


def _from_the_end(value: Traced, dim: Dims) -> list[int]:
    """The dimensions that `dim` names, as sorted negative indices."""
    given = [dim] if isinstance(dim, int) else list(dim or range(value.ndim))
    ndim = max(value.ndim, 1)
    if any(not -ndim <= each < ndim for each in given):
        raise unsupported(f"dim={dim} is out of range for a value of {value.ndim} dimensions.", "Use dim=-1.")
    return sorted({each % ndim - ndim for each in given})


def axes_of(value: Traced, dims: list[int]) -> list[str]:
    """The program's axes that reducing `dims` amounts to: "row" (along a row), "column", both or neither.

    A dimension of size 1 needs no reduction.
    """
    traits, shape = value.traits, value.sizes
    axes = []
    if traits & COLUMNS and -1 in dims:
        if traits & OTHER_WIDTHS and not value.trace.has_parts:
            raise unsupported(
                "An operand that is one head wide cannot be reduced here.", "Reduce it before the call."
            )
        axes.append("row")
    leading = range(-value.ndim, 0 if traits & SQUEEZED else -1)
    if traits & ROWS and any(each in dims for each in leading):
        if any(each not in dims and shape[each] != 1 for each in leading):
            raise unsupported(
                f"An epilogue can reduce over the last dimension or over all the others, but not over {dims} "
                f"of {list(shape)}.",
                "Return the value, and reduce it after the call.",
            )
        axes.append("column")
    return axes


def reduces_anything(value: Traced, dim: Dims) -> bool:
    return value.heads is not None or len(axes_of(value, _from_the_end(value, dim))) > 0


def _in_each_head(
    name: str, rule: int, view: Traced, dim: Dims, parameters: Sequence[Any]
) -> tuple[Any, int]:
    """Records an operation along each head of a view. Returns its flat result, and the head size."""
    flat, size = view.flattened(), view.sizes[-1]
    if _from_the_end(view, dim) != [-1] or size == 1 or not flat.is_tile or not flat.dtype.is_floating_point:
        raise unsupported(
            f"`{name}` over dim={dim} of a {view.dtype} value of shape {list(view.sizes)} cannot run in "
            "an epilogue.",
            "A view by heads takes dim=-1 of a floating value of the full shape. Otherwise flatten it first.",
        )
    view.trace.use_head_size(size, flat.width)
    return record(
        name, (flat, *parameters), suffix=f" {size}", dtype=result_dtype(view.trace, rule, view.dtype)
    ), size


def _check_integers(name: str, value: Traced) -> None:
    if value.traits & OTHER_WIDTHS:
        raise unsupported(
            f"`{name}` cannot work along integers or booleans that are {value.width} wide, "
            f"where N is {value.trace.columns}.",
            "Cast them to float.",
        )


def reduce(name: str, rule: int, value: Traced, dim: Dims, keepdim: bool, *parameters: float) -> Any:
    """A reduction with `parameters`, such as a variance, cannot be taken one axis after the other."""
    if value.heads is not None:
        totals, size = _in_each_head(name, rule, value, dim, parameters)
        each = columns.with_columns(totals, "per_head", totals.width // size, size)
        return each.by_heads(each.width, 1) if keepdim else each
    trace, dims = value.trace, _from_the_end(value, dim)
    axes = axes_of(value, dims)
    if parameters and len(axes) != 1:
        raise unsupported(
            f"An epilogue can take a variance over the last dimension or over all the others, but not "
            f"over {dims} of {list(value.sizes)}.",
            "Write it with `mean`, as in `(z - z.mean()).square().mean()`.",
        )
    numbers = "".join(f" {trace.add_number(each)}" for each in parameters)
    sums_integers = name == "sum" and not value.dtype.is_floating_point
    dtype = torch.int64 if sums_integers else result_dtype(trace, rule, value.dtype)
    result, traits = value, value.traits
    for axis in axes:
        traits &= ~(COLUMNS | WIDTHS) if axis == "row" else ~(ROWS | ALL_ROWS | SQUEEZED)
        if integers.is_integer(dtype):
            if axis == "row":
                _check_integers(name, value)
            result = trace.add_integer(
                integers.reduce(name, result.as_integer(), axis), traits, value.ndim, dtype
            )
        else:
            result = trace.add(
                f"{name} {result.number}{numbers} {axis}", traits, value.ndim, dtype, value.width
            )
    if not traits & (ROWS | COLUMNS):
        traits &= ~UNSQUEEZED
    elif traits & ROWS and -1 in dims and not keepdim:
        traits = traits & ~UNSQUEEZED | (SQUEEZED if trace.lead else 0)
    ndim = value.ndim if keepdim else max(value.ndim - len(dims), 0)
    if result is value:
        return value.alias(traits, ndim, dtype)
    result.become(result.number, traits & ~TRAINED | result.traits & TRAINED, ndim)
    return result


def along(name: str, rule: int, value: Traced, dim: Dims, *parameters: Any) -> Any:
    """Records an operation such as softmax, which reduces along an axis and keeps the shape."""
    if value.heads is not None:
        return _in_each_head(name, rule, value, dim, parameters)[0].by_heads(*value.heads)
    axes = axes_of(value, _from_the_end(value, dim))
    if len(axes) != 1:
        raise unsupported(
            f"`{name}` over dim={dim} of shape {list(value.sizes)} cannot run in an epilogue.",
            "Use the last dimension of a full-width value.",
        )
    return record(
        name,
        (value, *parameters),
        suffix=f" {axes[0]}",
        dtype=result_dtype(value.trace, rule, value.dtype),
        width=value.width,
    )


def gather(value: Any, dim: int, index: Any) -> Any:
    """Records a gather that picks one column from each row."""
    index = trace_of((value, index)).value_of(index)
    whole_rows = ROWS | ALL_ROWS | UNSQUEEZED
    if (
        not isinstance(value, Traced)
        or axes_of(value, _from_the_end(value, dim)) != ["row"]
        or index.traits & whole_rows != whole_rows
        or tuple(index.sizes) != (*value.sizes[:-1], 1)
    ):
        raise unsupported(
            "An epilogue can gather only one column of each row of a full-width value.",
            "Use dim=-1 and an index of shape [..., 1].",
        )
    value.trace.use_positions("gather", of_rows=False)
    if integers.is_integer(value.dtype):
        _check_integers("gather", value)
    result = record("pick", (value, index), dtype=value.dtype, width=value.width)
    result.become(result.number, result.traits & ~(COLUMNS | WIDTHS), result.ndim)
    return result
