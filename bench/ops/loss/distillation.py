"""The distillation loss, forward and backward, against torch.compile and four bare GEMMs.

The teacher is twice as wide as the student, as Llama 8B is to Llama 1B, and Qwen3 1.7B to Qwen3 0.6B.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import stretto
from bench.harness.checks import fused_kernels, require_same_step
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.harness.workloads import SMALL_MODELS, Model

_BETAS = {"forward-kl": 0.0, "reverse-kl": 1.0, "jsd": 0.5}
WORKLOADS = {
    f"{model}-{divergence}": (shape, beta)
    for model, shape in SMALL_MODELS.items()
    for divergence, beta in _BETAS.items()
}


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1).mean()


def in_pytorch(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, beta: float) -> Tensor:
    student = F.linear(x, weight).float().log_softmax(-1)
    teacher = F.linear(teacher_x, teacher_weight).float().log_softmax(-1)
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


@torch.no_grad()
def _floor(x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor) -> tuple[Tensor, ...]:
    logits = x @ weight.T
    return teacher_x @ teacher_weight.T, logits @ weight, logits.T @ x


def measure(harness: Harness, workload: tuple[Model, float]) -> list[Row]:
    shape, beta = workload
    inputs = (
        harness.randn(shape.tokens, shape.width).requires_grad_(),
        harness.weight(shape.vocabulary, shape.width).requires_grad_(),
        harness.randn(shape.tokens, 2 * shape.width),
        harness.weight(shape.vocabulary, 2 * shape.width),
    )

    def stepper(loss_of: Callable[..., Tensor]) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: (loss := loss_of(*inputs, beta=beta), *torch.autograd.grad(loss, inputs[:2]))

    ours = stretto.linear_distillation_loss
    harness.compile_ahead(fused_kernels(functools.partial(ours, beta=beta), *inputs))
    steps = {"compiled": stepper(harness.compile(in_pytorch)), "stretto": stepper(ours)}
    require_same_step("stretto", steps["stretto"](), steps["compiled"](), 0.02)
    times = benchmark(harness, {**steps, "floor": lambda: _floor(*inputs)}, "floor")
    memory = {name: harness.peak_gib(step) for name, step in steps.items()}
    return [
        {
            **times.columns(),
            "speed-up over compiled": times.speed("stretto", over="compiled"),
            "time over floor": times.speed("floor", over="stretto"),
            "noise": times.noise,
            **{f"{name} GiB": each for name, each in memory.items()},
            "memory over compiled": memory["stretto"] / memory["compiled"],
        }
    ]
