"""The time and memory of rival steps, on a card whose clock depends on what ran just before."""

import dataclasses
import math
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

from stretto._cli.errors import is_out_of_memory
from stretto._cli.steps import release_memory

Work = Callable[[], object]
ROUNDS = 5
WINDOW_SECONDS = 0.15


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float  # The median of the rounds.
    fastest: float
    slowest: float
    peak_bytes: int | None  # Above what was held before the step. None on the CPU.


class _OutOfMemoryError(Exception):
    """Its argument is the contender's name."""


def _seconds(name: str, work: Work, calls: int, device: torch.device) -> float:
    """For each call, by the host's clock, so that the time to launch kernels counts too."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    try:
        start = now()
        for _ in range(calls):
            work()
        return (now() - start) / calls
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise _OutOfMemoryError(name) from None
        raise


def _warm_up(name: str, work: Work, device: torch.device) -> tuple[int, int | None]:
    """The calls that fill a window, and the peak memory of one."""
    release_memory()
    _seconds(name, work, 1, device)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
    calls = math.ceil(WINDOW_SECONDS / _seconds(name, work, 1, device))
    return calls, torch.cuda.max_memory_allocated(device) - held if device.type == "cuda" else None


def _race(contenders: Mapping[str, Work], device: torch.device) -> dict[str, Cost]:
    warm = {name: _warm_up(name, work, device) for name, work in contenders.items()}
    release_memory()
    windows: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name in random.sample(list(contenders), len(contenders)):
            calls, _ = warm[name]
            if device.type == "cuda":
                # Untimed, while the clock and the allocator settle after the other contender.
                _seconds(name, contenders[name], math.ceil(calls / 3), device)
            windows[name].append(_seconds(name, contenders[name], calls, device))
    return {
        name: Cost(statistics.median(times), min(times), max(times), warm[name][1])
        for name, times in windows.items()
    }


def race(contenders: Mapping[str, Work], device: torch.device) -> dict[str, Cost]:
    """A contender that runs out of memory, whenever it does, is left out, and the others start again."""
    remaining = dict(contenders)
    while True:
        try:
            return _race(remaining, device)
        except _OutOfMemoryError as error:
            del remaining[error.args[0]]
