"""`stretto.mlp` with an activation that is not built in, forward and backward, against torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import stretto
from bench.race import peak_gib, race, require_close
from bench.workloads import MLPS, TOKENS


def activation(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * (up.clamp(-7.0, 7.0) + 1)


def in_pytorch(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(activation(F.linear(x, w_gate), F.linear(x, w_up)), w_down)


def in_stretto(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return stretto.mlp(x, (w_gate, w_up), activation, w_down)


def measure(name: str) -> dict[str, Any]:
    width, inner = MLPS[name]
    x, dy = (torch.randn(TOKENS, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    shapes = [(inner, width), (inner, width), (width, inner)]
    weights = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) * shape[1] ** -0.5 for shape in shapes]
    inputs = [each.requires_grad_() for each in (x, *weights)]

    def stepper(function: Callable[..., Tensor]) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: (y := function(*inputs), *torch.autograd.grad(y, inputs, dy))

    steps = {"compiled": stepper(torch.compile(in_pytorch, dynamic=False)), "stretto": stepper(in_stretto)}
    for found, reference in zip(steps["stretto"](), steps["compiled"](), strict=True):
        require_close(f"{name}: result or gradient", found, reference, 0.01)
    times = race({**steps, "compiled again": steps["compiled"]})
    return {
        "workload": name,
        **{f"{contender} ms": times[contender] for contender in steps},
        "speed-up over compiled": times["compiled"] / times["stretto"],
        "noise": times["compiled"] / times["compiled again"],
        **{f"{contender} GiB": peak_gib(step) for contender, step in steps.items()},
    }


WORKLOADS = tuple(MLPS)
