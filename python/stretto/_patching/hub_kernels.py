"""transformers gives norms and activations a `forward` from a hub kernel, which computes the same thing.

It sets or removes that on every switch between training and evaluation.
"""

import sys
import types
from typing import Any

import torch
from torch import nn

_SET_ASIDE = "_stretto_hub_forward"


@torch.compiler.assume_constant_result
def is_hub_forward(function: Any) -> bool:
    """Whether it is the forward of a layer that the `kernels` package has loaded.

    `kernels` also leaves a mark on the module, but that stays when a user replaces the forward afterwards.
    """
    if "kernels" not in sys.modules or not hasattr(sys.modules["kernels"], "LayerRepository"):
        return False
    source = sys.modules[sys.modules["kernels"].LayerRepository.__module__]
    return any(function is layer.forward for layer in getattr(source, "_CACHED_LAYER", {}).values())


def with_kernel_functions(module: nn.Module) -> list[nn.Module]:
    """The module, and the hidden ones that stand for the functions it calls, such as that of RoPE."""
    return [module, *vars(module).get("_kernel_funcs", {}).values()]


def kernel_function_globals(root: nn.Module) -> list[tuple[types.ModuleType, str]]:
    """The globals in the files of its classes that stand for such functions."""
    homes = {
        kind.__module__
        for each in root.modules()
        if "_kernel_funcs" in vars(each)
        for kind in type(each).__mro__
    }
    return [
        (sys.modules[home], name)
        for home in homes & sys.modules.keys()
        for name, value in vars(sys.modules[home]).items()
        if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name")
    ]


def set_hub_forward_aside(module: nn.Module) -> None:
    """A kernel hides what the module computes, so that nothing could be fused with it."""
    forward = vars(module).get("forward")
    if type(forward) is types.MethodType and is_hub_forward(forward.__func__):
        vars(module)[_SET_ASIDE] = _SetAside(forward.__func__)
    if type(forward) is types.MethodType and (
        forward.__func__ is type(module).forward or is_hub_forward(forward.__func__)
    ):
        del vars(module)["forward"]


def restore_hub_forward(module: nn.Module) -> None:
    if (kept := vars(module).pop(_SET_ASIDE, None)) is not None and "forward" not in vars(module):
        vars(module)["forward"] = types.MethodType(kept.function, module)


class _SetAside:
    def __init__(self, function: Any) -> None:
        self.function = function

    def __deepcopy__(self, memo: Any) -> "_SetAside":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Another process cannot import a kernel by its name.
