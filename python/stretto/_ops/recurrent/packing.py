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
        self._tokens = batch * length

    def _at(self, values: Tensor, tokens: Tensor) -> Tensor:
        if self._tokens == 0:
            return values.new_zeros(tokens.shape[0], *values.shape[2:])
        tokens = tokens.clamp(0, self._tokens - 1)
        return self.unless_empty(values[tokens // values.shape[1], tokens % values.shape[1]], 0.0)

    def unless_empty(self, of_sequences: Tensor, otherwise: Tensor | float) -> Tensor:
        has_tokens = self._ends > self._starts
        return of_sequences.where(has_tokens.view(-1, *[1] * (of_sequences.dim() - 1)), otherwise)

    def first(self, values: Tensor) -> Tensor:
        """Each sequence's first value, or zero if it is empty."""
        return self._at(values, self._starts)

    def last(self, values: Tensor) -> Tensor:
        return self._at(values, self._ends - 1)
