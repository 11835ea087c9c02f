"""The rules of a schedule with a given interval, as one model for CP-SAT.

Each group makes a pass over its table once in every interval. An operation has a time within that pass and a
stage, which says by how many passes it lags. No asynchronous operation outlasts its pass, since the compiler
would then serialize every wgmma.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from stretto._schedule.loop import MAX_STAGES, Loop, Operation, Role, ScheduleError
from stretto._schedule.timing import Placement, Step, Timing

try:
    from ortools.sat.python import cp_model
except ModuleNotFoundError as error:
    raise ScheduleError(
        "The solver needs OR-Tools. Run `pip install ortools`, or install Stretto with its `solver` extra."
    ) from error


@dataclasses.dataclass(frozen=True)
class _Times:
    """The variables of a Placement."""

    stage: Any
    issue: Any
    begin: Any
    end: Any
    ready: Any
    held_from: dict[str, Any]


class Model:
    def __init__(self, loop: Loop, interval: int) -> None:
        """Adds every rule but that of the registers. Each operation must have one role."""
        self._loop, self._interval = loop, interval
        self._model: Any = cp_model.CpModel()
        self._in_turn: dict[str, Any] = {}
        self._times = {each.name: self._place(each) for each in loop.operations}
        self._offsets = {role.name: self._shift(role) for role in loop.roles}
        # A role may be whole passes ahead of the first or behind it.
        self._lags = {role.name: self._variable(-MAX_STAGES, MAX_STAGES) for role in loop.roles[1:]}
        for role in loop.roles:
            self._issue_in_order(role)
        self._share_units()
        self._keep_dependences()

    def limit_registers(self) -> None:
        """A buffer takes registers from its first write to its last use, or always if it carries a sum."""
        for role in self._loop.roles:
            if role.registers is None:
                continue
            lives, sizes, free = [], [], role.registers
            for name, buffer in self._loop.buffers.items():
                users = [each for each in self._loop.of_role(role) if name in each.touches]
                if not users or buffer.registers == 0:
                    continue
                first = next(each for each in self._loop.operations if name in each.touches)
                if name in first.reads or any(
                    name in each.reads & each.writes and each.is_async for each in users
                ):
                    free -= buffer.registers
                    continue
                filler = next((each for each in users if each.name == buffer.filled_by), users[0])
                copies = self._life(filler, users, name)
                lives += copies
                sizes += [buffer.registers] * len(copies)
            for operation in (each for each in self._loop.of_role(role) if each.registers > 0):
                times, size = self._times[operation.name], self._variable(0, self._interval)
                lives.append(self._model.new_interval_var(times.issue, size, times.end, ""))
                sizes.append(operation.registers)
            self._model.add(free >= 0)
            self._model.add_cumulative(lives, sizes, max(free, 0))

    def follow(self, role: Role, steps: Sequence[Step]) -> None:
        """Fixes a role's order, stages, waits and turns, and leaves only its times to the solver."""
        is_async = {each.name: each.is_async for each in self._loop.operations}
        taken = now = self._variable(0, self._interval)
        running: list[str] = []
        for step in steps:
            before, now = now, self._variable(0, self._interval)
            self._model.add(now >= before)
            if step.verb == "run":
                times = self._times[step.operation]
                self._model.add(times.stage == step.stage)
                self._model.add(times.issue >= before)
                self._model.add(now >= (times.issue + 1 if is_async[step.operation] else times.end))
                running += [step.operation] * is_async[step.operation]
            elif step.verb == "wait":
                while step.operation in running:
                    self._model.add(self._times[running.pop(0)].ready == now)
            elif step.verb == "take_turn":
                taken = now
            elif step.verb == "pass_turn":
                self._keep_apart(role, taken, now)

    def keep_products_in_turns(self) -> None:
        """Each group issues all its products in its turn, and does its arithmetic outside it."""
        self._add_turns(is_tight=True)
        self._model.add_bool_and(self._in_turn.values())

    def prefer_robust(self, max_slack: int, is_tight: bool) -> None:
        """Asks for up to `max_slack` ticks before each wait, for long turns, and for few stages.

        If it `is_tight`, a group also waits for its products no later than that, and for others as late as
        it can.
        """
        gains = [-each for each in self._idle_times()] if is_tight else []
        for operation in self._loop.operations:
            if operation.is_async:
                gains.append(2 * self._slack_of(operation, max_slack))
            gains.append(-self._times[operation.name].stage)
        self._add_turns(is_tight=False)
        gains += [4 * max_slack * each for each in self._in_turn.values()]
        self._model.maximize(sum(gains))

    def solve(self, effort: float, seed: int = 0) -> Timing | bool:
        """Returns a timing, or else whether it was proved that there is none.

        `effort` counts the solver's own work and not the clock, and it has one thread, so its answer repeats.
        Another `seed` may give another of several equally good timings.
        """
        solver: Any = cp_model.CpSolver()
        solver.parameters.num_workers = 1
        solver.parameters.max_deterministic_time = effort
        solver.parameters.linearization_level = 0
        solver.parameters.symmetry_level = 0  # In OR-Tools 9.15 that search throws on some of these models.
        solver.parameters.random_seed = seed
        solver.parameters.permute_variable_randomly = seed > 0
        status = solver.solve(self._model)
        assert status != cp_model.MODEL_INVALID, self._model.validate()
        if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return status == cp_model.INFEASIBLE
        placements = {
            name: Placement(
                solver.value(times.stage),
                solver.value(times.issue),
                solver.value(times.begin),
                solver.value(times.end),
                solver.value(times.ready),
                {unit: solver.value(start) for unit, start in times.held_from.items()},
                bool(solver.value(self._in_turn.get(name, 0))),
            )
            for name, times in self._times.items()
        }
        offsets = {name: [solver.value(each) for each in shifts] for name, shifts in self._offsets.items()}
        return Timing(self._loop, self._interval, placements, offsets)

    def _variable(self, lowest: int, highest: int) -> Any:
        return self._model.new_int_var(lowest, highest, "")

    def _equal_to(self, value: Any) -> Any:
        """The ends of an interval must be single variables."""
        variable = self._variable(0, (MAX_STAGES + 1) * self._interval)
        self._model.add(variable == value)
        return variable

    def _place(self, operation: Operation) -> _Times:
        span, latency = self._loop.span(operation), self._loop.ticks(operation.latency)
        issue = self._variable(0, self._interval)
        begin = self._variable(0, self._interval) if operation.is_async else issue
        held = {unit: self._loop.ticks(cycles) for unit, cycles in operation.units.items()}
        if list(held.values()) in ([], [span]):
            end, held_from = begin + span, dict.fromkeys(held, begin)
        else:
            # It may have to wait for one unit after it is done with another.
            end = self._variable(0, self._interval)
            held_from = {unit: self._variable(0, self._interval) for unit in held}
            self._model.add(end >= begin + span)
            for unit, start in held_from.items():
                self._model.add(start >= begin)
                self._model.add(start + held[unit] <= end)
        self._model.add(end <= self._interval)
        ready = end + latency
        if operation.is_async:
            ready = self._variable(0, self._interval)
            self._model.add(begin >= issue + 1)
            self._model.add(ready >= end + latency)
        return _Times(self._variable(0, operation.max_stage), issue, begin, end, ready, held_from)

    def _shift(self, role: Role) -> list[Any]:
        offsets = [self._variable(0, self._interval - 1) for _ in range(role.groups)]
        if role == self._loop.roles[0]:
            self._model.add(offsets[0] == 0)
        for earlier, later in itertools.pairwise(offsets):
            self._model.add(earlier <= later)
        return offsets

    def _issue_in_order(self, role: Role) -> None:
        own = self._loop.of_role(role)
        busy = []
        for operation in own:
            times = self._times[operation.name]
            end = times.issue + 1 if operation.is_async else times.end
            busy.append(self._model.new_interval_var(times.issue, self._variable(1, self._interval), end, ""))
            if operation.is_async:
                busy.append(self._model.new_fixed_size_interval_var(times.ready, 0, ""))
        self._model.add_no_overlap(busy)
        for one, other in itertools.combinations(
            [self._times[each.name] for each in own if each.is_async], 2
        ):
            is_first = self._model.new_bool_var("")
            for early, late, literal in ((one, other, is_first), (other, one, ~is_first)):
                self._model.add(early.issue < late.issue).only_enforce_if(literal)
                self._model.add(early.end <= late.begin).only_enforce_if(literal)
                self._model.add(early.ready <= late.ready).only_enforce_if(literal)

    def _share_units(self) -> None:
        """A use lies within two intervals, so entering it twice finds all that meet modulo one."""
        for unit, capacity in self._loop.units.items():
            uses = []
            for operation in self._loop.operations:
                for offset in self._offsets[operation.role] if unit in operation.units else ():
                    start = self._equal_to(offset + self._times[operation.name].held_from[unit])
                    ticks = self._loop.ticks(operation.units[unit])
                    uses += [
                        self._model.new_fixed_size_interval_var(start + shift, ticks, "")
                        for shift in (0, self._interval)
                    ]
            if capacity == 1:
                self._model.add_no_overlap(uses)
            else:
                self._model.add_cumulative(uses, [1] * len(uses), capacity)

    def _keep_dependences(self) -> None:
        by_name = {each.name: each for each in self._loop.operations}
        for edge in self._loop.dependences():
            source, target = self._times[edge.source], self._times[edge.target]
            passes = target.stage + edge.distance - source.stage
            gap = target.issue + self._interval * passes - source.ready - self._loop.ticks(edge.cycles)
            sender, receiver = by_name[edge.source].role, by_name[edge.target].role
            if sender == receiver and not edge.joins_groups:
                self._model.add(gap >= 0)
                continue
            lag = self._interval * (self._lags.get(receiver, 0) - self._lags.get(sender, 0))
            self._model.add(gap + lag + self._offsets[receiver][0] - self._offsets[sender][-1] >= 0)
        for one, other in itertools.combinations(self._loop.operations, 2):
            if any(self._loop.buffers[name].is_local for name in one.conflicts_with(other)):
                self._model.add(self._times[one.name].stage == self._times[other.name].stage)

    def _life(self, filler: Operation, users: list[Operation], name: str) -> list[Any]:
        """A buffer's life, once for each stage. A result of arithmetic may take its inputs' registers."""
        first = self._times[filler.name]
        is_result = name in filler.writes and not filler.is_async
        start = self._equal_to((first.end if is_result else first.issue) + self._interval * first.stage)
        end = self._variable(0, (MAX_STAGES + 1) * self._interval)
        size = self._variable(0, (MAX_STAGES + 1) * self._interval)
        for user in users:
            times = self._times[user.name]
            self._model.add(
                end >= (times.ready if user.is_async else times.end) + self._interval * times.stage
            )
        shifts = [stage * self._interval for stage in range(MAX_STAGES)]
        return [self._model.new_interval_var(start - shift, size, end - shift, "") for shift in shifts]

    def _slack_of(self, product: Operation, max_slack: int) -> Any:
        slack, times = self._variable(0, max_slack), self._times[product.name]
        self._model.add(times.ready >= times.end + self._loop.ticks(product.latency) + slack)
        return slack

    def _idle_times(self) -> list[Any]:
        """How long each product's result, and each buffer that another warp has filled, lies unused."""
        blocking = {edge.target for edge in self._loop.edges}
        idle = []
        for operation in self._loop.operations:
            times = self._times[operation.name]
            if operation.is_async:
                idle.append(times.ready - times.end)
            elif operation.name in blocking and not operation.units:
                users = [
                    self._times[edge.target]
                    for edge in self._loop.dependences()
                    if edge.source == operation.name and edge.distance == 0 and edge not in self._loop.edges
                ]
                first_use = self._variable(0, (MAX_STAGES + 1) * self._interval)
                self._model.add_min_equality(
                    first_use, [each.issue + self._interval * each.stage for each in users]
                )
                idle.append(first_use - times.issue - self._interval * times.stage)
        return idle

    def _keep_apart(self, role: Role, start: Any, end: Any) -> None:
        """No two groups are between these times of their passes at once."""
        offsets = self._offsets[role.name]
        for earlier, later in itertools.pairwise([*offsets, offsets[0] + self._interval]):
            self._model.add(earlier + end <= later + start)

    def _add_turns(self, is_tight: bool) -> None:
        for role in self._loop.roles:
            products = [each for each in self._loop.of_role(role) if each.is_async]
            if role.groups > 1 and products and products[0].name not in self._in_turn:
                self._take_turns(role, products, is_tight)

    def _take_turns(self, role: Role, products: list[Operation], is_tight: bool) -> None:
        """A turn's products are issued, and unless it `is_tight` also run, before the next group's."""
        taken, passed, began, ended = (self._variable(0, self._interval) for _ in range(4))
        self._keep_apart(role, taken, passed)
        if not is_tight:
            self._keep_apart(role, began, ended)
        units = {unit for each in products for unit in each.units}
        for arithmetic in (
            each for each in self._loop.of_role(role) if is_tight and each.units.keys() - units
        ):
            times, is_before = self._times[arithmetic.name], self._model.new_bool_var("")
            self._model.add(times.end <= taken).only_enforce_if(is_before)
            self._model.add(times.issue >= passed).only_enforce_if(~is_before)
        for product in products:
            times = self._times[product.name]
            self._in_turn[product.name] = is_in_turn = self._model.new_bool_var("")
            for rule in (
                taken <= times.issue,
                times.issue < passed,
                began <= times.begin,
                times.end <= ended,
            ):
                self._model.add(rule).only_enforce_if(is_in_turn)
