"""Which way of compiling a model gives the fastest step. It compiles for minutes."""

from bench.checks import require_same_step
from bench.compiled import STRONGEST, VARIANTS
from bench.models import MODEL_TOLERANCE, build, random_ids, stepper, twin
from bench.race import race
from bench.results import Row
from bench.rig import Rig
from bench.workloads import MODELS, Model

WORKLOADS = MODELS


def measure(rig: Rig, shape: Model) -> list[Row]:
    model, ids = build(rig, shape), random_ids(rig, shape)
    steps = {name: stepper(rig, model, variant(rig, twin(model)), ids) for name, variant in VARIANTS.items()}
    reference = steps[STRONGEST]()
    for name, step in steps.items():
        if name != STRONGEST:
            require_same_step(name, step(), reference, MODEL_TOLERANCE)
    times = race(rig, steps, STRONGEST)
    return [
        {
            "compiled as": name,
            "ms": times.ms[name],
            f"speed over {STRONGEST}": times.speed(name, over=STRONGEST),
            "noise": times.noise,
            "GiB": rig.peak_gib(step),
        }
        for name, step in steps.items()
    ]
