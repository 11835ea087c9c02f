"""Trainers wrap a model's forward after it has been patched. This finds out what a call now goes through."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn


def captured_by(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _inner(wrapper: Any) -> Any:
    # `__wrapped__` alone would mislead: TRL sets it to the class's forward, and calls the instance's.
    for value in captured_by(wrapper).values():
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return value
    return getattr(wrapper, "__wrapped__", None)


def wrappers_of(module: nn.Module, ours: Callable[..., Any]) -> list[Any] | None:
    """The functions around our forward, outermost first. None if they do not lead to it, on this module."""
    found: list[Any] = []
    current: Any = module.forward
    while current is not None and current not in found:
        if isinstance(current, types.MethodType):
            if current.__self__ is not module:
                return None
            current = current.__func__
        elif current is ours:
            return found
        else:
            found.append(current)
            current = _inner(current)
    return None
