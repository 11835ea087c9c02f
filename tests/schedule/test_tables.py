"""What C++ derives from a table, what its checker refuses, and what the simulation finds."""

import random

import pytest

from stretto import _native
from stretto._schedule.kernels import KERNELS, Kernel, Table
from stretto._schedule.simulation import SimulationError, simulate, simulate_short_runs

FORWARD, BACKWARD, WIDE = Kernel("forward", "128"), Kernel("backward", "128"), Kernel("backward", "256")


def spelled(actions):
    return " ".join(
        f"wait<{each.pending}>" if each.verb == "wait" else each.operation or each.verb for each in actions
    )


def changed(kernel, old, new, name="hand"):
    """The kernel's tables, with one change in the first."""
    first, *others = kernel.tables(name)
    assert old in first.body
    return [first._replace(body=first.body.replace(old, new)), *others]


def test_the_prologue_the_drain_the_waits_and_the_releases_come_from_one_list():
    (table,) = FORWARD.tables("hand")
    assert "release" not in table.body and table.prologue == table.drain == ""
    softmax = "low_exponentials high_exponentials round"
    assert [spelled(actions) for _, actions in FORWARD.loops[0].passes(table, 2, 0)] == [
        f"open_keys scores wait<0> release_keys maxima {softmax}",
        "open_keys take_turn scores output pass_turn wait<1> release_keys maxima wait<0> release_values "
        f"{softmax} rescale",
        "output store_statistics wait<0> release_values store_output",
    ]


def test_a_wait_counts_only_the_products_that_its_pass_issues():
    table = Table(BACKWARD.tables("hand")[0].body)
    passes = BACKWARD.loops[0].passes(table, 3, 0)
    counts = [[each.pending for each in actions if each.verb == "wait"] for _, actions in passes]
    assert counts == [[1, 0], [0, 1, 0], [2, 0, 1, 0], [0], [0, 0]]
    assert BACKWARD.loops[0].passes(table, 0, 0) == []


def test_every_table_passes_the_checker_and_the_simulation():
    distinct = {
        (tuple(kernel.tables(name)), tuple(kernel.sizes.items())): kernel
        for kernel in KERNELS
        for name in _native.SCHEDULE_NAMES
    }
    assert len(distinct) > 40
    for (tables, _), kernel in distinct.items():
        for loop, table in zip(kernel.loops, tables, strict=True):
            loop.check(table)
        simulate_short_runs(kernel, tables, seeds=3)


# Each has the checker's reason, and the simulation's.
BROKEN = {
    "no wait for S": (
        (FORWARD, "wait(scores) maxima", "maxima wait(scores)"),
        "`maxima` starts before the end of `scores`",
        "`maxima` .* wrong `scores`",
    ),
    "P is overwritten under its product": (
        (FORWARD, "fence wait(output) round", "round wait(output)", "fa3"),
        "`round` starts before the end of an earlier iteration's `output`",
        "wrong `probabilities`",
    ),
    "K is released under its product": (
        (FORWARD, "pass_turn", "pass_turn release_keys"),
        "`release_keys` starts before the end of `scores`",
        "`scores` .* wrong `keys`",
    ),
    "a product in the wrong stage": (
        (FORWARD, "output@1 pass", "output pass"),
        "`output` starts before the end of `round`",
        "`output` .* wrong",
    ),
    "dS is read before it is opened": (
        (BACKWARD, "open_grad_scores@2 take_turn piece@2", "take_turn piece@2 open_grad_scores@2"),
        "`piece` starts before the end of `open_grad_scores`",
        "`piece` .* wrong",
    ),
    "a turn is not passed on": ((FORWARD, " pass_turn", ""), "must alternate with `pass_turn`", "deadlock"),
    "dO is opened twice with one slot": (
        (WIDE, "note_step", "note_step open_grad_out"),
        "`open_grad_out` runs twice",
        "deadlock",
    ),
}


@pytest.mark.parametrize(("change", "reason", "symptom"), BROKEN.values(), ids=list(BROKEN))
def test_the_checker_and_the_simulation_both_catch_a_broken_table(change, reason, symptom):
    kernel, tables = change[0], changed(*change)
    with pytest.raises(ValueError, match=reason):
        kernel.loops[0].check(tables[0])
    with pytest.raises(SimulationError, match=symptom):
        simulate_short_runs(kernel, tables, seeds=12)


def test_the_simulation_finds_a_deadlock_between_groups():
    """Each group alone is in order, but the first keeps its turn while it waits for the second one's dS."""
    (table,) = BACKWARD.tables("serial")
    table = Table(f"take_turn {table.body} pass_turn")
    BACKWARD.loops[0].check(table)
    simulate(BACKWARD, [table], [1], seed=0)
    with pytest.raises(SimulationError, match=r"deadlock of group 0, group 1"):
        simulate(BACKWARD, [table], [2], seed=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ((FORWARD, "maxima ", ""), "`maxima` is missing"),
        ((FORWARD, "maxima", "maximum"), "no step can be read from `maximum wait"),
        ((FORWARD, "output@1 pass", "output@3 pass"), "no step can be read from `output@3"),
        ((FORWARD, "output@1 pass", "output@ pass"), "no step can be read"),
        ((FORWARD, "wait(scores)", "wait(open_keys)"), "no step can be read"),
        ((FORWARD, "open_keys", "wait(scores) open_keys"), "no step can be read"),
        ((FORWARD, "round", "fence " * 50 + "round"), "no step can be read"),
        ((FORWARD, "output@1 pass", "output@2 pass"), "`output` cannot be in that stage"),
        ((FORWARD, "store_output@1", "store_output"), "must be in the same stage|cannot be in that stage"),
        ((FORWARD, " wait(output)", "", "serial"), "before the end of `output`"),
        ((BACKWARD, "write_piece@2", "write_piece@1"), "must be in the same stage"),
        ((BACKWARD, " wait(grad_key)", " release_query", "fa3"), "before the end of `grad_key`"),
        ((WIDE, "open_query", "take_turn open_query pass_turn"), "groups that run the same table"),
    ],
)
def test_the_checker_says_what_is_wrong(change, reason):
    with pytest.raises(ValueError, match=reason):
        change[0].loops[0].check(changed(*change)[0])


def test_a_prologue_and_a_drain_that_are_written_out_are_checked_too():
    (table,), (loop,) = BACKWARD.tables("hand"), BACKWARD.loops
    with pytest.raises(ValueError, match="`release_keys` is missing"):
        loop.check(table._replace(drain=table.drain.replace("release_keys@1", "")))
    with pytest.raises(ValueError, match="`probabilities` starts before the end of `load_statistics`"):
        loop.check(table._replace(prologue=table.prologue.replace("load_statistics", "")))


@pytest.mark.parametrize("kernel", [FORWARD, BACKWARD, WIDE], ids=str)
def test_no_shuffled_table_that_the_checker_accepts_reads_early(kernel):
    chance, accepted = random.Random(0), 0
    first, *others = kernel.tables("hand")
    steps = first.body.split()
    for _ in range(300):
        moved = list(steps)
        moved.insert(chance.randrange(len(steps)), moved.pop(chance.randrange(len(steps))))
        try:
            kernel.loops[0].check(table := Table(" ".join(moved)))
        except ValueError:
            continue
        try:
            simulate(kernel, [table, *others], [3, 1, 4], seed=accepted)
        except SimulationError as error:
            assert "deadlock" in str(error), table
        else:
            steps, accepted = moved, accepted + 1
    assert 20 < accepted < 200


def test_an_unknown_name_is_refused():
    with pytest.raises(ValueError, match="no schedule named 'fast'"):
        FORWARD.tables("fast")
