"""Faults that other attention kernels have had, and the promises about equal bits."""

import math

import pytest
import torch

import stretto
from tests.support.accuracy import randn
from tests.support.attention_cases import assert_close, boundaries, check, operands, reference

BF16 = torch.bfloat16


def attend(*tensors, **options):
    return stretto.attention(*tensors, enable_gqa=True, return_lse=True, **options)


def keys_seen(device, queries, keys, **options):
    """For each query, the keys that have a weight."""
    zeros = torch.zeros(1, 1, max(queries, keys), 64, dtype=BF16, device=device)
    one_hot = torch.eye(keys, 64, dtype=BF16, device=device)[None, None]
    out, _ = attend(zeros[:, :, :queries], zeros[:, :, :keys], one_hot, **options)
    return [row.nonzero().flatten().tolist() for row in out[0, 0]]


def test_a_causal_mask_starts_at_the_top_left_unless_the_ends_are_aligned(device):
    assert keys_seen(device, 2, 5, is_causal=True) == [[0], [0, 1]]
    assert keys_seen(device, 2, 5, is_causal=True, q_offset="end") == [[0, 1, 2, 3], [0, 1, 2, 3, 4]]


def test_a_window_includes_both_ends(device):
    assert keys_seen(device, 12, 12, window=(3, 0))[9] == [6, 7, 8, 9]


def test_a_row_that_sees_nothing_is_zero_also_after_merging(device):
    tensors = operands(device, BF16, queries=6)
    parts = [attend(*tensors, is_causal=True, q_offset=-2) for _ in range(2)]
    for out, lse in (parts[0], stretto.merge_attention(*zip(*parts, strict=True))):
        assert not out[:, :, :2].any() and (lse[:, :, :2] == -math.inf).all()
        gradients = torch.autograd.grad(out.sum() + lse.exp().sum(), tensors, retain_graph=True)
        assert not gradients[0][:, :, :2].any() and all(each.isfinite().all() for each in gradients)


def test_a_row_that_sees_only_its_sink(device):
    sinks = torch.full((4,), 1.5, device=device)
    out, lse = attend(*operands(device, BF16, queries=6), sinks=sinks, is_causal=True, q_offset=-2)
    assert not out[:, :, :2].any()
    torch.testing.assert_close(lse[:, :, :2], torch.full_like(lse[:, :, :2], 1.5))


def test_very_negative_scores_are_no_mask(device):
    query, key, value = (each.detach() for each in operands(device, BF16, queries=150))
    # Whole numbers keep these scores exact in fp32.
    query, key = query.round(), key.round()
    query[..., 0], key[..., 0] = 496.0, -496.0
    found = check(query, key, value.requires_grad_(), is_causal=True)
    assert found["lse"].max() < -30000


def test_huge_scores_do_not_overflow(device):
    tensors = [
        torch.full((1, 1, 1, 64), 133120.0, dtype=BF16, device=device, requires_grad=True) for _ in range(3)
    ]
    out, _ = attend(*tensors)
    d_query, d_key, d_value = torch.autograd.grad(out.sum(), tensors)
    assert (out == 133120).all() and (d_value == 1).all() and not d_query.any() and not d_key.any()


def test_padded_keys_are_masked_in_the_backward_pass(device):
    query, key, value = (each.detach() for each in operands(device, torch.float16, 1, 1, 1, 1))
    tensors = [each.requires_grad_() for each in (query.fill_(2.0), key.fill_(-1.875), value)]
    upstream = torch.randn_like(value)
    d_query, d_key, d_value = torch.autograd.grad(attend(*tensors)[0], tensors, upstream)
    assert torch.equal(d_value, upstream) and d_query.abs().max() < 1e-5 and d_key.abs().max() < 1e-5


def test_rows_after_the_last_sequence_are_zero(device):
    tensors = operands(device, BF16, batch=1, heads=2, queries=946)
    found = check(*tensors, cu_seqlens=boundaries([500, 444], device), is_causal=True)
    assert not any(found[name][:, :, 944:].any() for name in ("out", "d_query", "d_key", "d_value"))


@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_sequence_has_the_same_bits_alone_in_a_batch_and_between_nans(device, size):
    def run(tensors, rows, member=0, **options):
        tensors = [each.detach().requires_grad_() for each in tensors]
        out, lse = attend(*tensors, is_causal=True, **options)
        results = (out, lse, *torch.autograd.grad(out, tensors, tensors[0].detach()))
        return [each[member, :, rows] for each in results]

    batch = operands(device, BF16, queries=300, size=size)
    alone = [each[1:] for each in batch]
    packed = [torch.nn.functional.pad(each, (0, 0, 37, 50), value=math.nan) for each in alone]
    expected = run(alone, slice(None))
    in_pack = run(packed, slice(37, 337), cu_seqlens=boundaries([37, 300, 50], device))
    for found in (run(batch, slice(None), member=1), in_pack):
        assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("window", [None, (150, 0)])
def test_a_row_has_the_same_bits_however_the_queries_are_chunked(device, size, window):
    query, key, value = operands(device, BF16, batch=1, queries=400, size=size)
    whole = attend(query, key, value, is_causal=True, window=window)
    for first, end in ((0, 1), (1, 171), (171, 399), (399, 400)):
        chunk = attend(
            query[:, :, first:end],
            key[:, :, :end],
            value[:, :, :end],
            is_causal=True,
            window=window,
            q_offset="end",
        )
        assert all(torch.equal(part, full[:, :, first:end]) for part, full in zip(chunk, whole, strict=True))


def test_the_cap_precedes_the_mask(device):
    query, key, value = operands(device, BF16, heads=2)
    assert torch.equal(attend(query, key, value, softcap=1.0, is_causal=True)[0][:, :, 0], value[:, :, 0])


def test_the_gradient_of_lse_alone(device):
    query, key, value = operands(device, BF16, 1, 1, 1, queries=3, keys=8)
    query = torch.zeros_like(query, requires_grad=True)
    _, lse = attend(query, key, value)
    d_query, d_value = torch.autograd.grad(lse.sum(), (query, value))
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(8)))
    assert_close("dQ", d_query, key.double().mean(2, keepdim=True).expand_as(query) / 8, BF16)
    assert not d_value.any()


@pytest.mark.parametrize("poisoned", range(3))
def test_a_nan_is_not_hidden(device, poisoned):
    tensors = [each.detach() for each in operands(device, BF16, 1, 1, 1)]
    tensors[poisoned][0, 0, 150, 3] = math.nan
    assert attend(*tensors, is_causal=True)[0][0, 0, 150, 3].isnan()


def test_a_nan_in_a_row_without_a_gradient_still_reaches_the_keys(device):
    query, key, value = operands(device, BF16, 1, 1, 1, queries=300)
    query.data[0, 0, 280, 3] = math.nan
    out, _ = attend(query, key, value, is_causal=True, cu_seqlens=boundaries([300], device))
    assert torch.autograd.grad(out[:, :, :10].sum(), key)[0][0, 0, :280].isnan().any()


def test_merged_parts_equal_the_whole(device):
    def in_parts(query, key, value, sinks, **options):
        parts = [
            stretto.attention(
                query,
                key[:, :, first:end],
                value[:, :, first:end],
                q_offset=-first,
                sinks=sinks if first == 0 else None,
                **options,
            )
            for first, end in ((0, 50), (50, 51), (51, 200))
        ]
        return stretto.merge_attention(*zip(*parts, strict=True))

    sinks = randn(4, dtype=torch.float32, device=device)
    check(*operands(device, BF16), sinks=sinks, ours=in_parts, is_causal=True, slack=1.5)


@pytest.mark.hopper
def test_memory_is_linear_at_128k_tokens():
    length = 128 * 1024
    query, key, value = operands("cuda", BF16, 1, 4, 1, length, size=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, _ = attend(query, key, value, is_causal=True)
    (d_query,) = torch.autograd.grad(out, query, query.detach())
    assert torch.cuda.max_memory_allocated() - before < 5 * query.nbytes

    last = query[:, :, -64:].detach().double().requires_grad_()
    exact, _ = reference(last, key.double(), value.double(), is_causal=True, q_offset="end")
    # An average of so many values is small.
    assert_close("out", 200 * out[:, :, -64:].double(), 200 * exact, BF16)
    assert_close(
        "dQ", 200 * d_query[:, :, -64:].double(), 200 * torch.autograd.grad(exact, last, last)[0], BF16
    )


@pytest.mark.hopper
@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 64), (128, 128)])
def test_a_pack_needs_no_memory_before_its_tensors(size, value_size):
    """Rows lie so far apart that one length before them is outside every allocation. Some boxes are empty."""
    lengths, stride = [1, 0, 70, 129, 56], 2**24
    dense = operands("cuda", BF16, 1, 1, 1, sum(lengths), size=size, value_size=value_size)
    torch.cuda.empty_cache()
    rows = torch.empty(sum(lengths), stride, dtype=BF16, device="cuda")
    parts = rows[None, None, :, : 2 * size + value_size].split([size, size, value_size], 3)
    spread = [part.copy_(each.detach()) for part, each in zip(parts, dense, strict=True)]

    def results(tensors):
        tensors = [each.detach().requires_grad_() for each in tensors]
        out, _ = attend(*tensors, is_causal=True, cu_seqlens=boundaries(lengths, "cuda"))
        return out, *torch.autograd.grad(out, tensors, torch.ones_like(out))

    assert all(map(torch.equal, results(spread), results(dense)))
