"""A graph updates the KV cache from outside, so it depends on neither the layer nor the cache's state."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from stretto._graph.calls import in_graph
from stretto._patching.outside import is_describing, referring, resolved


@torch.compiler.allow_in_graph
@in_graph
def _update(cache: str, is_empty: bool, keys: Tensor, values: Tensor, args: Any, kwargs: Any) -> Any:
    if not is_describing(keys):
        found = resolved(cache).real.update(keys, values, *resolved(args), **resolved(kwargs))
        if is_empty and found[0].shape != keys.shape:
            raise RuntimeError(
                "A layer has updated the cache of another. Call stretto.unpatch on this model."
            )
        return found
    if is_empty or type(keys) is not FakeTensor:
        return keys.clone(), values.clone()
    length = keys.fake_mode.shape_env.create_unbacked_symint()  # type: ignore[union-attr]
    torch._check(length >= 1)
    return tuple(
        each.new_empty(*each.shape[:-2], length, each.shape[-1]) + each.sum() for each in (keys, values)
    )


class _StandIn:
    """Code that does more with its cache than update it cannot be traced, and so gets the real one."""

    is_empty: bool

    def __init__(self, real: Any) -> None:
        vars(self)["real"] = real

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self.real.update(key_states, value_states, *args, **kwargs)
        return _update(
            referring(self), self.is_empty, key_states, value_states, referring(args), referring(kwargs)
        )

    def __getattr__(self, name: str) -> Any:
        torch._dynamo.graph_break("it reads its cache")
        return getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        torch._dynamo.graph_break("it changes its cache")
        setattr(self.real, name, value)


@functools.cache
def _stand_in_class(kind: Any, is_empty: bool) -> tuple[type, frozenset[str]]:
    """With the names that it finds without asking the real cache."""
    return type(kind.__name__, (_StandIn, kind), {"is_empty": is_empty}), frozenset(dir(kind))


def _is_empty(cache: Any, layer: nn.Module) -> bool:
    """Whether `update` will return what this layer gives it."""
    owners = [layer, *(each for each in layer._modules.values() if each is not None)]
    indices = [index for each in owners if type(index := vars(each).get("layer_idx")) is int]
    if not isinstance(cache, DynamicCache) or not indices:
        return False
    own = [cache.layers[index] for index in indices if index < len(cache.layers)]
    return all(isinstance(each, DynamicLayer) and each.get_seq_length() == 0 for each in own)


def stand_in_for(cache: Any, layer: nn.Module) -> Any:
    """The cache itself, if one of its attributes hides one of its class's."""
    kind: Any = type(cache)
    stand_in, inherited = _stand_in_class(kind, _is_empty(cache, layer))
    return stand_in(cache) if inherited.isdisjoint(vars(cache)) else cache
