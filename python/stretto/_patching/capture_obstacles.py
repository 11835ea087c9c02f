"""Why a module is not captured as one graph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn.parameter import is_lazy

from stretto._core.arguments import autocast_dtype
from stretto._core.runtime import is_compiled
from stretto._patching.fsdp import is_sharded
from stretto._patching.methods import Method
from stretto._patching.obstacles import (
    Obstacle,
    global_obstacle,
    has_hooks,
    has_own_forward,
    parameter_obstacle,
)
from stretto._patching.quantized import is_four_bit, quantized_obstacle
from stretto._patching.recurrences import has_loop

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TRACED = Obstacle(
    "it is called under make_fx, torch.export, torch.jit.trace or torch.func",
    "Use torch.compile, or unpatch the model.",
)
_NESTED = Obstacle("its input is a nested tensor", None)
KEEPS_CHANGING = "something that it reads keeps changing"


def tracing_obstacle(x: Any) -> Obstacle | None:
    """Dynamo cannot run inside another tracer, and does not notice a hook on all modules."""
    if (obstacle := global_obstacle()) is not None:
        return obstacle
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return TRACED
    if isinstance(x, Tensor) and (x.is_nested or is_compiled(x)):
        return _NESTED if x.is_nested else TRACED
    return TRACED if torch._C._len_torch_dispatch_stack() and get_proxy_mode() is not None else None


def module_tree_obstacle(root: nn.Module) -> Obstacle | None:
    """What shows without a trace."""
    for name, module in root.named_modules():
        label = name or "it"
        if name and is_sharded(module):
            return Obstacle(f"{label} is an FSDP unit of its own", None)
        if (obstacle := quantized_obstacle(label, module)) is not None:
            return obstacle
        if is_four_bit(module):
            continue
        for parameter_name, parameter in module.named_parameters(name, recurse=False):
            if is_lazy(parameter):
                return Obstacle(f"{parameter_name} has no shape yet", None)
            is_table = type(parameter) is nn.Parameter and parameter.dtype == torch.int64
            if not is_table and (obstacle := parameter_obstacle(parameter_name, parameter)) is not None:
                return obstacle
    return None


def obstacle_from(root: nn.Module, reason: str, is_limit: bool = False) -> Obstacle:
    """Names what the user added to the module, since that is the likely cause."""
    for name, module in list(root.named_modules())[1:]:
        if has_hooks(module):
            return Obstacle(
                f"{name} has a hook, and {reason}", "Remove the hook, or move it to a whole layer."
            )
        if has_own_forward(module):
            return Obstacle(f"{name} has a replaced forward, and {reason}", "Restore its forward.")
    # A recurrence often comes with kernels that Dynamo cannot trace.
    if is_limit or any(map(has_loop, root.modules())):
        return Obstacle(reason, None)
    return Obstacle(reason, "To see where, give that module to torch.compile with fullgraph=True.")


def _kind_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        sizes = tuple(min(size, 2) for size in value.shape)  # Dynamo treats 0 and 1 apart.
        return sizes, value.dtype, value.device, value.requires_grad, autocast_dtype(value)
    if isinstance(value, tuple | list):
        return tuple(map(_kind_of, value))
    return value if isinstance(value, bool) else getattr(value, "__code__", type(value))


def kind_of_call(root: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls of one kind are taken to fail for the same reason. A wrong guess costs only speed."""
    modules = [
        (
            type(each).forward,
            None if type(own := vars(each).get("forward")) is Method else own and _kind_of(own),
            *[_kind_of(hook) for name in _HOOKS for hook in vars(each)[name].values()],
            *[type(parameter) for parameter in each._parameters.values()],
        )
        for each in root.modules()
    ]
    arguments = _kind_of(args), tuple(kwargs), _kind_of(list(kwargs.values()))
    return *modules, *arguments, root.training, torch.is_grad_enabled(), torch.is_inference_mode_enabled()
