"""Tokenized texts, and how they are divided into batches and laid out in one."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Integers = npt.NDArray[np.int64]
_ROW_TOKENS, _MAX_ROW_TOKENS, _ROW_ELEMENTS = 1 << 14, 1 << 16, 1 << 26


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Tokens:
    """One text or pair that has passed every check. Its `len` counts all tokens that the model will see."""

    ids: Integers
    types: Integers | None = None  # None stands for zeros.
    skipped: int = 0  # The pooling leaves out this many at the start.

    def __len__(self) -> int:
        return len(self.ids)


def upload(values: npt.NDArray[Any], device: torch.device) -> Tensor:
    """It does not wait for a GPU."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def starts_of(lengths: Integers) -> Integers:
    return np.cumsum(lengths) - lengths


def counting(lengths: Integers) -> Integers:
    """Counts from zero up to each of the lengths in turn."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


class Row:
    """Texts one after another. The arrays `ids` and `types` have an entry for each token."""

    def __init__(self, texts: Sequence[Tokens]) -> None:
        self.lengths: Integers = np.array([len(each) for each in texts], np.int64)
        self.skipped: Integers = np.array([each.skipped for each in texts], np.int64)
        self.starts = starts_of(self.lengths)
        self.ids: Integers = np.concatenate([each.ids for each in texts])
        self.types: Integers | None = None
        if any(each.types is not None for each in texts):
            self.types = np.concatenate(
                [0 * each.ids if each.types is None else each.types for each in texts]
            )

    def padded(self, texts: slice = slice(None)) -> tuple[Integers, npt.NDArray[np.bool_]]:
        """Indices into the row that make a rectangle, and which are no padding. That repeats a last token."""
        starts, lengths = self.starts[texts, None], self.lengths[texts, None]
        columns = np.arange(lengths.max())
        return starts + np.minimum(columns, lengths - 1), columns < lengths


def packed_batches(lengths: Sequence[int], budget: int) -> Iterator[slice]:
    """A text that is longer than the budget has a batch to itself."""
    first, total = 0, 0
    for index, length in enumerate(lengths):
        if total and total + length > budget:
            yield slice(first, index)
            first, total = index, 0
        total += length
    if total:
        yield slice(first, len(lengths))


def padded_batches(lengths: Sequence[int], budget: int, may_pad: bool = True) -> Iterator[slice]:
    """The lengths must not rise, and the budget counts the padding."""
    first = 0
    for index, length in enumerate(lengths):
        is_full = (index + 1 - first) * lengths[first] > budget
        if index > first and (is_full or not (may_pad or length == lengths[first])):
            yield slice(first, index)
            first = index
    if lengths:
        yield slice(first, len(lengths))


def row_tokens(device: torch.device, width: int) -> int:
    """A layer costs the host about a millisecond, which on a GPU a narrow model hides only with long rows."""
    if device.type != "cuda":
        return _ROW_TOKENS
    return min(max(_ROW_ELEMENTS // width // _ROW_TOKENS, 1) * _ROW_TOKENS, _MAX_ROW_TOKENS)
