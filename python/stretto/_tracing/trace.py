"""The program being recorded, and the operands that it reads."""

from __future__ import annotations

import contextlib
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from stretto._core.arguments import autocast_dtype, broadcast_rows, check_tensor, on_meta
from stretto._core.limits import MAX_POSITIONS, check_size
from stretto._core.precision import FLOATING
from stretto._tracing import integers
from stretto._tracing.errors import too_large, unsupported
from stretto._tracing.traced import (
    ALL_ROWS,
    COLUMNS,
    FULL_WIDTH,
    OTHER_WIDTHS,
    ROWS,
    TRAINED,
    UNSQUEEZED,
    Traced,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

# Eight times the limits on a finished program, in which equal operations have been merged.
_MAX_LINES = 16384
_MAX_BINDINGS = 1024

_AS_IT_IS = contextlib.nullcontext()
_EXTENTS = ("number", "per_row", "per_column", "tile")
NATIVE_DTYPES = (*FLOATING, torch.bool, torch.int32, torch.int64)


class Input(NamedTuple):
    """A tile that the kernel computes itself and passes to the traced function, such as a GEMM's product."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # The dtype that it would have in eager PyTorch.
    requires_grad: bool


class Trace:
    """A program's lines, in the text format of src/program/parse.hpp, and the operands that it reads."""

    AXES = ROWS | COLUMNS
    # Whether the native library chooses each integer's width, so that none is computed in fp32.
    has_typed_integers = False

    def __init__(self, value_type: Callable[..., Traced], first: Input, like: Tensor) -> None:
        """`first` gives the shape of a tile, and `like` is any tensor on the call's device."""
        self.value_type = value_type
        self.like = like
        self.dtype = first.dtype
        self.lead = tuple(first.shape[:-1])
        self.columns = first.shape[-1]
        self.other_widths: list[int] = []
        self.head_size = 0
        # Whether the operation can run a trace in pieces, and whether this one needs that. See pieces.py.
        self.takes_parts = False
        self.has_parts = False
        self.line_widths: dict[int, int] = {}  # For lines that work on a whole row, if that is not N wide.
        self.had_gradients = torch.is_grad_enabled()
        self.hides_rows = False
        self.is_open = True
        self.is_in_backward = False
        # Values made while autograd was not recording, as in the forward pass of an autograd.Function.
        self.made_unseen: list[Traced] = []
        self.functions: list[Any] = []  # The autograd nodes whose `backward` has been traced.
        self.lines: list[str] = []
        # A letter for each operand: "n" for a number, "t" for a tensor, and "r" for a tensor that repeats
        # down the rows or across the heads.
        self.flags = ""
        self.operands: list[Tensor | None] = []
        self.names: dict[int, str] = {}  # By id, those of the operands that are bound when first used.
        self.numbers: list[float] = []
        self.integers: list[int] = []  # The numbers that are typed integers.
        self.trained_tables: list[int] = []  # The trained operands that have rows and are narrower than N.
        self.number_operands: list[float] = []
        self.captured: list[tuple[Tensor, Traced]] = []
        self.versions: list[tuple[Tensor, int]] = []
        # The storages of tensors that the epilogue tried to update in place, such as `t` in `t += value`.
        self.overwritten: list[StorageWeakRef] = []
        self.copies_captured = False

    @property
    def promotes_to_fp32(self) -> bool:
        """Whether CUDA autocast is on, under which PyTorch runs functions such as `exp` in fp32."""
        return not self.like.is_cpu and autocast_dtype(self.like) is not None

    def max_rows(self) -> int:
        """An upper bound on the number of rows.

        It is coarse, so that most batch sizes give the same program, and it adds no guard on a symbolic size.
        """
        rows = math.prod(self.lead)
        return 2**20 if isinstance(rows, int) and rows <= 2**20 else 2**31

    def trait_of(self, width: int) -> int:
        if width == self.columns:
            return FULL_WIDTH
        if width not in self.other_widths:
            self.other_widths.append(int(width))
        return 2 * FULL_WIDTH << self.other_widths.index(width)

    def widths_in(self, traits: int) -> list[int]:
        widths = (self.columns, *self.other_widths)
        return [width for position, width in enumerate(widths) if traits & FULL_WIDTH << position]

    def width_of(self, traits: int) -> int:
        if traits & OTHER_WIDTHS:
            return self.widths_in(traits)[0]
        return self.columns if traits & COLUMNS else 1

    def bound_operands(self) -> list[Tensor | None]:
        """The native library sums a gradient over one axis of repeats, so PyTorch repeats the heads."""
        return [
            tensor.tile(self.columns // tensor.shape[-1])
            if tensor is not None and position in self.trained_tables
            else tensor
            for position, tensor in enumerate(self.operands)
        ]

    def close(self) -> None:
        self.is_open = False
        self.captured, self.versions, self.made_unseen, self.functions = [], [], [], []

    def watch(self, tensor: Tensor) -> None:
        """Notes the tensor's version, so that `check_unchanged` can tell if the epilogue modifies it."""
        if not tensor.is_inference():
            self.versions.append((tensor, tensor._version))

    def check_unchanged(self) -> None:
        """Refuses an epilogue that has modified a tensor in place.

        The kernel would not match eager PyTorch, because it reads its operands only after the epilogue has
        returned, and writes only its results.
        """
        if any(tensor._version != version for tensor, version in self.versions):
            raise unsupported(
                "The epilogue changes a tensor in place after it has used it.",
                "Write `a = a * b`, or clone it.",
            )
        if not all(each.expired() for each in self.overwritten):
            raise _cannot_write()

    def add(self, line: str, traits: int, ndim: int, dtype: torch.dtype, width: int | None = None) -> Any:
        return self.wrap(self.append(line, width), traits, ndim, dtype)

    def add_integer(self, integer: integers.Integer, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        integer = integers.within(integer, dtype)
        value = self.value_type(self, integer.number, traits & ~TRAINED, ndim, dtype)
        value.integer = integer
        return value

    def wrap(self, number: int, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        """Makes the proxy for a line. Under `no_grad` the value is detached."""
        if traits & TRAINED and not (dtype.is_floating_point and torch.is_grad_enabled()):
            traits &= ~TRAINED
            if self.had_gradients and dtype.is_floating_point:
                number = self.append(f"detach {number}")
        value = self.value_type(self, number, traits, ndim, dtype)
        if self.had_gradients and not (torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()):
            value.may_get_node = True
            self.made_unseen.append(value)
        return value

    def check_length(self, results: int = 0) -> None:
        """Stops an epilogue that is far too large, such as a runaway loop.

        The native library checks the exact limits, after it has merged repeated operations.
        """
        if len(self.lines) > _MAX_LINES:
            raise too_large(f"has taken more than {_MAX_LINES} steps")
        if len(self.operands) + results > _MAX_BINDINGS:
            raise too_large(f"has more than {_MAX_BINDINGS} operands, numbers and results")

    def append(self, line: str, width: int | None = None) -> int:
        """`width` is for `line_widths`."""
        if not self.is_open:
            raise unsupported(
                "This value was kept from an epilogue, but existed only inside its kernel.",
                "Return it from the epilogue, and use the call's result.",
            )
        if width is not None:
            self.line_widths[len(self.lines)] = width
        self.lines.append(line)
        if len(self.lines) > _MAX_BINDINGS:
            self.check_length()
        return len(self.lines) - 1

    def add_number(self, value: float) -> int:
        self.flags += "n"
        self.operands.append(None)
        self.numbers.append(float(value))
        return self.append("number")

    def add_integer_number(self, value: int) -> integers.Integer:
        self.integers.append(value)
        return integers.typed(self, "index_number", value, value)

    def value_of(self, tensor: Tensor) -> Any:
        """The proxy for a tensor. One that the epilogue captured or made becomes a new operand."""
        if isinstance(tensor, Traced):
            if tensor.trace is not self:
                raise unsupported(
                    "This value belongs to another call's epilogue.", "Return it, and pass the result."
                )
            return tensor
        if not isinstance(tensor, Tensor):
            raise unsupported(
                f"A {type(tensor).__name__} is given where a tensor is needed.", "Pass a tensor."
            )
        if self.overwritten and StorageWeakRef(tensor.untyped_storage()) in self.overwritten:
            raise _cannot_write()
        for known, value in self.captured:
            if known is tensor:
                return value
        name = self.names.get(id(tensor), "a tensor in the epilogue")
        # The tensor is copied if its version counter could not show a later change.
        if self.copies_captured or tensor.is_inference():
            with self._as_when_called():
                return self.add_operand(tensor.clone(), name)
        value = self.add_operand(tensor, name)
        self.captured.append((tensor, value))
        return value

    def add_argument(self, tensor: Tensor, name: str) -> Any:
        """What the epilogue gets for an operand.

        One that does not broadcast to the product may still fit a part of it, or a view by heads. It then
        stays a tensor, like one that is captured.
        """
        if self.takes_parts and tensor.dim() > 0 and self._rows_if_it_fits(tensor) is None:
            self.watch(tensor)
            self.names[id(tensor)] = name
            return tensor
        return self.add_operand(tensor, name)

    def add_operand(self, tensor: Tensor, name: str) -> Any:
        """Adds a tensor operand and returns its proxy.

        Its shape decides whether it is a scalar, a vector per row or per column, or a tile.
        """
        self.watch(tensor)
        with self._as_when_called():
            bound, traits, repeats = self._classify(self._converted(tensor, name), name)
        self.flags += "r" if repeats else "t"
        self.operands.append(bound)
        number = self.append(_EXTENTS[traits & (ROWS | COLUMNS)])
        value = self.value_type(
            self, number, traits | TRAINED * tensor.requires_grad, tensor.dim(), tensor.dtype
        )
        if integers.is_integer(tensor.dtype):
            value.integer = integers.of_operand(self, number, tensor.dtype)
        vars(value).update(source=tensor, _is_param=isinstance(tensor, torch.nn.Parameter))
        value.is_aliased = True  # It aliases the caller's tensor, so in-place operations are refused.
        return value

    def use_positions(self, function: str, *, of_rows: bool) -> None:
        """Checks that the row or column indices are exact in fp32, in which the kernel counts them."""
        axis, count = ("rows", math.prod(self.lead)) if of_rows else ("columns", self.columns)
        check_size(f"With `{function}`, the product's number of {axis}", count, MAX_POSITIONS)

    def use_parts(self) -> None:
        if not self.takes_parts:
            raise unsupported(
                "Only an epilogue of `linear` or `mlp` can divide its values, or view them by heads.",
                "Work on whole values, with the functions of heads in stretto.fn.",
            )
        self.has_parts = True

    def use_heads(self) -> None:
        self.use_parts()
        if self.is_in_backward or (self.had_gradients and not torch._C._is_fwd_grad_enabled()):
            raise unsupported(
                "An autograd.Function in an epilogue cannot work on a view by heads.",
                "Pass it flat values, and use the functions of heads in stretto.fn.",
            )

    def use_head_size(self, size: int, width: int) -> None:
        if size <= 0 or size % 1 != 0 or width % size != 0 or self.head_size not in (0, size):
            raise unsupported(
                f"A head size of {size} does not fit: N is {width}"
                + (f" and the epilogue already uses heads of {self.head_size}." if self.head_size else "."),
                "Use one head size that divides N.",
            )
        self.head_size = size

    def _as_when_called(self) -> contextlib.AbstractContextManager[Any]:
        """Restores the gradient mode of the call, for casting or copying an operand.

        The epilogue may first read an operand under `no_grad`, and the operand may still need its gradient.
        """
        return torch.enable_grad() if self.had_gradients and not torch.is_grad_enabled() else _AS_IT_IS

    def _converted(self, tensor: Tensor, name: str) -> Tensor:
        if self.like.is_meta and not tensor.is_meta:
            tensor = on_meta(tensor)  # A dry run on meta tensors has captured a real tensor.
        if tensor.dim() == 0 and (tensor.is_cpu or tensor.dtype == torch.float64):
            # PyTorch takes such a tensor as a number, whatever its device and precision.
            tensor = tensor.to(self.like.device, torch.float32 if tensor.is_floating_point() else None)
        check_tensor(name, tensor, self.like)
        if tensor.dtype in NATIVE_DTYPES:
            return tensor
        if tensor.dtype in (torch.uint8, torch.int8, torch.int16):
            return tensor.to(torch.int32)
        raise unsupported(
            f"`{name}` is {tensor.dtype}, but the maths runs in float32.", "Cast it to float32."
        )

    def _rows_if_it_fits(self, tensor: Tensor) -> tuple[Tensor, bool] | None:
        """As `broadcast_rows`, but the width must fit too. With parts, that is checked where it is used."""
        width = tensor.shape[-1]
        fits = width == self.columns or (width != 0 and (self.has_parts or self.columns % width == 0))
        return broadcast_rows(tensor, self.lead) if fits else None

    def _classify(self, tensor: Tensor, name: str) -> tuple[Tensor, int, bool]:
        """Returns the tensor for the kernel, its traits, and whether it repeats along rows or heads."""
        if tensor.dim() == 0:
            return tensor, 0, False
        width = tensor.shape[-1]
        is_full = width == self.columns and not (width == 1 and self.has_parts)
        if tensor.dim() == 1 and is_full:
            return tensor, COLUMNS | UNSQUEEZED | FULL_WIDTH, False

        found = self._rows_if_it_fits(tensor)
        if found is None:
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
        if is_full:
            return bound, traits | COLUMNS | UNSQUEEZED | FULL_WIDTH, repeats
        if width == 1:
            return bound, traits, repeats

        traits |= COLUMNS | UNSQUEEZED | self.trait_of(width)
        if traits & ROWS and bound.requires_grad:
            self.trained_tables.append(len(self.operands))
            return bound, traits, repeats
        return bound, traits, True


def _cannot_write() -> Exception:
    return unsupported(
        "An epilogue cannot write a value into a tensor.", "Return the value, and store the call's result."
    )


def _same_sizes(own: Sequence[int], lead: tuple[int, ...]) -> bool:
    return (1,) * (len(lead) - len(own)) + tuple(own) == lead
