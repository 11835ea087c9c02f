"""The solver's output: when each operation runs, in ticks, and the steps of each role's table."""

import dataclasses
from collections.abc import Mapping

from stretto._schedule.loop import Loop, Operation, Role


@dataclasses.dataclass(frozen=True)
class Placement:
    """Times count from the start of the group's pass over its table."""

    stage: int
    issue: int
    begin: int  # It differs from `issue` only for an asynchronous operation.
    end: int
    ready: int  # When its result can be used. For an asynchronous operation, that is after the wait for it.
    held_from: Mapping[str, int]  # By unit.
    is_in_turn: bool


@dataclasses.dataclass(frozen=True)
class Timing:
    loop: Loop  # Each of its operations has one role.
    interval: int
    placements: Mapping[str, Placement]
    offsets: Mapping[str, list[int]]  # By role, when each group starts a pass, modulo the interval.

    @property
    def cycles(self) -> int:
        return self.interval * self.loop.tick

    def in_order(self, role: Role) -> list[Operation]:
        return sorted(self.loop.of_role(role), key=lambda each: self.placements[each.name].issue)


@dataclasses.dataclass(frozen=True)
class Step:
    """An entry of a table. `verb` is "run", "wait", "take_turn", "pass_turn" or "fence"."""

    verb: str
    operation: str = ""
    stage: int = 0

    def __str__(self) -> str:
        if self.verb == "run":
            return f"{self.operation}@{self.stage}" if self.stage else self.operation
        return f"wait({self.operation})" if self.verb == "wait" else self.verb


def steps_of(timing: Timing, role: Role) -> list[Step]:
    """The role's table: its operations and its waits in the order of time."""
    placed = {each.name: timing.placements[each.name] for each in timing.in_order(role)}
    in_turn = [name for name, each in placed.items() if each.is_in_turn]
    timed = [
        (placed[each.name].ready, Step("wait", each.name, placed[each.name].stage))
        for each in timing.in_order(role)
        if each.is_async
    ]
    for name, each in placed.items():
        timed += [(each.issue, Step("take_turn"))] * (in_turn[:1] == [name])
        timed.append((each.issue, Step("run", name, each.stage)))
        timed += [(each.issue, Step("pass_turn"))] * (in_turn[-1:] == [name])
    return [step for _, step in sorted(timed, key=lambda each: each[0])]
