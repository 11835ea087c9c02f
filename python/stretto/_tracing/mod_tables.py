"""What a mod gets by indexing a tensor: one value, a part that it can index further, or a short vector."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from stretto._tracing.errors import unsupported
from stretto._tracing.proxy import OPERATORS, name_of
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


class Vector:
    """A few values of a mod along one axis, such as `table[i]` for a matrix."""

    def __init__(self, trace: ModTrace, values: Sequence[Any]) -> None:
        self.trace = trace
        self._values = values

    @property
    def values(self) -> Sequence[Any]:
        return self._values

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self._values)])

    @property
    def dtype(self) -> torch.dtype:
        return self.values[0].dtype

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(name_of(function), *args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(apply, name, self)

    def __getitem__(self, index: Any) -> Any:
        *skipped, last = index if isinstance(index, tuple) else [index]
        if isinstance(last, Tensor) or any(each is not Ellipsis for each in skipped):
            raise unsupported(
                "A mod can index a vector that it has computed only by a Python number.",
                "Index the tensor first.",
            )
        return Vector(self.trace, self.values[last]) if isinstance(last, slice) else self.values[last]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[position] for position in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise unsupported("A mod cannot branch on a tensor's values.", "Use torch.where(condition, a, b).")


class Part(Vector):
    """A tensor with some of its indices given. Each other axis is a range, and nothing is read yet."""

    def __init__(self, trace: ModTrace, tensor: Tensor, axes: Sequence[Any] | None = None) -> None:
        self.trace, self._tensor = trace, tensor
        self._axes = [range(size) for size in tensor.shape] if axes is None else axes

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(each) for each in self._axes if isinstance(each, range)])

    @property
    def dtype(self) -> torch.dtype:
        return self._tensor.dtype

    @property
    def values(self) -> Sequence[Any]:
        if len(self.shape) != 1 or not 0 < self.shape[0] <= _MAX_VECTOR:
            raise unsupported(
                f"A mod computes with a tensor of shape {list(self.shape)}, but can take only single values "
                f"and vectors of 1 to {_MAX_VECTOR}.",
                "Give an index for each dimension, as in `table[h, q_idx]`.",
            )
        (free,) = [axis for axis, each in enumerate(self._axes) if isinstance(each, range)]
        before, after = self._axes[:free], self._axes[free + 1 :]
        return [
            self.trace.load(self._tensor, [*before, self.trace.whole_constant(index), *after])
            for index in self._axes[free]
        ]

    def __getitem__(self, index: Any) -> Any:
        entries = list(index) if isinstance(index, tuple) else [index]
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
            return Part(self.trace, self._tensor, axes)
        return self.trace.load(self._tensor, axes)

    def _narrowed(self, axis: int, entry: Any) -> Any:
        indices = self._axes[axis]
        if isinstance(entry, slice) and not any(
            isinstance(each, Tensor) for each in (entry.start, entry.stop, entry.step)
        ):
            return indices[entry]
        if isinstance(entry, Integral | torch.SymInt) and not isinstance(entry, bool):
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


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of the vocabulary, some of whose arguments are vectors or tensors with dimensions."""
    trace: Any = next(each.trace for each in (*args, *kwargs.values()) if isinstance(each, Vector | Traced))

    def vector_or_value(value: Any) -> Any:
        if not is_vector(value):
            return value
        return Vector(trace, (value if isinstance(value, Vector) else Part(trace, value)).values)

    args, kwargs = (
        tuple(map(vector_or_value, args)),
        {key: vector_or_value(each) for key, each in kwargs.items()},
    )
    if name in _PRODUCTS:
        return _reduced("sum", apply("mul", *args))
    if name in _COMBINATIONS or name == "mean":
        return _reduced(name, *args, **kwargs)
    if name not in FUNCTIONS or not trace.is_elementwise(name):
        raise trace.value_type.unknown(name)
    lengths = {len(each) for each in (*args, *kwargs.values()) if isinstance(each, Vector)}
    if len(lengths - {1}) > 1:
        raise unsupported(
            f"`{name}` is given vectors of the lengths {sorted(lengths)}.", "Give them one length."
        )

    def at(value: Any, position: int) -> Any:
        return value.values[position % len(value.values)] if isinstance(value, Vector) else value

    with trace.sharing_numbers():
        results = [
            FUNCTIONS[name](
                *[at(each, i) for each in args], **{key: at(each, i) for key, each in kwargs.items()}
            )
            for i in range(max(lengths))
        ]
    return Vector(trace, results)


def _reduced(name: str, input: Vector, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim not in (None, 0, -1):
        raise unsupported(
            f"`{name}` is given dim={dim}, but a mod's vectors have one dimension.", "Pass dim=-1."
        )
    values = input.values
    if name in ("any", "all"):
        values = [each.bool() for each in values]
    elif name == "sum" and not input.dtype.is_floating_point:
        values = [each.long() for each in values]
    total = functools.reduce(_COMBINATIONS["sum" if name == "mean" else name], values)
    total = total / len(values) if name == "mean" else total
    return Vector(input.trace, [total]) if keepdim else total


def _add_operators() -> None:
    def operator(name: str, is_reflected: bool) -> Callable[..., Any]:
        return lambda *args: apply(name, *(reversed(args) if is_reflected else args))

    for name in (*OPERATORS, "matmul"):
        setattr(Vector, f"__r{name}__", operator(f"__{name}__", True))
    for name in (*FUNCTIONS, "__matmul__"):
        if name.startswith("__"):
            setattr(Vector, name, operator(name, False))


_add_operators()
