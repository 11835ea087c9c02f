"""Confirms that a substitute computes what a function of transformers does, and notices later changes."""

import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stretto._patching.probing import hint
from stretto._patching.recurrences import codes_in, home_of, reached_from
from stretto._patching.substitutes import SUBSTITUTES, Substitute

# The tokens fill more than one chunk. No two sizes are equal, which exposes a transposed state.
_SIZES = {"B": 2, "T": 70, "G": 3, "H": 6, "K": 8, "V": 5, "C": 7, "W": 4}
_TOLERANCE = 2e-4
_LIBRARIES = ("transformers.", "torch.")


def _names_in(function: Any) -> list[str]:
    return sorted({name for code in codes_in(function.__code__) for name in code.co_names})


class Fingerprint:
    """The code that a function may run, as it is now. `keys` may choose more of it from a table."""

    def __init__(self, function: Any, keys: Sequence[str]) -> None:
        named = [each.__globals__.get(name) for each in reached_from([function]) for name in _names_in(each)]
        entries = [(table, key) for table in named if isinstance(table, dict) for key in keys if key in table]
        # transformers' table of activations holds classes of modules.
        kinds = [kind for table, key in entries if isinstance(kind := dict.get(table, key), type)]
        forwards = [(vars(each), "forward") for kind in kinds for each in kind.__mro__[:-2]]
        self._functions = list(reached_from([function, *(scope.get(name) for scope, name in forwards)]))
        self._places: list[tuple[Any, str]] = [*entries, *forwards]
        for each in self._functions:
            names = _names_in(each)
            for scope in (each.__globals__, vars(torch), vars(F), vars(torch.linalg)):
                self._places += [(scope, name) for name in names if name in scope]
            # Most methods of a tensor are inherited, so a replacement is a new entry.
            self._places += [(vars(Tensor), name) for name in names if hasattr(Tensor, name)]
        self._values = self._read()

    def _read(self) -> list[Any]:
        values = [
            dict.get(scope, name) if isinstance(scope, dict) else scope.get(name)
            for scope, name in self._places
        ]
        return values + [part for each in self._functions for part in (each.__code__, each.__defaults__)]

    def holds(self) -> bool:
        return all(map(operator.is_, self._read(), self._values))

    def is_the_librarys(self) -> bool:
        """A comparison cannot show that a user's change has no effect on any input, so none is replaced."""
        return all(map(_is_the_librarys, [*self._functions, *self._values]))

    def __hash__(self) -> int:
        return hash(tuple(map(id, self._values)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprint) and [*map(id, self._values)] == [*map(id, other._values)]


def _is_the_librarys(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        is_from_its_file = value.__code__.co_filename == value.__globals__.get("__file__")
        return f"{home_of(value)}.".startswith(_LIBRARIES) and is_from_its_file
    if isinstance(value, types.BuiltinFunctionType | types.MethodDescriptorType) or not callable(value):
        return True
    kind = value if isinstance(value, type) else type(value)
    return f"{kind.__module__}.".startswith(_LIBRARIES)


def _sample(name: str, shape: list[int], generator: torch.Generator) -> Tensor:
    """Magnitudes differ from token to token, from almost none to large."""
    values, sizes = (
        torch.empty(each, dtype=torch.float32, device="cpu") for each in (shape, [*shape[:-1], 1])
    )
    values.normal_(generator=generator)
    sizes.uniform_(generator=generator)
    if name == "beta":
        return 2 * values.sigmoid()
    if name in ("g", "A"):
        return -values.abs() * 10 ** (3 * sizes**3 - 2)
    if name in ("query", "key"):
        return values * 10 ** (-0.5 - 3.5 * sizes**3)
    return values * 10 ** (1 - 2 * sizes) if name in ("value", "hidden_states") else values


def _results(function: Callable[..., Any], tensors: dict[str, Tensor], has_gradients: bool) -> list[Any]:
    """What the function returns, its arguments afterwards, and their gradients."""
    tensors = {name: each.clone().requires_grad_(has_gradients) for name, each in tensors.items()}
    returned = tree_leaves(function(**tensors))
    outputs = [each for each in returned if isinstance(each, Tensor) and each.requires_grad]
    generator = torch.Generator().manual_seed(1)
    upstream = [_sample("", list(each.shape), generator) for each in outputs]
    gradients = torch.autograd.grad(outputs, list(tensors.values()), upstream) if outputs else ()
    return [*returned, *tensors.values(), *gradients]


def _is_close(found: Any, wanted: Any) -> bool:
    if not (isinstance(found, Tensor) and isinstance(wanted, Tensor)):
        return found is wanted
    is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return is_alike and bool((found - wanted).abs().max() <= _TOLERANCE * wanted.abs().max())


def _compare(function: Any, ours: Substitute, ranks: Any, options: dict[str, Any], is_grouped: bool) -> bool:
    sizes, generator = _SIZES | ({} if is_grouped else {"G": _SIZES["H"]}), torch.Generator().manual_seed(0)
    try:
        if any(rank > len(ours.axes[name]) for name, rank in ranks):
            return False
        tensors = {
            name: _sample(name, [sizes[axis] for axis in ours.axes[name][:rank]], generator)
            for name, rank in ranks
        }
        found, wanted = (
            _results(functools.partial(each, **options), tensors, not ours.overwrites_state)
            for each in (functools.partial(ours.function, None), function)
        )
    except Exception:  # One of the two does not take these arguments.
        return False
    return len(found) == len(wanted) and all(map(_is_close, found, wanted))


@functools.lru_cache(maxsize=256)
def _agree(_: Fingerprint, function: Any, kernel: str, ranks: Any, options: Any, is_grouped: bool) -> bool:
    # A new thread has none of the caller's autocast, saved-tensor hooks or dispatch modes.
    with ThreadPoolExecutor(1) as helper:
        return helper.submit(
            _compare, function, SUBSTITUTES[kernel], ranks, dict(options), is_grouped
        ).result()


def computes_the_same(function: Any, code: Fingerprint, kernel: str, arguments: Mapping[str, Any]) -> bool:
    """Compares results, states and gradients on the CPU, on small seeded tensors with the call's options."""
    axes = SUBSTITUTES[kernel].axes
    tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
    ranks = tuple((name, each.dim()) for name, each in tensors.items())
    options = tuple((name, each) for name, each in arguments.items() if name not in tensors)
    sizes = {
        axis: hint(size)
        for name, each in tensors.items()
        for axis, size in zip(axes.get(name, ""), each.shape, strict=False)
    }
    return _agree(code, function, kernel, ranks, options, sizes.get("G") != sizes.get("H"))
