"""Many requests at once, from their prompts to their last tokens, beside transformers' `generate_batch`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import stretto
from bench.harness.cold_start import timed
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.workloads import Model
from bench.models.random_models import build
from bench.serving.models import SERVED, random_prompts, require_exact
from stretto._cli.steps import sharing_parameters


class Workload(NamedTuple):
    model: Model
    requests: int = 256
    prompt_tokens: int = 1024
    new_tokens: int = 1024
    # Further arguments of ContinuousBatchingConfig, which by default takes most of the free memory.
    batching: tuple[tuple[str, int], ...] = ()


WORKLOADS = {name: Workload(SERVED[name]) for name in ("llama-1b", "qwen3-8b")}
_WARM_UP_TOKENS = 3


def _with_transformers(
    model: Any, prompts: list[list[int]], batching: dict[str, Any], new_tokens: int
) -> None:
    from transformers import ContinuousBatchingConfig, GenerationConfig

    settings: Any = GenerationConfig(
        max_new_tokens=new_tokens, do_sample=True, top_k=0, eos_token_id=-1, pad_token_id=0
    )
    results = model.generate_batch(
        prompts, settings, ContinuousBatchingConfig(**batching), progress_bar=False
    )
    if [len(each.generated_tokens) for each in results.values()] != [new_tokens] * len(prompts):
        raise AssertionError("generate_batch did not finish every request")


def measure(harness: Harness, workload: Workload) -> list[Row]:
    shape, requests, prompt_tokens, new_tokens, batching = workload
    stock, prompts = build(harness, shape).eval(), random_prompts(shape, requests, prompt_tokens)
    model = sharing_parameters(stock)
    # Each call starts with an empty cache, and captures its own graphs.
    calls: dict[str, Callable[[int], Any]] = {
        "stretto": functools.partial(stretto.Engine(model).generate, prompts, seed=0),
        "exact=False": functools.partial(
            stretto.Engine(sharing_parameters(stock), exact=False).generate, prompts, seed=0
        ),
        "generate_batch": functools.partial(_with_transformers, stock, prompts, dict(batching)),
    }
    seconds = {}
    for name, call in calls.items():
        harness.release_memory()
        call(_WARM_UP_TOKENS)
        seconds[f"{name} s"], results = timed(harness.device, functools.partial(call, new_tokens))
        if name == "stretto" and results:
            require_exact(model, prompts[-1], results[-1])
    return [{**seconds, "tokens a second": requests * new_tokens / seconds["stretto s"]}]
