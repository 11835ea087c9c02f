"""The attention implementation of a packed row, which keeps each text to itself."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from stretto._ops.attention.attention import attention
from stretto._serving.attention import UnsupportedError, window_mask
from stretto.hf._attention_masks import Intervals

IMPLEMENTATION = "stretto_packed"
# A layer may pass these tensors on to its attention, which has no use for them.
_UNUSED = ("position_ids", "cache_position", "token_type_ids")


class _Row(threading.local):
    boundaries: Tensor


_row = _Row()


@contextlib.contextmanager
def attending_within(boundaries: Tensor) -> Iterator[None]:
    _row.boundaries = boundaries
    try:
        yield
    finally:
        del _row.boundaries


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _UNUSED:
            raise UnsupportedError(f"its attention takes the tensor `{name}`")
    if not isinstance(attention_mask, Intervals):
        raise UnsupportedError("its attention's mask is more than a window")
    if dropout or query.shape[2] != key.shape[2]:
        raise UnsupportedError("its attention has dropout in evaluation, or not one key for each query")
    out = attention(
        query,
        key,
        value,
        scale=scaling,
        enable_gqa=True,
        window=attention_mask.window,
        softcap=softcap,
        sinks=s_aux,
        cu_seqlens=_row.boundaries,
    )
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, window_mask)
