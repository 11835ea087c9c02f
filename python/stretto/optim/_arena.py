"""Scratch memory that is set aside before a step, so that the step cannot run out of it halfway."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from stretto._core import runtime

_ALIGNMENT = 512  # As in PyTorch's allocator.

Layout = list[tuple[int, int]]  # Where each block starts and ends, in the order in which they are asked for.


def _allocate(size: int, device: int) -> Tensor:
    """Here and below, a device is a tensor's `get_device()`, which is -1 for the CPU."""
    return runtime.allocate_bytes(size, device if device >= 0 else torch.device("cpu"))


class DryRun:
    """Takes memory from PyTorch, and notes which blocks were alive together."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._neighbours: list[list[int]] = []
        self._alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def take(self, size: int, device: int) -> Tensor:
        block, number = _allocate(size, device), len(self._sizes)
        self._sizes.append(-(-size // _ALIGNMENT) * _ALIGNMENT)
        self._neighbours.append(list(self._alive))
        for other in self._neighbours[number]:
            self._neighbours[other].append(number)
        self._alive[number] = block
        return block

    def layout(self) -> Layout:
        """The largest blocks are placed first, each in the lowest gap, which wastes next to nothing."""
        places: dict[int, tuple[int, int]] = {}
        for number in sorted(range(len(self._sizes)), key=lambda each: -self._sizes[each]):
            start, size = 0, self._sizes[number]
            for begin, end in sorted(places[each] for each in self._neighbours[number] if each in places):
                if start + size > begin:
                    start = max(start, end)
            places[number] = start, start + size
        return [places[number] for number in range(len(places))]


def size_of(layout: Layout) -> int:
    return max((end for _, end in layout), default=0)


class Arena:
    """Hands out `memory` as a dry run laid it out. A request that differs from that run's goes to PyTorch."""

    def __init__(self, memory: Tensor, layout: Layout) -> None:
        self._memory, self._places = memory, iter(layout)
        self._alive: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()

    def take(self, size: int, device: int) -> Tensor:
        start, end = next(self._places, (0, -1))
        if start + size > end or any(start < stop and begin < end for begin, stop in self._alive):
            return _allocate(size, device)
        block = self._alive[start, end] = self._memory[start : start + size]
        return block


def reserve(layouts: Sequence[Mapping[int, Layout]]) -> list[dict[int, Arena]]:
    """Sets memory aside for steps that run one after the other, each with a layout for each device."""
    memories = {
        device: _allocate(max(size_of(each.get(device, [])) for each in layouts), device)
        for device in {device for each in layouts for device in each}
    }
    return [{device: Arena(memories[device], layout) for device, layout in each.items()} for each in layouts]


class Buffers:
    """Tensors in the memory that `scratch_from` has set. They are valid for as long as this object lives."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._blocks: list[Tensor] = []

    def empty(self, *shape: int) -> Tensor:
        take = runtime.scratch.source or _allocate
        size = math.prod(shape) * self._like.itemsize
        self._blocks.append(take(max(size, _ALIGNMENT), self._like.get_device()))
        return self._blocks[-1][:size].view(self._like.dtype).view(shape)


@contextlib.contextmanager
def scratch_from(sources: Mapping[int, Arena | DryRun]) -> Iterator[None]:
    """Inside, this thread's calls use the source for their device."""
    runtime.scratch.source = lambda size, device: sources[device].take(size, device)
    try:
        yield
    finally:
        runtime.scratch.source = None
