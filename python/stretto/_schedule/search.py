"""Finds the shortest interval that has a schedule, and says how sure it is."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from stretto._schedule.loop import EFFORT, Loop, ScheduleError
from stretto._schedule.model import Model
from stretto._schedule.timing import Step, Timing

MAX_SLACK = 12  # Ticks before a wait, beyond which more are worth nothing.


@dataclasses.dataclass(frozen=True)
class Solution:
    timing: Timing
    is_proved: bool  # Whether one tick less was proved impossible, or else timed out.

    @property
    def verdict(self) -> str:
        shorter = self.timing.cycles - self.timing.loop.tick
        return f"{shorter} cycles " + ("were proved impossible" if self.is_proved else "timed out")


def _longest(loop: Loop) -> int:
    """An interval in which all groups can run all operations one after another."""
    waits = sum(loop.ticks(edge.cycles) for edge in loop.edges) + 2 * len(loop.operations) * loop.ticks(
        loop.transfer
    )
    work = sum(loop.span(each) + loop.ticks(each.latency) + 1 for each in loop.operations)
    return waits + work * sum(role.groups for role in loop.roles)


def _shortest(loop: Loop, build: Callable[[Loop, int], Model], effort: float) -> Solution:
    """Goes up from the bound of the busiest unit in doubling strides, and then bisects."""
    bounds = [(each, each.busiest()[1]) for each in loop.assignments()]

    def attempt(interval: int) -> Timing | bool:
        is_impossible = True
        for assigned, bound in bounds:
            found = bound > interval or build(assigned, interval).solve(effort)
            if isinstance(found, Timing):
                return found
            is_impossible &= found
        return is_impossible

    failed, is_proved, stride, longest = min(bound for _, bound in bounds) - 1, True, 1, _longest(loop)
    best: Timing | None = None
    while best is None or best.interval > failed + 1:
        interval = min(failed + stride, longest) if best is None else (failed + best.interval) // 2
        found = attempt(interval)
        if isinstance(found, Timing):
            best = found
        elif interval == longest:
            raise ScheduleError(
                f"{loop.name} has no schedule. Its buffers need more registers, or its edges form a cycle."
                if found
                else f"No schedule was found for {loop.name} in time. Raise the effort."
            )
        else:
            failed, is_proved, stride = interval, found, 2 * stride
    return Solution(best, is_proved)


def solve(
    loop: Loop, effort: float = EFFORT, seed: int = 0, max_slack: int = MAX_SLACK, is_tight: bool = False
) -> Solution:
    """The schedule with the shortest interval, and among those one that tolerates wrong durations.

    If it `is_tight`, it is the shortest in which the groups take turns with all their products.
    """

    def build(assigned: Loop, interval: int) -> Model:
        model = Model(assigned, interval)
        model.limit_registers()
        if is_tight:
            model.keep_products_in_turns()
        return model

    first = _shortest(loop, build, effort)
    model = build(first.timing.loop, first.timing.interval)
    model.prefer_robust(max_slack, is_tight)
    better = model.solve(effort, seed)
    return dataclasses.replace(first, timing=better) if isinstance(better, Timing) else first


def predict(loop: Loop, tables: Mapping[str, Sequence[Step]], effort: float = EFFORT) -> Solution:
    """The best timing of a given table for each role. Its registers are the compiler's concern."""

    def build(assigned: Loop, interval: int) -> Model:
        model = Model(assigned, interval)
        for role in assigned.roles:
            model.follow(role, tables[role.name])
        return model

    return _shortest(loop, build, effort)
