"""Calls a user's function on proxies, and returns its program with the operands and results to bind."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.precision import FLOATING
from stretto._core.saving_hooks import without_saving_hooks
from stretto._tracing.errors import unsupported
from stretto._tracing.pieces import divided
from stretto._tracing.proxy import Proxy
from stretto._tracing.trace import NATIVE_DTYPES, Input, Trace
from stretto._tracing.traced import COLUMNS, FULL_WIDTH, OTHER_WIDTHS, ROWS, TILE, TRAINED, Traced
from stretto._tracing.true_types import with_true_types

OutDType = torch.dtype | Sequence[torch.dtype | None] | None


class Result(NamedTuple):
    shape: tuple[int, ...]
    matrix_shape: tuple[int, int]
    dtype: torch.dtype
    is_tile: bool
    is_rounded: bool = False  # True if `out_dtype` keeps fewer bits than the result's own dtype.


class TracedEpilogue(NamedTuple):
    program: str
    flags: str
    numbers: list[float]
    results: list[Result]
    is_single: bool
    # The tensors that were passed, then those that were captured. None stands for a number.
    operands: list[Tensor | None]
    # If its values have several widths, it runs as these, and has no program or operands of its own.
    pieces: Sequence["TracedPiece"] = ()


class TracedPiece(NamedTuple):
    epilogue: TracedEpilogue
    products: list[tuple[int, range]]  # For each of its inputs, one of the whole's and which columns of that.
    # For each of its results, its position among the whole's, and how often each column is repeated here.
    results: list[tuple[int, int]]


def result_dtypes(out_dtype: OutDType, count: int) -> list[Any]:
    dtypes: list[Any] = list(out_dtype) if isinstance(out_dtype, tuple | list) else [out_dtype] * count
    if len(dtypes) != count or any(dtype is not None and dtype not in FLOATING for dtype in dtypes):
        raise ValueError(
            f"`out_dtype` is {out_dtype}, but must be bfloat16, float16 or float32, "
            f"or one of them for each of the epilogue's {count} result(s)."
        )
    return dtypes


def listed(returned: Any) -> tuple[list[Any], bool]:
    """An epilogue's results as a list, and whether it returned a single tensor rather than a tuple."""
    is_single = not isinstance(returned, tuple | list) or len(returned) == 0
    values = [returned] if is_single else list(returned)
    for value in values:
        if not isinstance(value, Tensor):
            raise _foreign(value)
    return values, is_single


def _foreign(value: Any) -> Exception:
    return unsupported(
        f"An epilogue returned a {type(value).__name__} that does not come from its arguments.",
        "Return a tensor or a tuple of tensors, and compute anything else outside the call.",
    )


def _flat(value: Traced) -> Any:
    return value if value.heads is None else value.flattened()


def _describe(value: Any, trace: Trace, chosen: torch.dtype | None) -> tuple[Result, int]:
    """Returns a result's shape and dtype, and the number of the program's line that computes it."""
    if not isinstance(value, Traced) or value.trace is not trace:
        raise _foreign(value)
    shape, value = tuple(value.sizes), _flat(value)
    traits, integer = value.traits, value.integer
    if traits & OTHER_WIDTHS and not trace.has_parts:
        raise unsupported(
            "An epilogue returned a value that is one head wide.", "Compute it outside the call."
        )
    is_tile = traits & (ROWS | COLUMNS) == ROWS | COLUMNS
    matrix_shape = (math.prod(trace.lead) if traits & ROWS else 1, value.width)
    is_wide = is_tile and (not traits & OTHER_WIDTHS or value.width > 1)
    keeps_dtype = is_wide or value.dtype == torch.bool or (integer is not None and integer.is_from_operand)
    own = value.dtype if keeps_dtype else torch.float32
    dtype = chosen or own
    if dtype not in NATIVE_DTYPES:
        raise unsupported(
            f"An epilogue cannot return {dtype}.", "Cast the result to a floating dtype or to int32."
        )
    is_exact = integer is not None and not integer.is_small and not dtype.is_floating_point
    result = Result(shape, matrix_shape, dtype, is_tile, dtype not in (own, torch.float32))
    return result, integer.exact() if integer is not None and is_exact else value.number


def first_positions(operands: Sequence[Any]) -> list[int]:
    """For each operand, the position at which the same tensor first occurs.

    A tensor that is passed twice must get one proxy, because the epilogue could compare the two with `is`.
    """
    return [
        next(first for first, other in enumerate(operands) if isinstance(other, Tensor) and other is each)
        if isinstance(each, Tensor)
        else position
        for position, each in enumerate(operands)
    ]


def open_trace(
    inputs: Sequence[Input], sources: Sequence[Any], operands: dict[int, Tensor], takes_parts: bool = False
) -> list[Any]:
    """Starts a trace, and returns a proxy for each input and then for each operand.

    `operands` has the tensor operands by their position. The other arguments are as in `trace_epilogue`.
    """
    differs = [each.shape for each in inputs[1:] if each.shape != inputs[0].shape]
    has_parts = (
        takes_parts and all(each.shape[:-1] == inputs[0].shape[:-1] and each.shape[-1] > 0 for each in inputs)
        if differs
        else False
    )
    if differs and not has_parts:
        shapes = [list(each.shape) for each in inputs]
        raise ValueError(
            f"The inputs of a traced function must have one shape, but have {shapes}. In `linear` and `mlp` "
            "their widths may differ, if none is zero."
        )
    trace = Trace(Proxy, inputs[0], sources[0])
    trace.takes_parts, trace.has_parts = takes_parts, has_parts
    values = []
    for shape, dtype, requires_grad in inputs:
        traits = TILE & ~FULL_WIDTH | trace.trait_of(shape[-1]) | TRAINED * requires_grad
        values.append(trace.add("accumulator", traits, len(shape), dtype, shape[-1]))
    values += [trace.add_argument(each, f"operands[{position}]") for position, each in operands.items()]
    for source in sources:
        if isinstance(source, Tensor):
            trace.watch(source)
    return values


def close_trace(
    trace: Trace, values: Sequence[Any], is_single: bool, out_dtype: OutDType = None, in_floats: bool = False
) -> TracedEpilogue:
    """Ends a trace whose results are `values`. `out_dtype` and `in_floats` are as in `trace_epilogue`."""
    try:
        trace.check_unchanged()
        trace.check_length(len(values))
        dtypes = result_dtypes(trace.dtype if in_floats else out_dtype, len(values))
        results, lines = zip(
            *[_describe(value, trace, dtype) for value, dtype in zip(values, dtypes, strict=True)],
            strict=True,
        )
    finally:
        trace.close()
    if not trace.has_parts:
        return _finished(trace, lines, list(results), is_single)
    pieces = _pieces_of(trace, [_flat(value) for value in values], lines, results, is_single)
    return TracedEpilogue("", "", [], list(results), is_single, [], pieces)


def _finished(trace: Trace, lines: Sequence[int], results: list[Result], is_single: bool) -> TracedEpilogue:
    program = "\n".join([*trace.lines, "return " + " ".join(map(str, lines))])
    return TracedEpilogue(program, trace.flags, trace.numbers, results, is_single, trace.bound_operands())


def _pieces_of(
    trace: Trace, values: Sequence[Traced], lines: Sequence[int], results: Sequence[Result], is_single: bool
) -> list[TracedPiece]:
    """`values` are the results as flat values."""
    widths = [value.width if value.traits & COLUMNS else 0 for value in values]
    pieces = []
    for own, products, found in divided(trace, list(zip(lines, widths, strict=True))):
        own.close()
        described = []
        for position, _, _ in found:
            result, shape = results[position], tuple(values[position].sizes)
            if widths[position]:
                shape = (*shape[:-1], own.columns)
                result = result._replace(matrix_shape=(result.matrix_shape[0], own.columns))
            described.append(result._replace(shape=shape))
        epilogue = _finished(own, [line for _, line, _ in found], described, is_single)
        pieces.append(
            TracedPiece(epilogue, products, [(position, repeats) for position, _, repeats in found])
        )
    return pieces


@torch.compiler.disable  # type: ignore[untyped-decorator]
def trace_epilogue(
    epilogue: Callable[..., Any],
    inputs: Sequence[Input],
    sources: Sequence[Any],
    operands: Sequence[Any],
    out_dtype: OutDType = None,
    *,
    in_floats: bool = False,
    hides_rows: bool = False,
    is_reused: bool = False,
    takes_parts: bool = False,
) -> TracedEpilogue:
    """Traces `epilogue(*inputs, *operands)`.

    Args:
        epilogue: the user's function.
        inputs: the tiles that the kernel computes, all of one shape.
        sources: what the kernel computes them from, such as `x` and the weights. The epilogue must not change
            these. The first is a tensor, and gives the call's device.
        operands: tensors and numbers. Each tensor's role follows from how it broadcasts to the inputs.
        out_dtype: as in `stretto.linear`.
        in_floats: converts the results to the dtype of the inputs, because they go on into a GEMM.
        hides_rows: refuses an epilogue that depends on the number of rows.
        is_reused: later calls will run this trace on other tensors, so a tensor that is passed twice gets
            two proxies.
        takes_parts: the caller can run `TracedEpilogue.pieces`. The inputs may then differ in width, and the
            epilogue may divide them or view them by heads.
    """
    firsts = range(len(operands)) if is_reused else first_positions(operands)
    tensors = {
        position: each
        for position, each in enumerate(operands)
        if isinstance(each, Tensor) and firsts[position] == position
    }
    values = open_trace(inputs, sources, tensors, takes_parts)
    trace: Trace = values[0].trace
    try:
        trace.hides_rows = hides_rows
        # A write through `.data` does not change a tensor's version, so it would go unnoticed. If the
        # epilogue mentions `data`, captured tensors are copied when they are read.
        trace.copies_captured = "data" in getattr(getattr(epilogue, "__code__", None), "co_names", ())
        trace.number_operands = [each for each in operands if isinstance(each, int | float)]
        by_position = dict(zip(tensors, values[len(inputs) :], strict=True))
        arguments = [by_position.get(first, operands[first]) for first in firsts]
        # An autograd.Function would otherwise show the proxies that it saves to checkpointing and offloading.
        with without_saving_hooks():
            results, is_single = listed(with_true_types(epilogue)(*values[: len(inputs)], *arguments))
            return close_trace(trace, results, is_single, out_dtype, in_floats)
    finally:
        trace.close()
