"""What a model's linear module computes, through PEFT's wrappers. PEFT itself is never imported."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stretto._ops.layer.projections import Adapter, Projection
from stretto._patching.obstacles import Obstacle, has_hooks, module_obstacle
from stretto._patching.quantized import four_bit_obstacle, four_bit_weight, is_four_bit
from stretto._patching.zero import is_linear_stock

_LORA = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))
_TRAINED_COPY = ("peft.utils.other", "ModulesToSaveWrapper")


def _kind_of(module: nn.Module) -> tuple[str, str]:
    return type(module).__module__, type(module).__name__


def _copy_in_use(wrapper: Any) -> Any:
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    is_trained = bool(active) and all(name in wrapper.modules_to_save for name in active)
    return wrapper.modules_to_save[active[0]] if is_trained else wrapper.original_module


def _adapters_in_use(lora: Any) -> list[str]:
    if lora.disable_adapters or lora.merged:
        return []
    return [name for name in lora.active_adapters if name in lora.lora_A]


def _dropout_of(module: Any) -> float:
    return module.p if type(module) is nn.Dropout and module.training else 0.0


def _adapter_obstacle(name: str, lora: Any) -> Obstacle | None:
    if lora.disable_adapters and lora.merged:
        return Obstacle(f"{name} has an adapter to unmerge", "Unmerge adapters before you disable them.")
    active = _adapters_in_use(lora)
    if not active:
        return None
    if len(active) > 1:
        return Obstacle(
            f"{name} has {len(active)} active adapters", "Combine them into one, or activate only one."
        )
    a, b, dropout = lora.lora_A[active[0]], lora.lora_B[active[0]], lora.lora_dropout[active[0]]
    if active[0] in lora.lora_variant:
        variant = type(lora.lora_variant[active[0]]).__name__
        return Obstacle(f"{name} has a variant of LoRA, {variant}", "Use plain LoRA.")
    obstacle = (
        module_obstacle(f"{name}.lora_A", a, nn.Linear)
        or module_obstacle(f"{name}.lora_B", b, nn.Linear)
        or module_obstacle(f"{name}.lora_dropout", dropout, nn.Dropout, nn.Identity)
    )
    if obstacle is not None:
        return obstacle
    if a.bias is not None or b.bias is not None:
        return Obstacle(f"{name}'s adapter has a bias", "Use LoRA without lora_bias.")
    if isinstance(lora.scaling[active[0]], Tensor):
        return Obstacle(f"{name}'s adapter is scaled by a tensor", "Use a number as its scaling.")
    if _dropout_of(dropout) >= 1:
        return Obstacle(f"{name}'s adapter drops everything", "Use a lora_dropout below 1.")
    return None


def _base_obstacle(name: str, module: Any, is_called: bool) -> Obstacle | None:
    if not is_four_bit(module):
        return module_obstacle(name, module, nn.Linear, is_called=is_called)
    if not is_called and (has_hooks(module) or "_hf_hook" in vars(module)):
        return Obstacle(f"{name} has a hook", "Remove the hook, or move it to a whole layer.")
    return four_bit_obstacle(name, module)


def linear_obstacle(name: str, module: Any, is_called: bool = False) -> Obstacle | None:
    """Why `projection_of(module)` would not be all that calling it does. If `is_called`, its hooks do run."""
    if not is_linear_stock():
        return Obstacle("F.linear has been replaced", "Restore it.")
    if _kind_of(module) not in (*_LORA, _TRAINED_COPY):
        return _base_obstacle(name, module, is_called)
    own = module_obstacle(name, module, type(module), is_called=is_called)
    if _kind_of(module) == _TRAINED_COPY:
        return own or linear_obstacle(name, _copy_in_use(module))
    return own or _base_obstacle(name, module.base_layer, False) or _adapter_obstacle(name, module)


def projection_of(
    module: Any, get: Callable[[Any, str], Any] = getattr, dtype: torch.dtype | None = None
) -> Projection:
    """For a module without a `linear_obstacle`. `get` fetches its parameters.

    A 4-bit weight is dequantized to `dtype`, or else to the dtype that the module computes in.
    """
    if type(module) is nn.Linear:
        return Projection(get(module, "weight"), get(module, "bias"))
    if is_four_bit(module):
        dtype = dtype or module.compute_dtype or torch.float32
        return Projection(four_bit_weight(module, get(module, "weight"), dtype), get(module, "bias"))
    if _kind_of(module) == _TRAINED_COPY:
        return projection_of(_copy_in_use(module), get, dtype)
    adapter = None
    for name in _adapters_in_use(module):
        a, b = get(module.lora_A[name], "weight"), get(module.lora_B[name], "weight")
        adapter = Adapter(a, b, float(module.scaling[name]), _dropout_of(module.lora_dropout[name]))
    return projection_of(module.base_layer, get, dtype)._replace(adapter=adapter)
