"""Reasons why a module is not fused.

Heads and experts are not traced. Stretto reads their weights in place of calling them, so it checks in every
call that they are still stock.
"""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from stretto._core.precision import FLOATING
from stretto._patching.hub_kernels import is_hub_forward
from stretto._patching.methods import Method, forward_slot


class Obstacle(NamedTuple):
    reason: str  # It completes "because ...".
    remedy: str | None  # Whole sentences, or None if the user asked for this or cannot change it.


_UNDO_PATCH = "Do not apply Liger's or another library's patches to transformers in this process."


def has_own_forward(module: nn.Module, slot: str = "forward") -> bool:
    """Whether the instance has a forward that may compute something else than its class's."""
    forward = module.__dict__.get(slot)
    if forward is None or type(forward) is Method:
        return False
    if not isinstance(forward, MethodType):
        return True
    return not (forward.__func__ is type(module).forward or is_hub_forward(forward.__func__))


@torch.compiler.assume_constant_result
def has_forward_as_written(kind: type) -> bool:
    """Whether a class's forward is the function in its source, with nothing around it."""
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    function = vars(owner)["forward"]
    return (
        type(function) is FunctionType
        and function.__code__.co_qualname == f"{owner.__qualname__}.forward"
        and function.__globals__["__name__"] == owner.__module__
    )


@torch.compiler.assume_constant_result
def has_foreign_forward(kind: type) -> bool:
    """Whether a class of transformers has a forward from elsewhere, as after Liger's patches.

    Its stock forward has decorators, and this cannot tell those from further ones of the same libraries. So
    it must not decide whether a forward is skipped.
    """
    function = kind.forward  # type: ignore[attr-defined]
    while True:
        home = (
            function.__globals__["__name__"]
            if hasattr(function, "__globals__")
            else type(function).__module__
        )
        if not home.startswith(("transformers.", "torch.", "kernels.", "peft.")):
            return True
        if (function := getattr(function, "__wrapped__", None)) is None:
            break
    return home.startswith("transformers.models.") and home not in [each.__module__ for each in kind.__mro__]


def class_obstacle(module: nn.Module) -> Obstacle | None:
    if has_foreign_forward(type(module)):
        return Obstacle(f"{type(module).__name__}.forward is not the stock one", _UNDO_PATCH)
    return None


def _is_users(hook: Callable[..., Any]) -> bool:
    # transformers leaves these on attention modules once any output was asked for.
    return getattr(hook, "__name__", "") != "output_capturing_hook"


def has_hooks(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(module._forward_hooks) and any(_is_users(hook) for hook in module._forward_hooks.values())


def global_obstacle() -> Obstacle | None:
    hooked = (
        module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_backward_hooks
        or module_hooks._global_backward_pre_hooks
    )
    return Obstacle("a hook is registered on all modules", "Remove the hook.") if hooked else None


def parameter_obstacle(name: str, parameter: Tensor) -> Obstacle | None:
    if type(parameter) is not nn.Parameter and type(parameter) is not Tensor:
        kind = type(parameter).__name__
        if kind == "DTensor":
            return Obstacle(f"{name} is a DTensor, as under tensor parallelism", "Shard with FSDP2 instead.")
        return Obstacle(f"{name} is a {kind}", "Load the model with plain, unquantized weights.")
    if parameter.dtype not in FLOATING:
        return Obstacle(f"{name} is {parameter.dtype}", "Load the model in bfloat16, float16 or float32.")
    if not (parameter.is_cuda or parameter.is_cpu or parameter.is_meta):
        return Obstacle(f"{name} is on {parameter.device}", "Move the model to an NVIDIA GPU.")
    return None


def module_obstacle(
    name: str, module: nn.Module, *stock_types: type, is_called: bool = False
) -> Obstacle | None:
    if type(module) not in stock_types:
        wanted = stock_types[0].__name__
        return Obstacle(
            f"{name} is a {type(module).__module__}.{type(module).__name__}, not a {wanted}",
            f"Keep it a {wanted}, and shard or wrap only whole layers.",
        )
    # Weights come first, as the hooks of tensor parallelism would say less.
    for parameter_name, parameter in module._parameters.items():
        problem = None if parameter is None else parameter_obstacle(parameter_name, parameter)
        if problem is not None:
            return Obstacle(f"{name}.{problem.reason}", problem.remedy)
    slot = forward_slot(module) if is_called else "forward"
    if has_own_forward(module, slot) or not has_forward_as_written(type(module)):
        return Obstacle(
            f"{name} has a replaced forward",
            "Restore its forward. If a `device_map` replaced it, load the model onto one device.",
        )
    if not is_called and has_hooks(module):
        return Obstacle(f"{name} has a hook", "Remove the hook, or move it to a whole layer.")
    return None
