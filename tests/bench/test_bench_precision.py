"""What the low-precision benchmarks claim to measure. test_bench.py runs each of their sections."""

import types

import pytest
import torch
from torch import nn

import stretto
from bench import perplexity
from bench.harness import checks
from bench.models import fp8_convergence, fp8_step
from bench.models.random_models import build
from bench.ops.moe import fp8_moe
from tests.support.bench_cases import LLAMA, TINY, CpuHarness
from tests.support.models import llama, tokens


def test_the_step_is_rounded_and_torchao_gets_the_layers_but_not_the_head():
    converted = []

    def convert(module):
        converted.extend(each.out_features for each in module.modules() if isinstance(each, nn.Linear))

    float8 = types.SimpleNamespace(convert_to_float8_training=convert)
    (row,) = fp8_step.measure(CpuHarness(fake_torchao=float8), LLAMA)
    assert len(converted) == 7 * (1 + LLAMA.layers) and LLAMA.vocabulary not in converted
    assert row["speed-up over torchao"] == row["torchao ms"] / row["fp8 ms"]
    assert row["fp8 gradient difference"] > 3 * row["bf16 gradient difference"]
    assert fp8_step.measure(CpuHarness(), LLAMA)[0]["torchao ms"] == "not installed"


def test_a_model_in_another_precision_is_refused():
    with pytest.raises(AssertionError, match="not every layer is in fp8"):
        checks.require_fused_model(stretto.patch(llama(), precision="mxfp8"), "fp8")


@pytest.mark.parametrize("shape", fp8_step.WORKLOADS.values(), ids=list(fp8_step.WORKLOADS))
def test_the_models_take_the_fp8_kernels_on_a_gpu(shape):
    checks.require_fused_model(stretto.patch(build(CpuHarness("meta"), shape), precision="fp8"), "fp8")


def test_the_experts_are_rounded_and_the_general_path_is_refused():
    assert fp8_moe.measure(CpuHarness(), TINY["fp8-moe"])[0]["largest difference"] > 0.03
    with stretto.general_path(), pytest.raises(AssertionError, match="cuBLAS would run in place"):
        fp8_moe.measure(CpuHarness(), TINY["fp8-moe"])


def test_each_precision_trains_from_the_same_weights(operations):
    plain, fp8, mxfp8, other_seed = fp8_convergence.measure(CpuHarness(), TINY["fp8-convergence"])
    assert {f"after_attention_backward{suffix}" for suffix in ("", ":fp8", ":mxfp8")} <= set(operations)
    assert plain["over bf16"] == 1
    assert all(0 < abs(row["over bf16"] - 1) < abs(other_seed["over bf16"] - 1) for row in (fp8, mxfp8))


def test_perplexity_is_the_models_own_and_each_format_changes_it():
    model, passages = llama("cpu", torch.bfloat16, num_hidden_layers=1).eval(), tokens(shape=(2, 9))
    rows = perplexity.measure(model, passages, tokens())
    likelihoods = model(passages).logits[:, :-1].double().softmax(-1).gather(-1, passages[:, 1:, None])
    assert rows[0]["perplexity"] == pytest.approx(likelihoods.log().mean().neg().exp().item(), rel=1e-3)
    assert len(rows) == 8 and all(0 < abs(row["over bf16"] - 1) < 0.3 for row in rows[1:])
    bits = {row["weights"]: 16 * row["layers' MiB"] / rows[0]["layers' MiB"] for row in rows[:-1]}
    assert bits == pytest.approx({"bf16": 16, "fp8": 8, "mxfp8": 8.25, "nvfp4": 4.5}, abs=0.05)


def test_passages_are_spread_through_the_text():
    assert perplexity.spread_passages(torch.arange(13), 3, 2).tolist() == [[0, 1], [4, 5], [8, 9]]
    with pytest.raises(ValueError, match="at most the text's 13 tokens"):
        perplexity.spread_passages(torch.arange(13), 3, 5)
