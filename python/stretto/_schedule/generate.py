"""Chooses among the solver's schedules by compiling them, and writes src/cuda/attention/solved_tables.hpp."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterable

from stretto._schedule.attention_costs import loop_of
from stretto._schedule.attention_tables import tables_of
from stretto._schedule.compiling import with_tables
from stretto._schedule.kernels import Kernel, Table
from stretto._schedule.loop import EFFORT, ScheduleError
from stretto._schedule.search import MAX_SLACK, Solution, solve
from stretto._schedule.simulation import simulate_short_runs

# For each proposal: the most slack that counts, whether it is cautious with registers, and the solver's seed.
_PROPOSALS = list(itertools.product((MAX_SLACK, MAX_SLACK // 3), (False, True), range(6)))
_SIMULATIONS = 12
_HEAD = """\
// The orders that the solver derives for the attention kernels. `make schedules` writes this file.
//
// Cycles are those of the solver's model, for one iteration of all groups. They were not measured.
#pragma once

#include "cuda/attention/schedules.hpp"

namespace stretto::cuda::attention::tables {

// clang-format off
constexpr SolvedTables kSolved[] = {
"""
_TAIL = """\
};
// clang-format on

}  // namespace stretto::cuda::attention::tables
"""


@dataclasses.dataclass(frozen=True)
class Proposal:
    kernel: Kernel
    number: int
    solution: Solution
    tables: list[Table]


def propose(kernel: Kernel, number: int, effort: float = EFFORT) -> Proposal:
    """One of the solver's schedules, which has passed the checker and the simulation."""
    max_slack, is_cautious, seed = _PROPOSALS[number]
    solution = solve(loop_of(kernel, is_cautious=is_cautious), effort, seed, max_slack)
    tables = tables_of(kernel, solution.timing)
    for loop, table in zip(kernel.loops, tables, strict=True):
        loop.check(table)
    simulate_short_runs(kernel, tables, _SIMULATIONS)
    return Proposal(kernel, number, solution, tables)


def choose(kernel: Kernel, effort: float = EFFORT) -> tuple[Proposal, int]:
    """The fastest of the proposals that spill least, and the bytes that it spills."""
    usable, cycles = [], []
    for number in range(len(_PROPOSALS)):
        proposal = propose(kernel, number, effort)
        compiled = with_tables(kernel, proposal.tables)
        cycles.append(proposal.solution.timing.cycles)
        if "serialized" not in compiled.compiler_log:
            usable.append((proposal, compiled.spill_bytes))
            if compiled.spill_bytes == 0 and cycles[-1] == min(cycles):
                break
    if not usable:
        raise ScheduleError(f"The compiler serializes the wgmmas of every schedule for {kernel}.")
    return min(usable, key=lambda each: (each[1], each[0].solution.timing.cycles))


def entry_of(proposal: Proposal) -> str:
    kernel, solution = proposal.kernel, proposal.solution
    names = ("head_size", "value_size", "block_queries", "block_keys")
    key = [str(kernel.direction == "backward").lower(), *(str(kernel.sizes[name]) for name in names)]
    listed = '",\n      "'.join(' "\n      "'.join(textwrap.wrap(each.body, 98)) for each in proposal.tables)
    return (
        f"    // {kernel}, proposal {proposal.number}, takes {solution.timing.cycles} cycles, and "
        f"{solution.verdict}.\n"
        f"    {{{{{', '.join(key)}, ScoreCost::{kernel.cost.capitalize()}}},\n"
        f'     {{"{listed}"}}}},\n'
    )


def header_of(entries: Iterable[str]) -> str:
    return _HEAD + "".join(entries) + _TAIL
