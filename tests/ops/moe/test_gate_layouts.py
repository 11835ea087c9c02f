"""Experts whose gate and up are interleaved, and experts without a gate."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

import stretto
from tests.support.accuracy import DTYPES, compare, randn
from tests.support.moe_cases import assert_equal, ours, problem, reference, vectors_for, with_gradients
from tests.support.planned_kernels import assert_clean_mainloops, compiled, gemm_names, meta

BF16 = torch.bfloat16
LAYOUTS = {
    "interleaved": {"gate_layout": "interleaved", "activation": stretto.fn.clamped_swiglu},
    "none": {"gate_layout": "none", "activation": lambda up: F.relu(up).square()},
}
pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def arguments_for(layout, device, dtype=BF16, vectors=0, is_transposed=False, **sizes):
    x, ids, scores, *parameters = problem(device, dtype, **sizes)
    parameters += vectors_for(parameters[1])[:vectors]
    if layout == "none":
        parameters[:3:2] = [each[:, ::2].contiguous() for each in parameters[:3:2]]
    if is_transposed:
        parameters[:2] = [each.mT.contiguous().mT for each in parameters[:2]]
    return [x, ids, scores, *(each.detach().requires_grad_() for each in parameters)]


def both(layout, **options):
    return [functools.partial(function, **LAYOUTS[layout] | options) for function in (ours, reference)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("extras", [{}, {"vectors": 2, "is_transposed": True}], ids=["plain", "as GPT-OSS"])
def test_results_and_gradients(device, layout, dtype, extras):
    compare(*both(layout), arguments_for(layout, device, dtype, **extras), dtype)


@pytest.mark.parametrize("way", ["norm", "odd widths", "general", "no tokens", "frozen", "inference"])
def test_other_paths(device, layout, way):
    sizes = {"odd widths": {"width": 37, "inner": 21}, "no tokens": {"tokens": 0}}.get(way, {})
    arguments = arguments_for(layout, device, vectors=3 if way == "norm" else 2, **sizes)
    for position, each in enumerate(arguments):
        if way == "inference" or (way == "frozen" and position != 2):
            each.requires_grad_(False)
    with stretto.general_path() if way == "general" else contextlib.nullcontext():
        compare(*both(layout, norm_eps=1e-5 if way == "norm" else None), arguments, BF16)


def test_an_activation_with_a_parameter_and_a_reduction(device, layout):
    def with_slope(function):
        def call(slope, *arguments):
            def activation(*parts):
                return F.rms_norm(F.silu(parts[0] * slope) + parts[-1], slope.shape, eps=1e-5)

            return function(*arguments, gate_layout=layout, activation=activation)

        return call

    arguments = [randn(40, dtype=BF16, device=device), *arguments_for(layout, device)]
    compare(with_slope(ours), with_slope(reference), arguments, BF16)


@pytest.mark.parametrize("activation_bytes", [0, 4096, 2**20], ids=["no stack", "no room", "kept"])
def test_a_stack_gives_the_same_bits(device, layout, activation_bytes):
    arguments, (function, _) = arguments_for(layout, device, vectors=2), both(layout)
    sizes = {"tokens": 150, "hidden": 72, "intermediate": 40, "experts": 4, "top_k": 2}
    context = stretto.MoEContext(stretto.plan_moe(**sizes, activation_bytes=activation_bytes), device=device)
    dy = torch.randn_like(arguments[0])
    found = with_gradients(functools.partial(function, context=context), arguments, dy)
    assert_equal(found, with_gradients(function, arguments, dy))


def test_quantized_weights(device, layout):
    *routed, w13, w2 = arguments_for(layout, device, tokens=9, width=128, inner=64)
    weights = [stretto.quantize(each.detach(), "nvfp4") for each in (w13, w2)]
    function, plain = both(layout)
    compare(
        lambda *routed: function(*routed, *weights),
        lambda x, *routes: plain(
            x, *routes, *(each.dequantize(torch.float32).to(x.dtype) for each in weights)
        ),
        [each.detach() for each in routed],
        BF16,
    )


def test_the_gemms_are_those_of_concatenated_experts(layout):
    """The sizes are those of GPT-OSS."""
    experts, width, rows = 32, 2880, 2880 if layout == "none" else 5760
    routed = meta(4096, width), meta(4096, 4, dtype=torch.int64, grad=False), meta(4096, 4)
    found = stretto.kernels(
        both(layout)[0], *routed, meta(experts, width, rows).mT, meta(experts, width, width).mT
    )
    kernels = found.forward + found.backward
    first = "gate_up" if layout == "none" else "interleaved"
    later = ["down", "backward", "weight_gradient", "down", "weight_gradient"]
    assert gemm_names(kernels) == [f"experts_{name}" for name in (first, *later)]
    assert not any(each.kind == "library" or each.obstacle for each in kernels)
    own = [
        each for each in kernels if each.name.endswith((first, "experts_activation", "gemm_experts_backward"))
    ]
    assert_clean_mainloops(compiled(type(found)(own, [])))


def test_bad_arguments(layout):
    arguments = arguments_for(layout, "cpu")
    with pytest.raises(ValueError, match=f"`gate_layout` is '{layout.upper()}', but must be"):
        ours(*arguments, gate_layout=layout.upper())
    if layout == "interleaved":
        with pytest.raises(ValueError, match=r"must be \[4, 40, 72\].*there is no gate"):
            ours(*arguments, **LAYOUTS["none"])
        return
    with pytest.raises(ValueError, match="without a gate, set `gate_layout`"):
        ours(*arguments)
    with pytest.raises(ValueError, match="Pass a function of up alone"):
        ours(*arguments, gate_layout="none")
