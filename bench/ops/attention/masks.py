"""What a `mask_mod` costs: beside the built-in causal mask, and to build beside one forward pass with it."""

import functools

import torch

import stretto
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.ops.attention.mods import Workload, compile_tuned, inputs_of
from examples.attention_variants import Variant, causal, documents_with_window, neighbourhood
from stretto.flex_attention import create_block_mask


def causal_alone(heads: int, length: int, device: str) -> Variant:
    return Variant(causal)


WORKLOADS = {
    "causal-8k": Workload(causal_alone),
    "causal-16k": Workload(causal_alone, 1, 16384, 32),
    "documents-with-window-16k": Workload(documents_with_window, 1, 16384, 32),
    "neighbourhood-16k": Workload(neighbourhood, 1, 16384, 32),
}


def measure(harness: Harness, shape: Workload) -> list[Row]:
    *inputs, upstream = inputs_of(harness, shape)
    mask_mod = shape.variant(shape.heads, shape.length, harness.device).mask_mod
    build = functools.partial(
        create_block_mask, mask_mod, None, None, shape.length, shape.length, harness.device
    )
    calls = {
        "block_mask": functools.partial(stretto.attention, block_mask=build()),
        "mask_mod": functools.partial(stretto.attention, mask_mod=mask_mod),
    }
    if mask_mod is causal:
        calls["is_causal"] = functools.partial(stretto.attention, is_causal=True)
    for each in calls.values():
        compile_tuned(harness, each, inputs)

    def step(name: str) -> object:
        return torch.autograd.grad(calls[name](*inputs), inputs, upstream)

    candidates = {name: functools.partial(step, name) for name in calls}
    times = benchmark(
        harness, {"build": build, "forward": lambda: calls["block_mask"](*inputs), **candidates}, "block_mask"
    )
    row = {**times.columns(), "build over forward": times.speed("forward", over="build")}
    if mask_mod is causal:
        row["mask_mod's time over is_causal"] = times.speed("is_causal", over="mask_mod")
    return [{**row, "noise": times.noise}]
