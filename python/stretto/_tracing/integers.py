"""Exact integers in a program.

Programs compute in fp32, which is exact for small integers such as positions. Each integer carries the range
of its possible values. Only an operation whose result might be too large for that uses 64-bit arithmetic.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from stretto._tracing.errors import unsupported

if TYPE_CHECKING:
    from collections.abc import Callable

    from stretto._tracing.trace import Trace

_FLOAT_BITS = 24
_DIGIT_BITS = 22
_INT64 = torch.iinfo(torch.int64)


class Integer(NamedTuple):
    """An integer value of a program, which lies from `low` to `high`."""

    trace: Trace
    number: int  # The line that holds it in fp32, which rounds a large integer.
    exact: Callable[[], int]  # Returns the line that holds all 64 bits, and adds that line on first use.
    low: int
    high: int
    is_from_operand: bool = False

    @property
    def is_small(self) -> bool:
        """Whether fp32 may stand in for it."""
        return max(-self.low, self.high) < 2**_FLOAT_BITS and not self.trace.has_typed_integers


def is_integer(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and dtype != torch.bool


def _lazily(trace: Trace, line: Callable[[], str]) -> Callable[[], int]:
    return functools.cache(lambda: trace.append(line()))


def from_float(trace: Trace, number: int, low: int, high: int, is_from_operand: bool = False) -> Integer:
    exact = _lazily(trace, lambda: f"integer_from_float {number}")
    return Integer(trace, number, exact, low, high, is_from_operand)


def of_operand(trace: Trace, number: int, dtype: torch.dtype) -> Integer:
    limits = torch.iinfo(dtype)
    exact = _lazily(trace, lambda: f"integer_operand {number} {max(limits.bits, 32)}")
    return Integer(trace, number, exact, limits.min, limits.max, True)


def constant(trace: Trace, value: int) -> Integer:
    return from_float(trace, trace.append(f"constant {value}"), value, value)


def of_number(trace: Trace, value: int) -> Integer:
    """A Python integer as a run-time operand, so that changing it compiles nothing."""
    if not _INT64.min <= value <= _INT64.max:
        raise unsupported(f"The integer {value} does not fit in 64 bits.", "Write it as a float.")
    if trace.has_typed_integers:
        return trace.add_integer_number(value)
    rounded = from_float(trace, trace.add_number(value), value, value)
    if rounded.is_small:
        return rounded

    def from_digits() -> int:
        higher, digit = divmod(value, 2**_DIGIT_BITS)
        return add(
            mul(of_number(trace, higher), constant(trace, 2**_DIGIT_BITS)), of_number(trace, digit)
        ).exact()

    return rounded._replace(exact=functools.cache(from_digits))


def typed(trace: Trace, line: str, low: int = _INT64.min, high: int = _INT64.max) -> Integer:
    """Adds a line that defines a 64-bit integer. A range that overflows becomes the whole range of int64."""
    exact = trace.append(line)
    if low < _INT64.min or high > _INT64.max:
        low, high = _INT64.min, _INT64.max
    return Integer(trace, trace.append(f"integer_to_float {exact}"), lambda: exact, low, high)


def _exactly(line: str, low: int, high: int, *arguments: Integer) -> Integer:
    result = typed(arguments[0].trace, line, low, high)
    return (
        result._replace(is_from_operand=True) if any(each.is_from_operand for each in arguments) else result
    )


def _apply(name: str, low: int, high: int, *arguments: Integer, in_floats: bool = True) -> Integer:
    """Adds an operation, in fp32 if its arguments and result are small enough, and otherwise in 64 bits.

    `name` may include leading arguments, as in "where 3".
    """
    trace = arguments[0].trace
    if in_floats and max(-low, high) < 2**_FLOAT_BITS and all(each.is_small for each in arguments):
        number = trace.append(" ".join([name, *[str(each.number) for each in arguments]]))
        return from_float(trace, number, low, high, any(each.is_from_operand for each in arguments))
    return _exactly(
        " ".join([f"integer_{name}", *[str(each.exact()) for each in arguments]]), low, high, *arguments
    )


def add(x: Integer, y: Integer) -> Integer:
    return _apply("add", x.low + y.low, x.high + y.high, x, y)


def sub(x: Integer, y: Integer) -> Integer:
    return _apply("sub", x.low - y.high, x.high - y.low, x, y)


def mul(x: Integer, y: Integer) -> Integer:
    corners = [a * b for a in (x.low, x.high) for b in (y.low, y.high)]
    return _apply("mul", min(corners), max(corners), x, y)


def neg(x: Integer) -> Integer:
    return sub(constant(x.trace, 0), x)


def floor_divide(x: Integer, y: Integer) -> Integer:
    if y.low == y.high == 0:
        raise ZeroDivisionError("An epilogue divides an integer by zero.")
    bound = max(-x.low, x.high)
    return _apply("floor_divide", -bound, bound, x, y, in_floats=False)


def remainder(x: Integer, y: Integer) -> Integer:
    result = sub(x, mul(floor_divide(x, y), y))
    return result._replace(low=0, high=y.high - 1) if y.low > 0 else result


def _bitwise(name: str) -> Callable[[Integer, Integer], Integer]:
    def apply(x: Integer, y: Integer) -> Integer:
        end = 2 ** max(-x.low, x.high, -y.low, y.high).bit_length()
        low, high = (0 if x.low >= 0 and y.low >= 0 else -end), end - 1
        if name == "and" and max(x.low, y.low) >= 0:
            low, high = 0, min(each.high for each in (x, y) if each.low >= 0)
        return _apply(name, low, high, x, y, in_floats=False)

    return apply


def compare(name: str, x: Integer, y: Integer) -> int:
    """Returns the line that compares two integers.

    If either is small, fp32 is enough, because rounding cannot move a large integer onto or past a small one.
    """
    trace = x.trace
    if x.is_small or y.is_small:
        return trace.append(f"{name} {x.number} {y.number}")
    first, second = (y, x) if name in ("gt", "le") else (x, y)
    line = trace.append(f"integer_{'eq' if name in ('eq', 'ne') else 'lt'} {first.exact()} {second.exact()}")
    return trace.append(f"logical_not {line}") if name in ("ne", "le", "ge") else line


def where(condition: int, x: Integer, y: Integer) -> Integer:
    return _apply(f"where {condition}", min(x.low, y.low), max(x.high, y.high), x, y)


def maximum(x: Integer, y: Integer) -> Integer:
    return where(compare("lt", x, y), y, x)._replace(low=max(x.low, y.low))


def minimum(x: Integer, y: Integer) -> Integer:
    return where(compare("lt", x, y), x, y)._replace(high=min(x.high, y.high))


def within(x: Integer, dtype: torch.dtype) -> Integer:
    """Wraps `x` around into the range of `dtype`, as an overflow in PyTorch does."""
    limits = torch.iinfo(dtype)
    if limits.min <= x.low and x.high <= limits.max:
        return x
    bits = -limits.bits if limits.min < 0 else limits.bits
    return _exactly(f"integer_wrapped {x.exact()} {bits}", limits.min, limits.max, x)


def _inverted(x: Integer) -> Integer:
    return sub(constant(x.trace, -1), x)


def reduce(name: str, x: Integer, axis: str) -> Integer:
    trace = x.trace
    if name == "sum":
        return _sum(x, axis)
    if x.is_small:
        return from_float(trace, trace.append(f"{name} {x.number} {axis}"), x.low, x.high, x.is_from_operand)
    if name == "amin":
        return _inverted(reduce("amax", _inverted(x), axis))
    return _exactly(f"integer_amax {x.exact()} {axis}", x.low, x.high, x)


def _sum(x: Integer, axis: str) -> Integer:
    trace = x.trace
    count = trace.columns if axis == "row" else trace.max_rows()
    low, high = min(x.low, 0) * count, max(x.high, 0) * count

    def line() -> str:
        """The exact sum, which splits each integer into digits so narrow that their sums are exact in fp32.

        There are only four widths of digit, so that most batch sizes share one program.
        """
        real_count = trace.columns if axis == "row" else math.prod(trace.lead)
        digit_bits = next((bits for bits in (12, 8, 4, 1) if real_count <= 2 ** (_FLOAT_BITS - bits)), None)
        if digit_bits is None:
            raise unsupported(
                f"An epilogue cannot sum {real_count} integers exactly.", "Sum them after the call."
            )
        return (
            f"integer_sum {x.exact()} {64 if x.low < 0 else max(x.high.bit_length(), 1)} {digit_bits} {axis}"
        )

    if not x.is_small or (x.low < 0 and max(-low, high) >= 2**_FLOAT_BITS):
        return _exactly(line(), low, high, x)
    # Without cancellation the fp32 sum is correct up to rounding, which is enough for most uses. The exact
    # sum is added only if something reads it.
    rounded = from_float(trace, trace.append(f"sum {x.number} {axis}"), low, high, x.is_from_operand)
    return rounded if rounded.is_small else rounded._replace(exact=_lazily(trace, line))


def pick(x: Integer, index: Integer) -> Integer:
    if x.is_small:
        return from_float(
            x.trace, x.trace.append(f"pick {x.number} {index.number}"), x.low, x.high, x.is_from_operand
        )
    return _exactly(f"integer_pick {x.exact()} {index.number}", x.low, x.high, x)


def _same(x: Integer) -> Integer:
    return x


COMPARISONS = frozenset(("lt", "le", "gt", "ge", "eq", "ne"))
# The integer form of each operation, by the name of its floating-point form.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "neg": neg,
    "abs": lambda x: maximum(x, neg(x)),
    "floor_divide": floor_divide,
    "remainder": remainder,
    "pick": pick,
    "where": lambda condition, x, y: where(condition.number, x, y),
    **{name: _bitwise(name) for name in ("and", "or", "xor")},
    **dict.fromkeys(("maximum", "clamp_min"), maximum),
    **dict.fromkeys(("minimum", "clamp_max"), minimum),
    **dict.fromkeys(("detach", "floor", "round"), _same),
}
