"""The decoding kernels, which take only states of a usual size, against the definitions in fp64."""

import functools
import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

from stretto import recurrent
from tests.support import recurrences
from tests.support.recurrent_cases import (
    assert_near,
    delta_inputs,
    mamba2_inputs,
    mamba3_inputs,
    mamba3_states,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

delta_step = functools.partial(recurrent.fused_recurrent_kda, output_final_state=True)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_all_near(found, exact):
    for number, (each, wanted) in enumerate(zip(tree_leaves(found), tree_leaves(exact), strict=True)):
        assert_near(number, each, wanted, each.dtype)


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size", "width", "normalizes"),
    [(BF16, 128, 128, True), (FP16, 96, 192, False), (FP32, 35, 36, True)],
)
@pytest.mark.parametrize("state", ["absent", "plain", "transposed"])
def test_the_delta_rule(device, by_channel, dtype, size, width, normalizes, state):
    tensors = delta_inputs(device, dtype, 3, 1, by_channel, 2, 4, size, width)
    tensors |= {name: each * (3 if normalizes else 1) for name, each in tensors.items() if name in "qk"}
    if state != "absent":
        given = torch.randn(3, 4, size, width, device=device)
        tensors["initial_state"] = given if state == "plain" else given.mT.contiguous().mT
    options = {"use_qk_l2norm_in_kernel": normalizes, "scale": 0.3}
    assert_all_near(delta_step(**tensors, **options), recurrences.delta_rule(**tensors, **options))


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_the_gate(device, by_channel, lower_bound):
    tensors = delta_inputs(device, BF16, 3, 1, by_channel, 2, 4, 96, 64)
    tensors["initial_state"] = torch.randn(3, 4, 96, 64, device=device)
    g = (4 * torch.randn_like(tensors.pop("g"))).to(BF16)
    gate = {"A_log": torch.randn(4, device=device), "dt_bias": torch.randn(g[0].numel(), device=device)}
    assert_all_near(
        delta_step(**tensors, g=g, **gate, lower_bound=lower_bound, use_gate_in_kernel=True),
        recurrences.delta_rule(**tensors, g=recurrences.log_decay(g, **gate, lower_bound=lower_bound)),
    )


def test_a_decay_of_zero_clears_a_nan(device):
    tensors = delta_inputs(device, BF16, 1, 1, False, 1, 1, 64, 64)
    tensors["g"].fill_(-math.inf)
    state = torch.full((1, 1, 64, 64), math.nan, device=device)
    assert_all_near(delta_step(**tensors, initial_state=state), recurrences.delta_rule(**tensors))


@pytest.mark.parametrize(("size", "width", "is_gated"), [(128, 64, True), (36, 96, False)])
def test_mamba2(device, size, width, is_gated):
    tensors = mamba2_inputs(device, BF16, 3, 1, 1, 3, size, width)
    if not is_gated:
        del tensors["z"], tensors["D"]
    state = torch.randn(3, 3, width, size, device=device)
    out, exact_state = recurrences.mamba2(**tensors, initial_states=state, dt_softplus=True)
    step = {name: each[:, 0] if each.dim() > 1 else each for name, each in tensors.items()}
    step |= {
        name: each[..., None].expand(*each.shape, width)
        for name, each in step.items()
        if name in ("dt", "D", "dt_bias")
    }
    step["A"] = step["A"][:, None, None].expand(state.shape[1:])
    found = recurrent.selective_state_update(state, **step, dt_softplus=True)
    assert_all_near([found, state], [out[:, 0], exact_state])


@pytest.mark.parametrize(
    ("rank", "size", "width"), [(None, 128, 64), (None, 36, 100), (4, 128, 64), (3, 40, 33), (2, 6, 5)]
)
@pytest.mark.parametrize("absent", [(), ("D", "Z")], ids=str)
def test_mamba3(device, operations, rank, size, width, absent):
    tensors = mamba3_inputs(device, BF16, rank, 2, 1, 2, 4, size, width)
    tensors = {name: each for name, each in tensors.items() if name not in absent}
    tensors["Input_States"] = mamba3_states(device, BF16, 2, rank, 4, size, width)
    ours = recurrent.mamba3_mimo_combined if rank else recurrent.mamba3_siso_combined
    definition = recurrences.mamba3_mimo if rank else recurrences.mamba3_siso
    assert_all_near(ours(**tensors, return_final_states=True), definition(**tensors))
    assert operations == ["rotating_step"]
