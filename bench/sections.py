"""The list of sections. Each is a module with `WORKLOADS`, by name, and `measure(rig, workload)`."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType


@dataclasses.dataclass(frozen=True)
class Section:
    rounds: int | None = 15  # None for what happens only once.
    summarised: tuple[str, ...] = ()  # The columns whose geometric mean and worst go under the table.
    worst: Callable[[Iterable[float]], float] = min
    by_default: bool = True


SECTIONS = {
    "gemm": Section(summarised=("speed over cuBLAS",)),
    "kernels": Section(summarised=("speed over cuBLAS", "speed over unfused")),
    "linear": Section(summarised=("speed over cuBLAS",)),
    "beside-nccl": Section(rounds=5),
    "loss": Section(),
    "step": Section(rounds=5),
    "families": Section(rounds=5),
    "polar": Section(rounds=5),
    "muon": Section(rounds=5),
    "moe": Section(rounds=5),
    "moe-ranks": Section(rounds=5),
    "moe-packing": Section(rounds=5),
    "convergence": Section(rounds=None),
    "fp8-gemm": Section(summarised=("speed over cuBLAS",)),
    "fp8-step": Section(rounds=5),
    "fp8-moe": Section(rounds=5),
    "fp8-convergence": Section(rounds=None),
    "nvfp4": Section(),
    "baselines": Section(rounds=5, by_default=False),
    "small": Section(rounds=5),
    "first-step": Section(rounds=None),
    "tiles": Section(rounds=5, summarised=("default time over best",), worst=max),
    "mlp": Section(),
    "latency": Section(),
}


def module_of(section: str) -> ModuleType:
    return importlib.import_module(f"bench.{section.replace('-', '_')}")
