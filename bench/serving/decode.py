"""One step of the engine, host and sampling included, against the time to read its weights and its cache."""

import functools
from typing import Any, NamedTuple

import stretto
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.harness.workloads import Model
from bench.models.random_models import build
from bench.serving.models import SERVED, random_prompts, require_exact
from stretto._cli.steps import sharing_parameters


class Workload(NamedTuple):
    model: Model
    batch: int
    cached: int = 1024  # These fill whole pages, so after the first call they all come from the prefix cache.
    steps: int = 48
    read_bytes: int = 1 << 30  # The bandwidth is that of a sum over so many.


WORKLOADS = {
    f"{name}-batch-{batch}": Workload(SERVED[name], batch)
    for name in ("llama-1b", "llama-8b")
    for batch in (1, 8, 64)
}


def _bytes_per_token(shape: Model) -> int:
    return 2 * 2 * shape.layers * shape.kv_width


def _floor_bytes(model: Any, workload: Workload) -> float:
    """Of the embedding, a step reads only its tokens' rows, unless the head shares it."""
    weights: int = sum(
        each.nbytes
        for each in {*model.parameters()} - {model.get_input_embeddings().weight} | {model.lm_head.weight}
    )
    return weights + workload.batch * (workload.cached + workload.steps / 2) * _bytes_per_token(
        workload.model
    )


def measure(harness: Harness, workload: Workload) -> list[Row]:
    shape, batch, cached, steps, read_bytes = workload
    model, prompts = build(harness, shape), random_prompts(shape, batch, cached + 1)
    cache_bytes = batch * (cached + steps + 64) * _bytes_per_token(shape)
    calls = {}
    for name, each in (("exact=False", sharing_parameters(model)), ("exact", model)):
        engine = stretto.Engine(each, cache_bytes=cache_bytes, exact=name == "exact", frozen=True)
        calls[name] = functools.partial(engine.generate, prompts, steps, seed=0)
        results = calls[name]()
    require_exact(model, prompts[-1], results[-1])
    times = benchmark(harness, {**calls, "read": harness.randn(read_bytes // 2).sum}, "exact")
    floor_ms = times.ms["read"] * _floor_bytes(model, workload) / read_bytes
    return [
        {
            "step ms": times.ms["exact"] / steps,
            "floor ms": floor_ms,
            "share of the floor's speed": floor_ms * steps / times.ms["exact"],
            "time over exact=False": times.speed("exact=False", over="exact"),
            "noise": times.noise,
        }
    ]
