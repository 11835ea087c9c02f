"""Shallow copies of modules, whose tensors can be swapped without touching the original."""

from collections.abc import Callable
from typing import Any

from torch import nn

from stretto._patching.methods import rebind


def shallow_copy(module: nn.Module, kind: type[nn.Module]) -> Any:
    """An instance of `kind` that shares the module's attributes, including its dicts of tensors and hooks."""
    copy = object.__new__(kind)
    copy.__dict__.update(module.__dict__)
    rebind(module, copy)
    return copy


def copy_tree(module: nn.Module, adjust: Callable[[Any, Any], None]) -> Any:
    """Copies a module and all below it shallowly, and calls `adjust(original, copy)` on each."""
    copy = shallow_copy(module, type(module))
    copy._modules = {
        name: None if child is None else copy_tree(child, adjust) for name, child in module._modules.items()
    }
    adjust(module, copy)
    return copy
