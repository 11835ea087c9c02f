"""Inputs on which other implementations of linear attention have failed."""

import math

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto import recurrent
from tests.support import recurrences
from tests.support.attention_cases import boundaries
from tests.support.recurrent_cases import (
    assert_near,
    compare,
    delta_inputs,
    mamba2_inputs,
    mamba3_inputs,
    normal,
)

BF16, FP32 = torch.bfloat16, torch.float32


def test_one_key_repeated_for_a_long_time(device):
    key = torch.full((1, 16384, 1, 16), 0.25, dtype=BF16, device=device)
    value, ones = torch.randn_like(key), torch.ones(1, 16384, 1, device=device)
    out, _ = recurrent.chunk_gated_delta_rule(key, key, value, -1e-6 * ones, ones, 0.5)
    assert_near("out", out, value.double() / 2, BF16)


@pytest.mark.parametrize("beta", [0.99, 1.9])
def test_similar_keys(device, beta):
    tensors = delta_inputs(device, BF16, tokens=130)
    tensors["k"] = F.normalize(1 + tensors["k"].detach(), dim=-1).requires_grad_()
    tensors |= {
        "beta": torch.full_like(tensors["g"], beta),
        "g": (tensors["g"].detach() / 100).requires_grad_(),
    }
    compare(
        lambda **each: recurrent.chunk_kda(**each)[0],
        lambda **each: recurrences.delta_rule(**each)[0],
        tensors,
    )


@pytest.mark.parametrize("strength", [8, 20, 1000, 1e6])
def test_strong_decays(device, strength):
    tensors = delta_inputs(device, BF16, by_channel=strength > 20)
    is_strong = torch.rand_like(tensors["g"]) < (1 if strength <= 20 else 0.2)
    tensors["g"] = tensors["g"].detach().masked_fill(is_strong, -strength).requires_grad_()
    compare(
        lambda **each: recurrent.chunk_kda(**each)[0],
        lambda **each: recurrences.delta_rule(**each)[0],
        tensors,
    )
    (gradient,) = torch.autograd.grad(recurrent.chunk_kda(**tensors)[0].sum(), tensors["g"])
    assert (gradient[:, 0] == 0).all()


def test_slow_decays_and_beta_are_not_rounded(device):
    zeros = torch.zeros(1, 4096, 1, 1, dtype=BF16, device=device)
    g, one = torch.full((1, 4096, 1), math.log(0.99992), device=device), torch.ones(1, 1, 1, 1, device=device)
    _, state = recurrent.chunk_kda(
        zeros, zeros, zeros, g, zeros[..., 0], initial_state=one, output_final_state=True
    )
    assert state.item() == pytest.approx(0.99992**4096, rel=1e-3)
    half = torch.full((1, 1, 1), 0.5, dtype=BF16, device=device)
    out, _ = recurrent.chunk_kda(one, one, one, half * 0, half, use_beta_sigmoid_in_kernel=True)
    assert out.item() == pytest.approx(0.62246, abs=1e-5)


def test_each_head_reads_its_own_group(device):
    tensors = mamba2_inputs(device, FP32, tokens=5, groups=4, heads=16)
    compare(recurrent.mamba_chunk_scan_combined, lambda **each: recurrences.mamba2(**each)[0], tensors)


def packed_calls(device, tokens):
    """For each function, a call that takes `cu_seqlens` and returns its output first, and its inputs by
    token.
    """
    delta, mamba2 = delta_inputs(device, BF16, 1, tokens), mamba2_inputs(device, BF16, 1, tokens)
    mamba3, x, weight = (
        mamba3_inputs(device, BF16, 2, 1, tokens),
        normal(device, BF16, 1, tokens, 6),
        normal(device, BF16, 6, 4),
    )
    return [
        (lambda **o: recurrent.chunk_kda(**delta, output_final_state=True, **o), list(delta.values())),
        (
            lambda **o: recurrent.mamba_chunk_scan_combined(**mamba2, return_final_states=True, **o),
            [mamba2[name] for name in ("x", "dt", "B")],
        ),
        (
            lambda **o: recurrent.mamba3_mimo_combined(**mamba3, return_final_states=True, **o),
            [mamba3[name] for name in ("K", "V", "Angles")],
        ),
        (lambda **o: recurrent.causal_conv1d(x, weight, output_final_state=True, **o), [x]),
    ]


@pytest.mark.parametrize("number", range(4))
def test_a_nan_stays_in_its_sequence(device, number):
    call, inputs = packed_calls(device, 30)[number]
    starts = boundaries([10, 10, 10], device)

    def results():
        out, *states = call(cu_seqlens=starts)
        by_token = [out, *torch.autograd.grad(out, inputs, torch.ones_like(out))]
        return [
            *(each[0, part] for each in by_token for part in (slice(10), slice(20, 30))),
            *(each[::2] for each in states),
        ]

    clean = results()
    for each in inputs:
        each.data[0, 10:20] = math.nan
    for found, wanted in zip(results(), clean, strict=True):
        torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("number", range(4))
def test_empty_sequences_and_no_tokens(device, number):
    for tokens, starts in ((5, [0, 0, 5, 5]), (0, [0, 0, 0, 0]), (0, None)):
        call, inputs = packed_calls(device, tokens)[number]
        out, *states = call(cu_seqlens=starts and torch.tensor(starts, device=device))
        assert out.shape[1] == tokens and out.isfinite().all()
        assert all((each[0] == 0).all() and (each[-1] == 0).all() for each in states)
        assert all(
            each.isfinite().all() for each in torch.autograd.grad(out.sum(), inputs, materialize_grads=True)
        )


@pytest.mark.parametrize("number", [0, 3])
def test_tokens_outside_all_sequences_give_zeros(device, number):
    call, inputs = packed_calls(device, 12)[number]
    out, _ = call(cu_seqlens=boundaries([7], device, start=2))
    for each in (out, *torch.autograd.grad(out, inputs, torch.ones_like(out))):
        assert (each[0, :2] == 0).all() and (each[0, 9:] == 0).all() and (each[0, 3:9] != 0).any()


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("starts", [[0, 8, 4, 12], [0, 13], [-1, 12]], ids=str)
def test_bad_boundaries_raise(device, number, starts):
    with pytest.raises(IndexError, match=r"`cu_seqlens\[\d\]`"):
        packed_calls(device, 12)[number][0](cu_seqlens=torch.tensor(starts, device=device))
        stretto.check()


@pytest.mark.parametrize("number", range(4))
def test_results_repeat_bit_for_bit(device, number):
    call, inputs = packed_calls(device, 150)[number]

    def results():
        found = call(cu_seqlens=boundaries([70, 80], device))
        return *found, *torch.autograd.grad(found[0], inputs, found[0].detach())

    assert all(map(torch.equal, results(), results()))


@pytest.mark.gpu
def test_a_view_whose_offsets_pass_two_to_the_31():
    memory = torch.randn(2**31 + 2**26, dtype=BF16, device="cuda")
    tensors = delta_inputs("cuda", BF16, 1, 34)
    tensors["v"] = memory.as_strided(tensors["v"].shape, (0, 2**26 - 2**10, 20, 1))
    assert_near("out", recurrent.chunk_kda(**tensors)[0], recurrences.delta_rule(**tensors)[0], BF16)
