"""Functions for epilogues that PyTorch lacks.

Each also works on ordinary tensors, so an epilogue that uses them can be called eagerly as a reference.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core.limits import MAX_POSITIONS as _MAX_POSITIONS
from stretto._tracing import compiled as _compiled
from stretto._tracing import integers as _integers
from stretto._tracing import trace as _trace
from stretto._tracing import traced as _traced
from stretto._tracing.elementwise import FLOAT as _FLOAT
from stretto._tracing.elementwise import record as _record
from stretto._tracing.errors import unsupported as _unsupported

__all__ = [
    "clamped_swiglu",
    "column_index",
    "custom",
    "head_amax",
    "head_amin",
    "head_mean",
    "head_sum",
    "repeat_heads",
    "rope",
    "rotate_half",
    "row_index",
]


def _full(name: str, x: Any) -> _trace.Trace:
    """Checks that `x` is a whole tile, and returns its trace. `name` is the caller's, for the error."""
    if not x.is_tile:
        raise _unsupported(
            f"stretto.fn.{name} needs a value of the full shape [..., N].", "Pass the matrix product."
        )
    trace: _trace.Trace = x.trace
    return trace


def _positions(trace: _trace.Trace, name: str, count: int, traits: int, ndim: int) -> Any:
    positions = _integers.from_float(trace, trace.append(name, count), 0, max(count - 1, 0))
    return trace.add_integer(positions, traits, ndim, torch.int64)


@torch.compiler.allow_in_graph
def row_index(x: Tensor) -> Tensor:
    """Each row's number, counted over all the leading dimensions of `x`: int64 of shape [..., 1]."""
    if isinstance(x, _traced.Traced):
        traits = _traced.ROWS | _traced.ALL_ROWS | _traced.UNSQUEEZED
        _full("row_index", x).use_positions("row_index", of_rows=True)
        return _positions(x.trace, "row_index", min(x.trace.max_rows(), _MAX_POSITIONS), traits, x.ndim)
    return torch.arange(math.prod(x.shape[:-1]), device=x.device).view(*x.shape[:-1], 1)


@torch.compiler.allow_in_graph
def column_index(x: Tensor) -> Tensor:
    """Each column's number: int64 of shape [N]."""
    if isinstance(x, _traced.Traced):
        traits = _traced.COLUMNS | _traced.UNSQUEEZED | x.traits & _traced.WIDTHS
        _full("column_index", x).use_positions("column_index", of_rows=False)
        return _positions(x.trace, "column_index", int(x.width), traits, 1)
    return torch.arange(x.shape[-1], device=x.device)


@torch.compiler.allow_in_graph
def _per_head(name: str, x: Any, head_size: int) -> Tensor:
    if isinstance(x, _traced.Traced):
        _full(name, x).use_head_size(head_size, x.width)
        if x.integer is not None and not x.integer.is_small:
            raise _unsupported("The functions of heads take no large integers.", "Cast the value to float.")
        return _record(name, (x,), _FLOAT, f" {int(head_size)}")
    if name == "rotate_pairs":
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    heads = x.unflatten(-1, (x.shape[-1] // head_size, head_size))
    if name == "rotate_half":
        first, second = heads.chunk(2, -1)
        return torch.cat((-second, first), -1).flatten(-2)
    return getattr(heads, name)(-1, keepdim=True).expand_as(heads).flatten(-2)


def head_sum(x: Tensor, head_size: int) -> Tensor:
    """The sum of each run of `head_size` columns, repeated across the run, so the shape is that of `x`."""
    return _per_head("sum", x, head_size)


def head_mean(x: Tensor, head_size: int) -> Tensor:
    """The mean of each run of `head_size` columns, repeated across the run."""
    return _per_head("mean", x, head_size)


def head_amax(x: Tensor, head_size: int) -> Tensor:
    """The maximum of each run of `head_size` columns, repeated across the run."""
    return _per_head("amax", x, head_size)


def head_amin(x: Tensor, head_size: int) -> Tensor:
    """The minimum of each run of `head_size` columns, repeated across the run."""
    return _per_head("amin", x, head_size)


def rotate_half(x: Tensor, head_size: int) -> Tensor:
    """Maps each head `[a, b]`, where a and b are its halves, to `[-b, a]`."""
    return _per_head("rotate_half", x, head_size)


@torch.compiler.allow_in_graph
def repeat_heads(values: Tensor, x: Tensor) -> Tensor:
    """Repeats `values`, which is one head wide, to the width of `x`."""
    if not isinstance(x, _traced.Traced):
        return values.tile(x.shape[-1] // values.shape[-1])
    value: Any = x.trace.value_of(values)
    if not value.traits & _traced.COLUMNS or not x.traits & _traced.COLUMNS or value.width == x.width:
        return value
    return value.tiled(x.width)


@torch.compiler.allow_in_graph
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Applies RoPE to every head of `x`. It pairs the head's halves, or if `interleaved` adjacent columns.

    `cos` and `sin` are [..., head size], and their leading dimensions broadcast to those of `x`.
    """
    head_size = cos.width if isinstance(cos, _traced.Traced) else cos.shape[-1]
    rotation = "rotate_pairs" if interleaved else "rotate_half"
    return x * repeat_heads(cos, x) + _per_head(rotation, x, head_size) * repeat_heads(sin, x)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float = 7.0, alpha: float = 1.702) -> Tensor:
    """The activation of gpt-oss. Gate is clamped from above, and up from both sides and shifted by one."""
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def _as_one_field(expression: str) -> str:
    """Makes an expression fit one field of a program's text, in which tabs and line breaks are separators.

    A lone surrogate is escaped, because it cannot be passed to the native library as UTF-8.
    """
    return " ".join(expression.split()).encode("utf-8", "backslashreplace").decode() or " "


@torch.compiler.allow_in_graph
def _custom(suffix: str, *arguments: Any) -> Any:
    if _compiled.is_describing():
        return sum(arguments) * 1.0
    return _record("custom", arguments, _FLOAT, suffix)


def custom(
    expression: str, derivatives: str | Sequence[str] = (), *, cpu: Callable[..., Tensor] | None = None
) -> Callable[..., Tensor]:
    """An elementwise function from a CUDA expression in up to four floats named x, y, z and w.

    Args:
        expression: for example `"atan2f(x, y)"`.
        derivatives: one expression for each argument. Needed only if a gradient flows through the function.
        cpu: the same function in PyTorch. It is used on the CPU and on ordinary tensors.
    """
    parts = [expression, *([derivatives] if isinstance(derivatives, str) else derivatives)]
    if not all(isinstance(part, str) for part in parts):
        kinds = [type(part).__name__ for part in parts]
        raise TypeError(f"`expression` and `derivatives` must be strings of CUDA code, but are {kinds}.")
    suffix = "".join(["\t" + _as_one_field(part) for part in parts])

    def apply(*arguments: Any) -> Tensor:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        is_traced = _compiled.is_in_epilogue() or any(isinstance(each, _traced.Traced) for each in tensors)
        if is_traced and (cpu is None or not all(each.is_cpu for each in tensors)):
            return _custom(suffix, *arguments)
        if cpu is None:
            raise _unsupported(
                f"The custom operation {expression!r} runs only in an epilogue.", "Give it a `cpu` function."
            )
        return cpu(*arguments)

    return apply
