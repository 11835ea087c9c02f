"""`stretto.polar` against five batched Newton-Schulz steps in PyTorch, with the same coefficients."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

import stretto
from bench.checks import fused_kernels, require_close
from bench.race import race
from bench.results import Row
from bench.rig import Rig, Work
from stretto._polar import iteration_of


class Workload(NamedTuple):
    batch: int
    rows: int
    columns: int


_SHAPES = [(32, 2048, 7168), (84, 1024, 3072), (8, 4096, 14336), (32, 2048, 2048)]
WORKLOADS = {"x".join(map(str, shape)): Workload(*shape) for shape in _SHAPES}
_METHODS = ("auto", "gram", "newton_schulz")


def in_pytorch(x: Tensor) -> Tensor:
    x = x / torch.linalg.matrix_norm(x, keepdim=True)
    for a, b, c in iteration_of("auto", "polar_express", None, 0, 0).steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def measure(rig: Rig, shape: Workload) -> list[Row]:
    x = rig.randn(*shape)
    functions = {name: functools.partial(stretto.polar, method=name) for name in _METHODS}
    rig.compile_ahead([kernel for each in functions.values() for kernel in fused_kernels(each, x)])
    for name, function in functions.items():
        require_close(name, [function(x)[-1:]], [in_pytorch(x[-1:].float())], 0.05)
    ours: dict[str, Work] = {name: functools.partial(each, x) for name, each in functions.items()}
    times = race(rig, {"pytorch": lambda: in_pytorch(x), **ours}, "pytorch")
    return [
        {
            **times.columns(),
            "speed-up over PyTorch": times.speed("auto", over="pytorch"),
            "noise": times.noise,
        }
    ]
