"""The copy of a model that the engine runs. It shares the weights, so the model itself is never changed."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from stretto._patching import fsdp
from stretto._patching.module_copies import shallow_copy
from stretto._serving.attention import IMPLEMENTATION, UnsupportedError

# Under autocast, a wider matrix is cast once. A narrower one may be a router or an adapter that is used in
# fp32.
_WIDEST_UNCAST = 512


def adapters_of(model: nn.Module) -> list[str]:
    """The names of its PEFT adapters."""
    return list(getattr(model, "peft_config", ()))


class _Copier:
    def __init__(self, model: Any, autocast: torch.dtype | None, adapter: str | None) -> None:
        self._autocast, self._adapter = autocast, adapter
        self._sharded = fsdp.sharded_parameters(model)
        self._config = model.config.get_text_config()
        self._paged_config = copy.copy(self._config)
        self._paged_config._attn_implementation = IMPLEMENTATION
        self._gathered: dict[Tensor, Tensor] = {}  # Tied weights are gathered once.

    def module(self, original: Any) -> Any:
        original = getattr(original, "_modules", {}).get("_orig_mod", original)  # torch.compile's wrapper.
        if isinstance(original, FullyShardedDataParallel):
            raise UnsupportedError("FSDP1 keeps its weights in flat shards. Use FSDP2")
        twin = (
            fsdp.without_fsdp(original)
            if fsdp.is_sharded(original)
            else shallow_copy(original, type(original))
        )
        attributes = vars(twin)
        attributes.pop("_compiled_call_impl", None)
        attributes["training"] = False
        attributes["_modules"] = {
            name: None if child is None else self.module(child) for name, child in original._modules.items()
        }
        attributes["_parameters"] = {
            name: None if each is None else self._parameter(original, name, each)
            for name, each in original._parameters.items()
        }
        attributes["_buffers"] = dict(original._buffers)
        if attributes.get("config") is self._config:
            attributes["config"] = self._paged_config
        if self._adapter is not None and "_disable_adapters" in attributes:
            attributes.update(_active_adapter=[self._adapter], _disable_adapters=False)
        return twin

    def _parameter(self, owner: nn.Module, name: str, parameter: Tensor) -> Tensor:
        found = parameter
        if isinstance(parameter, DTensor):
            if name not in self._sharded.get(owner, ()):
                raise UnsupportedError("its weights are divided among ranks by something other than FSDP2")
            if parameter not in self._gathered:
                whole = self._sharded[owner][name]
                shard: Any = parameter.detach().to(whole.device, whole.dtype)
                self._gathered[parameter] = shard.full_tensor()
            found = self._gathered[parameter]
        is_matrix = found.dim() == 3 or (found.dim() == 2 and type(owner) is nn.Linear)
        is_wide = is_matrix and min(found.shape[-2:]) > _WIDEST_UNCAST
        if self._autocast is not None and is_wide and found.dtype == torch.float32:
            found = found.detach().to(self._autocast)
        return found if found is parameter else nn.Parameter(found, parameter.requires_grad)


def twin_of(model: Any, autocast: torch.dtype | None, adapter: str | None) -> Any:
    """It is in evaluation mode, and attends through pages. Under FSDP2, every rank must call this.

    `adapter` takes the place of the model's active adapters.
    """
    return _Copier(model, autocast, adapter).module(model)
