"""A whole step against torch.compile, for current architectures that are cut down to a few layers."""

import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch

import stretto
from bench.harness.checks import require_close
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.models import compiled
from bench.models.random_models import MODEL_TOLERANCE, Loss, Step, own_loss, stepper
from stretto._cli.steps import sharing_parameters
from stretto._patching.recurrences import reached_from


class Workload(NamedTuple):
    model_type: str
    changes: dict[str, Any]  # To its default configuration.
    batch: int = 4
    sequence: int = 2048
    # `sdpa` has no sinks. For such a model each candidate gets the fastest attention that it has.
    has_sinks: bool = False
    # Gated DeltaNet is either the model's own in both candidates, or fla-core's against Stretto's.
    recurrence: Literal["stock", "fastest"] | None = None


# Those with 8 rows have so many weights that with 4, their gradients would be most of the memory.
WORKLOADS = {
    "qwen3.5": Workload("qwen3_5_text", {"num_hidden_layers": 4}, batch=8, recurrence="stock"),
    "qwen3.5-fla": Workload("qwen3_5_text", {"num_hidden_layers": 4}, recurrence="fastest"),
    "gemma4": Workload("gemma4_text", {"num_hidden_layers": 6}),
    "gpt-oss": Workload(
        "gpt_oss", {"num_hidden_layers": 4, "num_local_experts": 32}, batch=8, has_sinks=True
    ),
    "deepseek-v3": Workload(
        "deepseek_v3", {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}, batch=8
    ),
    "phi3": Workload("phi3", {"num_hidden_layers": 8}),
}
_RECURRENCE = "torch_chunk_gated_delta_rule"
_FLA = "fla.ops.gated_delta_rule"


def _stock_recurrence(source: Any) -> Callable[..., Any]:
    """The model's own code, without the decorator that lets a package or Stretto replace it."""
    functions = reached_from([getattr(source, _RECURRENCE)])
    return next(each for each in functions if each.__globals__ is vars(source))


def _flas_recurrence(harness: Harness) -> Callable[..., Any]:
    kernel = harness.recurrences(_FLA).chunk_gated_delta_rule
    names = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
    return lambda *args, **kwargs: kernel(*args, **{name: kwargs[name] for name in names})


def _with_recurrence(source: Any, recurrence: Callable[..., Any], loss_of: Loss) -> Loss:
    """The function is a global of the model's file, so it is in place only during one forward pass."""

    def loss(ids: torch.Tensor) -> torch.Tensor:
        with mock.patch.object(source, _RECURRENCE, recurrence):
            return loss_of(ids)

    return loss


def _choose_recurrences(harness: Harness, workload: Workload, model: Any, losses: dict[str, Loss]) -> None:
    source = sys.modules[type(model).__module__]
    stock = _stock_recurrence(source)
    theirs = _flas_recurrence(harness) if workload.recurrence == "fastest" else stock
    # torch.compile would unroll the stock function, and does not trace fla's.
    opaque = torch.compiler.disable(lambda *args, **kwargs: theirs(*args, **kwargs))
    losses["compiled"] = _with_recurrence(source, opaque, losses["compiled"])
    if workload.recurrence == "stock":
        losses["stretto"] = _with_recurrence(source, stock, losses["stretto"])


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
    if workload.recurrence is not None:
        _choose_recurrences(harness, workload, model, losses)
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
    if workload.recurrence == "fastest" and harness.recurrences(_FLA) is None:
        return [{"compiled ms": "fla-core is not installed"}]
    steps = _steps(harness, workload, _build(harness, workload))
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
