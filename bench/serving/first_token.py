"""How long it takes from loaded weights to the first token, without and with a disk cache."""

import functools

import stretto
from bench.harness.cold_start import cold_then_warm, timed
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.workloads import Model
from bench.models.random_models import build
from bench.serving.models import SERVED, random_prompts, require_exact

WORKLOADS = {"llama-1b": SERVED["llama-1b"]}


def _seconds(harness: Harness, shape: Model) -> float:
    model, (prompt,) = build(harness, shape), random_prompts(shape, 1, 100)
    seconds, (result,) = timed(harness.device, lambda: stretto.Engine(model).generate(prompt, 1))
    require_exact(model, prompt, result)
    return seconds


def measure(harness: Harness, shape: Model) -> list[Row]:
    cold, warm = cold_then_warm(functools.partial(_seconds, harness, shape))
    return [{"empty cache s": cold, "from disk s": warm}]
