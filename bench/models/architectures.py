"""A whole step against torch.compile, for current architectures that are cut down to a few layers."""

import contextlib
import sys
from typing import Any, NamedTuple
from unittest import mock

import torch

import stretto
from bench.harness.checks import require_close
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.models import compiled
from bench.models.random_models import MODEL_TOLERANCE, Step, own_loss, stepper
from stretto._cli.steps import sharing_parameters


class Workload(NamedTuple):
    model_type: str
    changes: dict[str, Any]  # To its default configuration.
    batch: int = 4
    sequence: int = 2048
    # `sdpa` has no sinks. For such a model each candidate gets the fastest attention that it has.
    has_sinks: bool = False


WORKLOADS = {
    "qwen3.5": Workload("qwen3_5_text", {"num_hidden_layers": 4}),
    "gemma4": Workload("gemma4_text", {"num_hidden_layers": 6}),
    "gpt-oss": Workload("gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 32}, has_sinks=True),
    "deepseek-v3": Workload(
        "deepseek_v3", {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
    ),
    "phi3": Workload("phi3", {"num_hidden_layers": 8}),
}
_RECURRENCE = "torch_chunk_gated_delta_rule"


def _with_stock_recurrence(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps torch.compile out of the recurrence, which is then the same for both candidates."""
    source = sys.modules[type(model).__module__]
    if not hasattr(source, _RECURRENCE):
        return contextlib.nullcontext()
    recurrence = getattr(source, _RECURRENCE)
    return mock.patch.object(
        source, _RECURRENCE, torch.compiler.disable(lambda *args, **kwargs: recurrence(*args, **kwargs))
    )


def _build(harness: Harness, workload: Workload) -> Any:
    """The default random weights give such sharp attention and routing that rounding to bf16 alone changes
    some stock models' gradients by more than their size. Smaller ones let the results be checked.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    options = {"use_cache": False, "initializer_range": 0.005, **workload.changes}
    with torch.device(harness.device):
        config = AutoConfig.for_model(workload.model_type, **options)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):
            parameter.detach().mul_(len(parameter) ** -0.5)
    return model


def _steps(harness: Harness, workload: Workload, model: Any) -> dict[str, Step]:
    stock, patched = sharing_parameters(model), sharing_parameters(model)
    if workload.has_sinks:
        stretto.register_attention()
        stock.set_attn_implementation("flex_attention")
        patched.set_attn_implementation("stretto")
    losses = {
        "compiled": compiled.VARIANTS[compiled.STRONGEST](harness, stock),
        "stretto": own_loss(stretto.patch(patched)),
    }
    ids = torch.randint(model.config.vocab_size, (workload.batch, workload.sequence), device=harness.device)
    return {name: stepper(harness, model, loss_of, ids) for name, loss_of in losses.items()}


def _gradient_difference(steps: dict[str, Step]) -> float:
    """Over all parameters together, since rounding alone sends some tokens to other experts."""
    (loss, *found), (right_loss, *right) = steps["stretto"](), steps["compiled"]()
    require_close("the loss", [loss], [right_loss], 1e-3)
    pairs = [(ours, theirs) for ours, theirs in zip(found, right, strict=True) if theirs is not None]
    norms = [torch.stack([(ours - theirs).norm().float(), theirs.norm().float()]) for ours, theirs in pairs]
    error, size = torch.stack(norms).norm(dim=0).tolist()
    if not error <= MODEL_TOLERANCE * size:
        raise AssertionError(f"the gradients differ from the compiled step's by {error / size:.3g}")
    return float(error / size)


def measure(harness: Harness, workload: Workload) -> list[Row]:
    model = _build(harness, workload)
    with _with_stock_recurrence(model):
        steps = _steps(harness, workload, model)
        difference = _gradient_difference(steps)
        times = benchmark(harness, steps, "compiled")
        peaks = {name: harness.peak_gib(step) for name, step in steps.items()}
    return [
        {
            **times.columns(),
            "speed-up over compiled": times.speed("stretto", over="compiled"),
            "noise": times.noise,
            **{f"{name} GiB": peak for name, peak in peaks.items()},
            "memory over compiled": peaks["stretto"] / peaks["compiled"],
            "gradient difference": difference,
        }
    ]
