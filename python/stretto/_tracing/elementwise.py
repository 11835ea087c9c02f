"""Records elementwise operations, with the shapes and dtypes that eager PyTorch would give them."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from stretto._core.precision import FLOATING
from stretto._tracing import heads, integers
from stretto._tracing.errors import unsupported
from stretto._tracing.trace import Trace
from stretto._tracing.traced import OTHER_WIDTHS, SQUEEZED, TRAINED, UNSQUEEZED, WIDTHS, Traced

# Rules for how a result's dtype follows from the promoted dtype of the arguments.
SAME = 0
FLOAT = 1
BOOL = 2
AUTOCAST_FP32 = 3  # Like FLOAT, except that CUDA autocast runs the operation in fp32.

_INTEGERS = (int, torch.SymInt, Integral)
_NUMBERS = (float, *_INTEGERS, torch.SymFloat, Real)


def trace_of(arguments: Sequence[Any]) -> Trace:
    for argument in arguments:
        if isinstance(argument, Traced):
            return argument.trace
    raise unsupported(
        "A value of the epilogue is passed where only a constant can be.", "Pass a Python number."
    )


def common_dtype(arguments: Sequence[Any]) -> torch.dtype:
    """The dtype that PyTorch promotes these arguments to.

    Floats outrank integers, which outrank booleans. Within a kind, a tensor with dimensions outranks a 0-d
    tensor, which outranks a Python number.
    """
    best, best_rank = torch.bool, -1
    for argument in arguments:
        if isinstance(argument, Tensor):
            dtype, weight = argument.dtype, 2 if argument.ndim > 0 else 1
        else:
            dtype = (
                torch.bool
                if isinstance(argument, bool)
                else torch.int64
                if isinstance(argument, _INTEGERS)
                else torch.get_default_dtype()
            )
            weight = 0
        rank = weight + (6 if dtype.is_floating_point else 0 if dtype == torch.bool else 3)
        if rank > best_rank:
            best, best_rank = dtype, rank
        elif rank == best_rank and dtype != best:
            best = torch.promote_types(best, dtype)
    return torch.float32 if best == torch.float64 else best


def result_dtype(trace: Trace, rule: int, common: torch.dtype) -> torch.dtype:
    if rule == SAME:
        return common
    if rule == BOOL:
        return torch.bool
    floating = common if common.is_floating_point else torch.get_default_dtype()
    return (
        torch.float32
        if floating not in FLOATING or (rule == AUTOCAST_FP32 and trace.promotes_to_fp32)
        else floating
    )


def record(
    name: str,
    arguments: Sequence[Any],
    rule: int = SAME,
    suffix: str = "",
    dtype: torch.dtype | None = None,
    width: int | None = None,
) -> Any:
    """Adds the line `name arguments suffix` to the program, and returns the proxy for its result.

    The arguments may be proxies, ordinary tensors and Python numbers. `width` is for
    `Trace.line_widths`.
    """
    trace = trace_of(arguments)
    for view in arguments if trace.has_parts else ():
        if isinstance(view, Traced) and view.heads is not None:
            return heads.elementwise(lambda flat: record(name, flat, rule, suffix, dtype), arguments, view)
    values: list[Any] = []
    traits, ndim = 0, 0
    common, is_common = None, True
    for argument in arguments:
        if isinstance(argument, Tensor):
            if not isinstance(argument, Traced) or argument.trace is not trace:
                argument = trace.value_of(argument)
            traits |= argument.traits
            ndim = max(ndim, argument.ndim)
            is_common = is_common and (common is None or argument.dtype == common)
            common = argument.dtype
        elif not isinstance(argument, _NUMBERS):
            raise unsupported(
                f"`{name}` was given a {type(argument).__name__}.", "Pass a tensor or a number."
            )
        values.append(argument)
    if traits & (SQUEEZED | OTHER_WIDTHS):
        _check_broadcast(traits, trace)
    if not (is_common and common in FLOATING):
        common = common_dtype(values)
    dtype = dtype or result_dtype(trace, rule, common)

    if name in integers.COMPARISONS and integers.is_integer(common):
        sides = [integers.within(each, common) for each in _as_integers(trace, values)]
        return trace.wrap(integers.compare(name, *sides), traits, ndim, dtype)
    if integers.is_integer(dtype):
        return trace.add_integer(integers.OPERATIONS[name](*_as_integers(trace, values)), traits, ndim, dtype)
    numbers = [each.number if isinstance(each, Traced) else trace.add_number(each) for each in values]
    return trace.add(f"{name} {' '.join(map(str, numbers))}{suffix}", traits, ndim, dtype, width)


def _as_integers(trace: Trace, values: Sequence[Any]) -> list[integers.Integer]:
    values = [
        cast(each, torch.int64) if isinstance(each, Traced) and each.dtype.is_floating_point else each
        for each in values
    ]
    return [
        each.as_integer() if isinstance(each, Traced) else integers.of_number(trace, int(each))
        for each in values
    ]


def _check_broadcast(traits: int, trace: Trace) -> None:
    if traits & SQUEEZED and traits & UNSQUEEZED:
        raise unsupported(
            "A row's reduction has lost its last dimension, so it would broadcast along the wrong axis here.",
            "Reduce with keepdim=True, and give per-row operands a last dimension of 1.",
        )
    if (traits & WIDTHS).bit_count() > 1:
        widths = sorted(trace.widths_in(traits))
        raise unsupported(
            f"A value of width {widths[0]} cannot be broadcast to the width {widths[-1]} in an epilogue.",
            "If it is one head wide, use stretto.fn.repeat_heads or stretto.fn.rope. If it has a value "
            "for each head, use `repeat_interleave`. Otherwise return both, and combine them after the call.",
        )


def cast(value: Traced, dtype: torch.dtype) -> Any:
    if dtype == value.dtype and dtype not in (torch.bfloat16, torch.float16):
        return value
    if value.heads is not None:
        return value.keeping_heads(lambda flat: cast(flat, dtype))
    if dtype == torch.bool:
        return record("ne", (value, 0), BOOL)
    if dtype == torch.float32:
        return copy_of(value, dtype)
    if dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
        trace, limits = value.trace, torch.iinfo(torch.int64)
        if value.dtype.is_floating_point:
            whole = trace.append(f"detach {truncated(value).number}")
            return trace.add_integer(
                integers.from_float(trace, whole, limits.min, limits.max), value.traits, value.ndim, dtype
            )
        return trace.add_integer(value.as_integer(), value.traits, value.ndim, dtype)
    if dtype not in FLOATING:
        raise unsupported(f"An epilogue cannot cast to {dtype}.", "Cast the call's result instead.")
    result = record("round_bfloat16" if dtype == torch.bfloat16 else "round_float16", (value,), dtype=dtype)
    if dtype == value.dtype:
        value.is_aliased = result.is_aliased = True  # In eager PyTorch they would be one tensor.
    return result


def copy_of(value: Traced, dtype: torch.dtype) -> Any:
    """A new value that equals `value`. `dtype` must be the value's own dtype or float32."""
    if value.heads is not None:
        return value.keeping_heads(lambda flat: copy_of(flat, dtype))
    if integers.is_integer(dtype):
        return value.trace.add_integer(value.as_integer(), value.traits, value.ndim, dtype)
    return record("mul", (value, value.trace.add("constant 1", 0, 0, dtype)), dtype=dtype)


def truncated(value: Traced) -> Any:
    down, up = record("floor", (value,)), record("neg", (record("floor", (record("neg", (value,)),)),))
    return record("where", (record("lt", (value, 0), BOOL), up, down), dtype=value.dtype)


def overwrite(target: Any, result: Traced) -> Any:
    """Performs an in-place operation, by making the proxy `target` stand for `result` from now on."""
    skips_autograd = target.traits & TRAINED and not torch.is_grad_enabled()
    if target.is_aliased or skips_autograd:
        raise unsupported(
            "An epilogue cannot work in place on an operand, on a value with a view, or under no_grad.",
            "Write `a = a + b`.",
        )
    if not torch.can_cast(result.dtype, target.dtype):
        raise unsupported(
            f"A {result.dtype} value cannot be written into a {target.dtype} one.", "Write `a = a + b`."
        )
    if target.traits & WIDTHS != result.traits & WIDTHS:
        raise unsupported(
            f"A value of width {result.width} cannot be written into one of width {target.width}.",
            "Write `a = a + b`.",
        )
    if integers.is_integer(target.dtype):
        result = cast(result, target.dtype)
        target.integer = result.integer
    for value in tuple(target.trace.made_unseen):
        # If an autograd.Function made this value from `target`, its `backward` must be traced before `target`
        # changes.
        value.follow_node()
    target.become(result.number, result.traits, result.ndim)
    return target
