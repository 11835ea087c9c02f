"""Reads a loop that a user describes in TOML. docs/schedules.md has the format."""

import difflib
import math
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from stretto._schedule.loop import MAX_STAGES, Buffer, Edge, Loop, Operation, Role, ScheduleError
from stretto._schedule.timeline import MAX_OPERATIONS

_MAX_NUMBER = 1_000_000
_MAX_GROUPS = 8  # A block has at most 1024 threads.
_MAX_ASSIGNMENTS = 256


def _require_known(name: Any, known: Collection[str], what: str, place: str) -> str:
    if not isinstance(name, str) or name not in known:
        close = difflib.get_close_matches(str(name), list(known), 1)
        hint = (
            f"Did you mean {close[0]!r}?"
            if close
            else f"Choose from: {', '.join(known) or 'none is declared'}."
        )
        raise ScheduleError(f"{place} has the unknown {what} {name!r}. {hint}")
    return name


class _Fields:
    """One TOML table, whose every value is checked as it is read."""

    def __init__(
        self, table: Any, place: str, known: Collection[str] | None = None, what: str = "key"
    ) -> None:
        if not isinstance(table, dict):
            raise ScheduleError(f"{place} must be a table, not {table!r}.")
        self.table, self.place = table, place
        for key in table if known is not None else ():
            _require_known(key, known or (), what, place)

    def _wrong(self, key: str, wanted: str) -> ScheduleError:
        found = f", not {self.table[key]!r}" if key in self.table else ""
        return ScheduleError(f"{self.place} needs `{key}` to be {wanted}{found}.")

    def number(self, key: str, default: int, lowest: int = 0, highest: int = _MAX_NUMBER) -> int:
        value = self.table.get(key, default)
        if type(value) is not int or not lowest <= value <= highest:
            raise self._wrong(key, f"a whole number from {lowest} to {highest}")
        return value

    def flag(self, key: str) -> bool:
        value = self.table.get(key, False)
        if not isinstance(value, bool):
            raise self._wrong(key, "true or false")
        return value

    def name(self, key: str) -> str:
        value = self.table.get(key)
        if not isinstance(value, str) or not value.isidentifier():
            raise self._wrong(key, "a name of letters, digits and underscores")
        return value

    def names(self, key: str, known: Collection[str], what: str) -> tuple[str, ...]:
        value = self.table.get(key, [])
        if not isinstance(value, list):
            raise self._wrong(key, "a list of names")
        return tuple(dict.fromkeys(_require_known(each, known, what, self.place) for each in value))

    def section(self, key: str) -> "_Fields":
        return _Fields(self.table.get(key, {}), f"[{key}]")

    def entries(self, key: str, known: Collection[str]) -> list["_Fields"]:
        value = self.table.get(key, [])
        if not isinstance(value, list):
            raise self._wrong(key, f"a list of tables, each written as [[{key}]]")
        return [_Fields(each, f"[[{key}]] number {index}", known) for index, each in enumerate(value, 1)]


def _role(name: str, table: Any) -> Role:
    fields = _Fields(table, f"The role {name!r}", ("groups", "registers"))
    registers = fields.number("registers", 0) if "registers" in table else None
    return Role(name, fields.number("groups", 1, 1, _MAX_GROUPS), registers)


def _buffer(name: str, table: Any) -> Buffer:
    fields = _Fields(table, f"The buffer {name!r}", ("registers", "copies", "local"))
    return Buffer(fields.number("registers", 0), fields.number("copies", 1, 1), fields.flag("local"))


def _operation(
    fields: _Fields, roles: Collection[str], units: Collection[str], buffers: Collection[str]
) -> Operation:
    name = fields.name("name")
    fields.place = f"The operation {name!r}"
    held = _Fields(fields.table.get("units", {}), f"`units` of the operation {name!r}", units, "unit")
    return Operation(
        name,
        fields.names("roles", roles, "role") or tuple(roles),
        {unit: held.number(unit, 0, 1) for unit in held.table},
        fields.number("cycles", 0),
        fields.number("latency", 0),
        fields.flag("async"),
        frozenset(fields.names("reads", buffers, "buffer")),
        frozenset(fields.names("writes", buffers, "buffer")),
        fields.number("max_stage", MAX_STAGES - 1, 0, MAX_STAGES - 1),
        fields.number("registers", 0),
    )


def _edge(fields: _Fields, operations: Collection[str]) -> Edge:
    source, target = (
        _require_known(fields.name(key), operations, "operation", fields.place) for key in ("from", "to")
    )
    return Edge(
        source, target, fields.number("cycles", 0), fields.number("distance", 0), fields.flag("all_groups")
    )


def _loop(name: str, document: dict[str, Any]) -> Loop:
    top = _Fields(
        document, "The file", ("tick", "transfer", "units", "roles", "buffers", "operations", "edges")
    )
    capacities = top.section("units")
    units = {unit: capacities.number(unit, 1, 1) for unit in capacities.table}
    roles = {key: _role(key, each) for key, each in top.section("roles").table.items()} or {
        "group": Role("group")
    }
    buffers = {key: _buffer(key, each) for key, each in top.section("buffers").table.items()}
    keys = (
        "name",
        "roles",
        "units",
        "cycles",
        "latency",
        "async",
        "reads",
        "writes",
        "max_stage",
        "registers",
    )
    operations = [_operation(each, roles, units, buffers) for each in top.entries("operations", keys)]
    names = [each.name for each in operations]
    if not 1 <= len(names) <= MAX_OPERATIONS:
        raise ScheduleError(f"The file needs 1 to {MAX_OPERATIONS} [[operations]], and has {len(names)}.")
    if repeated := [each for each in names if names.count(each) > 1]:
        raise ScheduleError(f"Two operations are named {repeated[0]!r}.")
    if (count := math.prod(len(each.roles) for each in operations)) > _MAX_ASSIGNMENTS:
        raise ScheduleError(
            f"The operations can be given roles in {count} ways, and the limit is {_MAX_ASSIGNMENTS}. "
            "Name the `roles` of more of them."
        )
    edges = [
        _edge(each, names)
        for each in top.entries("edges", ("from", "to", "cycles", "distance", "all_groups"))
    ]
    for edge in edges:
        if edge.distance == 0 and names.index(edge.source) >= names.index(edge.target):
            raise ScheduleError(
                f"The edge from {edge.source!r} to {edge.target!r} points backward. List the operations in "
                "the order in which one iteration could run them, or give the edge a `distance`."
            )
    transfer, tick = top.number("transfer", 0), top.number("tick", 32, 1)
    return Loop(name, tuple(roles.values()), units, tuple(operations), buffers, tuple(edges), transfer, tick)


def read_loop(path: Path) -> Loop:
    try:
        return _loop(path.name, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ScheduleError(f"{path} cannot be read: {error.strerror}.") from error
    except (UnicodeError, tomllib.TOMLDecodeError) as error:
        raise ScheduleError(f"{path} is not TOML in UTF-8: {error}.") from error
    except ScheduleError as error:
        raise ScheduleError(f"{path}: {error}") from error
