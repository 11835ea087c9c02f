"""What is known about each value of the program that is being recorded."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stretto._tracing import integers
from stretto._tracing.custom_backward import edge_of, with_own_gradients
from stretto._tracing.errors import EpilogueError, unsupported

if TYPE_CHECKING:
    from collections.abc import Callable

    from stretto._tracing.trace import Trace

# A value's traits: bits that describe its shape and whether it needs a gradient. An elementwise result has
# the union of its arguments' traits.
ROWS = 1  # It varies from row to row.
COLUMNS = 2  # It varies along the last dimension.
ALL_ROWS = 4  # Its leading dimensions are all there, unlike those of a [1, S, N] operand.
SQUEEZED = 8  # It has one element per row and has lost its last dimension, as after `sum(-1)`.
UNSQUEEZED = 16  # It is not a scalar, and its last dimension lines up with the columns.
TRAINED = 32  # It requires a gradient.
FULL_WIDTH = 64  # Its last dimension is N, the width of the first product.
OTHER_WIDTHS = ~127  # Each further bit stands for a width that the trace has met, such as that of a head.
WIDTHS = FULL_WIDTH | OTHER_WIDTHS
TILE = ROWS | COLUMNS | ALL_ROWS | UNSQUEEZED | FULL_WIDTH

_NOWHERE = torch.device("meta")


class Traced(Tensor):
    """A value of the program: a tensor without memory. proxy.py adds its methods and operators."""

    # These override the attributes of `Tensor` that have the same names.
    trace: Trace = None  # type: ignore[assignment]
    ndim: int = 0
    dtype: torch.dtype = torch.float32

    integer: integers.Integer | None = None
    is_aliased = False
    _is_param = False  # What `isinstance(value, nn.Parameter)` reads.
    may_get_node = False  # An autograd.Function may return this value, and so give it a `grad_fn`.
    heads: tuple[int, int] | None = None  # The last two sizes of a view by heads. See heads.py.
    _flat: Traced
    _number: int
    _traits: int

    def __new__(cls, trace: Trace, number: int, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        is_leaf = bool(traits & TRAINED) and trace.had_gradients
        self = Tensor._make_wrapper_subclass(cls, (), dtype=dtype, device=_NOWHERE, requires_grad=is_leaf)
        vars(self).update(trace=trace, _number=number, _traits=traits, ndim=ndim, dtype=dtype)
        return self

    @property
    def number(self) -> int:
        """The number of the program's line that computes this value."""
        if self.heads is not None:
            raise _is_by_heads()
        if self.may_get_node:
            self.follow_node()
        return self._number

    @property
    def traits(self) -> int:
        if self.heads is not None:
            raise _is_by_heads()
        if self.may_get_node:
            self.follow_node()
        return self._traits

    def follow_node(self) -> None:
        """If an autograd.Function has returned this value, traces its `backward` and attaches it."""
        if self.may_get_node and not self.trace.is_in_backward and edge_of(self)[0] is not None:
            self.may_get_node = False
            self._number = with_own_gradients(self.trace, self)
            self._traits |= TRAINED

    def become(self, number: int, traits: int, ndim: int) -> None:
        """Makes this object stand for another line of the program, as an in-place operation does."""
        self._number, self._traits, self.ndim = number, traits, ndim
        if self.trace.had_gradients and edge_of(self)[0] is None:
            with torch._C.DisableTorchFunctionSubclass():
                Tensor.requires_grad_(self, bool(traits & TRAINED))

    @property
    def width(self) -> int:
        """The number of columns along which it varies, or 1."""
        return self.trace.width_of(self.traits)

    @property
    def is_tile(self) -> bool:
        """Whether it has the full shape of a product, or of a part of one."""
        traits = self.traits | FULL_WIDTH * self.trace.has_parts
        return traits & TILE == TILE

    @property
    def sizes(self) -> torch.Size:
        if self.heads is not None:
            return torch.Size((*self._flat.sizes[:-1], *self.heads))
        trace, traits = self.trace, self.traits
        if traits & ROWS and not traits & ALL_ROWS:
            raise unsupported(
                "This value is broadcast over some leading dimensions but not others.",
                "Combine it with the matrix product first, or work on it before the call.",
            )
        sizes = trace.lead if traits & ROWS else ()
        if not traits & SQUEEZED and self.ndim > 0:
            sizes += (self.width,)
        return torch.Size(((1,) * self.ndim + sizes)[len(sizes) :])

    def alias(self, traits: int, ndim: int, dtype: torch.dtype) -> Any:
        """The same value under another shape or dtype."""
        other = self.trace.wrap(self.number, traits, ndim, dtype)
        self.is_aliased = other.is_aliased = True
        other.integer = self.integer
        return other

    def tiled(self, width: int) -> Any:
        """This value repeated up to `width`. That takes no line, since a narrow operand repeats anyway."""
        if width % self.width != 0:
            raise unsupported(
                f"A value of width {self.width} cannot be repeated to the width {width}.",
                "Give it a width that divides the other.",
            )
        return self.alias(self.traits & ~WIDTHS | self.trace.trait_of(width), self.ndim, self.dtype)

    def by_heads(self, heads: int, size: int) -> Any:
        """A view of this value as [..., heads, size]. Nothing else may hold this object."""
        trace = self.trace
        trace.use_heads()
        view = trace.value_type(trace, self.number, self.traits & TRAINED, self.ndim + 1, self.dtype)
        view.heads, view._flat = (heads, size), self
        return view

    def flattened(self) -> Any:
        """The flat value of a view by heads."""
        self.trace.use_heads()
        return self._flat

    def keeping_heads(self, function: Callable[[Any], Any]) -> Any:
        """Applies a function that keeps a flat value's shape to this one, which may be a view by heads."""
        return function(self) if self.heads is None else function(self.flattened()).by_heads(*self.heads)

    def as_integer(self) -> integers.Integer:
        """This value as an `Integer`. It must be an integer or a boolean."""
        return self.integer or integers.from_float(self.trace, self.number, 0, 1)


def _is_by_heads() -> EpilogueError:
    return unsupported(
        "This operation cannot take a value that is viewed as [..., heads, head size].",
        "Apply it before the view or after `flatten(-2)`. For work in place, write `a = a + b`.",
    )
