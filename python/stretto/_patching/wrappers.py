"""Trainers wrap a model's forward, before or after it is patched. This finds what a call now goes through."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import nn

from stretto._patching.methods import Function, Method, forward_slot, is_same_function


def _held_by(wrapper: Any) -> list[Any]:
    if isinstance(wrapper, functools.partial):
        return [wrapper.func, *wrapper.args, *wrapper.keywords.values()]
    if not inspect.isfunction(wrapper):
        return list(getattr(wrapper, "__dict__", {}).values())
    named = inspect.getclosurevars(wrapper)
    defaults = [*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values()]
    return [*named.nonlocals.values(), *defaults, *named.globals.values()]


def _inner(wrapper: Any) -> Any:
    # `__wrapped__` alone would mislead: a wrapper may set it to the class's forward, and call the instance's.
    for value in _held_by(wrapper):
        if isinstance(value, types.MethodType | Method) and isinstance(value.__self__, nn.Module):
            return value
    return getattr(wrapper, "__wrapped__", None)


def forward_chain(module: nn.Module) -> Iterator[Any]:
    """The functions that a call of this module's forward goes through, outermost first."""
    seen: list[Any] = []
    current: Any = getattr(module, forward_slot(module))
    while current is not None and current not in seen:
        if isinstance(current, types.MethodType | Method):
            if current.__self__ is not module:
                return
            current = current.__func__
        else:
            yield current
            seen.append(current)
            current = _inner(current)


def reaches(module: nn.Module, forward: Function) -> bool:
    return any(is_same_function(each, forward) for each in forward_chain(module))
