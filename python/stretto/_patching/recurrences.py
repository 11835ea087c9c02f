"""A recurrence or a convolution is one node of a graph, which calls the model's own function.

Dynamo would unroll a loop for each length, and cannot trace the kernels of other packages.
"""

import contextlib
import dis
import functools
import inspect
import math
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stretto._patching.outside import described, is_describing
from stretto._patching.probing import Results, tensors_in

_LIBRARIES = ("torch.", "peft.", "stretto.")
_STORES = {"STORE_GLOBAL", "STORE_ATTR", "DELETE_GLOBAL", "DELETE_ATTR", "DELETE_DEREF"}
_WITH_EFFECTS = {"print", "setattr", "open", "distributed"}
_CONSTANTS = (type(None), int, float, str, tuple, torch.dtype)
# Dynamo's guards drop a graph before its function is freed.
_functions = weakref.WeakValueDictionary[int, Callable[..., Any]]()


def home_of(function: Any) -> str:
    return str(function.__globals__.get("__name__", ""))


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Comprehensions and inner functions have code of their own."""
    yield code
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from codes_in(each)


def _values_named_by(function: Any) -> list[Any]:
    names = {name for each in codes_in(function.__code__) for name in each.co_names}
    captured = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            captured.append(cell.cell_contents)
    return [*captured, *(function.__globals__[name] for name in names & function.__globals__.keys())]


def reached_from(roots: list[Any], owner: type | None = None) -> Iterator[Any]:
    """The functions that may run, through globals, decorators and the methods of `owner`."""
    seen, pending = set(), [*roots]
    while pending:
        function = pending.pop()
        function = getattr(function, "forward", None) if isinstance(function, nn.Module) else function
        function = getattr(function, "__func__", function)
        if isinstance(function, types.FunctionType) and function not in seen:
            seen.add(function)
            if not home_of(function).startswith(_LIBRARIES):
                yield function
                pending += _values_named_by(function)
                pending += [inspect.getattr_static(owner, name, None) for name in function.__code__.co_names]
            pending.append(getattr(function, "__wrapped__", None))


def loops(function: Any) -> bool:
    """Whether its own code loops over a range."""
    is_library = home_of(function).startswith(_LIBRARIES)
    return not is_library and any("range" in each.co_names for each in codes_in(function.__code__))


@functools.cache
def _reaches_a_loop(kind: type, forward: Any) -> bool:
    homes = {each.__module__ for each in kind.__mro__[:2]}
    return any(loops(each) and home_of(each) in homes for each in reached_from([forward], kind))


def has_loop(module: nn.Module) -> bool:
    """Whether its forward reaches a loop in the file of its class, as that of a recurrent module does."""
    kind: Any = type(module)
    return _reaches_a_loop(kind, kind.forward)


def _is_stateless(value: Any) -> bool:
    if isinstance(value, types.FunctionType):
        return not home_of(value).startswith("torch.distributed")
    is_arithmetic = any(value is each for each in (torch, nn, nn.functional, math))
    return is_arithmetic or isinstance(value, (*_CONSTANTS, types.BuiltinFunctionType))


def _changes_state(function: Any) -> bool:
    steps = [step for code in codes_in(function.__code__) for step in dis.get_instructions(code)]
    return not all(map(_is_stateless, [*_values_named_by(function), *(function.__defaults__ or ())])) or any(
        step.opname in _STORES
        or (step.opname == "STORE_DEREF" and step.argval in function.__code__.co_freevars)
        or (step.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and step.argval in _WITH_EFFECTS)
        for step in steps
    )


def only_computes(function: Any) -> bool:
    """Whether nothing would notice a call that only finds out the shapes of its results."""
    reached = reached_from([function])
    return not any(_changes_state(each) for each in reached if not home_of(each).startswith("transformers."))


def number_of(function: Callable[..., Any]) -> int:
    _functions[id(function)] = function
    return id(function)


def _shape(sizes: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple(each if type(each) is int else tensors[each[0]].shape[each[1]] for each in sizes)


def _described(results: Results, tensors: list[Tensor]) -> Any:
    for each in results.written:
        torch.autograd.graph.increment_version(tensors[each])
    found = tuple(
        each and described(_shape(each[1], tensors), *tensors).to(each[0]) for each in results.values
    )
    return found if results.is_tuple else found[0]


def recurrence(number: int, expected: Any, args: Any, kwargs: Any) -> Any:
    """The node. It does not promise to leave tensors alone, so the pass moves no work across it."""
    results, tensors = Results(*expected), tensors_in(args, kwargs)
    if tensors[0].is_meta or is_describing(tensors[0]):
        return _described(results, tensors)
    wanted = [each and (each[0], _shape(each[1], tensors)) for each in results.values]
    function = _functions[number]
    found = function(*args, **kwargs)
    values = found if type(found) is tuple else (found,)
    if [(each.dtype, each.shape) if isinstance(each, Tensor) else each for each in values] != wanted:
        raise RuntimeError(
            f"{function.__name__} returned other shapes or dtypes than when its layer was traced. "
            "Decorate it with torch.compiler.disable, or call stretto.unpatch on this model."
        )
    return found
