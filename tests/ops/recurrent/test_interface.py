"""`stretto.recurrent` as users reach it: the Mamba-3 block, torch.compile, autocast and mistakes."""

import re

import pytest
import torch

import stretto
from examples import hybrid
from stretto import recurrent
from tests.support.attention_cases import boundaries
from tests.support.recurrent_cases import delta_inputs, mamba2_inputs, mamba3_inputs

BF16, FP32 = torch.bfloat16, torch.float32


def block(device, is_mimo):
    return recurrent.Mamba3(16, d_state=8, headdim=8, ngroups=2, is_mimo=is_mimo, mimo_rank=2, device=device)


@pytest.mark.parametrize("is_mimo", [False, True])
def test_the_block_continues_from_its_states_and_keeps_packed_sequences_apart(device, is_mimo):
    mixer, u = block(device, is_mimo), torch.randn(2, 20, 16, device=device)
    whole, states, parts = mixer(u), None, []
    for part in u.split([3, 16, 1], 1):
        out, states = mixer(part, states=states, return_states=True)
        parts.append(out)
    torch.testing.assert_close(torch.cat(parts, 1), whole)
    torch.testing.assert_close(
        mixer(u.view(1, 40, 16), cu_seqlens=boundaries([20, 20], device)).view(u.shape), whole
    )
    assert all(
        each.abs().sum() > 0 for each in torch.autograd.grad(whole.square().sum(), list(mixer.parameters()))
    )


def test_the_block_under_autocast(device):
    mixer, u = block(device, True), torch.randn(2, 20, 16, device=device)
    with torch.autocast(device, BF16):
        out = mixer(u)
    assert out.dtype == BF16 and (out - mixer(u)).norm() < 0.03 * out.norm()


@pytest.mark.parametrize("counts", [[12], pytest.param([12, 17, 23], marks=pytest.mark.slow)])
def test_under_torch_compile(device, counts):
    mixer, weight, gain = (
        block(device, False),
        torch.randn(16, 4, device=device),
        torch.randn(8, device=device),
    )

    def layer(u, starts, state):
        mixed, _ = recurrent.causal_conv1d(u, weight, activation="silu", cu_seqlens=starts)
        heads = mixer(mixed, cu_seqlens=starts).unflatten(-1, (2, 8))
        options = {
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
        }
        out, last = recurrent.chunk_kda(
            heads, heads, heads, heads, heads[..., 0], output_final_state=True, cu_seqlens=starts, **options
        )
        x = u.detach()[:, 0]
        stepped = recurrent.selective_state_update(state, x, x.abs(), -weight.abs(), x[:, :4], x[:, :4])
        return recurrent.gated_rms_norm(out, heads, gain), last, stepped, state

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for tokens in counts:
        u, starts = (
            torch.randn(1, tokens, 16, device=device, requires_grad=True),
            boundaries([5, tokens - 5], device),
        )
        results = [each(u, starts, torch.ones(1, 16, 4, device=device)) for each in (compiled, layer)]
        torch.testing.assert_close(
            *[(*each, *torch.autograd.grad(each[0].sum() + each[1].sum(), u)) for each in results]
        )


def planned(dtype=BF16, by_channel=False, batch=2, size=128, width=128, **options):
    tensors = delta_inputs("meta", dtype, batch, 70, by_channel, 2, 4, size, width)
    found = stretto.kernels(lambda *each: recurrent.chunk_kda(*each)[0], *tensors.values(), **options)
    return found.forward + found.backward


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float16}, "the values are float16"),
        ({"size": 256}, "the key size 256"),
        ({"size": 36}, "the key size 36"),
        ({"width": 16}, "the value size 16"),
        ({"architecture": 80}, "sm_80"),
    ],
)
def test_the_listing_says_why_a_call_takes_the_general_path(options, reason):
    found = planned(**options)
    assert all(each.kind == "map" for each in found)
    assert reason in found[0].obstacle


@pytest.mark.parametrize("rank", [3, 4])
def test_the_mimo_form_is_chunked_if_its_rank_divides_eight(rank):
    found = stretto.kernels(
        recurrent.mamba3_mimo_combined, **mamba3_inputs("meta", BF16, rank, 1, 9, 1, 2, 64, 32)
    )
    assert any(each.obstacle for each in found.forward + found.backward) == (rank == 3)


def test_the_general_path_compiles_without_warnings():
    assert "warning" not in planned(size=12)[0].compiler_log


def planned_for_mamba2(batch):
    tensors = mamba2_inputs("meta", BF16, batch, 70, 2, 4, 128, 64)
    del tensors["z"]
    found = stretto.kernels(
        lambda *each: recurrent.mamba_chunk_scan_combined(**dict(zip(tensors, each, strict=True))),
        *tensors.values(),
    )
    return found.forward + found.backward


@pytest.mark.parametrize(
    "plan",
    [
        lambda: planned(batch=64),
        pytest.param(lambda: planned(batch=64, by_channel=True), marks=pytest.mark.slow),
        pytest.param(lambda: planned_for_mamba2(64), marks=pytest.mark.slow),
    ],
    ids=["gdn", "kda", "mamba2"],
)
def test_no_wgmma_is_serialized_and_only_the_gradients_spill(plan):
    found = [each for each in plan() if each.kind == "recurrent"]
    names = [each.name.removeprefix("stretto_recurrent_") for each in found]
    assert names == ["prepare", "outputs", "prepare", "states", "reverse", "gradients"]
    for name, kernel in zip(names, found, strict=True):
        assert not re.search("serialized|injected|warning", kernel.compiler_log), kernel.compiler_log
        assert kernel.spill_bytes <= (768 if name == "gradients" else 0), name


def test_the_example_learns_to_recall():
    losses = hybrid.train(steps=120, device="cpu")
    assert losses[0] > 2 and losses[-1] < losses[0] / 2


def delta(**changes):
    return lambda: recurrent.chunk_gated_delta_rule(**delta_inputs("cpu", FP32, tokens=3) | changes)


def mamba2(**changes):
    return lambda: recurrent.mamba_chunk_scan_combined(**mamba2_inputs("cpu", FP32, tokens=3) | changes)


def mamba3(**changes):
    return lambda: recurrent.mamba3_siso_combined(**mamba3_inputs("cpu", FP32, tokens=3) | changes)


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (delta(g=torch.ones(2, 4, 3)), ValueError, r"`g` has shape \[2, 4, 3\], but must be \[2, 3, 4\]"),
        (
            delta(v=torch.ones(2, 3, 3, 5), g=X[..., :3], beta=X[..., :3]),
            ValueError,
            "3 heads, which is not a positive multiple",
        ),
        (delta(k=torch.ones(2, 3, 2, 12).double()), TypeError, "`k` is torch.float64"),
        (
            delta(initial_state=torch.ones(2, 4, 20, 12)),
            ValueError,
            r"`initial_state` .* must be \[2, 4, 12, 20\]",
        ),
        (delta(cu_seqlens=torch.tensor([0, 3])), ValueError, "divides a batch of one"),
        (delta(cu_seqlens=[0, 3]), TypeError, "`cu_seqlens` must be a tensor"),
        (delta(cp_context=object()), TypeError, "has no option `cp_context`"),
        (delta(allow_neg_eigval=True), ValueError, "Pass both"),
        (delta(use_gate_in_kernel=True, A_log=torch.ones(3)), ValueError, "`A_log` has shape"),
        (mamba2(A=torch.ones(4, 12)), ValueError, "`A` has shape"),
        (mamba2(seq_idx=torch.zeros(3)), ValueError, "`seq_idx` has shape"),
        (mamba3(Angles=torch.ones(2, 3, 4, 7)), ValueError, "hold the pairs"),
        (mamba3(DT=X), ValueError, "`DT` has shape .* batch, heads and tokens"),
        (mamba3(Input_States=[X]), ValueError, "must have the angle, matrix, last key, last value"),
        (
            lambda: recurrent.causal_conv1d(X, torch.ones(4, 1, 2)),
            ValueError,
            r"`weight` has 3 dimension\(s\)",
        ),
        (
            lambda: recurrent.causal_conv1d(X, torch.ones(4, 2), activation="relu"),
            ValueError,
            "`activation` is 'relu'",
        ),
        (
            lambda: recurrent.gated_rms_norm(X, X, torch.ones(4), group_size=3),
            ValueError,
            "`group_size` is 3",
        ),
        (
            lambda: recurrent.gated_rms_norm(X, X, torch.ones(4), activation="tanh"),
            ValueError,
            '"silu" or "sigmoid"',
        ),
        (
            lambda: recurrent.selective_state_update(
                X[:1].expand(2, 3, 4), X[..., 0], X[..., 0], X[0], X[:, 0], X[:, 0]
            ),
            ValueError,
            "Clone it",
        ),
        (lambda: recurrent.Mamba3(100), ValueError, "must be a multiple of `headdim` 64"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
