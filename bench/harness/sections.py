"""The list of sections. Each is a module with `WORKLOADS`, by name, and `measure(harness, workload)`."""

import dataclasses
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType


@dataclasses.dataclass(frozen=True)
class Section:
    module: str  # The module's name within the package `bench`.
    rounds: int | None = 15  # None for a section that measures each workload only once.
    # The columns whose geometric mean and worst value are printed under the table.
    summarised: tuple[str, ...] = ()
    worst: Callable[[Iterable[float]], float] = min
    by_default: bool = True


SECTIONS = {
    "gemm": Section("ops.linear.gemm", summarised=("speed over cuBLAS",)),
    "kernels": Section("ops.layer.kernels", summarised=("speed over cuBLAS", "speed over unfused")),
    "linear": Section("ops.linear.linear", summarised=("speed over cuBLAS",)),
    "beside-nccl": Section("ops.linear.beside_nccl", rounds=5),
    "attention": Section("ops.attention.attention", rounds=5),
    "attention-mods": Section("ops.attention.mods", rounds=5, summarised=("speed over Flex",)),
    "attention-masks": Section("ops.attention.masks", rounds=5),
    "paged": Section("ops.attention.paged", rounds=5),
    "schedules": Section("ops.attention.schedules", rounds=5, by_default=False),
    "proposals": Section("ops.attention.proposals", rounds=5, by_default=False),
    "recurrent": Section("ops.recurrent.recurrent", rounds=5, by_default=False),
    "loss": Section("ops.loss.loss"),
    "distillation": Section("ops.loss.distillation", rounds=3),
    "step": Section("models.step", rounds=5),
    "batches": Section("models.batches", rounds=5),
    "budget": Section("models.budget", rounds=5),
    "families": Section("models.families", rounds=5),
    "qlora": Section("models.qlora", rounds=3),
    "architectures": Section("models.architectures", rounds=5),
    "backend": Section("models.backend", rounds=5),
    "polar": Section("ops.muon.polar", rounds=5),
    "muon": Section("ops.muon.muon", rounds=5),
    "moe": Section("ops.moe.moe", rounds=5),
    "moe-ranks": Section("ops.moe.moe_ranks", rounds=5),
    "moe-packing": Section("ops.moe.moe_packing", rounds=5),
    "convergence": Section("ops.muon.convergence", rounds=None),
    "fp8-gemm": Section("ops.linear.fp8_gemm", summarised=("speed over cuBLAS",)),
    "fp8-step": Section("models.fp8_step", rounds=5),
    "fp8-moe": Section("ops.moe.fp8_moe", rounds=5),
    "fp8-convergence": Section("models.fp8_convergence", rounds=None),
    "nvfp4": Section("ops.linear.nvfp4"),
    "baselines": Section("models.baselines", rounds=5, by_default=False),
    "small": Section("models.small", rounds=5),
    "encoders": Section("models.encoders", rounds=3, by_default=False),
    "first-step": Section("models.first_step", rounds=None),
    "decode": Section("serving.decode", rounds=5),
    "throughput": Section("serving.throughput", rounds=None),
    "first-token": Section("serving.first_token", rounds=None),
    "tiles": Section("ops.linear.tiles", rounds=5, summarised=("default time over best",), worst=max),
    "mlp": Section("ops.linear.mlp"),
    "latency": Section("ops.linear.latency"),
}


def module_of(section: str) -> ModuleType:
    return importlib.import_module(f"bench.{SECTIONS[section].module}")
