"""The program being recorded, and what is known about each of its values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stretto._arguments import autocast_dtype, broadcast_rows, check_tensor, on_meta
from stretto._limits import MOST_POSITIONS, check_size
from stretto._precision import FLOATING
from stretto._tracing.errors import too_large, unsupported

if TYPE_CHECKING:
    from collections.abc import Sequence

# What a value is like. An elementwise result has the traits of all its arguments together.
ROWS = 1  # It varies from row to row.
COLUMNS = 2  # It varies along the last dimension.
ALL_ROWS = 4  # Its leading dimensions are all there, unlike those of a [1, S, N] operand.
SQUEEZED = 8  # It is one value a row with the last dimension dropped, so it broadcasts differently.
UNSQUEEZED = 16  # It varies, and its last dimension is the columns'.
HEAD_WIDE = 32  # Its last dimension is one head rather than N.
FULL_WIDTH = 64
TILE = ROWS | COLUMNS | ALL_ROWS | UNSQUEEZED | FULL_WIDTH

# Eight times what a program may have in the end.
_MOST_LINES = 16384
_MOST_BINDINGS = 1024

_EXTENTS = ("number", "per_row", "per_column", "tile")
NATIVE_DTYPES = (*FLOATING, torch.bool, torch.int32, torch.int64)


class Traced:
    """A value of the program. proxy.py adds the methods and operators of a tensor."""

    def __init__(self, trace: Trace, number: int, traits: int, ndim: int, dtype: torch.dtype) -> None:
        self.trace = trace
        self.number = number
        self.traits = traits
        self.ndim = ndim
        self.dtype = dtype
        self.is_aliased = False

    @property
    def shape(self) -> torch.Size:
        trace, traits = self.trace, self.traits
        if traits & ROWS and not traits & ALL_ROWS:
            raise unsupported(
                "This value is broadcast over some leading dimensions but not others.",
                "Combine it with the matrix product first, or work on it before the call.",
            )
        sizes = trace.lead if traits & ROWS else ()
        if not traits & SQUEEZED and self.ndim > 0:
            sizes += (trace.head_size if traits & HEAD_WIDE else trace.columns if traits & COLUMNS else 1,)
        return torch.Size(((1,) * self.ndim + sizes)[len(sizes) :])

    def alias(self, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        """The same value under another shape or dtype."""
        other = self.trace.wrap(self.number, traits, ndim, dtype)
        self.is_aliased = other.is_aliased = True
        return other


class Trace:
    """The lines of a program, in the form of src/program/parse.hpp, and what its operands are bound to."""

    def __init__(self, value_type: type[Traced], x: Tensor, columns: int) -> None:
        self.value_type = value_type
        self.x = x
        self.lead = tuple(x.shape[:-1])
        self.columns = columns
        self.head_size = 0
        self.had_gradients = torch.is_grad_enabled()
        self.promotes_to_fp32 = not x.is_cpu and autocast_dtype(x) is not None
        self.lines: list[str] = []
        self.flags = ""  # A letter for each operand; see read_operands in python/binding/arguments.hpp.
        self.operands: list[Tensor | None] = []
        self.numbers: list[float] = []
        self.number_operands: list[float] = []
        self.captured: list[tuple[Tensor, Traced]] = []

    def add(self, line: str, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        return self.wrap(self._append(line), traits, ndim, dtype)

    def wrap(self, number: int, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        if self.is_in_no_grad():
            number = self._append(f"detach {number}")
        return self.value_type(self, number, traits, ndim, dtype)

    def is_in_no_grad(self) -> bool:
        """Whether the epilogue itself has turned gradients off."""
        if not self.had_gradients or torch.is_grad_enabled():
            return False
        # Of the ways to turn them off, only an autograd.Function also turns off forward-mode ones.
        if not torch.compiler.is_compiling() and not torch._C._is_fwd_grad_enabled():
            raise unsupported(
                "An epilogue cannot use an autograd.Function, because its backward pass would be lost.",
                "Write `x + (f(x) - x).detach()` for a straight-through gradient, or use stretto.fn.custom.",
            )
        return True

    def check_length(self, results: int = 0) -> None:
        """Ends a runaway loop. The native library has the exact limits, as it merges repeated operations."""
        if len(self.lines) > _MOST_LINES:
            raise too_large(f"has taken more than {_MOST_LINES} steps")
        if len(self.operands) + results > _MOST_BINDINGS:
            raise too_large(f"has more than {_MOST_BINDINGS} operands, numbers and results")

    def _append(self, line: str) -> int:
        self.lines.append(line)
        if len(self.lines) > _MOST_BINDINGS:
            self.check_length()
        return len(self.lines) - 1

    def add_number(self, value: float) -> int:
        self.flags += "n"
        self.operands.append(None)
        self.numbers.append(float(value))
        return self._append("number")

    def value_of(self, tensor: Tensor) -> Any:
        """A tensor that the epilogue captured or made."""
        for known, value in self.captured:
            if known is tensor:
                return value
        value = self.add_operand(tensor, "a tensor in the epilogue")
        self.captured.append((tensor, value))
        return value

    def add_operand(self, tensor: Tensor, name: str) -> Any:
        """An operand's role follows from its shape."""
        bound, traits, repeats = self._classify(self._converted(tensor, name), name)
        self.flags += "r" if repeats else "t"
        self.operands.append(bound)
        number = self._append(_EXTENTS[traits & (ROWS | COLUMNS)])
        value = self.value_type(self, number, traits, tensor.dim(), tensor.dtype)
        value.is_aliased = True  # By the caller's tensor, which must not change.
        return value

    def use_positions(self, function: str, *, of_rows: bool) -> None:
        """Positions are counted in fp32."""
        axis, count = ("rows", math.prod(self.lead)) if of_rows else ("columns", self.columns)
        check_size(f"With `{function}`, the product's number of {axis}", count, MOST_POSITIONS)

    def use_head_size(self, size: int) -> None:
        if size <= 0 or size % 1 != 0 or self.columns % size != 0 or self.head_size not in (0, size):
            raise unsupported(
                f"A head size of {size} does not fit: N is {self.columns}"
                + (f" and the epilogue already uses heads of {self.head_size}." if self.head_size else "."),
                "Use one head size that divides N.",
            )
        self.head_size = size

    def _converted(self, tensor: Tensor, name: str) -> Tensor:
        if self.x.is_meta and not tensor.is_meta:
            tensor = on_meta(tensor)  # A tensor that was captured by a call that is only being described.
        if tensor.dim() == 0 and (tensor.is_cpu or tensor.dtype == torch.float64):
            # PyTorch takes such a tensor as a number, whatever its device and precision.
            tensor = tensor.to(self.x.device, torch.float32)
        check_tensor(name, tensor, self.x)
        if tensor.dtype in NATIVE_DTYPES:
            return tensor
        if tensor.dtype in (torch.uint8, torch.int8, torch.int16):
            return tensor.to(torch.int32)
        raise unsupported(
            f"`{name}` is {tensor.dtype}, but the maths runs in float32.", "Cast it to float32."
        )

    def _classify(self, tensor: Tensor, name: str) -> tuple[Tensor, int, bool]:
        """What to bind the operand to, its traits, and whether it repeats."""
        if tensor.dim() == 0:
            return tensor, 0, False
        width = tensor.shape[-1]
        if tensor.dim() == 1 and width == self.columns:
            return tensor, COLUMNS | UNSQUEEZED | FULL_WIDTH, False

        found = broadcast_rows(tensor, self.lead)
        if found is None or (width != self.columns and (width == 0 or self.columns % width != 0)):
            raise unsupported(
                f"`{name}` has shape {list(tensor.shape)}, "
                f"which does not broadcast to {[*self.lead, self.columns]}.",
                "For one value a row, give it a last dimension of 1.",
            )
        bound, repeats = found
        traits = 0
        if tuple(tensor.shape[:-1]) == self.lead or math.prod(bound.shape[:-1]) != 1:
            traits = ROWS | UNSQUEEZED | (ALL_ROWS if _same_sizes(tensor.shape[:-1], self.lead) else 0)
        else:
            repeats = False
        if width == self.columns:
            return bound, traits | COLUMNS | UNSQUEEZED | FULL_WIDTH, repeats
        if width == 1:
            return bound, traits, repeats

        self.use_head_size(int(width))
        traits |= COLUMNS | UNSQUEEZED | HEAD_WIDE
        if traits & ROWS and bound.requires_grad:
            # The native library sums a gradient over repeats along one axis only.
            return bound.tile(self.columns // width), traits, repeats
        return bound, traits, True


def _same_sizes(own: Sequence[int], lead: tuple[int, ...]) -> bool:
    return (1,) * (len(lead) - len(own)) + tuple(own) == lead
