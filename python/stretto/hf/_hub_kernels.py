"""transformers gives norms and activations a `forward` from a hub kernel, which computes the same thing.

It sets or removes that on every switch between training and evaluation.
"""

import sys
from typing import Any

import torch
from torch import nn


def takes_hub_kernels(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


@torch.compiler.assume_constant_result
def is_hub_forward(function: Any) -> bool:
    """Whether it is the forward of a layer that the `kernels` package has loaded.

    `kernels` also leaves a mark on the module, but that stays when a user replaces the forward afterwards.
    """
    if "kernels" not in sys.modules or not hasattr(sys.modules["kernels"], "LayerRepository"):
        return False
    source = sys.modules[sys.modules["kernels"].LayerRepository.__module__]
    return any(function is layer.forward for layer in getattr(source, "_CACHED_LAYER", {}).values())
