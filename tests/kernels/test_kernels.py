"""Every built-in kernel compiles for sm_90a, and calls split into the right kernels, with no GPU."""

import dataclasses
import re

import pytest
import torch

import stretto
from bench.harness.harness import Harness
from bench.harness.workloads import MODELS
from bench.ops.layer.layer import RandomLayer
from stretto import _native
from stretto._core.kernel_listing import Kernels
from tests.support import machine_code
from tests.support.accuracy import TILES, tuning
from tests.support.epilogue_cases import CASES
from tests.support.planned_kernels import (
    BF16,
    assert_clean_mainloops,
    compiled,
    gemm_names,
    kernels_of,
    llama_1b_layer,
    meta,
)
from tests.support.slow import slow, slow_but


@pytest.mark.parametrize("variant", ["bf16", "fp16 with biases", "autocast"])
def test_the_layer(variant, monkeypatch):
    dtype = {"bf16": BF16, "fp16 with biases": torch.float16, "autocast": torch.float32}[variant]
    if variant == "autocast":
        # torch.autocast("cuda") turns itself off where there is no GPU.
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: True)
        monkeypatch.setattr(torch, "get_autocast_dtype", lambda kind: BF16)
    kernels = compiled(stretto.kernels(llama_1b_layer, dtype, "biases" in variant))
    # In fp16 the norm cannot be delayed. With biases, the first norm's backward pass is a separate kernel.
    out, last = (
        ("bias_residual", "sum_of_products")
        if "biases" in variant
        else ("out_residual_norm", "norm_backward")
    )
    forward = ["qkv_rope", out, "gate_up_swiglu", "bias_residual"]
    assert gemm_names(kernels) == [*forward, "swiglu_backward", "norm_backward", last]
    assert_clean_mainloops(kernels)
    if variant == "bf16":
        assert max(kernel.spill_bytes for kernel in kernels) <= 64


@pytest.mark.parametrize("model", slow_but(["llama-1b", "qwen3-0.6b"], MODELS))
def test_the_default_tiles_of_the_benchmark_models(model):
    shape = MODELS[model]
    layer = RandomLayer(Harness("meta"), shape).kernels(_native.Tuning())
    inputs = (
        meta(4096, shape.width),
        meta(shape.vocabulary, shape.width),
        meta(4096, dtype=torch.long, grad=False),
    )
    loss = stretto.kernels(stretto.linear_cross_entropy, *inputs)
    assert_clean_mainloops(compiled(Kernels(layer + loss.forward, loss.backward)))


def test_a_spill_in_the_mainloop_would_be_seen():
    kernel = kernels_of("swiglu").forward[0]
    spilling = """struct Spilling : HalfMultiply<Plan> {
      static __device__ void wait_for_previous() {
        volatile int local[64];
        local[threadIdx.x % 64] = local[threadIdx.x % 63];
        HalfMultiply::wait_for_previous();
      }
    };
    extern "C" """
    source = kernel.source.replace('extern "C" ', spilling).replace(
        "GemmKernel<Plan>", "GemmKernel<Plan, DenseTileScheduler<Plan>, TmaLoader<Plan>, Spilling>"
    )
    with pytest.raises(AssertionError, match="spills in its mainloop"):
        assert_clean_mainloops([dataclasses.replace(kernel, source=source)])


@pytest.mark.parametrize(
    ("dtype", "options", "again"),
    [
        (BF16, {}, []),
        (BF16, {"softcap": 30.0, "bias": meta(50257)}, []),
        (
            torch.float16,
            {"label_smoothing": 0.1, "z_loss": 1e-4, "reduction": "none"},
            ["loss_logit_gradients"],
        ),
    ],
)
def test_the_loss(dtype, options, again):
    inputs = (
        meta(4000, 2048, dtype=dtype),
        meta(50257, 2048, dtype=dtype),
        meta(4000, dtype=torch.long, grad=False),
    )
    kernels = compiled(stretto.kernels(stretto.linear_cross_entropy, *inputs, **options))
    # Of each pair, the second launch has a row count of zero here.
    assert gemm_names(kernels) == [*2 * ["loss_exponentials"], *again, "loss_dx", *2 * ["loss_dw"]]
    assert_clean_mainloops(kernels)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), pytest.param(torch.float16, {"softcap": 30.0, "bias": meta(50257)}, marks=pytest.mark.slow)],
)
def test_token_logprobs(dtype, options):
    inputs = (
        meta(4000, 2048, dtype=dtype),
        meta(50257, 2048, dtype=dtype),
        meta(4000, dtype=torch.long, grad=False),
    )
    found = stretto.kernels(stretto.token_logprobs, *inputs, **options)
    assert gemm_names(found.forward) == ["logprobs_blocks"]
    assert gemm_names(found.backward) == ["logprobs_logit_gradients", "loss_dx", *2 * ["loss_dw"]]
    assert all(kernel.kind != "library" for kernel in found.forward + found.backward)
    assert_clean_mainloops(compiled(found))


@pytest.mark.parametrize(
    ("beta", "dtype", "options"),
    [
        slow(0.0, BF16, {}),
        (1.0, BF16, {}),
        slow(0.5, BF16, {}),
        slow(1.0, torch.float16, {"softcap": 30.0, "teacher_softcap": 30.0, "bias": meta(50257)}),
    ],
)
def test_distillation(beta, dtype, options):
    inputs = [meta(rows, width, dtype=dtype) for width in (1024, 2048) for rows in (4096, 50257)]
    found = stretto.kernels(stretto.linear_distillation_loss, *inputs, beta=beta, **options)
    # One model's GEMM takes the whole chunk, and the other's a quarter at a time.
    logits = (5 if dtype == BF16 else 10) * ["distillation_logits"]
    assert gemm_names(found.forward + found.backward) == [*logits, "loss_dx", *2 * ["loss_dw"]]
    assert all(kernel.kind != "library" for kernel in found.forward + found.backward)
    assert_clean_mainloops(compiled(found))
    assert options or not any(each.spill_bytes for each in found.forward if "distillation" in each.name)


@pytest.mark.parametrize(
    ("function", "options", "gemms"),
    [
        (stretto.linear_cross_entropy, {"return_metrics": True, "class_weights": meta(50257, grad=False)}, 4),
        (stretto.token_logprobs, {"top_k": 20}, 1),
    ],
)
def test_what_comes_beside_a_loss_takes_no_further_gemm(function, options, gemms):
    inputs = meta(2000, 2048, grad=False), meta(50257, 2048), meta(2000, dtype=torch.long, grad=False)
    found, plain = (stretto.kernels(function, *inputs, **each).forward for each in (options, {}))
    assert gemm_names(found) == gemm_names(plain)
    assert len(gemm_names(found)) == gemms
    assert_clean_mainloops(compiled(Kernels(found, [])))


@pytest.mark.parametrize("tile", TILES)
def test_every_tile(tile):
    with tuning(**TILES[tile]):
        gemm = compiled(kernels_of("residual_norm"))[0]
    assert f"128x{tile.removesuffix('-alone').replace('-', ' ', 1)}" in gemm.configuration


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("swiglu", ["gemm"]),
        ("qk_norm_rope", ["gemm"]),
        ("residual_norm", ["gemm", "map"]),
        ("normalised", ["gemm", "map"]),
        ("softmax", ["gemm", "map"]),
        ("layer_norm", ["gemm", "map"]),
        ("cross_entropy", ["gemm", "map"]),
    ],
)
def test_fewest_kernels(name, kinds):
    assert [kernel.kind for kernel in kernels_of(name).forward] == kinds


@pytest.mark.parametrize(
    "name", ["powers", "logs", "waves", "masks", "batch_norm", "head_extremes", "qk_norm_rope", "activations"]
)
def test_the_vocabulary_compiles(name):
    found = kernels_of(name)
    assert all(kernel.registers > 0 for kernel in found.forward + found.backward if kernel.kind != "library")


def test_every_kind_of_kernel_waits_for_the_one_before():
    inputs = (meta(4000, 2048), meta(50257, 2048), meta(4000, dtype=torch.long, grad=False))
    for kernel in compiled(stretto.kernels(stretto.linear_cross_entropy, *inputs)):
        if kernel.kind != "library":
            first = re.search(r"\b(ACQBULK|LDG|STG|UTMALDG|UTMASTG)\b", machine_code.listing(kernel))
            assert first[1] == "ACQBULK", f"{kernel.name} touches memory before griddepcontrol.wait"


@pytest.mark.parametrize("width", [8, 128])
def test_many_reductions_fit_in_shared_memory(width):
    def moments(z):
        return z.sum(0), *[(z + shift).square().sum(-1) for shift in range(60)]

    with stretto.general_path():
        found = stretto.kernels(
            stretto.linear, meta(64, 64, grad=False), meta(width, 64, grad=False), moments, architecture=80
        )
    assert all(kernel.registers > 0 for kernel in found.forward if kernel.kind == "map")


def test_the_helpers_of_a_derived_backward():
    found = stretto.kernels(
        stretto.linear,
        meta(2, 32, 64),
        (meta(128, 64), meta(128, 64)),
        lambda a, b, t: a * b * t,
        meta(32, 128),
    )
    assert {"stretto_map_sum_of_repeats", "stretto_gemm_sum_of_products"} <= {
        kernel.name for kernel in compiled(found)
    }


def test_mlp_backward_is_the_epilogue_of_a_gemm():
    found = stretto.kernels(
        stretto.mlp, meta(64, 64), (meta(256, 64), meta(256, 64)), CASES["swiglu"], meta(64, 256)
    )
    assert found.backward[0].name == "stretto_gemm_epilogue_backward"
    assert "map" not in [kernel.kind for kernel in found.forward + found.backward]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"architecture": 80}, "sm_80, not Hopper"),
        ({"architecture": 75}, "sm_75"),
        ({"dtype": torch.float32}, "float32"),
        ({"n": 101}, "16-byte"),
    ],
)
def test_the_general_path_compiles_and_says_why(options, reason):
    found = kernels_of("residual_norm", **options)
    assert [kernel.kind for kernel in found.forward] == ["library", "map"]
    assert reason in str(found)
    assert "registers, 0 bytes spilled" in str(found)


def test_the_general_path_can_be_forced():
    with stretto.general_path():
        assert "forced" in kernels_of("swiglu").forward[1].obstacle
    assert kernels_of("swiglu").forward[0].kind == "gemm"


@pytest.mark.parametrize(
    "shape", [(2, 2048, 7168), pytest.param((3, 7168, 2048), marks=pytest.mark.slow)], ids=["wide", "tall"]
)
def test_polar(shape):
    kernels = compiled(stretto.kernels(stretto.polar, meta(*shape, grad=False), method="gram"))
    assert sum("mirrored" in kernel.configuration for kernel in kernels) == 16
    assert_clean_mainloops({kernel.source: kernel for kernel in kernels}.values())


@pytest.mark.parametrize(
    ("method", "shape"),
    [("rational", (2, 512, 1024)), pytest.param("zolotarev", (3, 7168, 2048), marks=pytest.mark.slow)],
)
def test_rational_polar(method, shape):
    kernels = compiled(stretto.kernels(stretto.polar, meta(*shape, grad=False), method=method))
    assert all("precise" in each.configuration for each in kernels if "gemm_inverse" in each.name)
    (cholesky,) = {each for each in kernels if each.name == "stretto_cholesky"}
    assert not machine_code.spills(machine_code.listing(cholesky).splitlines())
    assert_clean_mainloops({kernel.source: kernel for kernel in kernels}.values())
