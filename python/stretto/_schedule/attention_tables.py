"""Translates between the solver's steps and the tables of the attention kernels."""

import dataclasses
from collections.abc import Sequence

from stretto import _native
from stretto._schedule.attention_costs import prefix_of, roles_of
from stretto._schedule.kernels import Kernel, Table
from stretto._schedule.timing import Step, Timing, steps_of

# The assembler would move a wait above these. The backward pass's arithmetic has branches that prevent it.
_NEED_FENCE = ("low_exponentials", "high_exponentials", "round", "rescale")
_FIRST = (
    "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
    "wait(grad_probabilities) grad_scores publish_grad_scores"
)
_BEFORE_LAST = "open_grad_scores piece wait(piece) release_grad_scores open_sum write_piece"
_LAST = (
    "publish_grad_scores grad_value open_grad_scores piece grad_key wait(grad_value) wait(piece) "
    "release_keys release_grad_out release_grad_scores open_sum write_piece wait(grad_key) release_query"
)


def _with_ends_of_tiles(steps: list[Step], loop: _native.ScheduledLoop) -> list[Step]:
    """Adds what only a tile's last iteration does, as late as the next tile allows."""
    described = {each.name: each for each in loop.operations}
    for ending in (each for each in loop.operations if each.occurs == "only_last" and each.kind != "release"):
        index = len(steps)
        for position, step in reversed(list(enumerate(steps))):
            other = described[step.operation] if step.verb == "run" and step.stage == 0 else None
            if other and other.occurs == "always" and {*other.writes} & {*ending.reads, *ending.writes}:
                index = position
        # It runs under the products of stage 0, rather than after the wait for them.
        while (
            index > 0
            and index < len(steps)
            and steps[index - 1].verb == "wait"
            and steps[index - 1].stage == 0
        ):
            index -= 1
        steps = [*steps[:index], Step("run", ending.name, 1), *steps[index:]]
    return steps


def _with_ends_of_items(table: Table, loop: _native.ScheduledLoop) -> Table:
    """The model has no first or last iteration, so a fully pipelined backward loop gets the same ones always.

    An item's first S does not wait for dO. Its last piece of dQ comes before its last dK, so that the next
    item's keys are loaded under that product.
    """
    stages = {each.operation: each.stage for each in loop.steady(table) if each.verb == "run"}
    if [stages.get(name) for name in ("scores", "grad_value", "grad_key", "piece")] != [0, 1, 1, 2]:
        return table
    stages["release_keys"] = 1

    def kept(steps: str, stage: int) -> list[str]:
        """The steps that are left for the iteration that lies `stage` from the end, or that is the first."""
        own = {step: stages[step.removeprefix("wait(").removesuffix(")")] for step in steps.split()}
        return [
            step if stage == 0 or step.startswith("wait") else f"{step}@{stage}"
            for step, lag in own.items()
            if (lag >= stage if stage else lag == 0)
        ]

    return Table(table.body, " ".join(kept(_FIRST, 0)), " ".join(kept(_BEFORE_LAST, 2) + kept(_LAST, 1)))


def tables_of(kernel: Kernel, timing: Timing, is_tight: bool = False) -> list[Table]:
    """The releases are left out, since C++ puts each as early as it can.

    A tight table has no fences, and opens a buffer before the waits that it follows, which hides that time.
    """
    tables = []
    for role, loop in zip(timing.loop.roles, kernel.loops, strict=True):
        releases = {each.name for each in loop.operations if each.kind == "release"}
        steps: list[Step] = []
        for step in steps_of(timing, role):
            name = step.operation.removeprefix(prefix_of(role.name))
            follows_arithmetic = steps and steps[-1].verb == "run" and steps[-1].operation in _NEED_FENCE
            if step.verb == "wait" and follows_arithmetic and not is_tight:
                steps.append(Step("fence"))
            index = len(steps)
            while is_tight and name.startswith("open_") and index > 0 and steps[index - 1].verb == "wait":
                index -= 1
            if name not in releases:
                steps.insert(index, dataclasses.replace(step, operation=name))
        table = Table(" ".join(map(str, _with_ends_of_tiles(steps, loop))))
        tables.append(_with_ends_of_items(table, loop))
    return tables


def steady_steps(kernel: Kernel, tables: Sequence[Table]) -> dict[str, list[Step]]:
    """What each role does in the steady state of these tables, with the releases that C++ derives."""
    found = {}
    for role, loop, table in zip(roles_of(kernel), kernel.loops, tables, strict=True):
        found[role] = [
            Step(action.verb, action.operation and prefix_of(role) + action.operation, action.stage)
            for action in loop.steady(table)
        ]
    return found
