"""Finds the ends of sequences for Mamba-3, without reading their boundaries on the host."""

import torch
from torch import Tensor


class Sequences:
    """Treats the tokens of a [B, T, ...] tensor as one row, in which a batch is a pack of equal lengths.

    The native recurrence reports bad boundaries, so here they are only kept from leaving the row.
    """

    def __init__(self, like: Tensor, cu_seqlens: Tensor | None) -> None:
        batch, length = like.shape[:2]
        bounds = (
            torch.arange(batch + 1, device=like.device) * length if cu_seqlens is None else cu_seqlens.long()
        )
        self._starts, self._ends = bounds[:-1], bounds[1:]
        self._tokens = torch.arange(batch * length, device=like.device)
        # A token outside all sequences counts as part of the nearest.
        self._numbers = torch.bucketize(self._tokens, bounds[1:-1].contiguous(), right=True)
        self._is_empty = batch * length == 0 or bounds.shape[0] == 1

    def _at(self, values: Tensor, tokens: Tensor, otherwise: Tensor | float) -> Tensor:
        if self._is_empty:
            return values.new_zeros(tokens.shape[0], *values.shape[2:]) + otherwise
        found = values.flatten(0, 1)[tokens.clamp(0, self._tokens.shape[0] - 1)]
        return found.where((self._ends > self._starts).view(-1, *[1] * (found.dim() - 1)), otherwise)

    def first(self, values: Tensor) -> Tensor:
        """Each sequence's first value, or zero if it is empty."""
        return self._at(values, self._starts, 0.0)

    def last(self, values: Tensor, otherwise: Tensor | float) -> Tensor:
        return self._at(values, self._ends - 1, otherwise)

    def following(self, values: Tensor) -> Tensor:
        """Each token's successor's value in [B, T, H], or zero at a sequence's end."""
        if self._is_empty:
            return values
        continues = self._tokens + 1 < self._ends[self._numbers]
        return values.flatten(0, 1).roll(-1, 0).where(continues[:, None], 0.0).view(values.shape)
