"""Records elementwise operations, with the shapes and dtypes that eager PyTorch would give them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._precision import FLOATING
from stretto._tracing.errors import unsupported
from stretto._tracing.trace import FULL_WIDTH, HEAD_WIDE, SQUEEZED, UNSQUEEZED, Trace, Traced

# How a result's dtype follows from the common dtype of the arguments.
SAME = 0
FLOAT = 1
BOOL = 2
AUTOCAST_FP32 = 3  # As FLOAT, but CUDA autocast runs the operation in fp32.


def trace_of(arguments: Sequence[Any]) -> Trace:
    for argument in arguments:
        if isinstance(argument, Traced):
            return argument.trace
    raise unsupported(
        "A value of the epilogue is passed where only a constant can be.", "Pass a Python number."
    )


def common_dtype(arguments: Sequence[Any]) -> torch.dtype:
    """PyTorch's promotion: floats outrank integers, and within a kind dimensions outrank 0-d and numbers."""
    best, best_rank = torch.bool, -1
    for argument in arguments:
        if isinstance(argument, Traced | Tensor):
            dtype, weight = argument.dtype, 2 if argument.ndim > 0 else 1
        else:
            dtype = (
                torch.bool
                if isinstance(argument, bool)
                else torch.int64
                if isinstance(argument, int)
                else torch.float32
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
    return (
        common
        if common in FLOATING and not (rule == AUTOCAST_FP32 and trace.promotes_to_fp32)
        else torch.float32
    )


def record(
    name: str, arguments: Sequence[Any], rule: int = SAME, suffix: str = "", dtype: torch.dtype | None = None
) -> Any:
    """Adds the line `name arguments suffix`. Arguments are values, tensors and numbers."""
    trace = trace_of(arguments)
    line, traits, ndim = name, 0, 0
    common, is_common = None, True
    for given in arguments:
        argument = (
            trace.value_of(given) if not isinstance(given, Traced) and isinstance(given, Tensor) else given
        )
        if isinstance(argument, Traced):
            if argument.trace is not trace:
                raise unsupported(
                    "This value belongs to another call's epilogue.", "Return it, and pass the result."
                )
            line = f"{line} {argument.number}"
            traits |= argument.traits
            ndim = max(ndim, argument.ndim)
            is_common = is_common and (common is None or argument.dtype == common)
            common = argument.dtype
        elif isinstance(argument, int | float | torch.SymInt | torch.SymFloat):
            line = f"{line} {trace.add_number(argument)}"  # type: ignore[arg-type]
        else:
            raise unsupported(
                f"`{name}` was given a {type(argument).__name__}.", "Pass a tensor or a number."
            )
    if traits & (SQUEEZED | HEAD_WIDE):
        _check_broadcast(traits, trace)
    if dtype is None:
        dtype = result_dtype(
            trace, rule, common if is_common and common in FLOATING else common_dtype(arguments)
        )
    return trace.add(line + suffix, traits, ndim, dtype)


def _check_broadcast(traits: int, trace: Trace) -> None:
    if traits & SQUEEZED and traits & UNSQUEEZED:
        raise unsupported(
            "A row's reduction has lost its last dimension, so it would broadcast along the wrong axis here.",
            "Reduce with keepdim=True, and give per-row operands a last dimension of 1.",
        )
    if traits & HEAD_WIDE and traits & FULL_WIDTH:
        raise unsupported(
            f"A value of width {trace.head_size} does not broadcast to the width {trace.columns}.",
            "If it is one head wide, use stretto.fn.repeat_heads or stretto.fn.rope.",
        )


def cast(value: Traced, dtype: torch.dtype) -> Any:
    if dtype == value.dtype and dtype not in (torch.bfloat16, torch.float16):
        return value
    if dtype == torch.bool:
        return record("ne", (value, 0), BOOL)
    if dtype == torch.float32 or (not dtype.is_floating_point and not value.dtype.is_floating_point):
        return record("mul", (value, value.trace.add("constant 1", 0, 0, dtype)), dtype=dtype)
    if dtype not in FLOATING:
        raise unsupported(f"An epilogue cannot cast to {dtype}.", "Cast the call's result instead.")
    result = record("round_bfloat16" if dtype == torch.bfloat16 else "round_float16", (value,), dtype=dtype)
    if dtype == value.dtype:
        value.is_aliased = result.is_aliased = True  # In eager PyTorch they would be one tensor.
    return result


def overwrite(target: Any, result: Traced) -> Any:
    """An in-place operation: every name for `target` now means `result`."""
    if not isinstance(target, Traced) or target.is_aliased or target.trace.is_in_no_grad():
        raise unsupported(
            "An epilogue cannot work in place on an operand, on a value with a view, or under no_grad.",
            "Write `a = a + b`.",
        )
    target.number, target.traits, target.ndim = result.number, result.traits, result.ndim
    return target
