"""The solver's equally good schedules for each kernel, against each other and the tables written by hand."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import stretto
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from examples.attention_variants import alibi, relative_bias
from stretto._schedule.compiling import OPTIONS, planned, using_tables, written_out
from stretto._schedule.kernels import HEAD_SIZES, KERNELS, Kernel
from stretto._schedule.loop import ScheduleError

_FINALISTS = 3
# At head size 128 each class of cost is also raced with a `score_mod` of that class.
_MODS = {"light": alibi, "heavy": relative_bias}


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    is_causal: bool


@dataclasses.dataclass(frozen=True)
class Workload:
    kernel: Kernel
    proposals: int = 48
    # In the first, only the steady state counts. In the second, the ends of tiles do too.
    shapes: tuple[Shape, ...] = (Shape(1, 33, 33, 4096, False), Shape(8, 16, 4, 2048, True))


WORKLOADS = {str(each).replace(":", "-").replace("/", "-"): Workload(each) for each in KERNELS}


def _proposed(kernel: Kernel, count: int) -> dict[str, str]:
    """The distinct tables, by the number of the first proposal that has them."""
    from stretto._schedule.generate import propose

    numbers: dict[str, str] = {}
    for number in range(count):
        with contextlib.suppress(ScheduleError):
            numbers.setdefault(written_out(kernel, propose(kernel, number).tables), str(number))
    return {number: tables for tables, number in numbers.items()}


def _pass_of(harness: Harness, kernel: Kernel, shape: Shape, options: dict[str, Any]) -> Callable[[], object]:
    head, value = HEAD_SIZES[kernel.heads]
    sizes = (shape.heads, head), (shape.kv_heads, head), (shape.kv_heads, value), (shape.heads, value)
    *inputs, upstream = [
        harness.randn(shape.batch, shape.length, *each).transpose(1, 2).requires_grad_() for each in sizes
    ]

    def attend() -> Tensor:
        return stretto.attention(*inputs, is_causal=shape.is_causal, enable_gqa=True, **options)

    if kernel.direction == "forward":
        return attend
    return functools.partial(torch.autograd.grad, attend(), inputs, upstream, retain_graph=True)


def _passes(harness: Harness, workload: Workload) -> dict[str, Callable[[], object]]:
    kernel, (first, *_) = workload.kernel, workload.shapes
    passes = {
        "causal" if shape.is_causal else "unmasked": _pass_of(harness, kernel, shape, OPTIONS[kernel.cost])
        for shape in workload.shapes
    }
    if kernel.heads == "128" and kernel.cost in _MODS:
        score_mod = _MODS[kernel.cost](first.heads, first.length, harness.device).score_mod
        passes["score_mod"] = _pass_of(harness, kernel, first, {"score_mod": score_mod})
    return passes


def _race(
    harness: Harness,
    passes: dict[str, Callable[[], object]],
    schedules: dict[str, str],
    numbers: Sequence[str],
) -> list[Row]:
    """A row for each proposal, with the best first. Its worst time over the hand's tables decides."""

    def with_tables(name: str, work: Callable[[], object]) -> object:
        with using_tables(schedules.get(name, name)):
            return work()

    rows: dict[str, Row] = {number: {"proposal": number} for number in numbers}
    noises = []
    for label, work in passes.items():
        candidates = {name: functools.partial(with_tables, name, work) for name in ["hand", *numbers]}
        times = benchmark(harness, candidates, "hand")
        noises.append(times.noise)
        for number, row in rows.items():
            row[f"{label} time over hand"] = times.speed("hand", over=number)
    ranked = sorted(rows.values(), key=lambda row: max(list(row.values())[1:]))
    return [row | {"noise": max(noises, key=lambda noise: abs(noise - 1))} for row in ranked]


def measure(harness: Harness, workload: Workload) -> list[Row]:
    """One short round finds the finalists. Enter the winner in stretto/_schedule/generate.py."""
    kernel = workload.kernel
    schedules = _proposed(kernel, workload.proposals)
    compiled = {number: planned(kernel, tables) for number, tables in schedules.items()}
    harness.compile_ahead(list(compiled.values()))
    numbers = [number for number, each in compiled.items() if "serialized" not in each.compiler_log]
    passes = _passes(harness, workload)
    if len(numbers) > _FINALISTS:
        heat = dataclasses.replace(harness, rounds=1, window_ms=harness.window_ms / 2)
        numbers = [str(row["proposal"]) for row in _race(heat, passes, schedules, numbers)[:_FINALISTS]]
    final = _race(harness, passes, schedules, numbers)
    return [row | {"bytes spilled": compiled[str(row["proposal"])].spill_bytes} for row in final]
