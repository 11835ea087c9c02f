"""Reduces each text's token vectors to one, in the ways of sentence-transformers' Pooling module."""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stretto._serving.encoding.rows import Integers, Row, counting, starts_of, upload
from stretto._serving.encoding.settings import Settings

# Older files have a flag for each mode, and join the results in this order.
_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


@dataclasses.dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    includes_prompt: bool = True
    token_width: int | None = None  # As its file states it.

    def __call__(self, states: Tensor, starts: Integers, row: Row) -> Tensor:
        """`states` is [tokens, width], and each of the row's texts begins in it at its entry of `starts`."""
        return torch.cat([_pooled(mode, states, starts, row) for mode in self.modes], 1)


def _pooled(mode: str, states: Tensor, starts: Integers, row: Row) -> Tensor:
    device, counts = states.device, row.lengths - row.skipped
    if mode in ("cls", "lasttoken"):
        chosen = starts + (row.skipped if mode == "cls" else row.lengths - 1)
        return states.index_select(0, upload(chosen, device)).float()
    places, offsets = counting(counts) + np.repeat(row.skipped, counts), starts_of(counts)
    weights = (places + 1).astype(np.float32) if mode == "weightedmean" else None
    # Unlike `index_add`, this sums in a fixed order on a GPU.
    reduced = F.embedding_bag(
        upload(places + np.repeat(starts, counts), device),
        states.float(),
        upload(offsets, device),
        mode={"max": "max", "mean": "mean"}.get(mode, "sum"),
        per_sample_weights=None if weights is None else upload(weights, device),
    )
    if mode in ("max", "mean"):
        return reduced
    divisors = np.sqrt(counts) if weights is None else np.add.reduceat(places + 1, offsets)
    return reduced / upload(divisors.astype(np.float32), device)[:, None]


def read_pooling(settings: Settings) -> Pooling:
    if not settings.exists:
        settings.fail("nothing can be read, because the file is missing")
    flagged = [mode for mode, flag in _FLAGS.items() if settings.take(flag, bool)]
    named = settings.take("pooling_mode", str | list, flagged or "mean")
    modes = [named] if isinstance(named, str) else named
    if not modes or any(each not in list(_FLAGS) for each in modes):
        settings.refuse("pooling_mode", named)
    older = settings.size("word_embedding_dimension")
    width = settings.size("embedding_dimension", is_needed=older is None) or older
    pooling = Pooling(tuple(modes), settings.take("include_prompt", bool, True), width)
    settings.finish()
    return pooling
