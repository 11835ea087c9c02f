"""The memory in which all layers of one micro-batch keep their activations.

The device decides where each call's rows go; see kernels/experts/placement.hpp. The host only knows which
calls still await their backward pass, and so which of them a new one must lie above.
"""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stretto import _native, _runtime


@dataclass
class Lease:
    """While one is alive, no later call takes its rows."""

    memory: Tensor
    tickets: Tensor
    below: Tensor | None


class Usage(NamedTuple):
    """Of the calls that await their backward pass. Rows include padding."""

    bytes: int
    kept_rows: int
    recomputed_rows: int


class Stack:
    def __init__(self, memory: Tensor, passes: int) -> None:
        self._memory = memory
        self._passes = passes
        self._leases: list[weakref.ref[Lease]] = []

    def lease(self, dtype: torch.dtype) -> Lease:
        alive = self._alive()
        (tickets,) = _runtime.allocate(
            [((self._passes, _native.TICKET_FIELDS), torch.int64)], self._memory.device
        )
        lease = Lease(self._memory.view(dtype), tickets, alive[-1].tickets if alive else None)
        self._leases = [weakref.ref(each) for each in (*alive, lease)]
        return lease

    def usage(self) -> Usage:
        tickets = [ticket for lease in self._alive() for ticket in lease.tickets.tolist()]
        return Usage(
            tickets[-1][0] if tickets else 0,
            sum(rows for _, first_row, rows in tickets if first_row >= 0),
            sum(rows for _, first_row, rows in tickets if first_row < 0),
        )

    def _alive(self) -> list[Lease]:
        return [lease for reference in self._leases if (lease := reference()) is not None]
