"""Undoes a step of any optimizer if a flag on the device is set, without the host knowing the flag.

Before the step a kernel copies the weights and the state aside, and after it another copies them back. Both
return at once unless the flag is set. What the step changed on the host, such as its count, is undone later.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stretto._core import runtime

Flags = Mapping[int, Tensor]  # By the number of their device.

_MOST_ELEMENTS_ON_HOST = 1024
_DEEPEST_NESTING = 8
_PLAIN = {Tensor, torch.nn.Parameter}
_ABSENT = object()


class CannotUndoError(Exception):
    """The optimizer has state that cannot be copied cheaply, or there is no memory to copy it to."""


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the tensor itself, or those that it wraps, as a DTensor does its shard."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        if isinstance(part := getattr(tensor, name), Tensor):
            yield from _plain_parts(part)


def stored_values(tensor: Tensor) -> Tensor:
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()


def _copy_if(flag: Tensor, ranges: list[int]) -> None:
    runtime.launch("copy_if", flag, {"flag": flag, "ranges": ranges})


def clear_if(flag: Tensor, tensors: Iterable[Tensor]) -> None:
    """Sets the tensors to zero if `flag` is not zero. Otherwise the usual ones are not even read."""
    ranges: list[int] = []
    for tensor in tensors:
        values = stored_values(tensor)
        # A subclass, such as the pending result of a collective, may have no memory of its own.
        if type(values) is Tensor and values.is_contiguous():
            ranges += values.data_ptr(), 0, values.nbytes
        else:
            values.detach().masked_fill_(flag.bool(), 0)
    _copy_if(flag, ranges)


def _extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _sizes_of(tensors: Iterable[Tensor]) -> list[int]:
    return [each.nbytes if each.is_contiguous() else _extent(each) for each in tensors]


def _ranges(targets: list[int], sources: list[int], sizes: list[int]) -> list[int]:
    ranges = [0] * (3 * len(sizes))
    ranges[::3], ranges[1::3], ranges[2::3] = targets, sources, sizes
    return ranges


class _Copy(NamedTuple):
    """Where one device's tensors are, and where they are copied to."""

    tensors: list[Tensor]
    addresses: list[int]
    sizes: list[int]
    strides: list[tuple[int, ...]]
    places: list[int]

    def ranges_back(self, successors: Mapping[int, Tensor]) -> list[int]:
        """A step may have put another tensor in the place of one, or assigned to its `data`."""
        tensors = [successors.get(id(each), each) for each in self.tensors] if successors else self.tensors
        addresses, sizes = list(map(Tensor.data_ptr, tensors)), self.sizes
        if addresses != self.addresses:
            sizes = [
                size if size == size_now and tensor.stride() == strides else 0
                for tensor, size, size_now, strides in zip(
                    tensors, sizes, _sizes_of(tensors), self.strides, strict=True
                )
            ]
        return _ranges(addresses, self.places, sizes)


def _values(holder: Any) -> Any:
    return holder.values() if isinstance(holder, dict) else holder


def _entries(holder: Any) -> dict[Any, Any]:
    return holder if isinstance(holder, dict) else dict(enumerate(holder))


def _contents(state: dict[Any, Any]) -> tuple[list[Any], list[Tensor]]:
    """Returns the dictionaries and lists of an optimizer's state, and its tensors."""
    holders: list[Any] = []
    tensors: list[Tensor] = []
    level: list[Any] = [state]
    for _ in range(_DEEPEST_NESTING):
        holders += [each for each in level if not isinstance(each, tuple)]
        values = list(itertools.chain.from_iterable(map(_values, level)))
        others = [each for each in values if type(each) is not Tensor]
        tensors += [each for each in values if isinstance(each, Tensor)] if others else values
        level = [each for each in others if isinstance(each, dict | list | tuple)]
    return holders, tensors


def _is_successor(new: Any, old: Any) -> bool:
    return (
        type(old) is type(new) is Tensor
        and old.layout is new.layout is torch.strided
        and (old.shape, old.stride(), old.dtype, old.device)
        == (new.shape, new.stride(), new.dtype, new.device)
    )


class Rollback:
    """One step of an optimizer. Once it is closed, it no longer holds the tensors that it would copy.

    This runs at every step, so it works on whole lists wherever it can.

    Args:
        optimizer: one that is about to step.
        parameters: those of its parameters that have gradients.
        flags: a flag on each device that holds one of those.
        spare_memory: takes a device and a number of bytes, and returns the address of that much memory.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        flags: Flags,
        spare_memory: Callable[[int, int], int],
    ) -> None:
        holders, tensors = _contents(optimizer.state)
        tensors += parameters
        if not set(map(type, tensors)) <= _PLAIN:
            tensors = [part for each in tensors for part in _plain_parts(each)]
        devices = list(map(Tensor.get_device, tensors))
        on_host = [each for each, device in zip(tensors, devices, strict=True) if device not in flags]
        if any(each.layout is not torch.strided for each in tensors) or any(
            not each.is_cpu or each.numel() > _MOST_ELEMENTS_ON_HOST for each in on_host
        ):
            raise CannotUndoError
        self._flags = flags
        self._on_host = list(zip(on_host, map(Tensor.tolist, on_host), strict=True))
        self._holders = [(each, each.copy()) for each in (*holders, *optimizer.param_groups)]
        self._changes: list[tuple[Any, Any, Any]] = []  # A holder, a key, and what that held before the step.
        self._copies: dict[int, _Copy] = {}
        for device, flag in flags.items():
            own = list(itertools.compress(tensors, map(device.__eq__, devices)))
            addresses, sizes = list(map(Tensor.data_ptr, own)), _sizes_of(own)
            places = list(itertools.accumulate(sizes, initial=spare_memory(device, sum(sizes))))[:-1]
            self._copies[device] = _Copy(own, addresses, sizes, list(map(Tensor.stride, own)), places)
            _copy_if(flag, _ranges(places, addresses, sizes))
        self.is_open = True

    def close(self) -> None:
        """Queues the copies back, after the step. What changes later, such as a scheduled rate, stays."""
        changes, successors = [], {}
        for holder, copy in self._holders:
            if len(holder) == len(copy) and all(map(operator.is_, _values(holder), _values(copy))):
                continue
            now, before = _entries(holder), _entries(copy)
            for key in before | now:
                new, old = now.get(key, _ABSENT), before.get(key, _ABSENT)
                if new is not old and _is_successor(new, old) and old.get_device() in self._flags:
                    successors[id(old)] = new
                elif new is not old:
                    changes.append((holder, key, old))
        for device, copied in self._copies.items():
            _copy_if(self._flags[device], copied.ranges_back(successors))
        self.is_open, self._changes, self._holders, self._copies = False, changes, [], {}

    @torch.no_grad()
    def undo_on_host(self) -> None:
        """Reads the flags, and so waits for the devices."""
        if not any(flag.item() for flag in self._flags.values()):
            return
        for tensor, values in self._on_host:
            tensor.copy_(torch.tensor(values, dtype=tensor.dtype, device="cpu").view(tensor.shape))
        for holder, key, old in self._changes:
            if isinstance(holder, list):
                holder[key : None if old is _ABSENT else key + 1] = [] if old is _ABSENT else [old]
            elif old is _ABSENT:
                holder.pop(key, None)
            else:
                holder[key] = old
