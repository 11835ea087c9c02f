"""The attention implementation of a served model, which hands each call to the step that is running."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from stretto.hf._attention_masks import Intervals, window_of

IMPLEMENTATION = "stretto_paged"
# A layer may pass these tensors on to its attention, which has no use for them.
_UNUSED = ("position_ids", "cache_position", "cu_seq_lens_q")


class UnsupportedError(Exception):
    """Its text says what it is about a model that the engine cannot run."""


class Call(NamedTuple):
    """The tensors are [tokens, heads, size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    window: tuple[int | None, int | None]
    softcap: float | None
    sinks: Tensor | None


Attend = Callable[[Call], Tensor]


class _Step(threading.local):
    attend: Attend


_step = _Step()


@contextlib.contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    _step.attend = attend
    try:
        yield
    finally:
        del _step.attend


def window_mask(mask_function: Any, **_: Any) -> Intervals | str:
    """A model may build a mask that no layer uses, so only attention refuses one."""
    window = window_of(mask_function)
    return "unknown" if window is None else Intervals(window)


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
    if attention_mask is None and getattr(module, "is_causal", True):
        attention_mask = Intervals((None, 0))
    if not isinstance(attention_mask, Intervals) or attention_mask.window[1] != 0:
        raise UnsupportedError("its attention's mask is not a causal one, with or without a sliding window")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in _UNUSED:
            raise UnsupportedError(f"its attention takes the tensor `{name}`, which paged attention does not")
    if dropout or not query.shape[0] == key.shape[0] == 1 or query.shape[2] != key.shape[2]:
        raise UnsupportedError("its attention has dropout in evaluation, or not one key for each query")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    return _step.attend(Call(q, k, v, scaling, attention_mask.window, softcap, s_aux)).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, window_mask)
