"""The tuned kernels of the causal convolution against its definition in fp64."""

import functools
import math

import pytest
import torch

import stretto
from stretto.recurrent import causal_conv1d
from tests.support import recurrences
from tests.support.attention_cases import boundaries
from tests.support.recurrent_cases import compare, normal

BF16 = torch.bfloat16
# Sequences that are shorter than the window, and some that begin and end on either side of a thread's run.
LENGTHS = [0, 1, 2, 3, 0, 54, 1, 61, 1, 300, 4, 11, 62]


def inputs(device, dtype=BF16, batch=1, tokens=500, channels=24, taps=4):
    """`x` is part of a wider projection."""
    x = normal(device, dtype, batch, tokens, channels + 16).detach()[..., 8:-8].requires_grad_()
    return {"x": x, "weight": normal(device, dtype, channels, taps), "bias": normal(device, dtype, channels)}


def ours(x, weight, bias=None, **options):
    return causal_conv1d(x, weight, bias, **options)[0]


@pytest.mark.parametrize(
    ("dtype", "taps", "activation", "shape"),
    [
        (BF16, 4, "silu", (3, 400, 1040)),
        (BF16, 4, "silu", (2, 1, 8)),
        (torch.float16, 3, "silu", (2, 125, 40)),
        (BF16, 1, None, (1, 129, 16)),
    ],
    ids=str,
)
@pytest.mark.gpu
def test_a_batch(dtype, taps, activation, shape):
    def definition(**tensors):
        return recurrences.causal_conv(**tensors, silu=activation is not None)[0]

    compare(functools.partial(ours, activation=activation), definition, inputs("cuda", dtype, *shape, taps))


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", ["", "x", "weight"])
def test_a_pack(frozen):
    tensors, starts = inputs("cuda", tokens=sum(LENGTHS)), boundaries(LENGTHS, "cuda")
    if frozen:
        tensors[frozen] = tensors[frozen].detach()
        del tensors["bias"]

    def definition(x, **others):
        return torch.cat([recurrences.causal_conv(each, **others)[0] for each in x.split(LENGTHS, 1)], 1)

    compare(functools.partial(ours, activation="silu", cu_seqlens=starts), definition, tensors)


def test_a_sequence_has_the_bits_of_its_own_run_beside_nans(device):
    tensors, own = inputs(device, tokens=400), slice(77, 290)
    upstream = torch.full_like(tensors["x"], math.nan)
    upstream[:, own] = torch.randn_like(upstream[:, own])
    tensors["x"].data.masked_fill_(upstream.isnan(), math.nan)

    def results(x, upstream, **options):
        out = ours(x, tensors["weight"], tensors["bias"], activation="silu", **options)
        return out, *torch.autograd.grad(out, x, upstream)

    packed = results(tensors["x"], upstream, cu_seqlens=boundaries([70, 213, 100], device, start=7))
    for found, alone in zip(packed, results(tensors["x"][:, own], upstream[:, own]), strict=True):
        assert torch.equal(found[:, own], alone) and alone.isfinite().all()
        assert (found[:, :7] == 0).all() and (found[:, 390:] == 0).all()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, ""),
        ({"dtype": torch.float32}, "`x` is float32"),
        ({"taps": 5}, "5 taps"),
        ({"channels": 20}, "20 channels"),
    ],
)
def test_the_listing_says_which_kernels_run(changes, reason):
    passes = stretto.kernels(ours, **inputs("meta", **changes), activation="silu")
    for first, *_ in (passes.forward, passes.backward):
        assert reason in first.obstacle and ("convolution" in first.name) == (not first.obstacle) == (
            not reason
        )
        assert reason or first.spill_bytes == 0
