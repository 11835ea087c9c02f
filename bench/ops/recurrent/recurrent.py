"""Linear attention, against flash-linear-attention or mamba-ssm and against a copy of as many bytes."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import stretto.recurrent
from bench.harness.checks import require_close
from bench.harness.harness import Harness, Work
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.ops.recurrent import calls
from bench.ops.recurrent.calls import Call, Workload

WORKLOADS = {
    "kda-flashkda": Workload(calls.bounded_kda, 1, 8192, 96, 96),
    "kda-packed": Workload(calls.kda, 1, 16384, 32, 32, sequences=12),
    "gdn-train": Workload(calls.gated_delta_net, 8, 4096, 16, 32),
    "gdn-long": Workload(calls.gated_delta_net, 1, 32768, 2, 8),
    "mamba2-train": Workload(calls.mamba2, 4, 4096, 8, 128, value_size=64),
    "mamba3-train": Workload(calls.mamba3, 8, 2048, 1, 64, value_size=64),
    "mamba3-mimo": Workload(calls.mamba3_mimo, 8, 2048, 1, 64, value_size=64),
    "gdn-convolution": Workload(calls.convolution, 8, 4096, 16, 32),
    "gdn-norm": Workload(calls.gated_norm, 8, 4096, 16, 32),
    "gdn-decode": Workload(calls.gated_delta_net, 128, 1, 16, 32),
    "kda-decode": Workload(calls.kda, 128, 1, 32, 32),
    "mamba2-decode": Workload(calls.mamba2, 128, 1, 8, 128, value_size=64),
    "mamba3-decode": Workload(calls.mamba3_step, 128, 1, 1, 64, value_size=64),
}


def _forward(function: Callable[..., Any], call: Call) -> list[Tensor]:
    """The results, and the state if the function overwrites it."""
    results = [function(**call.tensors, **call.options), call.tensors.get("state")]
    return [each for each in tree_leaves(results) if each is not None]


def _both_passes(function: Callable[..., Any], call: Call, upstream: Tensor) -> list[Tensor]:
    (out,) = _forward(function, call)
    return [out, *torch.autograd.grad(out, list(call.tensors.values()), upstream)]


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(each.untyped_storage().nbytes() for each in tensors)


def _copy_of(harness: Harness, count: int) -> Work:
    """A copy that moves `count` bytes, which is the memory floor.

    It negates them, because in a CUDA graph a plain copy goes to the slower copy engine.
    """
    source, target = (harness.randn(count // 4) for _ in range(2))
    return lambda: torch.neg(source, out=target)


def _decode(harness: Harness, call: Call, functions: dict[str, Callable[..., Any]]) -> Row:
    def with_own_state() -> Call:
        return call._replace(
            tensors={name: each.clone() if name == "state" else each for name, each in call.tensors.items()}
        )

    results = {name: _forward(each, with_own_state()) for name, each in functions.items()}
    if "peer" in results:
        require_close("stretto", results["stretto"], results["peer"], 0.02)
    works: dict[str, Work] = {
        name: functools.partial(_forward, each, call) for name, each in functions.items()
    }
    moved = [*call.tensors.values(), *call.options.get("Input_States", ()), *results["stretto"]]
    works["floor"] = _copy_of(harness, _bytes_of(moved))
    times = benchmark(harness, {name: harness.replayed(work) for name, work in works.items()}, "floor")
    return {**times.columns(), "time over floor": times.speed("floor", over="stretto"), "noise": times.noise}


def _train(harness: Harness, call: Call, functions: dict[str, Callable[..., Any]]) -> Row:
    upstream = torch.randn_like(_forward(functions["stretto"], call)[0])
    for each in call.tensors.values():
        each.requires_grad_()
    steps = {name: functools.partial(_both_passes, each, call, upstream) for name, each in functions.items()}
    if "peer" in steps:
        require_close("stretto", steps["stretto"](), steps["peer"](), 0.05)
    read, written = _bytes_of(call.tensors.values()), upstream.nbytes
    candidates: dict[str, Work] = {
        **{f"{name} forward": functools.partial(_forward, each, call) for name, each in functions.items()},
        "floor forward": _copy_of(harness, read + written),
        **steps,
        "floor": _copy_of(harness, 3 * read + 2 * written),
    }
    times = benchmark(harness, candidates, "floor", queue_ahead=True)
    row = {**times.columns(), "time over floor": times.speed("floor", over="stretto")}
    if "peer" in steps:
        row["forward speed over peer"] = times.speed("stretto forward", over="peer forward")
        row["speed over peer"] = times.speed("stretto", over="peer")
    return (
        row | {f"{name} GiB": harness.peak_gib(step) for name, step in steps.items()} | {"noise": times.noise}
    )


def measure(harness: Harness, shape: Workload) -> list[Row]:
    """The results are checked against the peer's, where it is installed."""
    call = shape.call(harness, shape)
    modules = {
        "peer": call.peer_module and harness.recurrences(call.peer_module),
        "stretto": stretto.recurrent,
    }
    functions = {name: getattr(module, call.function) for name, module in modules.items() if module}
    if shape.length == 1:
        return [_decode(harness, call, functions)]
    return [_train(harness, call, functions)]
