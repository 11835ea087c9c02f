"""Timing on a card that runs at its power limit, where the clock depends on what ran just before."""

import math
import random
import statistics
from collections.abc import Callable, Mapping

import torch

Work = Callable[[], object]


def _milliseconds(work: Work, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def race(contenders: Mapping[str, Work], rounds: int = 15, window_ms: float = 150) -> dict[str, float]:
    """Each contender's median milliseconds a call.

    Every round runs them in a new random order, each for a third of a window untimed and then for a window.
    """
    calls = {}
    for name, work in contenders.items():
        _milliseconds(work, 2)
        calls[name] = math.ceil(window_ms / _milliseconds(work, 2))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in random.sample(list(contenders), len(contenders)):
            for _ in range(math.ceil(calls[name] / 3)):
                contenders[name]()
            times[name].append(_milliseconds(contenders[name], calls[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def peak_gib(work: Work) -> float:
    """The most memory that one call holds at once, above what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def relative_error(found: torch.Tensor, reference: torch.Tensor) -> float:
    return ((found.float() - reference.float()).norm() / reference.float().norm()).item()


def require_close(name: str, found: torch.Tensor, reference: torch.Tensor, tolerance: float) -> float:
    """A time means nothing if the result is wrong."""
    error = relative_error(found, reference)
    if not error <= tolerance:
        raise AssertionError(f"{name} differs from its reference by {error:.3g}, more than {tolerance}")
    return error
