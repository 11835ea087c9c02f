"""What a mod gets by indexing a tensor: one value, a part that it can index further, or a short vector."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from stretto._tracing.elementwise import overwrite
from stretto._tracing.errors import unsupported
from stretto._tracing.proxy import IN_PLACE, OF_THE_INPUT, OPERATORS, UnknownAttributeError
from stretto._tracing.traced import Traced
from stretto._tracing.vocabulary import FUNCTIONS, Function

if TYPE_CHECKING:
    from stretto._tracing.mods import ModTrace

# A vector's operations are written out for each element.
_MAX_VECTOR = 128
_COMBINATIONS: dict[str, Function] = {
    "sum": FUNCTIONS["add"],
    "any": FUNCTIONS["logical_or"],
    "all": FUNCTIONS["logical_and"],
    "amax": FUNCTIONS["maximum"],
    "amin": FUNCTIONS["minimum"],
}
_PRODUCTS = ("dot", "inner", "matmul", "__matmul__")
# These functions of the vocabulary take a vector as a whole.
_OF_THE_WHOLE = ("numel", "is_floating_point", "is_complex", "squeeze")


class Vector:
    """A few values of a mod along one axis, such as `table[i]` for a matrix."""

    def __init__(self, trace: ModTrace, values: Sequence[Any]) -> None:
        self.trace = trace
        self._values = values
        self._is_from_function = _is_in_function()
        self._last_asked: tuple[Any, ...] = ()

    @property
    def values(self) -> Sequence[Any]:
        self._check_autograd()
        return self._values

    def _check_autograd(self) -> None:
        """To an autograd.Function a vector is no tensor, so it would pass no gradient through one."""
        if not self.trace.had_gradients or self.trace.is_in_backward:
            return
        if self._is_from_function != _is_in_function() and (self._is_from_function or self.requires_grad):
            _refuse_in_function()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Catches an autograd.Function that returns this vector untouched, such as a gradient reversal.

        Its `apply` asks whether the vector is a tensor both before and after it makes one autograd node.
        """
        caller, nodes = sys._getframe(1), torch._C._autograd._get_sequence_nr()
        before, self._last_asked = self._last_asked, (caller.f_code, caller.f_lasti, nodes)
        if before == (caller.f_code, caller.f_lasti, nodes - 1) and self.requires_grad:
            _refuse_in_function()
        return type(self)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self._values)])

    @property
    def dtype(self) -> torch.dtype:
        return self._values[0].dtype

    @property
    def requires_grad(self) -> bool:
        return any(each.requires_grad for each in self._values)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def squeeze(self, dim: int | None = None) -> Any:
        values = self.values
        return values[0] if len(values) == 1 else self

    def to(self, *targets: Any, **options: Any) -> Vector:
        return Vector(self.trace, [each.to(*targets, **options) for each in self.values])

    type_as = to

    def where(self, condition: Any, other: Any) -> Any:
        return apply("where", condition, self, other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return trace_in([args, list((kwargs or {}).values())]).dispatch(function, types, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in OF_THE_INPUT:
            return getattr(self.trace.like, name)
        if not any(name in names for names in (FUNCTIONS, IN_PLACE, _COMBINATIONS, _PRODUCTS)):
            raise UnknownAttributeError(str(self.trace.unknown(name)))
        return functools.partial(apply, name, self)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise unsupported("A mod cannot assign to a part of a vector.", "Use torch.where.")

    def __getitem__(self, index: Any) -> Any:
        *skipped, last = index if isinstance(index, tuple) else [index]
        if not isinstance(last, Integral | slice) or any(each is not Ellipsis for each in skipped):
            raise unsupported(
                "A mod can index a vector that it has computed only by a Python number.",
                "Index the tensor first.",
            )
        return Vector(self.trace, self.values[last]) if isinstance(last, slice) else self.values[int(last)]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise unsupported("A mod cannot branch on a tensor's values.", "Use torch.where(condition, a, b).")


class Part(Vector):
    """A tensor with some of its indices given. Each other axis is a range, and nothing is read yet."""

    def __init__(
        self, trace: ModTrace, tensor: Tensor, axes: Sequence[Any] | None = None, is_detached: bool = False
    ) -> None:
        super().__init__(trace, ())
        self._tensor = tensor
        # It is read later, when gradients may be on again.
        self._is_detached = is_detached or not torch.is_grad_enabled()
        self._axes = [range(size) for size in tensor.shape] if axes is None else axes

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(each) for each in self._axes if isinstance(each, range)])

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    @property
    def requires_grad(self) -> bool:
        return self._tensor.requires_grad and not self._is_detached

    @property
    def values(self) -> Sequence[Any]:
        self._check_autograd()
        if len(self.shape) != 1 or not 0 < self.shape[0] <= _MAX_VECTOR:
            raise unsupported(
                f"A mod computes with a tensor of shape {list(self.shape)}, but can take only single values "
                f"and vectors of 1 to {_MAX_VECTOR}.",
                "Give an index for each dimension, as in `table[h, q_idx]`.",
            )
        (free,) = [axis for axis, each in enumerate(self._axes) if isinstance(each, range)]
        before, after = self._axes[:free], self._axes[free + 1 :]
        return [self._load([*before, self.trace.whole_constant(index), *after]) for index in self._axes[free]]

    def __getitem__(self, index: Any) -> Any:
        self._check_autograd()
        entries = list(index) if isinstance(index, tuple) else [index]
        if any(map(is_vector, entries)):
            return self._gathered(entries)
        free = [axis for axis, each in enumerate(self._axes) if isinstance(each, range)]
        at = next((at for at, each in enumerate(entries) if each is Ellipsis), len(entries))
        given = len(entries) - (at < len(entries))
        if given > len(free):
            raise unsupported(
                f"A tensor of shape {list(self.shape)} is given {given} indices.",
                "Give one for each dimension.",
            )
        entries[at : at + 1] = [slice(None)] * (len(free) - given)
        axes = list(self._axes)
        for axis, entry in zip(free, entries, strict=True):
            axes[axis] = self._narrowed(axis, entry)
        if any(isinstance(each, range) for each in axes):
            return Part(self.trace, self._tensor, axes, self._is_detached)
        return self._load(axes)

    def _load(self, indices: Sequence[Any]) -> Any:
        value = self.trace.load(self._tensor, indices)
        return value.detach().clone() if self._is_detached and value.requires_grad else value

    def become_vector(self) -> None:
        """Reads the values for good. Indexing by a position copies, so they may change without the tensor."""
        self._values = self.values
        vars(object)["__class__"].__set__(self, Vector)

    def _gathered(self, entries: Sequence[Any]) -> Vector:
        """Indexes by vectors, such as a position plus an offset of shape [1]."""
        found = _for_each(self.trace, lambda *each: self[each], *entries)
        if any(map(is_vector, found.values)):
            raise unsupported(
                f"A mod indexes a tensor of shape {list(self.shape)} by a vector, which gives a matrix.",
                "Give an index for each dimension.",
            )
        return found

    def _narrowed(self, axis: int, entry: Any) -> Any:
        indices = self._axes[axis]
        if isinstance(entry, slice) and not any(
            isinstance(each, Tensor) for each in (entry.start, entry.stop, entry.step)
        ):
            return indices[entry]
        if isinstance(entry, Integral | torch.SymInt) and not isinstance(entry, bool):
            if not -len(indices) <= int(entry) < len(indices):
                raise IndexError(f"A mod reads index {entry} of a dimension whose size is {len(indices)}.")
            return self.trace.whole_number(indices[int(entry)])
        is_single = isinstance(entry, Tensor) and entry.ndim == 0
        if (
            not is_single
            or entry.dtype not in (torch.int32, torch.int64)
            or indices != range(self._tensor.shape[axis])
        ):
            raise unsupported(
                "A mod can index a tensor only by single int32 or int64 values, and by fixed slices.",
                "Cast the index with `.long()`, and slice the tensor before you index it.",
            )
        return self.trace.value_of(entry)


def is_vector(value: Any) -> bool:
    return isinstance(value, Vector) or (isinstance(value, Tensor) and value.ndim > 0)


def _refuse_in_function() -> NoReturn:
    raise unsupported(
        "An autograd.Function in a mod cannot take or return a vector.",
        "Apply it to single values, and give a captured number the shape ().",
    )


def _is_in_function() -> bool:
    """Whether this is the forward pass of an autograd.Function."""
    return not torch._C._is_fwd_grad_enabled()


def trace_in(value: Any) -> Any:
    """The trace of the first value of a mod within these nested lists and slices, or None."""
    if isinstance(value, slice):
        return trace_in((value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        return next(filter(None, map(trace_in, value)), None)
    return value.trace if isinstance(value, Vector | Traced) else None


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the vocabulary, some of whose arguments are vectors or tensors with dimensions."""
    given = (*args, *kwargs.values())
    trace = trace_in(given)
    if name in _OF_THE_WHOLE:
        return getattr(given[0], name)(*given[1:])
    if name in IN_PLACE:
        return _in_place(IN_PLACE[name], *args, **kwargs)
    if name in _PRODUCTS:
        return _reduced("sum", apply("mul", *given))
    if name in ("max", "min") and len(given) == 1:
        return _reduced(f"a{name}", *given)
    if name in _COMBINATIONS or name == "mean":
        return _reduced(name, *args, **kwargs)
    if name not in FUNCTIONS or not trace.is_elementwise(name):
        raise trace.unknown(name)
    return _for_each(trace, FUNCTIONS[name], *args, **kwargs)


def _for_each(trace: ModTrace, function: Function, /, *args: Any, **kwargs: Any) -> Vector:
    def elements_of(value: Any) -> Sequence[Any]:
        if is_vector(value):
            return (value if isinstance(value, Vector) else Part(trace, value)).values
        return [trace.value_of(value) if isinstance(value, Tensor) else value]

    by_position = [elements_of(each) for each in args]
    by_name = {key: elements_of(each) for key, each in kwargs.items()}
    lengths = {len(each) for each in (*by_position, *by_name.values())}
    if len(lengths - {1}) > 1:
        raise unsupported(
            f"A mod combines vectors of the lengths {sorted(lengths)}.", "Give them one length."
        )
    with trace.sharing_numbers():
        results = [
            function(
                *[each[i % len(each)] for each in by_position],
                **{key: each[i % len(each)] for key, each in by_name.items()},
            )
            for i in range(max(lengths))
        ]
    return Vector(trace, results)


def _in_place(name: str, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A vector's views hold the same elements, so they change with it."""
    result = apply(name, target, *args, **kwargs)
    if target.shape != result.shape:
        raise unsupported("A mod cannot make a value longer in place.", "Write `a = a + b`.")
    if isinstance(target, Part):
        target.become_vector()
    for old, new in zip(target.values, result.values, strict=True):
        overwrite(old, new)
    return target


def _reduced(name: str, input: Any, dim: int | None = None, keepdim: bool = False, **others: Any) -> Any:
    if dim not in (None, 0, -1) or others:
        raise unsupported(
            f"`{name}` is given {others or f'dim={dim}'}, but in a mod takes only dim=-1 and `keepdim`.",
            "Leave out the rest, and cast the vector if you need another dtype.",
        )
    values = input.values
    if name in ("any", "all"):
        values = [each.bool() for each in values]
    elif name == "sum" and not input.dtype.is_floating_point:
        values = [each.long() for each in values]
    total = functools.reduce(_COMBINATIONS["sum" if name == "mean" else name], values)
    if name == "mean":
        total = total / len(values)
    elif len(values) == 1:
        total = total.clone()
    elif name in ("amax", "amin") and len(values) > 2 and total.requires_grad:
        total = _sharing_ties(total.detach(), Vector(input.trace, values))
    return Vector(input.trace, [total]) if keepdim else total


def _sharing_ties(extreme: Any, vector: Any) -> Any:
    """Gives `extreme` PyTorch's gradient, which the elements that equal it share evenly."""
    ties, copy = vector == extreme, vector.clone()
    zero = (copy - copy.detach()).where(ties & (extreme.abs() < math.inf), 0.0).sum()
    return extreme + zero / ties.sum()


def _add_operators() -> None:
    def operator(name: str, is_reflected: bool) -> Callable[..., Any]:
        return lambda *args: apply(name, *(reversed(args) if is_reflected else args))

    for name in (*OPERATORS, "matmul"):
        setattr(Vector, f"__r{name}__", operator(f"__{name}__", True))
    for name in (*FUNCTIONS, *IN_PLACE, "__matmul__"):
        if name.startswith("__"):
            setattr(Vector, name, operator(name, False))


_add_operators()
