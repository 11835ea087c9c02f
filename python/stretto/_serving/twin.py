"""The copy of a model that the engine runs. It shares the weights, so the model itself is never changed."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from stretto._patching import fsdp
from stretto._patching.module_copies import shallow_copy
from stretto._patching.wrappers import forward_chain
from stretto._serving.attention import IMPLEMENTATION, UnsupportedError
from stretto.hf._watched_backbone import wrapper_inside

# Under autocast, a matrix with no side below this is cast once. A narrower one may be an adapter, used in
# fp32.
_NARROWEST_CAST = 512
# These add autocast, a loss or a change of device, or are transformers' own decorators.
_KNOWN_WRAPPERS = ("stretto", "accelerate", "trl", "torch", "transformers")


def adapters_of(model: nn.Module) -> list[str]:
    """The names of its PEFT adapters."""
    return list(getattr(model, "peft_config", ()))


def check_adapters(outermost: nn.Module) -> None:
    """PEFT keeps some configs only on its wrapper."""
    found = [
        each.get("peft_config") or each.get("_peft_config") or {} for each in map(vars, outermost.modules())
    ]
    for name, config in (each for configs in found for each in configs.items()):
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError(f"its adapter {name!r} depends on the prompt as a whole. Use plain LoRA")


def _check_wrappers(model: Any) -> None:
    """A wrapper of its forward would call the model, so the twin can do without only those that it knows."""
    chain = [*forward_chain(model), wrapper_inside(model)] if "forward" in vars(model) else []
    for each in filter(None, chain):
        home = each.__globals__.get("__name__", "") if inspect.isfunction(each) else type(each).__module__
        if home.partition(".")[0] not in _KNOWN_WRAPPERS and each is not type(model).forward:
            raise UnsupportedError(
                f"code from {home} has replaced its forward. Override `forward` in a subclass, or use a hook"
            )


class _Copier:
    def __init__(self, model: Any, autocast: torch.dtype | None, adapter: str | None) -> None:
        self._autocast, self._adapter = autocast, adapter
        self._sharded = fsdp.sharded_parameters(model)
        self._config = model.config.get_text_config()
        self._paged_config = copy.copy(self._config)
        self._paged_config._attn_implementation = IMPLEMENTATION
        self._routers = {len(each) for each in model.parameters() if each.dim() == 3}  # By their rows.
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
        is_matrix = found.dim() == 2 and type(owner) is nn.Linear and len(found) not in self._routers
        is_wide = (is_matrix or found.dim() == 3) and min(found.shape[-2:]) >= _NARROWEST_CAST
        if self._autocast is not None and is_wide and found.dtype == torch.float32:
            found = found.detach().to(self._autocast)
        return found if found is parameter else nn.Parameter(found, parameter.requires_grad)


def twin_of(model: Any, autocast: torch.dtype | None, adapter: str | None) -> Any:
    """It is in evaluation mode, and attends through pages. Under FSDP2, every rank must call this.

    `adapter` takes the place of the model's active adapters.
    """
    check_adapters(model)
    _check_wrappers(model)
    twin = _Copier(model, autocast, adapter).module(model)
    vars(twin).pop("forward", None)
    return twin
