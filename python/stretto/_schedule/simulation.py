"""Runs a kernel's tables on the CPU, with random delays, to find deadlocks and early reads.

It executes the very actions that C++ expands for the kernel, with their counts and ages. The rings, the
loaders and the turns are modelled on the kernel's barriers, and not on the dependences that the checker
and the solver use. Data is only the number of the iteration that wrote it.
"""

import dataclasses
import heapq
import itertools
import random
from collections.abc import Callable, Generator, Iterable, Sequence

from stretto import _native
from stretto._schedule.kernels import Kernel, Table

# An actor yields either how long it is busy or what it waits for.
_Actor = Generator[float | Callable[[], bool], None, None]
_Instance = tuple[str, int]  # An operation and its iteration.


class SimulationError(Exception):
    """A deadlock, or a read of data that is not there yet or is there no longer."""


class _Ring:
    """Like Ring in kernels/attention/pipeline.cuh. A position counts the uses of all slots."""

    def __init__(self, name: str, stages: int, fillers: int, readers: int) -> None:
        self.name, self._stages, self._fillers, self._readers = name, stages, fillers, readers
        self._fills, self._releases = [0] * stages, [0] * stages
        self._contents: list[list[int | None]] = [[None] * fillers for _ in range(stages)]

    def is_full(self, position: int) -> Callable[[], bool]:
        lap, slot = divmod(position, self._stages)
        return lambda: self._fills[slot] >= (lap + 1) * self._fillers

    def is_free(self, position: int) -> Callable[[], bool]:
        lap, slot = divmod(position, self._stages)
        return lambda: self._releases[slot] >= lap * self._readers

    def fill(self, position: int, data: int, delay: float, filler: int = 0) -> _Actor:
        yield self.is_free(position)
        slot = position % self._stages
        self._contents[slot][filler] = None
        yield delay
        self._contents[slot][filler] = data
        self._fills[slot] += 1

    def release(self, position: int) -> None:
        self._releases[position % self._stages] += 1

    def holds(self, position: int, data: int) -> bool:
        return all(each == data for each in self._contents[position % self._stages])


@dataclasses.dataclass(frozen=True)
class _Use:
    """What an operation does with a ring."""

    ring: str
    opens: bool = False
    reads: bool = False
    releases: bool = False
    fills: bool = False


_READS_PIECE = [_Use("keys", reads=True), _Use("written_grad_scores", reads=True)]
_USES = {
    "forward": {
        "open_keys": [_Use("keys", opens=True)],
        "scores": [_Use("keys", reads=True)],
        "release_keys": [_Use("keys", releases=True)],
        "output": [_Use("values", opens=True, reads=True)],
        "release_values": [_Use("values", releases=True)],
    },
    "backward": {
        "open_query": [_Use("query", opens=True, reads=True)],
        "open_grad_out": [_Use("grad_out", opens=True)],
        "scores": [_Use("keys", reads=True), _Use("query", reads=True)],
        **{
            name: [_Use("query", reads=True)]
            for name in ("load_statistics", "probabilities", "grad_scores", "grad_key")
        },
        **{name: [_Use("grad_out", reads=True)] for name in ("grad_probabilities", "grad_value")},
        "publish_weights": [_Use("weights", fills=True)],
        "take_weights": [_Use("weights", opens=True, reads=True, releases=True)],
        "publish_grad_scores": [_Use("written_grad_scores", fills=True)],
        **{
            name: [_Use("written_grad_scores", opens=True)]
            for name in ("open_grad_scores", "reopen_grad_scores")
        },
        **dict.fromkeys(("piece", "second_piece"), _READS_PIECE),
        **{name: [_Use("sum", opens=True)] for name in ("open_sum", "open_second_sum")},
        **{name: [_Use("sum", reads=True, releases=True)] for name in ("write_piece", "write_second_piece")},
        "release_keys": [_Use("keys", releases=True)],
        "release_grad_out": [_Use("grad_out", releases=True)],
        "release_grad_scores": [_Use("written_grad_scores", releases=True)],
        "release_query": [_Use("query", releases=True)],
    },
}
# A group's position in these moves as it opens a slot, and in the others as it releases one.
_MOVES_ON_OPENING = ("query", "grad_out")


class _Block:
    """What the groups of one block share, and the clock."""

    def __init__(self, kernel: Kernel, tiles: Sequence[int], seed: int) -> None:
        self.kernel, self.tiles, self.groups = kernel, tiles, kernel.sizes["groups"]
        self._random = random.Random(seed)
        self._speeds: dict[object, float] = {}
        self._queue: list[tuple[float, int, str, _Actor]] = []
        self._tickets = itertools.count()
        self._now = 0.0
        self.turns = [0] * self.groups
        self.rings = self._forward_rings() if kernel.direction == "forward" else self._backward_rings()

    def delay(self, of: object) -> float:
        """Each kind of work has a speed of its own in each run, so that extreme orders occur."""
        return self._speeds.setdefault(of, 10 ** self._random.uniform(0, 3)) * self._random.expovariate(1)

    def start(self, name: str, actor: _Actor, delay: float = 0) -> None:
        heapq.heappush(self._queue, (self._now + delay, next(self._tickets), name, actor))

    def run(self) -> None:
        waiting: list[tuple[Callable[[], bool], str, _Actor]] = []
        while self._queue:
            self._now, _, name, actor = heapq.heappop(self._queue)
            wanted = next(actor, None)
            if callable(wanted):
                waiting.append((wanted, name, actor))
            elif wanted is not None:
                self.start(name, actor, wanted)
            for entry in [each for each in waiting if each[0]()]:
                waiting.remove(entry)
                self.start(*entry[1:])
        if waiting:
            raise SimulationError(f"deadlock of {', '.join(sorted(name for _, name, _ in waiting))}")

    def stream(self, ring: _Ring, count: int) -> _Actor:
        for position in range(count):
            yield from ring.fill(position, position, self.delay(ring))

    def _forward_rings(self) -> dict[str, _Ring]:
        stages = {"keys": self.kernel.sizes["key_stages"], "values": self.kernel.sizes["value_stages"]}
        rings = {name: _Ring(name, count, 1, self.groups) for name, count in stages.items()}
        for name, ring in rings.items():
            self.start(f"the loader of {name}", self.stream(ring, sum(self.tiles)))
        return rings

    def _backward_rings(self) -> dict[str, _Ring]:
        sizes, is_wide = self.kernel.sizes, len(self.kernel.loops) > 1
        rings = [
            _Ring("keys", 1, 1, self.groups),
            _Ring("query", sizes["query_stages"], 1, self.groups),
            _Ring("grad_out", sizes["gradient_stages"], 1, self.groups),
            _Ring("written_grad_scores", 2, 1 if is_wide else self.groups, self.groups),
            _Ring("weights", 1, 1, 1),
        ]
        self.start("the loader", self._load_items(*rings[:3]))
        return {each.name: each for each in rings}

    def _load_items(self, keys: _Ring, query: _Ring, grad_out: _Ring) -> _Actor:
        """One thread issues all loads in order, and they arrive in any order."""
        positions = itertools.count()
        for item, steps in enumerate(each for each in self.tiles if each > 0):
            for step in range(steps):
                position = next(positions)
                for ring, at in [(query, position), (grad_out, position), *[(keys, item)] * (step == 0)]:
                    yield ring.is_free(at)
                    self.start(f"a load of {ring.name}", ring.fill(at, at, self.delay(ring)))


class _Group:
    """One consumer group, which makes the passes that the kernel would."""

    def __init__(self, block: _Block, index: int, loop: _native.ScheduledLoop, table: Table) -> None:
        self._block, self._index, self._loop, self._table = block, index, loop, table
        self._operations = {each.name: each for each in loop.operations}
        self._uses = _USES[block.kernel.direction]
        self._rings = dict(block.rings)
        self._pieces = sum(name in self._operations for name in ("piece", "second_piece"))
        if self._pieces:
            self._rings["sum"] = ring = _Ring("sum", 1, 1, 1)
            block.start(f"the writer of group {index}", block.stream(ring, self._pieces * sum(block.tiles)))
        self._positions = dict.fromkeys(self._rings, 0)
        self._fills = 0
        self._item = 0  # Counts the work items that have any step.
        self._noted: list[int] = []
        self._issued = self._completed = 0
        self._registers: dict[str, _Instance | None] = {}
        self._expected = self._serial_run()

    def run(self) -> _Actor:
        tiles, first = [each for each in self._block.tiles if each > 0], 0
        takes_turns = "take_turn" in self._table.body
        if takes_turns and self._index == self._block.groups - 1:
            self._pass_turn()
        if self._block.kernel.direction == "forward":
            seams = sum(1 << start for start in itertools.accumulate(tiles[:-1]))
            yield from self._passes(0, sum(tiles), seams)
        else:
            for self._item, steps in enumerate(tiles):
                yield self._rings["keys"].is_full(self._item)
                yield from self._passes(first, steps, 0)
                first += steps
                # dK and dV are stored through the next buffer for dS.
                yield self._rings["written_grad_scores"].is_free(first)
        if takes_turns and self._index == 0:
            yield from self._take_turn()

    def _serial_run(self) -> dict[_Instance, dict[str, _Instance | None]]:
        """Who must have been the last to write each register buffer that an operation uses."""
        writers: dict[str, _Instance] = {}
        expected = {}
        places = [(step, steps) for steps in self._block.tiles for step in range(steps)]
        for iteration, (step, steps) in enumerate(places):
            for name, each in self._operations.items():
                if {"except_first": step == 0, "only_last": step < steps - 1}.get(each.occurs):
                    continue
                used = {*each.reads, *each.writes} - self._block.rings.keys() - {"finishes"}
                expected[name, iteration] = {buffer: writers.get(buffer) for buffer in used}
                writers |= dict.fromkeys(each.writes, (name, iteration))
        return expected

    def _passes(self, first: int, iterations: int, seams: int) -> _Actor:
        for number, actions in self._loop.passes(self._table, iterations, seams):
            for action in actions:
                instance = (action.operation, first + number - action.stage)
                if action.verb == "run" and instance in self._expected:
                    yield from self._operate(instance, action.age)
                elif action.verb == "wait":
                    yield self._has_completed(self._issued - action.pending)
                elif action.verb == "take_turn":
                    yield from self._take_turn()
                elif action.verb == "pass_turn":
                    self._pass_turn()

    def _has_completed(self, count: int) -> Callable[[], bool]:
        return lambda: self._completed >= count

    def _take_turn(self) -> _Actor:
        yield lambda: self._block.turns[self._index] > 0
        self._block.turns[self._index] -= 1

    def _pass_turn(self) -> None:
        self._block.turns[(self._index + 1) % self._block.groups] += 1

    def _operate(self, instance: _Instance, age: int) -> _Actor:
        name, iteration = instance
        operation, uses = self._operations[name], self._uses.get(name, [])
        for use in (each for each in uses if each.opens):
            yield self._rings[use.ring].is_full(self._positions[use.ring])
            self._positions[use.ring] += use.ring in _MOVES_ON_OPENING
        slots = {use: self._positions[use.ring] - (use.ring in _MOVES_ON_OPENING) * (1 + age) for use in uses}
        if "finishes" in operation.writes:
            self._noted.append(iteration)
        if "finishes" in operation.reads and self._noted[::-1][age : age + 1] != [iteration]:
            raise self._early(instance, "finishes")
        self._check(instance, slots, self._expected[instance].keys())
        self._registers |= dict.fromkeys(operation.writes, ("unfinished", iteration))
        work = self._work(instance, slots, self._issued)
        if operation.kind == "product":
            self._issued += 1
            self._block.start(f"{name} of group {self._index}", work)
        else:
            yield from work

    def _work(self, instance: _Instance, slots: dict[_Use, int], earlier_products: int) -> _Actor:
        operation = self._operations[instance[0]]
        if operation.kind == "product":
            yield self._has_completed(earlier_products)
        delay = self._block.delay((self._index, operation.name))
        yield delay
        for use in (each for each in slots if each.fills):
            filler = self._index if len(self._block.kernel.loops) == 1 else 0
            yield from self._rings[use.ring].fill(self._fills, instance[1], delay, filler)
            self._fills += 1
        self._check(instance, slots, self._expected[instance].keys() - {*operation.writes})
        self._registers |= dict.fromkeys(operation.writes, instance)
        self._completed += operation.kind == "product"
        for use in (each for each in slots if each.releases):
            self._rings[use.ring].release(slots[use])
            self._positions[use.ring] += use.ring not in _MOVES_ON_OPENING

    def _check(self, instance: _Instance, slots: dict[_Use, int], buffers: Iterable[str]) -> None:
        name, iteration = instance
        data = {"sum": self._pieces * iteration + (name == "write_second_piece")}
        if self._block.kernel.direction == "backward":
            data["keys"] = self._item
        for use, slot in slots.items():
            if use.reads and not self._rings[use.ring].holds(slot, data.get(use.ring, iteration)):
                raise self._early(instance, use.ring)
        for buffer in sorted(buffers):
            if self._registers.get(buffer) != self._expected[instance][buffer]:
                raise self._early(instance, buffer)

    def _early(self, instance: _Instance, buffer: str) -> SimulationError:
        name, iteration = instance
        return SimulationError(
            f"`{name}` of iteration {iteration} finds the wrong `{buffer}` in group {self._index}"
        )


def simulate(kernel: Kernel, tables: Sequence[Table], tiles: Sequence[int], seed: int) -> None:
    """Runs one block through tiles or work items with these numbers of iterations. Raises SimulationError."""
    block = _Block(kernel, tiles, seed)
    for index in range(block.groups):
        own = index % len(tables)
        block.start(f"group {index}", _Group(block, index, kernel.loops[own], tables[own]).run())
    block.run()


def simulate_short_runs(kernel: Kernel, tables: Sequence[Table], seeds: int) -> None:
    """Runs 0 to 4 iterations, each alone and between other tiles."""
    for iterations, seed in itertools.product(range(5), range(seeds)):
        for tiles in ([iterations], [1 + seed % 3, iterations, 1 + seed % 2]):
            simulate(kernel, tables, tiles, 5 * seed + iterations)
