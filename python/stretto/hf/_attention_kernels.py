"""Finds a model's attention kernels from its configuration, so that they can be compiled before any trace."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.arguments import autocast_dtype
from stretto._core.kernel_listing import architecture_of
from stretto._ops.attention.attention import attention
from stretto._patching import rehearsal
from stretto._patching.state import Mode
from stretto.hf._attention_choice import IMPLEMENTATION, sdpa_is_equivalent, why_sdpa


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    value_size: int
    dropout: float


def _heads_of_layer(config: Any) -> Heads:
    count = config.num_attention_heads
    size = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    size = size or config.hidden_size // count
    keys = getattr(config, "num_key_value_heads", None) or count
    dropout = getattr(config, "attention_dropout", None) or getattr(config, "attn_pdrop", 0.0)
    return Heads(count, keys, size, getattr(config, "v_head_dim", None) or size, dropout)


def heads_of(config: Any) -> set[Heads]:
    """Each kind that the layers have, as far as the configuration has the usual names for it."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    return {_heads_of_layer(each) for each in layers if hasattr(each, "num_attention_heads")}


def rehearse(
    heads: Heads, dtype: torch.dtype, trains: bool, length: int, boundaries: Tensor | None = None
) -> Tensor | None:
    """A causal call on meta tensors, unless a model would leave it to `sdpa`."""
    shapes = (heads.queries, heads.size), (heads.keys, heads.size), (heads.keys, heads.value_size)
    query, key, value = (
        torch.empty(1, count, length, size, dtype=dtype, device="meta", requires_grad=True)
        for count, size in shapes
    )
    if why_sdpa(query, value) is not None:
        return None
    dropout = heads.dropout if trains else 0.0
    out: Tensor = attention(query, key, value, None, dropout, True, enable_gqa=True, cu_seqlens=boundaries)
    return out


@functools.cache
def _start(mode: Mode, architecture: int, heads: Heads, dtype: torch.dtype, trains: bool) -> None:
    long_enough = 32768  # Shorter calls may need one more small kernel.
    rehearsal.rehearse_apart(
        mode, architecture, True, functools.partial(rehearse, heads, dtype, trains, long_enough)
    )


def start_compiling_attention(model: Any, weight: Tensor, mask: Any) -> None:
    """Attention's backward pass takes as long to compile as all the rest of a first step together."""
    config = model.config.get_text_config()
    is_ours = config._attn_implementation == IMPLEMENTATION and sdpa_is_equivalent(config)
    if is_ours and (mask is None or getattr(mask, "ndim", 0) == 2) and rehearsal.needs_kernels(weight):
        mode = torch.is_grad_enabled(), autocast_dtype(weight)
        for heads in heads_of(config):
            _start(mode, architecture_of(weight), heads, mode[1] or weight.dtype, model.training)
