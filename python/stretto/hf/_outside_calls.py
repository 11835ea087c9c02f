"""Attention, and the hooks that collect a model's outputs, as calls from a captured graph to the outside.

transformers looks both up through one object for the whole process. Those objects get methods of ours, which
behave as before unless `patch` is capturing a layer.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.output_capturing import _active_collector

from stretto._core.arguments import autocast_dtype
from stretto._graph.calls import in_graph
from stretto._ops.attention.attention import attention
from stretto._patching.outside import described, is_capturing, is_describing, referring, resolved, unknown
from stretto.hf._attention import attention_forward
from stretto.hf._attention_choice import IMPLEMENTATION, why_sdpa


class _Wanted(threading.local):
    def __init__(self) -> None:
        self.outputs: tuple[str, ...] = ()  # Of those that hooks inside a layer collect.


_wanted = _Wanted()


def note_wanted_outputs() -> None:
    _wanted.outputs = tuple(name for name in _active_collector.get() or () if "hidden_states" not in name)


@torch.compiler.allow_in_graph
@in_graph
def attend_outside(
    name: str, module: str, query: Tensor, key: Tensor, value: Tensor, args: Any, kwargs: Any
) -> Any:
    if not is_describing(query):
        attend = ALL_ATTENTION_FUNCTIONS[name]
        return attend(resolved(module), query, key, value, *resolved(args), **resolved(kwargs))
    weights = query.new_empty(())
    is_dense = any(isinstance(each, Tensor) for each in (*args, kwargs.get("attention_mask")))
    if type(query) is Tensor and name == IMPLEMENTATION and not is_dense and why_sdpa(query, value) is None:
        return attention(query, key, value, is_causal=True, enable_gqa=True).transpose(
            1, 2
        ).contiguous(), weights
    batch, heads, length, _ = query.shape
    result = described((batch, length, heads, value.shape[-1]), query, key, value)
    return result.to(autocast_dtype(query) or query.dtype), weights


def _get_attention(name: str, default: Callable[..., Any]) -> Any:
    function = type(ALL_ATTENTION_FUNCTIONS).get_interface(ALL_ATTENTION_FUNCTIONS, name, default)
    if function is default or not is_capturing():
        return function

    def outside(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = attend_outside(name, referring(module), query, key, value, referring(args), referring(kwargs))
        return found[
            0
        ], None if function is sdpa_attention_forward or function is attention_forward else unknown(found[1])

    return outside


@torch.compiler.allow_in_graph
@in_graph
def _collect(name: str, output: Tensor | None) -> None:
    if output is not None and not is_describing(output):
        _active_collector.get()[name].append(output)


class _Collected:
    def __init__(self, name: str) -> None:
        self._name = name

    def append(self, output: Tensor) -> None:
        _collect(self._name, output)


def _get_collector() -> Any:
    if is_capturing():
        return {name: _Collected(name) for name in _wanted.outputs}
    return type(_active_collector).get(_active_collector)


def install() -> None:
    vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = _get_attention
    vars(_active_collector)["get"] = _get_collector
