"""`before_attention` with partial, interleaved and absent RoPE, and both halves with merged weights."""

import contextlib
import functools
import types
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto._core import runtime
from stretto._ops.layer.before_attention import first_half
from stretto._ops.layer.merged_weights import split_rows
from stretto._ops.layer.projections import Adapter, Norms, Projection
from tests.support.accuracy import compare, randn, weight
from tests.support.layer_cases import EPS, after_arguments, eager_after, fused_after, rms_norm
from tests.support.planned_kernels import compiled, gemm_names

BF16 = torch.bfloat16


class Form(NamedTuple):
    head: int
    rotated: int
    interleaved: bool = False


FORMS = {
    "half-of-128": Form(128, 64),
    "three-quarters": Form(128, 96),
    "quarter-of-256": Form(256, 64),
    "interleaved": Form(64, 64, True),
    "interleaved-half": Form(128, 64, True),
    "none": Form(64, 0),
}
# These take the general path on a GPU, and the last three have no aligned vectors either.
ODD_FORMS = [Form(80, 32), Form(64, 16), Form(10, 4), Form(10, 6, True), Form(7, 0)]


def rotated(heads, cos, sin, interleaved):
    part, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    if interleaved:
        partners = torch.stack((-part[..., 1::2], part[..., ::2]), -1).flatten(-2)
    else:
        first, second = part.chunk(2, -1)
        partners = torch.cat((-second, first), -1)
    return torch.cat((part * cos.unsqueeze(-2) + partners * sin.unsqueeze(-2), rest), -1)


def eager(form, x, gain, merged, biases, cos, sin, gains=(None, None), lora=None):
    normalised = rms_norm(x, gain)
    parts = [F.linear(normalised, w, b) for w, b in zip(merged.split(widths_of(form)), biases, strict=True)]
    if lora is not None:
        parts[1] = parts[1] + 2 * F.linear(F.linear(normalised, lora[0]), lora[1])
    for i, own in enumerate(gains):
        if own is not None:
            parts[i] = rms_norm(parts[i].unflatten(-1, (-1, len(own))), own).flatten(-2)
    q, k, v = (each.unflatten(-1, (each.shape[-1] // form.head, form.head)) for each in parts)
    if cos is not None:
        q, k = (rotated(each, cos, sin, form.interleaved) for each in (q, k))
    return q, k, v, x


def fused(form, x, gain, merged, biases, cos, sin, gains=(None, None), lora=None, precision=None):
    adapters = [None, lora and Adapter(*lora, 2.0), None]
    projections = list(map(Projection, split_rows(merged, widths_of(form)), biases, adapters))
    found = first_half(
        x,
        gain,
        projections,
        cos,
        sin,
        Norms(EPS),
        gains,
        head_size=form.head,
        interleaved=form.interleaved,
        norms_each_head=gains[0] is None or len(gains[0]) == form.head,
        precision=precision,
    )
    return tuple(found)


def widths_of(form):
    return [2 * form.head, form.head, form.head]


def arguments_for(form, device, dtype=BF16, extras=(), tokens=(2, 67), width=72):
    """The tables are no rotation at all: each column has its own factors, of any size."""
    place, widths = {"dtype": dtype, "device": device}, widths_of(form)
    tables = [randn(1, tokens[1], form.rotated, **place, grad=False) if form.rotated else None for _ in "cs"]
    gain_widths = widths[:2] if "whole norms" in extras else [form.head] * 2
    has_gains = "whole norms" in extras or "head norms" in extras
    return [
        randn(*tokens, width, **place, scale=3),
        randn(width, **place, scale=0.3, shift=1),
        weight(sum(widths), width, dtype, device),
        [randn(each, **place) if "biases" in extras else None for each in widths],
        *tables,
        [randn(each, **place) if has_gains else None for each in gain_widths],
        [weight(4, width, dtype, device), weight(form.head, 4, dtype, device)] if "lora" in extras else None,
    ]


def check(form, arguments, dtype=BF16):
    compare(functools.partial(fused, form), functools.partial(eager, form), arguments, dtype)


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    "extras", [(), ("biases", "lora"), ("head norms",), ("whole norms", "biases")], ids="+".join
)
def test_results_and_gradients(device, name, extras):
    check(FORMS[name], arguments_for(FORMS[name], device, extras=extras))


@pytest.mark.parametrize("form", ODD_FORMS, ids=str)
@pytest.mark.parametrize("extras", [(), ("head norms", "biases")], ids="+".join)
def test_widths_that_no_tile_holds(device, form, extras):
    check(form, arguments_for(form, device, extras=extras, width=37))


@pytest.mark.parametrize("name", ["three-quarters", "interleaved-half"])
@pytest.mark.parametrize("way", ["fp32", "general", "no tokens", "unlike tables"])
def test_other_paths(device, name, way):
    form, dtype = FORMS[name], torch.float32 if way == "fp32" else BF16
    arguments = arguments_for(form, device, dtype, tokens=(2, 0 if way == "no tokens" else 19))
    if way == "unlike tables":
        arguments[4] = torch.cat((arguments[4], arguments[5]))
    with stretto.general_path() if way == "general" else contextlib.nullcontext():
        check(form, arguments, dtype)


@pytest.mark.parametrize("name", ["half-of-128", "interleaved", "none"])
def test_fp8_is_as_close_as_its_three_bits_allow(device, name):
    form = FORMS[name]
    arguments = arguments_for(form, device, width=128)
    found, wanted = (
        torch.cat([each.flatten(2) for each in results[:3]], -1).float()
        for results in (fused(form, *arguments, precision="fp8"), eager(form, *arguments))
    )
    upstream = torch.randn_like(found)
    ours, theirs = ([each, *torch.autograd.grad(each, arguments[:3], upstream)] for each in (found, wanted))
    for rounded, plain in zip(ours, theirs, strict=True):
        assert 0.01 < (rounded - plain).norm() / plain.norm() < 0.06


@pytest.mark.parametrize("name", ["interleaved-half", "none"])
def test_the_public_function_compiles(device, name):
    form = FORMS[name]

    def public(x, gain, merged, _, cos, sin, *__):
        options = {"head_size": form.head, "interleaved": form.interleaved, "eps": EPS}
        weights = split_rows(merged, widths_of(form))
        return tuple(stretto.before_attention(x, gain, *weights, cos, sin, **options))

    torch.compiler.reset()
    public = torch.compile(public, fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(donated_buffer=False):
        compare(public, functools.partial(eager, form), arguments_for(form, device), BF16)


def test_merged_weights_and_their_gradients_are_not_copied(device, monkeypatch):
    addresses, launch = {}, runtime.launch

    def noted(name, first, arguments):
        addresses.update(
            {key: arguments[key].data_ptr() for key in watched if arguments.get(key) is not None}
        )
        return launch(name, first, arguments)

    watched = ("w_q", "d_w_q", "w_gate", "d_w_gate")
    monkeypatch.setattr(runtime, "launch", noted)
    before, after = arguments_for(FORMS["none"], device), after_arguments(device, BF16)
    qkv, gate_up = before[2], torch.cat(after[3][1:3]).detach().requires_grad_()
    after[3][1:3] = split_rows(gate_up, [328, 328])
    results = [*fused(FORMS["none"], *before), fused_after(*after)]
    sum(each.sum() for each in results).backward()
    assert [addresses[key] for key in watched] == [
        each.data_ptr() for each in (qkv, qkv.grad, gate_up, gate_up.grad)
    ]


@pytest.mark.parametrize("order", [1, -1], ids=["gate first", "up first"])
def test_merged_gate_and_up(device, order):
    def of(half, split):
        return lambda attention, residual, gain, weights, biases: half(
            attention,
            residual,
            gain,
            [weights[0], *split(weights[1], [328, 328])[::order], weights[2]],
            biases,
        )

    arguments = after_arguments(device, BF16)
    arguments[3][1:3] = [torch.cat(arguments[3][1:3])]
    compare(of(fused_after, split_rows), of(eager_after, torch.split), arguments, BF16)


@pytest.mark.parametrize(
    ("name", "extras", "first"),
    [
        ("three-quarters", (), "qkv_rope"),
        ("quarter-of-256", ("head norms",), "qk_norm_rope"),
        ("interleaved-half", ("biases",), "qkv_rope"),
    ],
)
def test_the_kernels_are_fused_and_hardly_spill(name, extras, first):
    with torch.device("meta"):
        arguments = arguments_for(FORMS[name], "meta", extras=extras, tokens=(8, 2048), width=2048)
    found = stretto.kernels(fused, FORMS[name], *arguments)
    assert gemm_names(found.forward)[0] == first
    rotating = types.SimpleNamespace(
        forward=[each for each in found.forward if first in each.name],
        backward=[each for each in found.backward if "map" in each.name and "rope_backward" in each.name][:1],
    )
    assert [kernel.spill_bytes <= 64 for kernel in compiled(rotating)] == [True, True]


@pytest.mark.parametrize(
    ("tables", "head_size", "message"),
    [
        ((None, None), None, "nothing says how wide a head is. Pass `head_size`"),
        ((32, None), 64, "`cos` is given but `sin` is not"),
        ((32, 32), 48, r"`head_size` is 48, but must .* divides the widths of q, k and v, \[128, 64, 64\]"),
        ((None, None), 0, "`head_size` is 0"),
        ((128, 128), 64, "are 128 and 128 wide, but must .* from 2 to `head_size`, which is 64"),
        ((31, 31), 64, "are 31 and 31 wide"),
        ((32, 16), 64, "are 32 and 16 wide"),
        ((48, 48), None, "To rotate only a part of each head, pass `head_size`"),
    ],
)
def test_bad_tables_and_head_sizes(tables, head_size, message):
    x, gain, merged, *_ = arguments_for(FORMS["none"], "cpu")
    cos, sin = (width and torch.ones(67, width) for width in tables)
    with pytest.raises(ValueError, match=message):
        stretto.before_attention(x, gain, *merged.split([128, 64, 64]), cos, sin, head_size=head_size)
