"""The tables that can order attention's loops, against each other, with the solver's predictions."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

import stretto
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from stretto import _native
from stretto._schedule.attention_costs import loop_of
from stretto._schedule.attention_tables import steady_steps
from stretto._schedule.compiling import OPTIONS, planned, using_tables
from stretto._schedule.kernels import COSTS, HEAD_SIZES, PASSES, Kernel

_TIE = 0.02


@dataclasses.dataclass(frozen=True)
class Workload:
    """Nothing is masked, every tile is full, and the tiles fill whole waves of 132 SMs."""

    head_sizes: str
    cost: str
    length: int = 6144
    heads: int = 33


WORKLOADS = {
    f"{sizes.replace('/', '-')}-{cost}": Workload(sizes, cost) for sizes in HEAD_SIZES for cost in COSTS
}


def _predicted(kernel: Kernel, name: str) -> int | str:
    if importlib.util.find_spec("ortools") is None:
        return "not installed"
    from stretto._schedule.search import predict

    return predict(loop_of(kernel), steady_steps(kernel, kernel.tables(name))).timing.cycles


def _with_tables(name: str, work: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    with using_tables(name):
        return work()


def _race(
    harness: Harness, shape: Workload, kernel: Kernel, work: Callable[[], tuple[Tensor, ...]]
) -> list[Row]:
    default, *_ = names = _native.SCHEDULE_NAMES
    harness.compile_ahead([planned(kernel, name) for name in names])
    candidates = {name: functools.partial(_with_tables, name, work) for name in names}
    results = {}
    for name, candidate in candidates.items():
        torch.manual_seed(0)
        results[name] = candidate()
        if not all(map(torch.equal, results[name], results[default])):
            raise AssertionError(f"the {name} table of {kernel} gives other bits than the {default} one")
    times = benchmark(harness, candidates, default)
    iterations = shape.heads * shape.length**2 / (kernel.sizes["block_queries"] * kernel.sizes["block_keys"])
    rows = []
    for name, candidate in candidates.items():
        ratio = times.ms[name] / times.ms[default]
        rows.append(
            {
                "pass": kernel.direction,
                "table": name,
                "ms": times.ms[name],
                "predicted cycles": _predicted(kernel, name),
                "measured cycles": times.ms[name] * harness.sm_cycles_per_ms(candidate) / iterations,
                f"time over {default}": ratio,
                "verdict": "tie" if abs(ratio - 1) <= _TIE else "faster" if ratio < 1 else "slower",
                "noise": times.noise,
            }
        )
    return rows


def measure(harness: Harness, shape: Workload) -> list[Row]:
    """Measured cycles include all that the model leaves out, such as the ends of tiles and small kernels."""
    head, value = HEAD_SIZES[shape.head_sizes]
    *inputs, upstream = [
        harness.randn(1, shape.heads, shape.length, size).requires_grad_()
        for size in (head, head, value, value)
    ]
    attend = functools.partial(stretto.attention, *inputs, **OPTIONS[shape.cost])
    if reason := stretto.kernels(attend.func, *inputs, **attend.keywords).forward[-1].obstacle:
        raise AssertionError(f"attention would take the general path: {reason}")
    out = attend()
    works = [lambda: (attend(),), lambda: torch.autograd.grad(out, inputs, upstream, retain_graph=True)]
    return [
        row
        for direction, work in zip(PASSES, works, strict=True)
        for row in _race(harness, shape, Kernel(direction, shape.head_sizes, shape.cost), work)
    ]
