"""A graph updates the KV cache from outside, so it depends on neither the layer nor the cache's state."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionCacheLayerMixin

from stretto._graph.calls import in_graph
from stretto._patching.outside import (
    begin_tracing,
    current,
    is_capturing,
    is_describing,
    is_traced,
    referring,
    refuse,
    resolved,
)


@torch.compiler.allow_in_graph
@in_graph
def update_outside(cache: str, is_empty: bool, keys: Tensor, values: Tensor, args: Any, kwargs: Any) -> Any:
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


@torch.compiler.assume_constant_result
def _can_be_traced(index: int) -> bool:
    """A cache for CUDA graphs marks its tensors as it makes them, which it would skip in a trace.

    The backbone of a layer with a scan makes up for that, with `mark_static`.
    """
    cache = current.objects[index].real
    if not isinstance(cache, DynamicCache) or cache.offloading:
        return False
    return current.patch.target.has_scan or not cache.is_compileable


def mark_static(cache: Any) -> None:
    """Tells torch.compile that the states keep their addresses, as they do in a model without attention."""
    if isinstance(cache, DynamicCache) and cache.is_compileable:
        held = [each for layer in cache.layers for each in vars(layer).values()]
        for tensor in [state for each in held for state in (each.values() if type(each) is dict else [each])]:
            if isinstance(tensor, Tensor) and not hasattr(tensor, "_dynamo_static_input_type"):
                torch._dynamo.mark_static_address(tensor)


class _Layers:
    """Gives a layer its own part of the cache. Indexing the real list would tie a graph to the index."""

    def __init__(self, stand_in: "_StandIn") -> None:
        self._stand_in = stand_in

    def __len__(self) -> int:
        return len(self._stand_in.real.layers)

    def __getitem__(self, index: int) -> Any:
        if self._stand_in.own is None or index != self._stand_in.layer_idx:
            refuse("it reads the cache of another layer")
        return self._stand_in.own


def _last_recurrent(cache: Any, own: Any) -> Any:
    is_recurrent = isinstance(own, LinearAttentionCacheLayerMixin)
    if not is_recurrent or type(cache).has_previous_state is not Cache.has_previous_state:
        return None
    return next(each for each in reversed(cache.layers) if isinstance(each, LinearAttentionCacheLayerMixin))


class _StandIn:
    """A layer that first reads its cache, as a recurrent one does, has all its work on the cache traced."""

    is_empty: bool

    def __init__(self, real: Any, layer_idx: int, own: Any) -> None:
        vars(self).update(real=real, layer_idx=layer_idx, own=own, last_recurrent=_last_recurrent(real, own))

    def has_previous_state(self, *args: Any, **kwargs: Any) -> Any:
        """Without an index, the cache answers for its last recurrent layer, which may be another."""
        if args or kwargs or self.last_recurrent is None:
            return type(self.real).has_previous_state(self, *args, **kwargs)
        return all(self.last_recurrent.has_previous_state.values())

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return self.real.update(key_states, value_states, *args, **kwargs)
        if is_traced(self):
            return type(self.real).update(self, key_states, value_states, *args, **kwargs)
        return update_outside(
            referring(self), self.is_empty, key_states, value_states, referring(args), referring(kwargs)
        )

    def __getattr__(self, name: str) -> Any:
        if not is_capturing():
            return getattr(self.real, name)
        if not _can_be_traced(begin_tracing(self)):
            refuse("it reads its cache")
        return _Layers(self) if name == "layers" else getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse("it changes its cache")
        setattr(self.real, name, value)


@functools.cache
def _stand_in_class(kind: Any, is_empty: bool) -> tuple[type, frozenset[str]]:
    """With the names that it finds without asking the real cache."""
    return type(kind.__name__, (_StandIn, kind), {"is_empty": is_empty}), frozenset(dir(kind))


def _own_parts(cache: Any, layer: nn.Module) -> tuple[int, list[Any]] | None:
    """The layer's first index into a dynamic cache, and those of its parts that exist already."""
    owners = [layer, *(each for each in layer._modules.values() if each is not None)]
    indices = [index for each in owners if type(index := vars(each).get("layer_idx")) is int]
    if not isinstance(cache, DynamicCache) or not indices:
        return None
    present = [index for index in indices if index < len(cache.layers)]
    return (present or indices)[0], [cache.layers[index] for index in present]


def stand_in_for(cache: Any, layer: nn.Module) -> Any:
    """The cache itself, if one of its attributes hides one of its class's."""
    kind: Any = type(cache)
    index, own = found if (found := _own_parts(cache, layer)) else (-1, [])
    # If so, `update` will return what this layer gives it.
    is_empty = bool(found) and all(
        isinstance(each, DynamicLayer) and each.get_seq_length() == 0 for each in own
    )
    stand_in, inherited = _stand_in_class(kind, is_empty)
    return stand_in(cache, index, own[0] if own else None) if inherited.isdisjoint(vars(cache)) else cache
