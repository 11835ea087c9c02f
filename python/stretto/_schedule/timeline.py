"""Draws one interval of a schedule as text, with a row for each unit and each warp group."""

import itertools
import string

from stretto._schedule.timing import Timing

_WIDTH = 96
_SYMBOLS = string.ascii_uppercase + string.ascii_lowercase + string.digits
MAX_OPERATIONS = len(_SYMBOLS)


def draw(timing: Timing) -> str:
    """A unit has a row for each group that uses it. A group's row shows a product only as it is issued."""
    loop, interval = timing.loop, timing.interval
    symbols = dict(zip((each.name for each in loop.operations), _SYMBOLS, strict=False))
    ticks_per_column = -(-interval // _WIDTH)
    groups = [(role, offset) for role in loop.roles for offset in timing.offsets[role.name]]
    rows: dict[str, list[str]] = {}

    def mark(row: str, name: str, start: int, ticks: int) -> None:
        cells = rows.setdefault(row, ["."] * -(-interval // ticks_per_column))
        for tick in range(start, start + ticks):
            cells[tick % interval // ticks_per_column] = symbols[name]

    for unit, (index, (role, offset)) in itertools.product(loop.units, enumerate(groups)):
        for each in (each for each in loop.of_role(role) if unit in each.units):
            start = offset + timing.placements[each.name].held_from[unit]
            mark(f"{unit}, by group {index}", each.name, start, loop.ticks(each.units[unit]))
    for index, (role, offset) in enumerate(groups):
        row = f"group {index}" if len(loop.roles) == 1 else f"group {index} ({role.name})"
        # The short steps come last, so that they show where a column has several ticks.
        for each in sorted(loop.of_role(role), key=lambda each: (each.is_async, -loop.span(each))):
            placed = timing.placements[each.name]
            mark(row, each.name, offset + placed.issue, 1 if each.is_async else placed.end - placed.issue)

    margin = max(map(len, rows))
    lines = [f"{row:<{margin}} |{''.join(cells)}|" for row, cells in rows.items()]
    legend = [f"{symbol} {name}" for name, symbol in symbols.items()]
    cell = max(map(len, legend)) + 2
    per_line = max(1, (_WIDTH + margin) // cell)
    lines += ["", f"A column is {ticks_per_column * loop.tick} cycles, and the picture repeats."]
    for first in range(0, len(legend), per_line):
        lines.append("".join(each.ljust(cell) for each in legend[first : first + per_line]).rstrip())
    return "\n".join(lines)
