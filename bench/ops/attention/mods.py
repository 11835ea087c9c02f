"""Attention with `score_mod` and `mask_mod`, forward and backward, against compiled FlexAttention."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

import stretto
from bench.harness.checks import require_close
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from examples.attention_variants import VARIANTS, Variant
from stretto.flex_attention import create_block_mask, flex_attention


@dataclasses.dataclass(frozen=True)
class Workload:
    variant: Callable[[int, int, str], Variant]
    batch: int = 2
    length: int = 8192
    heads: int = 16
    head_size: int = 128


WORKLOADS = {each.__name__.replace("_", "-"): Workload(each) for each in VARIANTS}


def inputs_of(harness: Harness, shape: Workload) -> list[Tensor]:
    """Query, key, value and the output's gradient, with their heads inside their rows."""
    sizes = shape.batch, shape.length, shape.heads, shape.head_size
    return [harness.randn(*sizes).transpose(1, 2).requires_grad_() for _ in range(4)]


def compile_tuned(harness: Harness, attend: Callable[..., Any], inputs: list[Tensor]) -> None:
    passes = stretto.kernels(attend, *inputs)
    if reasons := [each.obstacle for each in passes.forward + passes.backward if each.obstacle]:
        raise AssertionError(f"attention would take the general path: {reasons[0]}")
    harness.compile_ahead(passes.forward + passes.backward)


def measure(harness: Harness, shape: Workload) -> list[Row]:
    """Both get a block mask that is built once, outside the timing."""
    *inputs, upstream = inputs_of(harness, shape)
    variant = shape.variant(shape.heads, shape.length, harness.device)
    mask = create_block_mask(variant.mask_mod, None, None, shape.length, shape.length, harness.device)
    ours, peer = (
        functools.partial(each, score_mod=variant.score_mod, block_mask=mask)
        for each in (flex_attention, harness.compile(torch_flex.flex_attention))
    )
    if variant.parameters:
        # With its default of three stages, Flex's backward pass then needs more shared memory than there is.
        peer = functools.partial(peer, kernel_options={"bwd_num_stages": 2})
    compile_tuned(harness, ours, inputs)

    def step(attend: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return (out := attend(*inputs), *torch.autograd.grad(out, [*inputs, *variant.parameters], upstream))

    require_close("stretto", step(ours), step(peer), 0.02)
    candidates = {
        "Flex forward": lambda: peer(*inputs),
        "stretto forward": lambda: ours(*inputs),
        "Flex": lambda: step(peer),
        "stretto": lambda: step(ours),
    }
    times = benchmark(harness, candidates, "Flex")
    return [
        {
            **times.columns(),
            "forward speed over Flex": times.speed("stretto forward", over="Flex forward"),
            "speed over Flex": times.speed("stretto", over="Flex"),
            "noise": times.noise,
        }
    ]
