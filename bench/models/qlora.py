"""A LoRA step on quantized weights, against Stretto's LoRA step on the same values in bf16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import stretto
from bench.harness.checks import require_fused_model, require_same_step
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.harness.workloads import MODELS, Model
from bench.models.random_models import Step, build, random_ids, stepper
from stretto._cli.steps import sharing_parameters


class Workload(NamedTuple):
    model: Model
    format: str


WORKLOADS = {
    f"llama-8b-8-layers-{each}": Workload(MODELS["llama-8b-8-layers"], each)
    for each in ("nvfp4", "fp8", "nf4")
}
_RANK = 16
# Both steps run the same GEMMs on the same values.
_TOLERANCE = 0.01

# Quantizes a model in place, and returns what dequantizes one of its projections.
Quantize = Callable[[Any], Callable[[Any], Tensor]]


def _projections(model: Any) -> dict[str, Any]:
    return {name: each for name, each in model.model.layers.named_modules() if isinstance(each, nn.Linear)}


def _with_stretto(format: str) -> Quantize:
    def quantize(model: Any) -> Callable[[Any], Tensor]:
        stretto.quantize_model(model, format)
        return lambda module: module.weight.value.dequantize()

    return quantize


def _with_bitsandbytes(bnb: Any) -> Quantize:
    """NF4 with double quantization, as `from_pretrained` would leave it."""

    def quantize(model: Any) -> Callable[[Any], Tensor]:
        for name, stock in _projections(model).items():
            module = bnb.nn.LinearNF4(
                stock.in_features, stock.out_features, False, torch.bfloat16, device="meta"
            )
            module.weight = bnb.nn.Params4bit(stock.weight.data, quant_type="nf4", module=module)
            model.model.layers.set_submodule(name, module.to(stock.weight.device))
        model.is_loaded_in_4bit = True
        return lambda module: bnb.functional.dequantize_4bit(module.weight.data, module.weight.quant_state)

    return quantize


def _lora_step(harness: Harness, model: Any, ids: Tensor) -> Step:
    """Each call gives the same adapters, in fp32. The step runs under autocast."""
    import peft

    peft.get_peft_model(model, peft.LoraConfig(r=_RANK, target_modules="all-linear"))
    generator = torch.Generator(harness.device).manual_seed(0)
    for each in model.parameters():
        if each.requires_grad:
            nn.init.normal_(each, std=0.02, generator=generator)
    stretto.patch(model).train()

    def loss(ids: Tensor) -> Tensor:
        with torch.autocast(harness.device, torch.bfloat16):
            found: Tensor = model(ids, labels=ids).loss
        return found

    return stepper(harness, model, loss, ids)


def _weights_gib(model: Any) -> float:
    return sum(each.nbytes for each in model.state_dict().values()) / 2**30


def _row(harness: Harness, base: Any, ids: Tensor, quantize: Quantize) -> Row:
    models = {"bf16": sharing_parameters(base), "qlora": sharing_parameters(base)}
    dequantize = quantize(models["qlora"])
    for name, module in _projections(models["qlora"]).items():
        models["bf16"].model.layers.get_submodule(name).weight = nn.Parameter(dequantize(module))
    steps = {name: _lora_step(harness, model, ids) for name, model in models.items()}
    difference = require_same_step("qlora", steps["qlora"](), steps["bf16"](), _TOLERANCE)
    with torch.autocast(harness.device, torch.bfloat16):
        require_fused_model(models["qlora"])

    times = benchmark(harness, steps, "bf16")
    peaks = {name: harness.peak_gib(step) for name, step in steps.items()}
    weights = {name: _weights_gib(model) for name, model in models.items()}
    return {
        **times.columns(),
        "time over bf16": times.ms["qlora"] / times.ms["bf16"],
        "noise": times.noise,
        **{f"{name} GiB": peak for name, peak in peaks.items()},
        **{f"{name} weights GiB": size for name, size in weights.items()},
        "memory over bf16": (peaks["qlora"] + weights["qlora"]) / (peaks["bf16"] + weights["bf16"]),
        "largest gradient difference": difference,
    }


def measure(harness: Harness, workload: Workload) -> list[Row]:
    bnb = harness.bitsandbytes() if workload.format == "nf4" else None
    if workload.format == "nf4" and bnb is None:
        return [{"qlora ms": "bitsandbytes is not installed"}]
    quantize = _with_stretto(workload.format) if bnb is None else _with_bitsandbytes(bnb)
    return [_row(harness, build(harness, workload.model), random_ids(harness, workload.model), quantize)]
