"""A step under a memory budget of half of what torch.compile takes."""

import stretto
from bench.harness.checks import require_fused_model, require_same_step
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.harness.workloads import SMALL_MODELS, Model
from bench.models import compiled
from bench.models.random_models import MODEL_TOLERANCE, build, own_loss, random_ids, stepper
from stretto._cli.steps import sharing_parameters

WORKLOADS = SMALL_MODELS


def measure(harness: Harness, shape: Model) -> list[Row]:
    model, ids = build(harness, shape), random_ids(harness, shape)
    stock = compiled.VARIANTS[compiled.STRONGEST](harness, sharing_parameters(model))
    steps = {"compiled": stepper(harness, model, stock, ids)}
    steps["compiled"]()
    half = harness.peak_gib(steps["compiled"]) / 2
    patched = stretto.patch(sharing_parameters(model), memory_budget=harness.allocated() + int(half * 2**30))
    steps["stretto"] = stepper(harness, model, own_loss(patched), ids)
    require_same_step("stretto", steps["stretto"](), steps["compiled"](), MODEL_TOLERANCE)
    require_fused_model(patched)
    times = benchmark(harness, steps, "compiled")
    return [
        {
            **times.columns(),
            "speed-up over compiled": times.speed("stretto", over="compiled"),
            "noise": times.noise,
            "budget GiB": half,
            "stretto GiB": harness.peak_gib(steps["stretto"]),
        }
    ]
