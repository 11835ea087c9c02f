"""The two fused halves of a decoder layer, against the same maths in plain PyTorch."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from accuracy import DTYPES, compare, randn, weight

import stretto

BF16 = torch.bfloat16
EPS = 1e-5


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def eager_before(x, gain, weights, biases, cos, sin, q_gain=None, k_gain=None):
    head = cos.shape[-1]
    normalised = rms_norm(x, gain)
    q, k, v = (F.linear(normalised, w, b) for w, b in zip(weights, biases, strict=True))
    q, k, v = (each.unflatten(-1, (each.shape[-1] // head, head)) for each in (q, k, v))
    if q_gain is not None:
        q, k = rms_norm(q, q_gain), rms_norm(k, k_gain)

    def rotate(heads):
        first, second = heads.chunk(2, -1)
        return heads * cos.unsqueeze(-2) + torch.cat((-second, first), -1) * sin.unsqueeze(-2)

    # Under autocast the rotation is in fp32, and attention then rounds it.
    return rotate(q).to(v.dtype), rotate(k).to(v.dtype), v, x


def fused_before(x, gain, weights, biases, cos, sin, q_gain=None, k_gain=None):
    options = {"eps": EPS, "biases": biases, "q_gain": q_gain, "k_gain": k_gain}
    return tuple(stretto.before_attention(x, gain, *weights, cos, sin, **options))


def eager_after(attention, residual, gain, weights, biases):
    out, gate, up, down = (
        lambda x, w=w, b=b: F.linear(x, w, b) for w, b in zip(weights, biases, strict=True)
    )
    h = residual + out(attention)
    normalised = rms_norm(h, gain)
    return h + down(F.silu(gate(normalised)) * up(normalised))


def fused_after(attention, residual, gain, weights, biases):
    return stretto.after_attention(
        attention, residual, weights[0], gain, *weights[1:], eps=EPS, biases=biases
    )


def before_arguments(
    device, dtype, batch=2, length=75, width=136, head=64, heads=(4, 2, 2), bias=False, table_batch=1
):
    place = {"dtype": dtype, "device": device}
    angles = (torch.rand(table_batch, length, head // 2) * 100).repeat(1, 1, 2)
    return [
        randn(batch, length, width, **place, scale=3),
        randn(width, **place, scale=0.3, shift=1),
        [weight(count * head, width, dtype, device) for count in heads],
        [randn(count * head, **place) if bias else None for count in heads],
        angles.cos().to(**place),
        angles.sin().to(**place),
    ]


def after_arguments(device, dtype, tokens=150, width=264, inner=328, bias=False, scale=3.0, gain=1.0):
    place = {"dtype": dtype, "device": device}
    shapes = [(width, 128), (inner, width), (inner, width), (width, inner)]
    return [
        randn(tokens, 128, **place),
        randn(tokens, width, **place, scale=scale),
        randn(width, **place, scale=0.3, shift=gain),
        [weight(*shape, dtype, device) for shape in shapes],
        [randn(shape[0], **place) if bias else None for shape in shapes],
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [False, True])
def test_both_halves(device, dtype, bias):
    compare(fused_before, eager_before, before_arguments(device, dtype, bias=bias), dtype)
    compare(fused_after, eager_after, after_arguments(device, dtype, bias=bias), dtype)


BEFORE_SIZES = [
    {"length": 64},
    {"length": 1},
    {"batch": 1, "length": 1},
    {"batch": 1, "length": 333},
    {"length": 0},
    {"table_batch": 2},
    {"head": 128, "heads": (3, 1, 1)},
    {"head": 32},
    {"head": 10, "width": 37},
    {"batch": 3, "length": 1001, "width": 520, "heads": (8, 2, 2)},
]


@pytest.mark.parametrize("sizes", BEFORE_SIZES, ids=str)
def test_sizes_before_attention(device, sizes):
    compare(fused_before, eager_before, before_arguments(device, BF16, **sizes), BF16)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 0},
        {"tokens": 1},
        {"width": 37, "inner": 53},
        {"tokens": 301, "width": 520, "inner": 1032},
    ],
    ids=str,
)
def test_sizes_after_attention(device, sizes):
    compare(fused_after, eager_after, after_arguments(device, BF16, **sizes), BF16)


@pytest.mark.gpu
def test_sizes_of_several_waves():
    """On a CPU without bf16 instructions, PyTorch's side of this takes minutes."""
    compare(
        fused_after, eager_after, after_arguments("cuda", BF16, tokens=1301, width=1032, inner=4104), BF16
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gate", ["tiny", "large", "huge", "some zero"])
def test_gates_from_which_up_is_hard_to_recover(device, dtype, gate):
    arguments = after_arguments(device, dtype)
    w_gate = arguments[3][1]
    with torch.no_grad():
        rows = w_gate[::3] if gate == "some zero" else w_gate
        tiny, huge = (1e-4, 100) if dtype == torch.float16 else (1e-12, 1e8)
        rows *= {"tiny": tiny, "large": 60, "huge": huge}.get(gate, 0)
    compare(fused_after, eager_after, arguments, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_biases_that_dwarf_gate_and_up(device, dtype):
    arguments = after_arguments(device, dtype, bias=True)
    with torch.no_grad():
        arguments[3][1].mul_(0.1)
        arguments[4][1].sub_(5)
        arguments[4][2].mul_(30)
    compare(fused_after, eager_after, arguments, dtype)


def test_biases_that_dwarf_q_k_and_v(device):
    """As Qwen2's do."""
    arguments = before_arguments(device, BF16, bias=True)
    arguments[3] = [(bias.detach() * 100).requires_grad_() for bias in arguments[3]]
    compare(fused_before, eager_before, arguments, BF16)


def test_a_gate_of_zero_learns_and_lets_next_to_nothing_through(device):
    attention, residual, gain, weights, biases = after_arguments(device, BF16)
    weights[1] = torch.zeros_like(weights[1], requires_grad=True)
    upstream = torch.randn_like(residual)
    ours, eager = (
        torch.autograd.grad(half(attention, residual, gain, weights, biases), weights[1:], upstream)
        for half in (fused_after, eager_after)
    )
    assert (ours[0] - eager[0]).norm() < 0.01 * eager[0].norm()
    assert max(gradient.abs().max() for gradient in ours[1:]) < 1e-15


@pytest.mark.parametrize("way", ["autocast", "general"])
def test_autocast_and_the_general_path(device, way):
    dtype = torch.float32 if way == "autocast" else BF16
    around = (lambda: torch.autocast(device, BF16)) if way == "autocast" else contextlib.nullcontext
    with stretto.general_path() if way == "general" else contextlib.nullcontext():
        compare(fused_before, eager_before, before_arguments(device, dtype), BF16, around)
        found, _ = compare(fused_after, eager_after, after_arguments(device, dtype), BF16, around)
    assert {each.dtype for each in found} == {dtype}


@pytest.mark.parametrize("trained", ["activations", "one weight", "gain"])
def test_frozen_parameters(device, trained):
    for fused, eager, arguments in (
        (fused_before, eager_before, before_arguments(device, BF16)),
        (fused_after, eager_after, after_arguments(device, BF16)),
    ):
        first = 1 if fused is fused_before else 2
        for activation in arguments[:first]:
            activation.requires_grad_(trained == "activations")
        arguments[first].requires_grad_(trained == "gain")
        for position, each in enumerate(arguments[first + 1]):
            each.requires_grad_(trained == "one weight" and position == 1)
        compare(fused, eager, arguments, BF16)


def test_fp16_survives_a_large_residual_times_a_large_gain(device):
    arguments = after_arguments(device, torch.float16, scale=8000.0, gain=8.0)
    assert (arguments[1].float() * arguments[2]).abs().max() > torch.finfo(torch.float16).max
    with torch.no_grad():
        torch.testing.assert_close(fused_after(*arguments), eager_after(*arguments), rtol=2e-3, atol=8)


def test_outlier_channels(device):
    """Trained models keep a few channels hundreds of times larger than the rest."""
    arguments = after_arguments(device, BF16)
    with torch.no_grad():
        arguments[1][::7, 5] = 2000
    compare(fused_after, eager_after, arguments, BF16)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, torch.ones(5), r"`gain` has shape \[5\], but must be \[136\]"),
        (2, [torch.ones(64, 7)] * 3, r"`w_q` has shape \[64, 7\]"),
        (3, [None], "`biases` must be a tuple of 3"),
        (4, torch.ones(3, 64), r"`cos` has shape \[3, 64\], but must broadcast"),
        (4, torch.ones(75, 48), "must both be the head size"),
        (5, torch.ones(75, 64, requires_grad=True), "`sin` requires a gradient"),
    ],
)
def test_bad_arguments(position, value, message):
    arguments = before_arguments("cpu", torch.float32)
    arguments[position] = value
    with pytest.raises(ValueError, match=message):
        fused_before(*arguments)
