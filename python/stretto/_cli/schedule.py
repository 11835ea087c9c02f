"""`stretto schedule`: solves a loop, prints its tables and draws its timeline."""

import dataclasses
import textwrap
from pathlib import Path

from stretto import _native
from stretto._cli.errors import CommandError
from stretto._schedule.attention_costs import loop_of
from stretto._schedule.attention_tables import steady_steps, tables_of
from stretto._schedule.compiling import planned, written_out
from stretto._schedule.generate import entry_of, header_of, winner
from stretto._schedule.kernels import COSTS, HEAD_SIZES, KERNELS, PASSES, Kernel
from stretto._schedule.loop_file import read_loop
from stretto._schedule.search import Solution, predict, solve
from stretto._schedule.timeline import draw
from stretto._schedule.timing import steps_of


def _kernel_named(name: str) -> Kernel:
    for kernel in KERNELS:
        if str(kernel) in (name, f"{name}:none"):
            return kernel
    raise CommandError(
        f"There is no kernel {name!r}. Write PASS:HEADS or PASS:HEADS:COST, where PASS is one of "
        f"{', '.join(PASSES)}; HEADS of {', '.join(HEAD_SIZES)}; and COST of {', '.join(COSTS)}. "
        "The name of a loop's file must end in .toml."
    )


def _report(solution: Solution, tables: list[str]) -> None:
    timing = solution.timing
    busiest, ticks = timing.loop.busiest()
    print(
        f"{timing.loop.name} takes {timing.cycles} cycles an iteration in the model, and {solution.verdict}."
    )
    print(f"The busiest is {busiest}, with {ticks * timing.loop.tick} cycles.")
    for role, table in zip(timing.loop.roles, tables, strict=True):
        print(f"\nThe table of {role.name!r}, for {role.groups} warp group{'s' * (role.groups > 1)}:")
        print(textwrap.fill(table or "(empty)", 110, initial_indent="  ", subsequent_indent="  "))
    print(f"\n{draw(timing)}")


def _solve_file(path: Path, registers: int | None, effort: float) -> None:
    loop = read_loop(path)
    if registers is not None:
        roles = tuple(dataclasses.replace(role, registers=registers) for role in loop.roles)
        loop = dataclasses.replace(loop, roles=roles)
    solution = solve(loop, effort)
    _report(solution, [" ".join(map(str, steps_of(solution.timing, role))) for role in loop.roles])


def _solve_kernel(
    kernel: Kernel, table: str | None, groups: int | None, registers: int | None, effort: float
) -> None:
    if groups is not None and (kernel.direction == "backward" or groups > 8):
        raise CommandError("--groups is for the forward pass, and may be at most 8.")
    loop = loop_of(kernel, groups, registers)
    if table is None:
        solution = solve(loop, effort)
        tables = tables_of(kernel, solution.timing)
    else:
        tables = kernel.tables(table)
        solution = predict(loop, steady_steps(kernel, tables), effort)
    _report(solution, [each.body for each in tables])


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def _solve_all(output: Path | None, effort: float) -> None:
    """Prints the predicted cycles of a new solution and of each table that was written by hand."""
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise CommandError(f"{output} cannot be written. Name a file in a folder that exists.")
    others = [name for name in _native.SCHEDULE_NAMES if name != "solved"]
    _print_row("Kernel", "Busiest unit", *others, "solved", "One tick less", "Bytes spilled")
    print("|---" * (len(others) + 5) + "|")
    entries = []
    for kernel in KERNELS:
        proposal = winner(kernel, effort)
        spilled = planned(kernel, written_out(kernel, proposal.tables)).spill_bytes
        entries.append(entry_of(proposal))
        loop, solution = loop_of(kernel), proposal.solution
        predicted = [predict(loop, steady_steps(kernel, kernel.tables(name)), effort) for name in others]
        cycles = [each.timing.cycles for each in [*predicted, solution]]
        verdict = "impossible" if solution.is_proved else "timed out"
        _print_row(kernel, loop.busiest()[1] * loop.tick, *cycles, verdict, spilled)
    if output is not None:
        try:
            output.write_text(header_of(entries), encoding="utf-8")
        except OSError as error:
            raise CommandError(f"{output} cannot be written: {error.strerror}.") from error


def schedule(
    loop: str, table: str | None, groups: int | None, registers: int | None, effort: int, output: Path | None
) -> int:
    given = {"--table": table, "--groups": groups, "--registers": registers, "--output": output}
    if loop == "all":
        allowed = ["--output"]
    elif loop.lower().endswith(".toml"):
        allowed = ["--registers"]
    else:
        allowed = ["--table", "--groups"] if table else ["--groups", "--registers"]
    if unfit := [option for option, value in given.items() if value is not None and option not in allowed]:
        raise CommandError(
            f"{unfit[0]} does not apply here. With {loop!r} you can give {' and '.join(allowed)}."
        )
    if loop == "all":
        _solve_all(output, effort)
    elif loop.lower().endswith(".toml"):
        _solve_file(Path(loop), registers, effort)
    else:
        _solve_kernel(_kernel_named(loop), table, groups, registers, effort)
    return 0
