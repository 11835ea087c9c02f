"""The special tokens and token types that a tokenizer puts around one text or a pair, and how it cuts them.

With these, token ids are treated exactly as texts are, and a query is tokenized once for all its pairs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from stretto._serving.encoding.rows import Integers

_SAMPLES = ("a 1", "b 2 c")


@dataclasses.dataclass(frozen=True)
class Template:
    """The gaps are the special tokens before, between and after the parts."""

    gaps: list[Integers]
    gap_types: list[Integers]
    part_types: list[int]

    @property
    def added(self) -> int:
        return sum(map(len, self.gaps))

    def ids(self, parts: Sequence[Integers]) -> Integers:
        return _woven(self.gaps, parts)

    def types(self, parts: Sequence[Integers]) -> Integers:
        filled = [np.full(len(part), each) for part, each in zip(parts, self.part_types, strict=True)]
        return _woven(self.gap_types, filled)


def _woven(gaps: Sequence[Integers], parts: Sequence[Integers]) -> Integers:
    return np.concatenate([gaps[0], *(each for pair in zip(parts, gaps[1:], strict=True) for each in pair)])


def template_of(backend: Any, parts: int) -> Template:
    """Learns it from a sample. `backend` is a Tokenizer of the tokenizers library."""
    whole = backend.encode(*_SAMPLES[:parts])
    alone = [np.array(backend.encode(each, add_special_tokens=False).ids) for each in _SAMPLES[:parts]]
    ids, types = np.array(whole.ids, np.int64), np.array(whole.type_ids, np.int64)
    own, lengths = np.flatnonzero(np.array(whole.special_tokens_mask) == 0), [len(each) for each in alone]
    if all(lengths) and len(own) == sum(lengths):
        places = np.split(own, np.cumsum(lengths)[:-1])
        edges = [edge for each in places for edge in (each[0], each[-1] + 1)]
        of_parts = [int(types[each[0]]) for each in places]
        found = Template(np.split(ids, edges)[::2], np.split(types, edges)[::2], of_parts)
        if np.array_equal(found.ids(alone), ids) and np.array_equal(found.types(alone), types):
            return found
    raise ValueError(
        f"`tokenizer` turns {_SAMPLES[:parts]} into {whole.tokens}, which is not those texts in order among "
        "special tokens. Run this model with sentence-transformers."
    )


def shares(lengths: Sequence[int], room: int) -> list[int]:
    """How many tokens each part keeps. The longer of two loses its tokens first, and keeps an odd one."""
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
