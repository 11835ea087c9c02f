"""Scratch memory that is set aside before a step, so that the step cannot run out of it halfway."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from stretto import _runtime

_ALIGNMENT = 512  # As in PyTorch's allocator.


class Arena:
    """Hands out the first gap that fits. What lies past its end comes from PyTorch, but is counted."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.needed = 0
        (self._memory,) = _runtime.allocate([((size,), torch.uint8)], device)
        self._pieces: list[tuple[int, int, weakref.ref[Tensor]]] = []

    def take(self, size: int, device: torch.device | int) -> Tensor:
        """The piece is free again once nothing refers to the tensor."""
        self._pieces = [each for each in self._pieces if each[2]() is not None]
        start, position = 0, 0
        while position < len(self._pieces) and start + size > self._pieces[position][0]:
            start = self._pieces[position][1]
            position += 1
        end = start + -(-size // _ALIGNMENT) * _ALIGNMENT
        self.needed = max(self.needed, end)
        piece: Tensor
        if end <= len(self._memory):
            piece = self._memory[start : start + size]
        else:
            (piece,) = _runtime.allocate([((size,), torch.uint8)], device)
        self._pieces.insert(position, (start, end, weakref.ref(piece)))
        return piece


@contextlib.contextmanager
def scratch_from(arenas: dict[int, Arena]) -> Iterator[None]:
    """Inside, this thread's calls use the arena of their GPU."""
    _runtime.scratch.source = lambda size, device: arenas[device].take(size, device)
    try:
        yield
    finally:
        _runtime.scratch.source = None
