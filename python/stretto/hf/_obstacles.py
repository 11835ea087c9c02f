"""Why a module cannot be skipped. Fusion reads its weights and never calls it, so it must be entirely stock.

These checks run on every call, because adapters and hooks may be added after patching.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from stretto._precision import FLOATING


def has_own_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


@torch.compiler.assume_constant_result
def is_replaced(owner: Any, name: str) -> bool:
    """Whether someone has patched a function of a class or module for the whole process, as Liger does."""
    function = getattr(owner, name)
    home = function.__globals__["__name__"] if hasattr(function, "__globals__") else type(function).__module__
    return not home.startswith(("transformers.", "torch.", "kernels.", "peft."))


def function_obstacle(owner: Any, *names: str) -> str | None:
    for name in names:
        if is_replaced(owner, name):
            return f"{name} is not the stock one"
    return None


def class_obstacle(module: nn.Module) -> str | None:
    return (
        f"{type(module).__name__}.forward is not the stock one"
        if is_replaced(type(module), "forward")
        else None
    )


def _is_users(hook: Callable[..., Any]) -> bool:
    # transformers leaves these on attention modules once any output was asked for. Calls that want
    # attention weights are recognised by their arguments.
    return getattr(hook, "__name__", "") != "output_capturing_hook"


def has_hooks(module: nn.Module) -> bool:
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(module._forward_hooks) and any(_is_users(hook) for hook in module._forward_hooks.values())


def global_obstacle() -> str | None:
    hooked = (
        module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_backward_hooks
        or module_hooks._global_backward_pre_hooks
    )
    return "a hook is registered on all modules" if hooked else None


def parameter_obstacle(name: str, parameter: Tensor) -> str | None:
    if type(parameter) is not nn.Parameter and type(parameter) is not Tensor:
        kind = type(parameter).__name__
        return f"{name} is a {kind}" + (", as under tensor parallelism" if kind == "DTensor" else "")
    if parameter.dtype not in FLOATING:
        return f"{name} is {parameter.dtype}"
    return (
        None
        if parameter.is_cuda or parameter.is_cpu or parameter.is_meta
        else f"{name} is on {parameter.device}"
    )


def module_obstacle(name: str, module: nn.Module, *stock_types: type) -> str | None:
    if type(module) not in stock_types:
        return (
            f"{name} is a {type(module).__module__}.{type(module).__name__}, not a {stock_types[0].__name__}"
        )
    # Weights come first, as the hooks of tensor parallelism would say less.
    for parameter_name, parameter in module._parameters.items():
        problem = None if parameter is None else parameter_obstacle(parameter_name, parameter)
        if problem is not None:
            return f"{name}.{problem}"
    if has_own_forward(module) or is_replaced(type(module), "forward"):
        return f"{name} has a replaced forward"
    return f"{name} has a hook" if has_hooks(module) else None
