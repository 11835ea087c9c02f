"""Each function of `stretto.recurrent` against its definition in fp64, with all gradients."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from stretto import recurrent
from tests.support import recurrences
from tests.support.attention_cases import boundaries
from tests.support.recurrent_cases import (
    DELTA_AXES,
    MAMBA2_AXES,
    MAMBA3_AXES,
    assert_near,
    compare,
    delta_inputs,
    each_alone,
    mamba2_inputs,
    mamba3_inputs,
    mamba3_states,
    normal,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LENGTHS = [0, 1, 63, 0, 65, 2]


def with_states(function, **options):
    return functools.partial(function, output_final_state=True, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("by_channel", [False, True])
def test_the_delta_rule(device, dtype, by_channel):
    tensors = delta_inputs(device, dtype, by_channel=by_channel)
    ours = recurrent.chunk_kda if by_channel else recurrent.chunk_gated_delta_rule
    compare(
        with_states(ours),
        recurrences.delta_rule,
        {**tensors, "initial_state": normal(device, FP32, 2, 4, 12, 20)},
    )


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_gates_and_norms_in_the_kernel(device, by_channel, lower_bound):
    tensors = {
        name: normal(device, BF16, *each.shape)
        for name, each in delta_inputs(device, BF16, by_channel=by_channel).items()
    }
    tensors |= {"A_log": normal(device, FP32, 4), "dt_bias": normal(device, FP32, 48 if by_channel else 4)}
    tensors["initial_state"] = normal(device, FP32, 2, 4, 20, 12)

    def definition(q, k, v, g, beta, A_log, dt_bias, initial_state):
        g = recurrences.log_decay(g, A_log, dt_bias, lower_bound)
        out, state = recurrences.delta_rule(q, k, v, g, 2 * beta.sigmoid(), 0.7, initial_state.mT, True)
        return out, state.mT

    flags = (
        "use_qk_l2norm_in_kernel",
        "use_gate_in_kernel",
        "use_beta_sigmoid_in_kernel",
        "allow_neg_eigval",
        "state_v_first",
    )
    ours = with_states(
        recurrent.chunk_kda, scale=0.7, lower_bound=lower_bound, chunk_size=32, **dict.fromkeys(flags, True)
    )
    assert compare(ours, definition, tensors)[1].is_contiguous()


@pytest.mark.parametrize("seed", range(8))
def test_random_packs_of_the_delta_rule(device, seed):
    pick = random.Random(seed)
    lengths = [pick.choice([0, 1, 2, 9, 30]) for _ in range(pick.randint(1, 4))]
    groups, size, width = pick.choice([1, 3]), pick.choice([1, 7, 130]), pick.choice([1, 16, 129])
    heads, starts = (
        groups * pick.choice([1, 2]),
        boundaries(lengths, device, dtype=pick.choice([torch.int32, torch.int64])),
    )
    tensors = delta_inputs(device, FP32, 1, sum(lengths), seed % 2, groups, heads, size, width)
    tensors["initial_state"] = normal(device, FP32, len(lengths), heads, size, width)
    definition = each_alone(recurrences.delta_rule, starts.tolist(), DELTA_AXES, "initial_state")
    compare(with_states(recurrent.chunk_kda, cu_seqlens=starts), definition, tensors)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("is_packed", [False, True])
def test_mamba2(device, dtype, is_packed):
    tensors = mamba2_inputs(device, dtype, *((1, sum(LENGTHS)) if is_packed else ()))
    tensors["initial_states"] = normal(device, FP32, len(LENGTHS) if is_packed else 2, 4, 10, 12)
    options = {"dt_softplus": True, "dt_limit": (0.3, 1.5)}
    starts = boundaries(LENGTHS, device) if is_packed else None
    definition = functools.partial(recurrences.mamba2, **options)
    if is_packed:
        definition = each_alone(definition, starts.tolist(), MAMBA2_AXES, "initial_states")
    ours = functools.partial(
        recurrent.mamba_chunk_scan_combined, cu_seqlens=starts, return_final_states=True, **options
    )
    compare(ours, definition, tensors, slack=2)


def test_mamba2_restarts_where_seq_idx_changes(device):
    tensors, starts = mamba2_inputs(device, FP32, 1, 30), [0, 9, 10, 30]
    tensors["D"] = normal(device, FP32, 4, 10)
    seq_idx = torch.tensor([[0] * 9 + [1] + [2] * 20], dtype=torch.int32, device=device)
    definition = each_alone(
        functools.partial(recurrences.mamba2, dt_softplus=True), starts, MAMBA2_AXES, "initial_states"
    )
    ours = functools.partial(
        recurrent.mamba_chunk_scan_combined, chunk_size=256, seq_idx=seq_idx, dt_softplus=True
    )
    compare(ours, lambda **each: definition(**each)[0], tensors)

    # With boundaries too, each sequence keeps its own initial state.
    tensors["initial_states"] = normal(device, FP32, 3, 4, 10, 12)
    ours = functools.partial(ours, cu_seqlens=torch.tensor(starts, device=device), return_varlen_states=True)
    compare(ours, definition, tensors)


@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("form", ["plain", "continued", "packed"])
def test_mamba3(device, dtype, rank, form):
    tensors = mamba3_inputs(device, dtype, rank, *((1, sum(LENGTHS)) if form == "packed" else ()))
    definition = recurrences.mamba3_mimo if rank else recurrences.mamba3_siso
    ours = functools.partial(
        recurrent.mamba3_mimo_combined if rank else recurrent.mamba3_siso_combined, return_final_states=True
    )
    if form != "plain":
        tensors["Input_States"] = mamba3_states(device, dtype, len(LENGTHS) if form == "packed" else 2, rank)
    if form == "packed":
        starts = boundaries(LENGTHS, device)
        ours, definition = (
            functools.partial(ours, cu_seqlens=starts),
            each_alone(definition, starts.tolist(), MAMBA3_AXES, "Input_States"),
        )
    compare(ours, definition, tensors, slack=2)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(("taps", "activation"), [(4, "silu"), (1, None), (7, None)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_convolution(device, dtype, taps, activation, is_packed):
    def definition(x, weight, bias, initial_state):
        out, _ = recurrences.causal_conv(
            x, weight, bias, initial_state[:, :, 1:], silu=activation is not None
        )
        return out, torch.cat([initial_state, x.mT], 2)[:, :, -taps:]

    starts = boundaries(LENGTHS, device) if is_packed else None
    tensors = {
        "x": normal(device, dtype, *((1, 9, sum(LENGTHS)) if is_packed else (2, 9, 150)))
        .detach()
        .mT.requires_grad_(),
        "weight": normal(device, dtype, 9, taps),
        "bias": normal(device, dtype, 9),
        "initial_state": normal(device, dtype, len(LENGTHS) if is_packed else 2, 9, taps),
    }
    if is_packed:
        definition = each_alone(definition, starts.tolist(), {"x": 1}, "initial_state")
    compare(
        with_states(recurrent.causal_conv1d, activation=activation, cu_seqlens=starts), definition, tensors
    )


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("width", "group_size", "before", "activation"),
    [
        (128, None, True, "silu"),
        (96, 96, True, "sigmoid"),
        (48, 12, False, "silu"),
        (2048, 512, False, "silu"),
    ],
)
def test_the_gated_norm(device, dtype, width, group_size, before, activation):
    tensors = {
        "x": normal(device, dtype, 3, 5, width),
        "z": normal(device, dtype, 3, 5, width),
        "weight": normal(device, FP32, width),
    }
    options = {"eps": 1e-2, "group_size": group_size, "norm_before_gate": before}
    definition = functools.partial(recurrences.gated_norm, **options, activation=getattr(F, activation))
    compare(
        functools.partial(recurrent.gated_rms_norm, **options, activation=activation), definition, tensors
    )


def at(tensors, axes, token):
    """One token's arguments, with and then without its axis."""
    return [
        {name: each if name not in axes else pick(each, axes[name]) for name, each in tensors.items()}
        for pick in (
            lambda each, axis: each.narrow(axis, token, 1),
            lambda each, axis: each.select(axis, token),
        )
    ]


@pytest.mark.parametrize("by_channel", [False, True])
def test_decoding_with_the_delta_rule(device, by_channel):
    tensors = delta_inputs(device, FP32, tokens=5, by_channel=by_channel)
    step = recurrent.fused_recurrent_kda if by_channel else recurrent.fused_recurrent_gated_delta_rule
    outs, state = [], None
    for token in range(5):
        before = None if state is None else (state, state.clone())
        out, state = step(**at(tensors, DELTA_AXES, token)[0], initial_state=state, output_final_state=True)
        outs.append(out)
        assert before is None or torch.equal(*before)
    whole = recurrent.chunk_kda(**tensors, output_final_state=True)
    assert torch.equal(torch.cat(outs, 1), whole[0]) and torch.equal(state, whole[1])


def test_the_decoding_rules_other_gates(device):
    tensors = delta_inputs(device, FP32, tokens=5) | {
        "gk": delta_inputs(device, FP32, tokens=5, by_channel=True)["g"]
    }
    del tensors["beta"]

    def definition(q, k, v, g, gk):
        return recurrences.delta_rule(q, k, v, g[..., None] + gk, torch.ones_like(g))[0]

    compare(recurrent.fused_recurrent_gated_delta_rule, definition, tensors)


@torch.no_grad()
def test_decoding_with_mamba2(device):
    tensors, state = mamba2_inputs(device, BF16, tokens=5), torch.zeros(2, 4, 10, 12, device=device)
    exact, exact_state = recurrences.mamba2(**tensors, dt_softplus=True)
    for token in range(5):
        own = at(tensors, MAMBA2_AXES, token)[1]
        own |= {name: own[name][..., None].expand(*own[name].shape, 10) for name in ("dt", "D", "dt_bias")}
        own["A"] = own["A"][:, None, None].expand(4, 10, 12)
        out = recurrent.selective_state_update(state, **own, dt_softplus=True)
        assert_near("out", out, exact[:, token], BF16)
    assert_near("state", state, exact_state, FP32)


@torch.no_grad()
def test_a_step_without_heads_and_with_a_rate_for_each_element(device):
    state, A = torch.randn(2, 6, 4, device=device), -torch.rand(6, 4, device=device)
    (x, dt), (B, C) = torch.rand(2, 2, 6, device=device), torch.randn(2, 2, 4, device=device)
    exact = (dt[..., None] * A).double().exp() * state + (dt * x)[..., None] * B[:, None]
    out = recurrent.selective_state_update(state, x, dt, A, B, C)
    assert_near("state", state, exact, FP32)
    assert_near("out", out, (exact * C[:, None]).sum(-1), FP32)


@pytest.mark.parametrize("rank", [None, 2])
def test_decoding_with_mamba3(device, rank):
    tensors, states = mamba3_inputs(device, FP32, rank, tokens=5), None
    exact, exact_states = (recurrences.mamba3_mimo if rank else recurrences.mamba3_siso)(**tensors)
    for token in range(5):
        step = recurrent.mamba3_mimo_step if rank else recurrent.mamba3_siso_step
        out, states = step(**at(tensors, MAMBA3_AXES, token)[1], Input_States=states)
        assert_near("out", out, exact[:, token], FP32)
    for found, wanted in zip(states, exact_states, strict=True):
        assert_near("a state", found, wanted, FP32)


def test_mamba3_keeps_its_angle_over_many_turns(device):
    tensors = mamba3_inputs(device, FP32, batch=1, tokens=20000, groups=1, heads=1, size=4, width=1)
    tensors |= {"Angles": torch.full_like(tensors["Angles"], 30), "DT": torch.full_like(tensors["DT"], 1.25)}
    angle = recurrent.mamba3_siso_combined(**tensors, return_final_states=True)[1]
    # Each step is pi times 1.25, rounded to float32.
    assert angle.item() == pytest.approx(
        20000 * (torch.tensor(math.pi) * 1.25).item() % (2 * math.pi), abs=1e-5
    )
