"""Calls a user's function on proxies, and describes the native call that it amounts to."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._packed import Packed
from stretto._tracing.errors import unsupported
from stretto._tracing.proxy import Proxy
from stretto._tracing.trace import COLUMNS, HEAD_WIDE, NATIVE_DTYPES, ROWS, TILE, Trace, Traced


class Result(NamedTuple):
    shape: tuple[int, ...]
    matrix_shape: tuple[int, int]
    dtype: torch.dtype
    is_tile: bool
    is_rounded: bool = False  # To fewer bits than eager PyTorch would keep.


class TracedEpilogue(NamedTuple):
    program: str
    flags: str
    numbers: list[float]
    results: list[Result]
    is_single: bool
    operands: list[Tensor | None]  # The tensors that were passed, then those captured, and None for numbers.


def _describe(value: Any, trace: Trace, rows: int) -> Result:
    if not isinstance(value, Traced) or value.trace is not trace:
        raise unsupported(
            f"An epilogue returned a {type(value).__name__} that does not come from its arguments.",
            "Return a tensor or a tuple of tensors, and compute anything else outside the call.",
        )
    traits = value.traits
    if traits & HEAD_WIDE:
        raise unsupported(
            "An epilogue returned a value that is one head wide.", "Compute it outside the call."
        )
    is_tile = traits & (ROWS | COLUMNS) == ROWS | COLUMNS
    matrix_shape = (rows if traits & ROWS else 1, trace.columns if traits & COLUMNS else 1)
    dtype = value.dtype if is_tile or value.dtype == torch.bool else torch.float32
    if dtype not in NATIVE_DTYPES:
        raise unsupported(f"An epilogue cannot return {dtype}.", "Cast the result to a floating dtype.")
    return Result(tuple(value.shape), matrix_shape, dtype, is_tile)


def trace_epilogue(
    epilogue: Callable[..., Any], x: Tensor, weights: Sequence[Tensor | Packed], operands: Sequence[Any]
) -> TracedEpilogue:
    trace = Trace(Proxy, x, weights[0].shape[0])
    arguments = [trace.add("accumulator", TILE, x.dim(), x.dtype) for _ in weights]
    for position, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            arguments.append(trace.add_operand(operand, f"operands[{position}]"))
        else:
            arguments.append(operand)
            if isinstance(operand, int | float):
                trace.number_operands.append(operand)

    returned = epilogue(*arguments)
    is_single = not isinstance(returned, tuple | list) or len(returned) == 0
    values = (returned,) if is_single else returned
    trace.check_length(len(values))
    rows = math.prod(trace.lead)
    results = [_describe(value, trace, rows) for value in values]
    trace.lines.append("return " + " ".join([str(value.number) for value in values]))
    return TracedEpilogue(
        "\n".join(trace.lines), trace.flags, trace.numbers, results, is_single, trace.operands
    )
