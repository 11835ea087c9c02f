"""The attention kernels that have tables, as C++ describes them."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from stretto import _native

PASSES = ("forward", "backward")
HEAD_SIZES = {"64": (64, 64), "128": (128, 128), "192/128": (192, 128), "192": (192, 192), "256": (256, 256)}
COSTS = ("none", "light", "heavy")  # In the order of ScoreCost.


class Table(NamedTuple):
    body: str
    prologue: str = ""
    drain: str = ""


@dataclasses.dataclass(frozen=True)
class Kernel:
    direction: str
    heads: str
    cost: str = "none"

    def __str__(self) -> str:
        return f"{self.direction}:{self.heads}:{self.cost}"

    @functools.cached_property
    def _described(self) -> _native.ScheduledKernel:
        is_backward = self.direction == "backward"
        return _native.ScheduledKernel(is_backward, *HEAD_SIZES[self.heads], COSTS.index(self.cost))

    @functools.cached_property
    def sizes(self) -> Mapping[str, int]:
        """The fields of its ForwardConfig or BackwardConfig."""
        return self._described.sizes

    @functools.cached_property
    def loops(self) -> list[_native.ScheduledLoop]:
        """One for each table."""
        return self._described.loops

    def tables(self, name: str) -> list[Table]:
        return [Table(*each) for each in self._described.tables(name)]


KERNELS = [Kernel(*each) for each in itertools.product(PASSES, HEAD_SIZES, COSTS)]
