"""Proposes several schedules for each kernel, and writes src/cuda/attention/solved_tables.hpp."""

import dataclasses
import itertools
import textwrap
from collections.abc import Iterable

from stretto._schedule.attention_costs import loop_of
from stretto._schedule.attention_tables import tables_of
from stretto._schedule.kernels import Kernel, Table
from stretto._schedule.loop import EFFORT
from stretto._schedule.search import MAX_SLACK, Solution, solve
from stretto._schedule.simulation import simulate_short_runs

# For each proposal: whether it is tight, the solver's seed, the most slack that counts, and whether it is
# cautious with registers.
_PROPOSALS = [
    (is_tight, *others)
    for is_tight, seeds in ((False, 4), (True, 8))
    for others in itertools.product(range(seeds), (MAX_SLACK, MAX_SLACK // 3), (False, True))
]
# The proposal that won `make bench ARGS=proposals`, unless that was the first.
_WINNERS = {
    "forward:64:none": 16,
    "forward:64:light": 2,
    "forward:64:heavy": 7,
    "forward:128:none": 16,
    "forward:128:light": 2,
    "forward:192/128:none": 16,
    "forward:192/128:light": 2,
    "forward:192:none": 42,
    "forward:256:none": 22,
    "forward:256:heavy": 2,
    "backward:64:none": 19,
    "backward:64:light": 2,
    "backward:64:heavy": 12,
    "backward:128:none": 39,
    "backward:128:light": 17,
    "backward:128:heavy": 23,
    "backward:192/128:none": 4,
    "backward:192/128:light": 1,
    "backward:192/128:heavy": 1,
    "backward:192:heavy": 1,
    "backward:256:none": 1,
    "backward:256:light": 19,
    "backward:256:heavy": 1,
}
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
    is_tight, seed, max_slack, is_cautious = _PROPOSALS[number]
    solution = solve(loop_of(kernel, is_cautious=is_cautious), effort, seed, max_slack, is_tight)
    tables = tables_of(kernel, solution.timing, is_tight)
    for loop, table in zip(kernel.loops, tables, strict=True):
        loop.check(table)
    simulate_short_runs(kernel, tables, _SIMULATIONS)
    return Proposal(kernel, number, solution, tables)


def winner(kernel: Kernel, effort: float = EFFORT) -> Proposal:
    return propose(kernel, _WINNERS.get(str(kernel), 0), effort)


def _in_source(table: Table) -> str:
    parts = ['"' + ' "\n       "'.join(textwrap.wrap(part, 98)) + '"' for part in table if part]
    return "{" + ",\n       ".join(parts) + "}"


def entry_of(proposal: Proposal) -> str:
    kernel, solution = proposal.kernel, proposal.solution
    names = ("head_size", "value_size", "block_queries", "block_keys")
    key = [str(kernel.direction == "backward").lower(), *(str(kernel.sizes[name]) for name in names)]
    listed = ",\n      ".join(map(_in_source, proposal.tables))
    return (
        f"    // {kernel}, proposal {proposal.number}, takes {solution.timing.cycles} cycles, and "
        f"{solution.verdict}.\n"
        f"    {{{{{', '.join(key)}, ScoreCost::{kernel.cost.capitalize()}}},\n"
        f"     {{{listed}}}}},\n"
    )


def header_of(entries: Iterable[str]) -> str:
    return _HEAD + "".join(entries) + _TAIL
