"""The GPT of examples/nanogpt.py under torch.compile, with Stretto's back end and with Inductor alone."""

import torch
from torch import Tensor

from bench.harness.checks import require_same_step
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.models.random_models import MODEL_TOLERANCE, Loss, stepper
from examples import nanogpt

# On a slow host, the first is bound by the time that it takes to launch its kernels.
WORKLOADS = {"gpt2": nanogpt.GPT2, "gpt2-batch-32": nanogpt.GPT2._replace(batch=32)}


def measure(harness: Harness, config: nanogpt.Config) -> list[Row]:
    model = nanogpt.GPT(config).to(harness.device)
    ids, targets = torch.randint(config.vocabulary, (2, config.batch, config.length), device=harness.device)

    def loss_with(backend: str) -> Loss:
        compiled = harness.compile(model, backend=backend)

        def loss(ids: Tensor) -> Tensor:
            with torch.autocast(harness.device, torch.bfloat16):
                found: Tensor = compiled(ids, targets)
            return found

        return loss

    steps = {name: stepper(harness, model, loss_with(name), ids) for name in ("inductor", "stretto")}
    difference = require_same_step("stretto", steps["stretto"](), steps["inductor"](), MODEL_TOLERANCE)
    times = benchmark(harness, steps, "inductor")
    return [
        {
            **times.columns(),
            "speed-up over Inductor": times.speed("stretto", over="inductor"),
            "noise": times.noise,
            **{f"{name} GiB": harness.peak_gib(step) for name, step in steps.items()},
            "largest gradient difference": difference,
        }
    ]
