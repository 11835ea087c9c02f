"""A patched model's step on full, packed and padded batches, against compiled stock transformers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import stretto
from bench.harness.checks import require_fused_model, require_same_step
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.harness.workloads import MODELS, Model
from bench.models import compiled
from bench.models.random_models import MODEL_TOLERANCE, Step, build, random_ids, stepper
from stretto._cli.steps import sharing_parameters


class Workload(NamedTuple):
    """The three batches have the same number of token slots."""

    model: Model
    # The lengths of the documents in each packed row.
    documents: tuple[tuple[int, ...], ...] = (
        (3571, 212, 1409, 877, 96, 1404, 623),
        (2650, 530, 1183, 41, 2695, 333, 760),
    )
    # The tokens of each row that is padded on the right.
    padded_lengths: tuple[int, ...] = (2048, 1500, 1200, 1024, 900, 700, 520, 300)


WORKLOADS = {name: Workload(model) for name, model in MODELS.items()}


def _batches(harness: Harness, workload: Workload) -> dict[str, dict[str, Tensor]]:
    ids = random_ids(harness, workload.model)
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in workload.documents])
    positions = positions.to(ids.device)
    packed = ids.view_as(positions)
    is_token = (torch.arange(ids.shape[1]) < torch.tensor(workload.padded_lengths)[:, None]).to(ids.device)
    return {
        "full": {"input_ids": ids, "labels": ids},
        "packed": {
            "input_ids": packed,
            "position_ids": positions,
            "labels": packed.where(positions > 0, -100),
        },
        "padded": {"input_ids": ids, "attention_mask": is_token, "labels": ids.where(is_token, -100)},
    }


def _stock(harness: Harness, model: Any, implementation: str) -> Callable[..., Tensor]:
    twin = sharing_parameters(model)
    twin.set_attn_implementation(implementation)
    return compiled.per_layer(harness, twin)


def _step(harness: Harness, model: Any, loss: Callable[..., Tensor], batch: dict[str, Tensor]) -> Step:
    return stepper(harness, model, lambda _: loss(**batch), batch["input_ids"])


def measure(harness: Harness, workload: Workload) -> list[Row]:
    model, batches = build(harness, workload.model), _batches(harness, workload)
    patched = stretto.patch(sharing_parameters(model))
    # FlexAttention has no backward pass on the CPU, where the tests run this.
    baselines = ("sdpa", "flex_attention") if harness.device == "cuda" else ("sdpa",)
    losses = {name: _stock(harness, model, name) for name in baselines}
    losses["stretto"] = lambda **batch: patched(**batch).loss
    steps = {
        f"{kind} {name}": _step(harness, model, losses[name], batches[kind])
        for kind, name in itertools.product(batches, losses)
    }
    for kind, name in itertools.product(batches, baselines):
        require_same_step(kind, steps[f"{kind} stretto"](), steps[f"{kind} {name}"](), MODEL_TOLERANCE)
    require_fused_model(patched)
    times = benchmark(harness, steps, "full stretto")
    return [
        {
            "batch": kind,
            **{f"{name} ms": times.ms[f"{kind} {name}"] for name in losses},
            "speed-up over best stock": min(
                times.speed(f"{kind} stretto", over=f"{kind} {name}") for name in baselines
            ),
            "time over full": times.speed("full stretto", over=f"{kind} stretto"),
            "noise": times.noise,
        }
        for kind in batches
    ]
