"""Where the sequences of a packed batch begin, in the forms that a recurrence and a convolution need."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._patching.state import report

# The keyword under which a packing travels from a model to its recurrences, as a plain tuple.
PACKING = "stretto_packing"


class Packing(NamedTuple):
    restarts: Tensor  # [B, T]. It is true where a sequence follows another in its row.
    boundaries: Tensor  # Of the batch as one long row. Sequences may be empty.
    is_padded: bool  # There is a boundary for each token, since their true number could not be read.


def from_boundaries(cu_seqlens: Tensor, batch: int, length: int) -> Packing:
    """The boundaries are those of the batch as one row. Tokens that they leave out are sequences too."""
    rows = torch.arange(batch + 1, device=cu_seqlens.device) * length
    boundaries = torch.cat([rows[:1], cu_seqlens.long(), rows[1:]])
    boundaries = boundaries if batch == 1 else boundaries.sort().values
    tokens = torch.arange(batch * length, device=cu_seqlens.device)
    numbers = torch.bucketize(tokens, boundaries, right=True).view(batch, length)
    return Packing(changes_in(numbers), boundaries, False)


def changes_in(numbers: Tensor) -> Tensor:
    """Which entries of [B, T] differ from the one before."""
    return numbers != torch.cat([numbers[:, :1], numbers[:, :-1]], 1)


def from_restarts(restarts: Tensor, may_read: bool) -> Packing:
    """If it `may_read` their values, this waits for the device."""
    starts = restarts | (torch.arange(restarts.shape[1], device=restarts.device) == 0)
    if may_read:
        return Packing(restarts, torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten(), False)
    numbers = torch.arange(restarts.numel() + 1, device=restarts.device)
    return Packing(restarts, torch.searchsorted(starts.flatten().cumsum(0), numbers, right=True), True)


def packing_on(device: torch.device, packing: Any) -> Packing:
    return Packing(packing[0].to(device), packing[1].to(device), packing[2])


def warn_of_mixing(reason: str, strict: bool = False) -> None:
    problem = f"Stretto does not keep packed sequences apart in a recurrence, as {reason}"
    report(problem, "Unless the code that runs there does so, give each sequence a row of its own.", strict)
