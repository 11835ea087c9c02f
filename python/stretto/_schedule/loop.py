"""The solver's input: one loop body without branches, and the warp groups and units that run it."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping

MAX_STAGES = 3
EFFORT = 2  # The default limit for each interval that is tried, in CP-SAT's deterministic seconds.


class ScheduleError(Exception):
    """Says what is wrong with a loop or why it has no schedule, and what to do about it."""


@dataclasses.dataclass(frozen=True)
class Role:
    """Warp groups that run the same list of steps, shifted in time, each on data of its own."""

    name: str
    groups: int = 1
    registers: int | None = None  # What each thread has for the buffers.


@dataclasses.dataclass(frozen=True)
class Buffer:
    registers: int = 0
    copies: int = 1  # How many iterations may use it at once.
    is_local: bool = False  # It does not outlive a pass over the table, so all its users share a stage.
    filled_by: str | None = None  # The operation from which its registers are taken, if not its first writer.


@dataclasses.dataclass(frozen=True)
class Operation:
    """Times are in cycles. It holds each of its units once, without a break, at some time while it runs."""

    name: str
    roles: tuple[str, ...]  # The solver chooses one.
    units: Mapping[str, int] = dataclasses.field(default_factory=dict)
    cycles: int = 0  # It takes at least this long, and at least as long as it holds any unit.
    latency: int = 0  # From its end until its result can be used.
    is_async: bool = False  # Its group only issues it. A group's asynchronous operations run in that order.
    reads: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()
    max_stage: int = MAX_STAGES - 1
    registers: int = 0  # Those that it needs only while it runs.

    @property
    def role(self) -> str:
        (role,) = self.roles
        return role

    @property
    def touches(self) -> frozenset[str]:
        return self.reads | self.writes

    def conflicts_with(self, other: "Operation") -> frozenset[str]:
        return self.writes & other.touches | self.reads & other.writes


@dataclasses.dataclass(frozen=True)
class Edge:
    """`target` starts at least `cycles` after the result of `source` from `distance` iterations earlier."""

    source: str
    target: str
    cycles: int = 0
    distance: int = 0
    joins_groups: bool = False  # It holds between all groups, as an edge between two roles always does.


@dataclasses.dataclass(frozen=True)
class Loop:
    """It means one iteration after another, each of which runs the operations in this order."""

    name: str
    roles: tuple[Role, ...]
    units: Mapping[str, int]  # How many operations each can serve at once.
    operations: tuple[Operation, ...]
    buffers: Mapping[str, Buffer] = dataclasses.field(default_factory=dict)
    edges: tuple[Edge, ...] = ()  # Beside those that the buffers imply.
    transfer: int = 0  # The cycles that a buffer takes from one role to another.
    tick: int = 32  # All times are rounded up to a multiple of this many cycles.

    def ticks(self, cycles: int) -> int:
        return -(-cycles // self.tick)

    def span(self, operation: Operation) -> int:
        """The fewest ticks for which an operation runs."""
        return self.ticks(max(1, operation.cycles, *operation.units.values()))

    def of_role(self, role: Role) -> list[Operation]:
        return [each for each in self.operations if each.role == role.name]

    def assignments(self) -> Iterator["Loop"]:
        """This loop with one role for each operation, in every way."""
        for roles in itertools.product(*(each.roles for each in self.operations)):
            pairs = zip(self.operations, roles, strict=True)
            operations = tuple(dataclasses.replace(each, roles=(role,)) for each, role in pairs)
            yield dataclasses.replace(self, operations=operations)

    def dependences(self) -> list[Edge]:
        """All edges. Two uses of a buffer keep their order unless both only read it."""
        edges = list(self.edges)
        for early, late in itertools.combinations(self.operations, 2):
            if shared := early.conflicts_with(late):
                cycles = 0 if early.role == late.role else self.transfer
                copies = min(self.buffers[name].copies for name in shared)
                edges += [Edge(early.name, late.name, cycles), Edge(late.name, early.name, cycles, copies)]
        return edges

    def busiest(self) -> tuple[str, int]:
        """The unit or the role that has the most work, and its ticks. No interval can be shorter."""
        groups = {role.name: role.groups for role in self.roles}
        loads = {}
        for unit, capacity in self.units.items():
            held = sum(self.ticks(each.units.get(unit, 0)) * groups[each.role] for each in self.operations)
            loads[f"the unit {unit}"] = -(-held // capacity)
        for role in self.roles:
            own = self.of_role(role)
            loads[f"the role {role.name}"] = sum(1 if each.is_async else self.span(each) for each in own)
        return max(loads.items(), key=lambda load: load[1])
