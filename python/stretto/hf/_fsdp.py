"""FSDP2 gives a module another class and two hooks, and gathers its weights only while it is being called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stretto.hf._lazy_logits import LazyLogits


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def sharded_parameters(model: nn.Module) -> dict[tuple[nn.Module, str], Any]:
    """FSDP's record of each parameter that it gathers into a plain tensor, by its owner and name."""
    records = {}
    for module in filter(is_sharded, model.modules()):
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        for record in (each for group in groups for each in group.fsdp_params if not each.is_dtensor):
            info = record._module_info
            owners, names = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
            records.update(dict.fromkeys(zip(owners, names, strict=True), record))
    return records


def _twin(module: nn.Module, kind: type[nn.Module]) -> Any:
    twin = object.__new__(kind)
    twin.__dict__.update(module.__dict__)
    return twin


def as_gathered(module: nn.Module, records: dict[tuple[nn.Module, str], Any]) -> Any:
    """A twin with meta tensors for the weights that a call would gather. Gathering would need every rank."""
    twin = _twin(module, type(module))
    if is_sharded(module):
        twin._get_fsdp_state = module._get_fsdp_state  # FSDP finds its state by the module's identity.
    twin._modules = {
        name: None if child is None else as_gathered(child, records)
        for name, child in module._modules.items()
    }
    twin._parameters = dict(module._parameters)
    for name, parameter in module._parameters.items():
        if parameter is not None and (module, name) in records:
            dtype = records[module, name].mp_policy.param_dtype if parameter.is_floating_point() else None
            whole = torch.empty(parameter.shape, dtype=dtype or parameter.dtype, device="meta")
            twin._parameters[name] = whole.requires_grad_(parameter.requires_grad)
    return twin


def without_fsdp(module: nn.Module) -> Any:
    """A twin of a sharded module with its former class and only the user's hooks."""
    twin = _twin(module, type(module).__bases__[-1])
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        twin.__dict__[hooks] = {
            key: hook
            for key, hook in getattr(module, hooks).items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")
        }
    return twin


@torch.compiler.disable
def call_instead(module: nn.Module, work: Callable[[Any, Tensor], list[Tensor]], x: Tensor) -> list[Tensor]:
    """Runs `work(module, x)` in place of a sharded module's forward, and so between FSDP's hooks."""
    twin = without_fsdp(module)

    # A policy's `output_dtype` is meant for logits. As complex numbers, fp32 results escape that rounding.
    def forward(x: Tensor) -> list[Tensor]:
        return [
            each.to(torch.complex64) if each.dtype == torch.float32 and type(each) is not LazyLogits else each
            for each in work(twin, x)
        ]

    module.forward = forward
    try:
        # A copy, since a view would lose the root's hook when Trainer scales the loss in place.
        return [each.real.clone() if each.is_complex() else each for each in module(x)]
    finally:
        del module.forward
