"""The LM head and its loss, forward and backward, against torch.compile, Liger and three bare GEMMs."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import stretto
from bench.harness.checks import fused_kernels, require_same_step
from bench.harness.harness import Harness
from bench.harness.liger import note_if_absent
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.harness.workloads import SMALL_MODELS, Model

WORKLOADS = SMALL_MODELS


def in_pytorch(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def logprobs_in_pytorch(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logprobs = F.linear(x, weight).float().log_softmax(-1)
    return _objective(logprobs.gather(-1, target[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1))


def _logprobs(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return _objective(*stretto.token_logprobs(x, weight, target)[:2])


def _objective(logprob: Tensor, entropy: Tensor) -> Tensor:
    return (0.1 * entropy - logprob).mean()


def _keeping(target: Tensor, tokens: int) -> Tensor:
    """Keeps `tokens` labels at random positions, and marks all others as ignored."""
    return target.where(torch.randperm(len(target), device=target.device) < tokens, -100)


def _random_inputs(harness: Harness, shape: Model, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    return (
        harness.randn(tokens, shape.width).requires_grad_(),
        harness.weight(shape.vocabulary, shape.width).requires_grad_(),
        torch.randint(shape.vocabulary, (tokens,), device=harness.device),
    )


def _stepper(
    loss_of: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (loss := loss_of(x, weight, target), *torch.autograd.grad(loss, (x, weight)))


@torch.no_grad()
def _floor(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def _checked_variants(
    harness: Harness, compiled: Callable[..., Tensor], x: Tensor, weight: Tensor, target: Tensor
) -> dict[str, Callable[[], tuple[Tensor, ...]]]:
    """Steps with half of the labels ignored, and a step of `token_logprobs`, each checked against PyTorch.

    Half of the tokens fill a whole number of chunks. One more token starts another chunk, which is the worst
    case.
    """
    harness.compile_ahead(fused_kernels(_logprobs, x, weight, target))
    half = len(target) // 2
    variants: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor], Tensor]] = {
        "half ignored": (stretto.linear_cross_entropy, compiled, _keeping(target, half)),
        "one fewer ignored": (stretto.linear_cross_entropy, compiled, _keeping(target, half + 1)),
        "token_logprobs": (_logprobs, harness.compile(logprobs_in_pytorch), target),
    }
    steps = {}
    for name, (ours, reference, labels) in variants.items():
        steps[name] = _stepper(ours, x, weight, labels)
        require_same_step(name, steps[name](), _stepper(reference, x, weight, labels)(), 0.02)
    return steps


def measure(harness: Harness, shape: Model) -> list[Row]:
    inputs = _random_inputs(harness, shape, shape.tokens)
    harness.compile_ahead(fused_kernels(stretto.linear_cross_entropy, *inputs))
    losses = {"compiled": harness.compile(in_pytorch)}
    if liger := harness.liger():
        liger_loss = liger.LigerFusedLinearCrossEntropyLoss()
        losses["liger"] = lambda x, weight, target: liger_loss(weight, x, target)
    losses["stretto"] = stretto.linear_cross_entropy
    steps = {name: _stepper(loss_of, *inputs) for name, loss_of in losses.items()}

    reference = steps["compiled"]()
    require_same_step("stretto", steps["stretto"](), reference, 0.02)
    if liger:
        # Liger accumulates the weight's gradient in bf16, so it gets a wider tolerance.
        require_same_step("liger", steps["liger"](), reference, 0.1)

    variants = _checked_variants(harness, losses["compiled"], *inputs)
    times = benchmark(harness, {**steps, **variants, "floor": lambda: _floor(*inputs[:2])}, "compiled")
    longer = _stepper(stretto.linear_cross_entropy, *_random_inputs(harness, shape, 10 * shape.tokens))
    return [
        {
            **times.columns(),
            **note_if_absent(steps),
            "speed-up over compiled": times.speed("stretto", over="compiled"),
            "time over floor": times.speed("floor", over="stretto"),
            "half ignored over full": times.speed("stretto", over="half ignored"),
            "one fewer ignored over full": times.speed("stretto", over="one fewer ignored"),
            "noise": times.noise,
            **{f"{name} GiB": harness.peak_gib(step) for name, step in steps.items()},
            "stretto GiB at 10x tokens": harness.peak_gib(longer),
        }
    ]
