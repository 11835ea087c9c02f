"""Mamba-3's own Hopper kernels against the definition in fp64, with all gradients."""

import functools
import math

import pytest
import torch

import stretto
from stretto import recurrent
from tests.support import recurrences
from tests.support.attention_cases import boundaries
from tests.support.recurrent_cases import (
    MAMBA3_AXES,
    compare,
    each_alone,
    in_16_bits,
    mamba3_inputs,
    mamba3_states,
    normal,
)

BF16, FP32 = torch.bfloat16, torch.float32
on_hopper = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.hopper)])

scan = functools.partial(recurrent.mamba3_siso_combined, return_final_states=True)


def inputs(device, batch=1, tokens=200, groups=1, heads=2, size=128, width=64, angles=32, sequences=0):
    tensors = mamba3_inputs(device, BF16, None, batch, tokens, groups, heads, size, width)
    tensors["ADT"].data /= 8  # So a state outlasts its chunk.
    tensors["Angles"] = normal(device, BF16, batch, tokens, heads, angles)
    if sequences:
        tensors["Input_States"] = mamba3_states(device, BF16, sequences, None, heads, size, width)
        tensors["Input_States"][0] = torch.rand(sequences, heads, angles, device=device).requires_grad_()
    return tensors


def on_a_circle(function):
    """A final angle is only defined modulo a whole turn."""

    def results(**tensors):
        out, angle, *others = torch.utils._pytree.tree_leaves(function(**tensors))
        return out, torch.stack([angle.cos(), angle.sin()]), *others

    return results


def check(ours, definition, tensors):
    compare(on_a_circle(ours), on_a_circle(definition), tensors, near=in_16_bits)


@pytest.mark.parametrize(
    ("changes", "is_taken"), [({}, True), ({"width": 72}, False), ({"angles": 40}, False)]
)
def test_the_usual_sizes_take_these_kernels(changes, is_taken):
    listed = stretto.kernels(recurrent.mamba3_siso_combined, **inputs("cpu", tokens=2, **changes))
    for launches in (listed.forward, listed.backward):
        assert any("rotating" in each.name for each in launches) == is_taken
        assert not any(each.obstacle for each in launches)


@on_hopper
@pytest.mark.parametrize(
    ("tokens", "groups", "heads", "size", "width", "angles"),
    [(330, 1, 3, 128, 64, 32), (64, 2, 4, 64, 64, 16), (129, 1, 1, 72, 40, 24), (2, 2, 2, 32, 32, 8)],
)
def test_a_batch_with_states(device, tokens, groups, heads, size, width, angles):
    check(scan, recurrences.mamba3_siso, inputs(device, 2, tokens, groups, heads, size, width, angles, 2))


@on_hopper
@pytest.mark.parametrize("absent", [(), ("Z",), ("D", "Z")], ids=str)
def test_only_the_output(device, absent):
    tensors = {name: each for name, each in inputs(device).items() if name not in absent}
    compare(
        recurrent.mamba3_siso_combined,
        lambda **each: recurrences.mamba3_siso(**each)[0],
        tensors,
        near=in_16_bits,
    )


@on_hopper
def test_a_pack(device):
    lengths = [0, 1, 63, 0, 65, 193, 64, 2]
    tensors, starts = inputs(device, tokens=sum(lengths), sequences=len(lengths)), boundaries(lengths, device)
    definition = each_alone(recurrences.mamba3_siso, starts.tolist(), MAMBA3_AXES, "Input_States")
    check(functools.partial(scan, cu_seqlens=starts), definition, tensors)


@on_hopper
@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32], ids=str)
@pytest.mark.parametrize("start", [0, 3])
def test_angles_that_all_heads_share(device, dtype, start):
    """In the block they are a slice of a projection, which need not be aligned."""
    tensors = inputs(device, tokens=70) | {"Angles": normal(device, dtype, 1, 70, 1, 40)}
    del tensors["D"]  # Its gradient would be two numbers, whose terms cancel.

    def shared(function):
        return lambda Angles, **others: function(
            Angles=Angles[..., start : start + 32].expand(-1, -1, 2, -1), **others
        )

    check(shared(scan), shared(recurrences.mamba3_siso), tensors)


@on_hopper
@pytest.mark.parametrize(("strength", "share"), [(20, 1), (1000, 0.2), (math.inf, 0.05)])
def test_strong_decays_and_long_steps(device, strength, share):
    tensors = inputs(device, tokens=130)
    tensors["ADT"].data.masked_fill_(torch.rand_like(tensors["ADT"]) < share, -strength)
    tensors["DT"].data *= 20
    tensors["Angles"].data[:, ::7] *= 100
    check(scan, recurrences.mamba3_siso, tensors)


@on_hopper
def test_the_angles_gradients_do_not_drift_along_a_sequence(device):
    tensors = inputs(device, tokens=4096, heads=1, size=32, width=32, angles=8)
    tensors["ADT"].data *= 8
    del tensors["D"]  # Its gradient would be one number, whose terms cancel.
    compare(
        recurrent.mamba3_siso_combined,
        lambda **each: recurrences.mamba3_siso(**each)[0],
        tensors,
        near=in_16_bits,
    )


def all_results(tensors, **options):
    out = recurrent.mamba3_siso_combined(**tensors, **options)
    by_token = {name: each for name, each in tensors.items() if name in MAMBA3_AXES}
    gradients = torch.autograd.grad(out, list(by_token.values()), out.detach())
    return [
        out,
        *(each.movedim(MAMBA3_AXES[name], 1) for name, each in zip(by_token, gradients, strict=True)),
    ]


@on_hopper
def test_a_nan_stays_in_its_sequence_and_tokens_outside_give_zeros(device):
    tensors, starts = inputs(device, tokens=130), boundaries([30, 10, 80], device, start=3)
    clean = all_results(tensors, cu_seqlens=starts)
    for name, axis in MAMBA3_AXES.items():
        for tokens in (slice(3), slice(33, 43), slice(123, None)):
            tensors[name].data.movedim(axis, 1)[0, tokens] = math.nan
    for found, wanted in zip(all_results(tensors, cu_seqlens=starts), clean, strict=True):
        assert all(torch.equal(found[0, part], wanted[0, part]) for part in (slice(33), slice(43, None)))
        assert (found[0, :3] == 0).all() and (found[0, 123:] == 0).all() and (found[0, 3:33] != 0).any()


@on_hopper
def test_a_large_batch_repeats_the_bits_of_each_member(device):
    batch = 40 if device == "cuda" else 2
    tensors = inputs(device, batch, 450, 2, 16 if device == "cuda" else 2)
    whole = all_results(tensors)
    assert all(map(torch.equal, whole, all_results(tensors)))
    for member in {0, batch // 2, batch - 1}:
        alone = all_results(tensors | {name: tensors[name][member : member + 1] for name in MAMBA3_AXES})
        assert all(torch.equal(each[member], own[0]) for each, own in zip(whole, alone, strict=True))
