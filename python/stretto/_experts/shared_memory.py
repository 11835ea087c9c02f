"""Memory that every rank of a group can reach, from PyTorch's symmetric memory."""

import socket
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from stretto import _native


class SharedMemory(NamedTuple):
    addresses: list[int]  # Of each rank's, in this process.
    rank: int
    owner: Any


def _gathered(value: Any, group: "dist.ProcessGroup") -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _obstacle(group: "dist.ProcessGroup", device: torch.device) -> str | None:
    hosts, kinds = zip(*_gathered((socket.gethostname(), device.type), group), strict=True)
    if set(kinds) != {"cuda"}:
        return "not every rank is on a GPU"
    if len(set(hosts)) > 1:
        return f"the ranks are on {len(set(hosts))} machines"
    if len(hosts) > _native.MOST_RANKS:
        return f"there are more than {_native.MOST_RANKS} ranks"
    return None


def share_memory(
    size: int, group: "dist.ProcessGroup", device: torch.device
) -> tuple[SharedMemory | None, str]:
    """Zeroed memory, or else why there is none. Every rank comes to the same answer."""
    if (obstacle := _obstacle(group, device)) is not None:
        return None, obstacle
    from torch.distributed import _symmetric_memory

    def first_failure(failure: str) -> str:
        return next((each for each in _gathered(failure, group) if each), "")

    # A rank that has failed to allocate must not leave the others waiting in the rendezvous.
    failure, shared = "", None
    try:
        buffer = _symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_()
    except RuntimeError as error:
        failure = f"symmetric memory cannot be allocated ({error})"
    if failure := first_failure(failure):
        return None, failure
    try:
        handle = _symmetric_memory.rendezvous(buffer, group)
        shared = SharedMemory(list(handle.buffer_ptrs), dist.get_rank(group), (buffer, handle))
    except RuntimeError as error:
        failure = f"the GPUs cannot reach each other's memory ({error})"
    # No rank may signal before every mailbox is zero.
    torch.cuda.synchronize(device)
    failure = first_failure(failure)
    return (None if failure else shared), failure
