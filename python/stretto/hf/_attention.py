"""`stretto.attention` as an attention implementation of transformers."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stretto._ops.attention.attention import attention
from stretto.hf._attention_choice import IMPLEMENTATION, why_sdpa
from stretto.hf._attention_masks import Intervals, attention_mask


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    AttentionMaskInterface.register(IMPLEMENTATION, attention_mask)


def _as_one_row(tensor: Tensor) -> Tensor:
    """[B, H, S, d] as [1, H, B * S, d]. That needs no copy if the heads lie inside the rows."""
    return tensor.transpose(1, 2).flatten(0, 1).transpose(0, 1).unsqueeze(0)


def _dense(intervals: Intervals, query: Tensor, key: Tensor) -> Tensor | None:
    """The part of the mask that the boundaries make, for the bias that cannot be combined with them."""
    if intervals.cu_seqlens is None:
        return None

    def sequence_of(tensor: Tensor, boundaries: Tensor) -> Tensor:
        rows = torch.arange(tensor.shape[0] * tensor.shape[2], device=tensor.device)
        return torch.bucketize(rows, boundaries.to(tensor.device), right=True).view(tensor.shape[0], 1, -1)

    of_keys = intervals.cu_seqlens if intervals.cu_seqlens_k is None else intervals.cu_seqlens_k
    return sequence_of(query, intervals.cu_seqlens).unsqueeze(3) == sequence_of(key, of_keys).unsqueeze(2)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Intervals | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """For `AttentionInterface`. Returns the output as [B, S, H, d], and no weights."""
    softcap, sinks, bias = options.get("softcap"), options.get("s_aux"), options.get("position_bias")
    # PyTorch has tuned kernels for a dense mask or a bias, and Stretto only its general path.
    is_dense = not (attention_mask is None or isinstance(attention_mask, Intervals))
    has_boundaries = getattr(attention_mask, "cu_seqlens", None) is not None
    needs_stretto = softcap is not None or sinks is not None
    # `sdpa` ignores a collator's boundaries, unless the mask has them too.
    needs_stretto |= options.get("cu_seq_lens_q") is not None and not (is_dense or has_boundaries)
    if not needs_stretto and (is_dense or (bias is not None and query.is_cuda) or why_sdpa(query, value)):
        mask = attention_mask
        if isinstance(mask, Intervals) and (mask := mask.for_sdpa()) is not None:
            mask = mask.to(query.device)
        sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
        return sdpa(module, query, key, value, mask, dropout=dropout, scaling=scaling, **options)

    mask = None
    if isinstance(attention_mask, Intervals):
        intervals = attention_mask
    elif attention_mask is None:
        is_causal = options.get("is_causal")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        intervals = Intervals((None, 0 if is_causal and query.shape[2] > 1 else None))
    else:
        intervals, mask = Intervals(), attention_mask

    if intervals.cu_seqlens is None and mask is None and options.get("cu_seq_lens_q") is not None:
        intervals = Intervals(
            intervals.window, intervals.q_offset, options["cu_seq_lens_q"], options.get("cu_seq_lens_k")
        )
    if bias is not None:
        mask = _with_bias(_dense(intervals, query, key) if mask is None else mask, bias)
        intervals = Intervals(intervals.window, intervals.q_offset)
    (batch, _, length, _), of_queries, of_keys = query.shape, intervals.cu_seqlens, intervals.cu_seqlens_k
    if of_queries is not None:
        query, key, value = _as_one_row(query), _as_one_row(key), _as_one_row(value)
        of_queries = of_queries.to(query.device)
        of_keys = None if of_keys is None else of_keys.to(query.device)
    out = attention(
        query,
        key,
        value,
        mask,
        dropout,
        scale=scaling,
        enable_gqa=True,
        window=intervals.window,
        softcap=softcap,
        sinks=sinks,
        q_offset=intervals.q_offset,
        cu_seqlens=of_queries,
        cu_seqlens_k=of_keys,
    ).transpose(1, 2)
    return (out if of_queries is None else out.reshape(batch, length, *out.shape[2:])).contiguous(), None
