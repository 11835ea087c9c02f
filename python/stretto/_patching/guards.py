"""Notices the changes of code that Dynamo's own guards miss.

Dynamo 2.11 does not guard the methods of a module's class, nor the functions that PyTorch's own modules call.
Every release guards only the first way by which it finds an object, which misses the globals of `kernels`.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch._guards import TracingContext

from stretto._patching.hub_kernels import kernel_function_globals


class CodeGuard:
    def __init__(self) -> None:
        # The owners, names and values of attributes. One assignment replaces all three, for other threads.
        self._watched: tuple[list[Any], list[str], list[Any]] = [], [], []

    def watch(self, root: nn.Module) -> None:
        """Call this from a back end, while Dynamo knows the code that it has traced."""
        names = {"forward", "__call__"}.union(
            *(code.co_names for code in TracingContext.get_traced_code() or ())
        )
        classes = {kind for each in root.modules() for kind in type(each).__mro__} - {nn.Module, object}
        places: set[tuple[Any, str]] = {
            (owner, name) for owner in (torch, F) for name in names & vars(owner).keys()
        }
        places |= {(torch.Tensor, name) for name in names if callable(getattr(torch.Tensor, name, None))}
        places |= {(kind, name) for kind in classes for name in names if _is_own_method(kind, name)}
        # Reloading a file in IPython keeps each function, and swaps its code.
        methods = [getattr(owner, name) for owner, name in places if owner in classes]
        places |= {(each, "__code__") for each in methods if inspect.isfunction(each)}
        places |= {*kernel_function_globals(root), *zip(*self._watched[:2], strict=True)}
        owners, attributes = map(list, zip(*places, strict=True))
        self._watched = owners, attributes, list(map(getattr, owners, attributes))

    def holds(self) -> bool:
        owners, names, values = self._watched
        try:
            return list(map(getattr, owners, names)) == values
        except AttributeError:
            return False


def _is_own_method(kind: type, name: str) -> bool:
    if name in ("forward", "__call__"):
        return issubclass(kind, nn.Module)
    is_inherited = getattr(kind, name, None) is getattr(nn.Module, name, None)
    return callable(getattr(kind, name, None)) and not (is_inherited or name.startswith("__"))
