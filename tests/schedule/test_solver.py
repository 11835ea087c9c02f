"""The solver against brute force, on attention's loops, and against its committed tables."""

import itertools
import random
import re
from pathlib import Path

import pytest

from stretto._schedule.attention_costs import loop_of
from stretto._schedule.attention_tables import steady_steps, tables_of
from stretto._schedule.kernels import KERNELS, Kernel
from stretto._schedule.loop import Buffer, Edge, Loop, Operation, Role, ScheduleError

pytest.importorskip("ortools")

from stretto._schedule import search
from stretto._schedule.generate import entry_of, header_of, propose
from stretto._schedule.search import predict, solve

COMMITTED = (Path(__file__).parents[2] / "src/cuda/attention/solved_tables.hpp").read_text()


def random_loop(seed):
    """Three operations in a chain of buffers, with one more edge. The first may be asynchronous."""
    chance = random.Random(seed)
    operations = [
        Operation(
            name,
            ("group",),
            {chance.choice("uv"): chance.randint(1, 2)},
            latency=chance.randint(0, 2),
            is_async=name == "a" and chance.random() < 0.6,
            reads=frozenset(reads),
            writes=frozenset(writes),
            max_stage=1,
        )
        for name, reads, writes in [("a", "", "x"), ("b", "x", "y"), ("c", "y", "")]
    ]
    buffers = {name: Buffer(1, chance.randint(1, 2)) for name in "xy"}
    edge = Edge(*chance.sample("abc", 2), chance.randint(0, 5), 1, chance.random() < 0.5)
    role = Role("group", chance.randint(1, 2), chance.randint(1, 3))
    return Loop("random", (role,), {"u": 1, "v": 1}, tuple(operations), buffers, (edge,), tick=1)


def placements(operation, interval):
    """Each is an issue, the ticks on the unit, the ticks of the group, and when the result is there."""
    (ticks,) = operation.units.values()
    for issue in range(interval):
        if not operation.is_async:
            if issue + ticks <= interval:
                yield (
                    issue,
                    range(issue, issue + ticks),
                    range(issue, issue + ticks),
                    issue + ticks + operation.latency,
                )
            continue
        for begin in range(issue + 1, interval):
            for wait in range(begin + ticks + operation.latency, interval + 1):
                yield issue, range(begin, begin + ticks), range(issue, issue + 1), wait


def fits(loop, interval):
    """Tries every schedule, with the rules of docs/schedules.md spelled out tick by tick."""
    (role,), (extra,) = loop.roles, loop.edges
    edges = [extra, Edge("a", "b"), Edge("b", "c")]
    edges += [Edge("b", "a", 0, loop.buffers["x"].copies), Edge("c", "b", 0, loop.buffers["y"].copies)]
    is_async = loop.operations[0].is_async
    for chosen in itertools.product(*(placements(each, interval) for each in loop.operations)):
        issue, held, busy, ready = (dict(zip("abc", each, strict=True)) for each in zip(*chosen, strict=True))
        ticks = [tick for each in busy.values() for tick in each]
        if len(set(ticks)) < len(ticks) or (
            is_async and any(ready["a"] in each[1:] for each in busy.values())
        ):
            continue
        for shift in range(interval) if role.groups == 2 else [0]:
            uses = [
                (*each.units, (tick + offset) % interval)
                for each in loop.operations
                for tick in held[each.name]
                for offset in [0, shift][: role.groups]
            ]
            if len(set(uses)) < len(uses):
                continue
            for stages in itertools.product((0, interval), repeat=3):
                lag = dict(zip("abc", stages, strict=True))
                born = {
                    "x": (issue["a"] if is_async else busy["a"].stop) + lag["a"],
                    "y": busy["b"].stop + lag["b"],
                }
                dead = {"x": busy["b"].stop + lag["b"], "y": busy["c"].stop + lag["c"]}
                alive = [tick % interval for name in "xy" for tick in range(born[name], dead[name])]
                if all(alive.count(tick) <= role.registers for tick in alive) and all(
                    issue[each.target] + lag[each.target] + each.distance * interval
                    >= ready[each.source] + lag[each.source] + each.cycles + shift * each.joins_groups
                    for each in edges
                ):
                    return True
    return False


def test_tiny_graphs_match_brute_force():
    above_the_bound = 0
    for loop in map(random_loop, range(24)):
        solution = solve(loop)
        assert solution.is_proved
        assert solution.timing.interval == next(each for each in itertools.count(1) if fits(loop, each)), loop
        above_the_bound += solution.timing.interval > loop.busiest()[1]
    assert above_the_bound > 12


def ticks_on(timing, unit, group):
    offset = timing.offsets["group"][group]
    return {
        (offset + timing.placements[each.name].held_from[unit] + tick) % timing.interval
        for each in timing.loop.operations
        for tick in range(timing.loop.ticks(each.units.get(unit, 0)))
    }


def test_the_softmax_overlaps_both_groups_products_unless_registers_are_few():
    kernel = Kernel("forward", "64")
    free, tight = (solve(loop_of(kernel, groups=2, registers=each)) for each in (208, 112))
    assert free.is_proved and tight.is_proved
    exponentials = ticks_on(free.timing, "special", 0)
    assert exponentials & ticks_on(free.timing, "tensor", 1)
    softmax = {tick for unit in ("special", "arithmetic") for tick in ticks_on(free.timing, unit, 0)}
    assert softmax & ticks_on(free.timing, "tensor", 0)
    assert re.search(r"output@1.* maxima .*wait\(output\)", tables_of(kernel, free.timing)[0].body)
    # S, P and O no longer fit together, so P V must end before the next S is issued.
    assert tight.timing.cycles > 1.2 * free.timing.cycles
    assert not ticks_on(tight.timing, "special", 0) & ticks_on(tight.timing, "tensor", 0)
    with pytest.raises(ScheduleError, match="more registers"):
        solve(loop_of(kernel, groups=2, registers=64))


@pytest.mark.parametrize("kernel", [Kernel("forward", "128", "heavy"), Kernel("backward", "64")], ids=str)
def test_a_table_keeps_the_cycles_of_its_solution_and_beats_the_serial_one(kernel):
    loop = loop_of(kernel)
    timing = solve(loop).timing
    own, serial = (
        predict(loop, steady_steps(kernel, tables)).timing.cycles
        for tables in (tables_of(kernel, timing), kernel.tables("serial"))
    )
    assert own == timing.cycles < serial


def test_a_tight_schedule_has_all_products_and_no_arithmetic_in_its_turn():
    kernel = Kernel("forward", "128")
    (table,) = tables_of(kernel, solve(loop_of(kernel), is_tight=True).timing, is_tight=True)
    in_turn = set(re.search("take_turn (.*) pass_turn", table.body)[1].split())
    assert in_turn - {"open_keys"} == {"scores", "output@1"} and "fence" not in table.body


def test_the_solver_divides_the_work_among_roles_if_the_transfer_pays():
    def solved(transfer):
        both = ("first", "second")
        operations = (
            Operation("make", both, {"u": 320}, writes=frozenset("x")),
            Operation("use", both, {"v": 320}, reads=frozenset("x")),
        )
        roles, buffers = tuple(map(Role, both)), {"x": Buffer(copies=3)}
        timing = solve(Loop("two", roles, {"u": 1, "v": 1}, operations, buffers, transfer=transfer)).timing
        return timing.cycles, len({each.role for each in timing.loop.operations})

    assert (solved(64), solved(1600)) == ((320, 2), (640, 1))


def test_an_interval_that_times_out_is_not_called_impossible(monkeypatch):
    loop, solve_model = loop_of(Kernel("forward", "64"), groups=2), search.Model.solve
    proved = solve(loop)
    assert proved.verdict == f"{proved.timing.cycles - 32} cycles were proved impossible"

    def hurried(model, effort, seed=0):
        return solve_model(model, effort if model._interval > proved.timing.interval else 0, seed)

    monkeypatch.setattr(search.Model, "solve", hurried)
    assert solve(loop).verdict == f"{proved.timing.cycles} cycles timed out"


def committed(kernel):
    return re.search(rf"    // {kernel}, proposal (\d+).*?\}}\}},\n(?=    //|\}};)", COMMITTED, re.DOTALL)


def test_the_committed_file_has_one_entry_for_each_kernel():
    assert header_of(committed(kernel)[0] for kernel in KERNELS) == COMMITTED


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(each, marks=[] if each.heads == "128" and each.cost == "none" else pytest.mark.slow)
        for each in KERNELS
    ],
    ids=str,
)
def test_the_solver_regenerates_the_committed_tables(kernel):
    entry = committed(kernel)
    proposal = propose(kernel, int(entry[1]))
    assert entry_of(proposal) == entry[0], "run `make schedules`"
    assert proposal.tables == kernel.tables("solved")
