"""The chunked Hopper kernels against the definitions in fp64, with all gradients."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto import recurrent
from tests.support import recurrences
from tests.support.attention_cases import boundaries
from tests.support.recurrent_cases import (
    DELTA_AXES,
    MAMBA2_AXES,
    MAMBA3_AXES,
    compare,
    delta_inputs,
    each_alone,
    in_16_bits,
    mamba2_inputs,
    mamba3_inputs,
    mamba3_states,
    normal,
)

BF16, FP32 = torch.bfloat16, torch.float32
LENGTHS = [0, 1, 63, 0, 65, 257, 64, 2]

pytestmark = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.hopper)])

delta_rule = functools.partial(recurrent.chunk_gated_delta_rule, output_final_state=True)


@pytest.fixture(params=[False, True], ids=["gdn", "kda"])
def by_channel(request):
    return request.param


def rule_inputs(device, by_channel, batch=1, tokens=200, groups=1, heads=2, size=128, width=128):
    tensors = delta_inputs(device, BF16, batch, tokens, by_channel, groups, heads, size, width)
    tensors["g"].data /= 8  # So a state outlasts its chunk.
    return tensors


def in_fp32(function):
    """The general path, which other tests check. On long sequences it is much faster than the definition."""
    return lambda **tensors: [
        each.double() for each in function(**{name: each.float() for name, each in tensors.items()})
    ]


def all_results(function, tensors, **options):
    """The results, and then the gradients of half their squares."""
    results = [each for each in function(**tensors, **options) if each is not None]
    return [
        *results,
        *torch.autograd.grad(results, list(tensors.values()), [each.detach() for each in results]),
    ]


@pytest.mark.parametrize(
    ("tokens", "groups", "heads", "size", "width"),
    [
        (400, 2, 4, 128, 128),
        (130, 1, 6, 128, 64),
        (64, 3, 3, 64, 64),
        (70, 1, 1, 96, 192),
        (1, 1, 2, 128, 256),
        (129, 1, 2, 40, 72),
    ],
)
def test_the_delta_rule(device, by_channel, tokens, groups, heads, size, width):
    tensors = rule_inputs(device, by_channel, 2, tokens, groups, heads, size, width)
    tensors["initial_state"] = normal(device, FP32, 2, heads, size, width)
    compare(delta_rule, recurrences.delta_rule, tensors, near=in_16_bits)


@pytest.mark.parametrize("length", [1e-4, 1, 1e3])
def test_norms_in_the_kernel(device, by_channel, length):
    tensors = rule_inputs(device, by_channel)
    tensors |= {name: normal(device, BF16, *tensors[name].shape, times=length) for name in "qk"}
    options = {"use_qk_l2norm_in_kernel": True, "scale": -0.7}
    ours, definition = (functools.partial(each, **options) for each in (delta_rule, recurrences.delta_rule))
    compare(ours, definition, tensors, near=in_16_bits)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_gates_in_the_kernel(device, by_channel, lower_bound):
    tensors = rule_inputs(device, by_channel, heads=4, groups=4)
    tensors |= {"g": normal(device, BF16, *tensors["g"].shape), "A_log": normal(device, FP32, 4)}
    tensors["dt_bias"] = normal(device, FP32, 4 * 128 if by_channel else 4)
    tensors["dt_bias"].data -= 2

    def definition(g, A_log, dt_bias, **others):
        return recurrences.delta_rule(g=recurrences.log_decay(g, A_log, dt_bias, lower_bound), **others)

    ours = functools.partial(delta_rule, use_gate_in_kernel=True, lower_bound=lower_bound)
    compare(ours, definition, tensors, 2, in_16_bits)


@pytest.mark.parametrize("name", ["q", "v", "beta"])
@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_magnitudes_beyond_fp16(device, by_channel, name, factor):
    tensors = rule_inputs(device, by_channel, tokens=100)
    tensors[name].data *= factor
    if name == "beta" and factor > 1:
        tensors["k"].data *= factor**-0.5  # Otherwise the recurrence diverges.
    compare(delta_rule, recurrences.delta_rule, tensors, near=in_16_bits)


def test_a_pack_of_the_delta_rule(device, by_channel):
    tensors, starts = rule_inputs(device, by_channel, tokens=sum(LENGTHS)), boundaries(LENGTHS, device)
    tensors["initial_state"] = normal(device, FP32, len(LENGTHS), 2, 128, 128)
    definition = each_alone(recurrences.delta_rule, starts.tolist(), DELTA_AXES, "initial_state")
    compare(functools.partial(delta_rule, cu_seqlens=starts), definition, tensors, near=in_16_bits)


@pytest.mark.parametrize(("size", "width"), [(128, 128), (40, 56)])
def test_long_sequences_in_segments(device, by_channel, size, width):
    lengths = [12001, 0, 300]
    tensors = rule_inputs(device, by_channel, 1, sum(lengths), 1, 2, size, width)
    # So a state outlasts its segment.
    tensors["g"].data /= 200
    tensors["beta"].data /= 50
    tensors["initial_state"] = normal(device, FP32, 3, 2, size, width, times=0.1)
    ours = functools.partial(delta_rule, cu_seqlens=boundaries(lengths, device))
    compare(ours, in_fp32(ours), tensors, near=in_16_bits)


def test_mamba2_in_segments(device):
    tensors = mamba2_inputs(device, BF16, 1, 8200, 1, 32 if device == "cuda" else 2, 64, 64)
    tensors["A"].data /= 2000
    del tensors["z"]
    ours = functools.partial(recurrent.mamba_chunk_scan_combined, return_final_states=True, dt_softplus=True)
    compare(ours, in_fp32(ours), tensors, near=in_16_bits)


@pytest.mark.parametrize("form", ["plain", "gated", "packed"])
def test_mamba2(device, form):
    is_packed = form == "packed"
    tensors = mamba2_inputs(device, BF16, *((1, sum(LENGTHS)) if is_packed else (2, 330)), 2, 12, 128, 64)
    tensors["dt_bias"].data -= 3
    tensors["initial_states"] = normal(device, FP32, len(LENGTHS) if is_packed else 2, 12, 64, 128)
    if form != "gated":
        del tensors["z"]
    starts = boundaries(LENGTHS, device) if is_packed else None
    definition = functools.partial(recurrences.mamba2, dt_softplus=True)
    if is_packed:
        definition = each_alone(definition, starts.tolist(), MAMBA2_AXES, "initial_states")
    ours = functools.partial(
        recurrent.mamba_chunk_scan_combined, cu_seqlens=starts, return_final_states=True, dt_softplus=True
    )
    compare(ours, definition, tensors, near=in_16_bits)


def test_mamba2_restarts_where_seq_idx_changes(device):
    tensors, starts = mamba2_inputs(device, BF16, 1, 150, 1, 2, 64, 64), [0, 9, 10, 64, 150]
    tensors["dt_bias"].data -= 3
    seq_idx = torch.bucketize(torch.arange(150), torch.tensor(starts), right=True)[None].to(device)
    definition = each_alone(
        functools.partial(recurrences.mamba2, dt_softplus=True), starts, MAMBA2_AXES, "initial_states"
    )
    ours = functools.partial(recurrent.mamba_chunk_scan_combined, seq_idx=seq_idx, dt_softplus=True)
    compare(ours, lambda **each: definition(**each)[0], tensors, near=in_16_bits)


def test_mamba3(device):
    lengths = [70, 0, 130]
    tensors, starts = mamba3_inputs(device, BF16, None, 1, 200, 1, 3, 128, 64), boundaries(lengths, device)
    tensors["ADT"].data /= 8
    tensors["Input_States"] = mamba3_states(device, BF16, 3, None, 3, 128, 64)
    ours = functools.partial(recurrent.mamba3_siso_combined, return_final_states=True, cu_seqlens=starts)
    definition = each_alone(recurrences.mamba3_siso, starts.tolist(), MAMBA3_AXES, "Input_States")
    compare(ours, definition, tensors, 2, in_16_bits)


@pytest.mark.parametrize(("rank", "lengths"), [(4, [70, 0, 17, 1]), (2, None), (8, None)])
def test_mamba3_in_its_mimo_form(device, rank, lengths):
    shape = (2, 41) if lengths is None else (1, sum(lengths))
    tensors = mamba3_inputs(device, BF16, rank, *shape, 1, 3, 128, 64)
    tensors["ADT"].data /= 8
    tensors["Input_States"] = mamba3_states(
        device, BF16, 2 if lengths is None else len(lengths), rank, 3, 128, 64
    )
    starts = None if lengths is None else boundaries(lengths, device)
    ours = functools.partial(recurrent.mamba3_mimo_combined, return_final_states=True, cu_seqlens=starts)
    definition = recurrences.mamba3_mimo
    if starts is not None:
        definition = each_alone(definition, starts.tolist(), MAMBA3_AXES, "Input_States")
    compare(ours, definition, tensors, 2, in_16_bits)


def similar_keys(device, by_channel, tokens, spread, beta):
    """With almost no decay, the sums over a chunk then cancel."""
    tensors = rule_inputs(device, by_channel, tokens=tokens)
    for name in "qk":
        tensors[name].data = F.normalize(1 + spread * torch.randn_like(tensors[name]), dim=-1)
    tensors["beta"] = torch.full_like(tensors["beta"], beta, dtype=FP32).requires_grad_()
    tensors["g"].data /= 100
    return tensors


@pytest.mark.parametrize(("beta", "slack"), [(0.99, 3), (1.9, 12)])
def test_keys_at_a_cosine_of_0_92(device, by_channel, beta, slack):
    compare(
        delta_rule,
        recurrences.delta_rule,
        similar_keys(device, by_channel, 256, 0.3, beta),
        slack,
        in_16_bits,
    )


@torch.no_grad()
@pytest.mark.parametrize(("beta", "slack"), [(1, 1), (0.99, 1), (1.9, 30)])
def test_one_key_repeated_for_a_long_time(device, by_channel, beta, slack):
    tensors = similar_keys(device, by_channel, 16384, 0, beta)
    in_16_bits("out", delta_rule(**tensors)[0], recurrences.delta_rule(**tensors)[0], BF16, slack)


@pytest.mark.parametrize(("strength", "share"), [(8, 1), (20, 1), (1000, 0.2), (1e6, 0.2), (math.inf, 0.05)])
def test_strong_decays(device, by_channel, strength, share):
    tensors = rule_inputs(device, by_channel)
    is_strong = torch.rand_like(tensors["g"]) < share
    tensors["g"].data.masked_fill_(is_strong, -strength)
    compare(delta_rule, recurrences.delta_rule, tensors, near=in_16_bits)
    (gradient,) = torch.autograd.grad(delta_rule(**tensors)[0].sum(), tensors["g"])
    assert (gradient[:, 0] == 0).all() and (strength < 1000 or (gradient[is_strong] == 0).all())


@pytest.mark.parametrize("length", [1e-6, 1e6])
@pytest.mark.parametrize("total", [80, 83])
def test_a_block_of_tokens_that_decays_all_at_once(device, length, total):
    """Up to about 82 in 16 tokens, a block is decayed from and to its middle, which scales the most here."""
    tensors = rule_inputs(device, True, tokens=128)
    for first in (0, 29, 32, 77, 96, 122):
        tensors["g"].data[:, first : first + 3, :, ::3] = -total / 3
        tensors["g"].data[:, first : first + 3, :, 1::3] *= 0
    tensors["q"].data *= length
    tensors["v"].data *= length
    compare(delta_rule, recurrences.delta_rule, tensors, near=in_16_bits)


@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_a_pack_with_saturated_gates(device, lower_bound):
    tensors, starts = rule_inputs(device, True, 1, sum(LENGTHS), 1, 4, 72, 64), boundaries(LENGTHS, device)
    tensors |= {"g": normal(device, BF16, *tensors["g"].shape, times=3), "A_log": normal(device, FP32, 4)}
    tensors["dt_bias"] = normal(device, FP32, 4 * 72, times=8)

    def definition(g, A_log, dt_bias, **others):
        alone = each_alone(recurrences.delta_rule, starts.tolist(), DELTA_AXES, "initial_state")
        return alone(g=recurrences.log_decay(g, A_log, dt_bias, lower_bound), **others)

    ours = functools.partial(delta_rule, use_gate_in_kernel=True, lower_bound=lower_bound, cu_seqlens=starts)
    compare(ours, definition, tensors, 2, in_16_bits)


def test_a_slow_decay_is_not_rounded(device):
    zeros, state = (
        torch.zeros(1, 4096, 1, 64, dtype=BF16, device=device),
        torch.ones(1, 1, 64, 64, device=device),
    )
    g = torch.full((1, 4096, 1), math.log(0.99992), device=device)
    _, last = delta_rule(zeros, zeros, zeros, g, zeros[..., 0], initial_state=state)
    torch.testing.assert_close(last, state * 0.99992**4096, rtol=1e-4, atol=0)


def test_a_nan_stays_in_its_sequence_and_tokens_outside_give_zeros(device, by_channel):
    tensors, starts = rule_inputs(device, by_channel, tokens=130), boundaries([30, 10, 80], device, start=3)
    clean = all_results(delta_rule, tensors, cu_seqlens=starts)
    for each in tensors.values():
        for tokens in (slice(3), slice(33, 43), slice(123, None)):
            each.data[0, tokens] = math.nan
    out, states, *gradients = all_results(delta_rule, tensors, cu_seqlens=starts)
    assert torch.equal(states[::2], clean[1][::2]) and states[1].isnan().all()
    for found, wanted in zip([out, *gradients], [clean[0], *clean[2:]], strict=True):
        assert all(torch.equal(found[0, part], wanted[0, part]) for part in (slice(33), slice(43, None)))
        assert (found[0, :3] == 0).all() and (found[0, 123:] == 0).all() and (found[0, 3:33] != 0).any()


@pytest.mark.parametrize("starts", [[0, 80, 40, 120], [0, 130], [-1, 120]], ids=str)
def test_bad_boundaries_raise(device, by_channel, starts):
    with pytest.raises(IndexError, match=r"`cu_seqlens\[\d\]`"):
        delta_rule(
            **rule_inputs(device, by_channel, tokens=120), cu_seqlens=torch.tensor(starts, device=device)
        )
        stretto.check()


def test_strides_dtypes_and_unused_results(device, by_channel):
    tensors = rule_inputs(device, by_channel, 2, 70)
    joined = normal(device, BF16, 2, 70, 2 * 128 + 9)
    others = {
        "q": tensors["q"].detach().float().requires_grad_(),
        "k": tensors["k"].detach().transpose(1, 3).contiguous().transpose(1, 3),
        "v": joined[..., 1:257].unflatten(-1, (2, 128)).detach().requires_grad_(),
        "initial_state": normal(device, BF16, 2, 2, 128, 128).detach().mT.requires_grad_(),
    }
    others["g"] = tensors["g"].detach().to(BF16).requires_grad_()
    for result in range(2):
        ours, definition = (
            lambda f=f, result=result, **each: f(**each)[result] for f in (delta_rule, recurrences.delta_rule)
        )
        compare(ours, definition, tensors | others, near=in_16_bits)


@pytest.mark.parametrize("model", ["gdn", "narrow gdn", "kda", "mamba2", "wide mamba2"])
def test_a_large_batch_repeats_the_bits_of_each_member(device, model):
    """It has enough heads that two warp groups share a block, and each block takes several items."""
    batch, width = (40 if device == "cuda" else 2), (128 if model in ("gdn", "kda", "wide mamba2") else 64)
    if "mamba2" not in model:
        tensors, by_member = (
            rule_inputs(device, model == "kda", batch, 450, 2, 4, 128, width),
            set(DELTA_AXES),
        )
        function = functools.partial(delta_rule, use_qk_l2norm_in_kernel=True)
    else:
        tensors, by_member = mamba2_inputs(device, BF16, batch, 450, 2, 4, 128, width), {"x", "dt", "B", "C"}
        fixed = {name: tensors[name].detach() for name in ("A", "D")}
        function = functools.partial(
            recurrent.mamba_chunk_scan_combined, **fixed, return_final_states=True, dt_softplus=True
        )
    tensors = {name: each for name, each in tensors.items() if name in by_member}
    whole = all_results(function, tensors)
    assert all(map(torch.equal, whole, all_results(function, tensors)))
    for member in {0, batch // 2, batch - 1}:
        alone = all_results(function, {name: each[member : member + 1] for name, each in tensors.items()})
        assert all(torch.equal(each[member], own[0]) for each, own in zip(whole, alone, strict=True))


def test_a_view_whose_offsets_pass_two_to_the_31(device, by_channel):
    memory = torch.empty(2**31 + 2**27, dtype=BF16, device=device)
    tensors = rule_inputs(device, by_channel, tokens=130)
    tensors["v"] = memory.as_strided(tensors["v"].shape, (0, 2**24 + 2**10, 128, 1)).copy_(tensors["v"].data)
    compare(delta_rule, recurrences.delta_rule, tensors, near=in_16_bits)


@pytest.mark.parametrize("size", [40, 128])
def test_a_pack_touches_no_memory_before_its_tensors(device, by_channel, size):
    """Their rows are so far apart that a whole length before the first one there is no memory."""
    lengths, memory = [70, 0, 60], torch.empty(2**31 + 2**27, dtype=BF16, device=device)
    tensors, starts = rule_inputs(device, by_channel, 1, 130, 1, 2, size, 56), boundaries(lengths, device)
    for position, name in enumerate("qkv"):
        shape = tensors[name].shape
        view = memory.as_strided(shape, (0, 2**24, shape[3], 1), 1024 * position)
        tensors[name] = view.copy_(tensors[name].data).detach().requires_grad_()
    definition = each_alone(recurrences.delta_rule, starts.tolist(), DELTA_AXES, "initial_state")
    compare(functools.partial(delta_rule, cu_seqlens=starts), definition, tensors, near=in_16_bits)
