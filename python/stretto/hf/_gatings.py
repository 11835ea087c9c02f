"""Finds out whether an activation is one for which Stretto has a gated kernel, by what it calls."""

import functools
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from stretto._patching.obstacles import has_hooks, has_own_forward

_GATINGS = {("silu", False): "silu", ("silu", None): "silu", ("gelu", "tanh"): "gelu_tanh"}
_SETTINGS = (bool, str, FunctionType, BuiltinFunctionType, functools.partial)


class _Gated:
    """What one known function gave. It takes no further operation."""

    def __init__(self, gating: str | None) -> None:
        self.gating = gating


class _Input:
    """It is no tensor, so any other use of it raises."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Gated:
        (_,), (option,) = args, (kwargs or {"": None}).values()
        return _Gated(_GATINGS.get((function.__name__, option)))


@torch.compiler.assume_constant_result
def _computed_by(function: Any, is_method: bool, /, **attributes: Any) -> str | None:
    """Dynamo 2.11 cannot pass a module here, so a method gets only its attributes."""
    try:
        result = function(SimpleNamespace(**attributes), _Input()) if is_method else function(_Input())
    except Exception:  # It does something else, in its own way.
        return None
    return result.gating if type(result) is _Gated else None


@torch.compiler.assume_constant_result
def _names_in(function: Any) -> tuple[str, ...]:
    return function.__code__.co_names if isinstance(function, FunctionType) else ()


def gating_of(activation: Any) -> str | None:
    """Returns "silu" or "gelu_tanh" if a call would compute that and do nothing else."""
    if not isinstance(activation, nn.Module):
        return _computed_by(activation, False)
    if has_hooks(activation) or has_own_forward(activation):
        return None
    forward = type(activation).forward
    named = [(name, getattr(activation, name, None)) for name in _names_in(forward)]
    return _computed_by(forward, True, **{name: each for name, each in named if isinstance(each, _SETTINGS)})
