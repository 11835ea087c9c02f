"""`stretto.write_pages` against PyTorch's indexing and casts."""

import math

import pytest
import torch

import stretto
from tests.support.accuracy import DTYPES
from tests.support.paged_cases import FP8, PAGE, dequantized, ints

SLOTS = [130, -1, 0, 63, 64, -7, 191]
KEPT = [token for token, slot in enumerate(SLOTS) if slot >= 0]
PLACE = [SLOTS[each] // PAGE for each in KEPT], slice(None), [SLOTS[each] % PAGE for each in KEPT]


def keys_and_values(device, dtype, size=40, value_size=24):
    """Two views of one projection's result."""
    both = torch.randn(len(SLOTS), 2, size + value_size).to(device, dtype)
    return both[..., :size], both[..., size:]


@pytest.mark.parametrize("page_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_only_the_slots_change(device, dtype, page_dtype):
    k, v = keys_and_values(device, dtype)
    k_pages = torch.randn(3, 2, PAGE, 40).to(device, page_dtype)
    v_pages = torch.randn(24, PAGE, 3, 2).to(device, page_dtype).permute(2, 3, 1, 0)
    expected = k_pages.clone(), v_pages.clone()
    for pages, rows in zip(expected, (k, v), strict=True):
        pages[PLACE] = rows[KEPT].to(page_dtype)
    stretto.write_pages(k, v, k_pages, v_pages, ints(SLOTS, device))
    assert torch.equal(k_pages, expected[0]) and torch.equal(v_pages, expected[1])


def fp8_pool(device, size):
    return torch.full((3, 2, PAGE, size), math.nan, dtype=FP8, device=device), torch.full(
        (3, PAGE, 2), math.nan, device=device
    ).transpose(1, 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fp8_has_a_scale_for_each_token_and_head(device, dtype):
    k, v = keys_and_values(device, dtype)
    k *= torch.logspace(-3, 3, 2 * len(SLOTS), device=device).view(-1, 2, 1)
    (k_pages, k_scales), (v_pages, v_scales) = fp8_pool(device, 40), fp8_pool(device, 24)
    stretto.write_pages(k, v, k_pages, v_pages, ints(SLOTS, device), k_scales, v_scales)
    for rows, pages, scales in ((k, k_pages, k_scales), (v, v_pages, v_scales)):
        rows, codes, scales = rows[KEPT].float().cpu(), pages.float().cpu(), scales.cpu()
        expected = rows.abs().amax(-1) / 448
        assert torch.equal(scales[PLACE], expected)
        assert torch.equal(codes[PLACE], (rows / expected[..., None]).clamp(-448, 448).to(FP8).float())
        assert codes.isfinite().sum() == rows.numel() and scales.isfinite().sum() == expected.numel()


def test_fp8_keeps_zeros_and_extremes_and_does_not_hide_infinity(device):
    k = torch.ones(len(SLOTS), 2, 8, device=device)
    k[0], k[2], k[3], k[4, 0, 5], k[6, 1, 0] = 0, 3e38, 2.0**-130, math.inf, math.nan
    pages, scales = fp8_pool(device, 8)
    stretto.write_pages(k, None, pages, None, ints(SLOTS, device), scales)
    found, expected = dequantized(pages, scales, torch.float32)[PLACE], k[KEPT]
    expected[~expected.isfinite().all(-1)] = math.nan
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("slot", [192, 2**31 - 1])
def test_a_slot_beyond_the_pool_is_reported_and_not_written(device, slot):
    memory = torch.zeros(4, 1, PAGE, 8, device=device)
    with pytest.raises(IndexError, match=rf"`slots\[1\]` in .* is {slot}, but .* in \[0, 191\]"):
        stretto.write_pages(memory[0, 0, :2, None] + 1, None, memory[:3], None, ints([5, slot], device))
        stretto.check()
    assert memory.sum() == memory[0, 0, 5].sum() == 8


def arguments():
    k, v = keys_and_values("cpu", torch.float32)
    pools = {"k_pages": torch.zeros(3, 2, PAGE, 40), "v_pages": torch.zeros(3, 2, PAGE, 24)}
    return {"k": k, "v": v, "slots": ints(SLOTS), **pools}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: {"k": a["k"][0]}, ValueError, r"`k` has 2 dimension\(s\), but must be \[tokens, heads"),
        (lambda a: {"v": a["k"]}, ValueError, r"`v` has shape \[7, 2, 40\], but must have the heads and"),
        (lambda a: {"v": a["v"][1:]}, ValueError, "`v` has 6 tokens, but `slots` has 7"),
        (lambda a: {"v": None}, ValueError, "`v` and `v_pages` must be given together"),
        (lambda a: {"k": a["k"].int()}, TypeError, "`k` is int32"),
        (lambda a: {"slots": a["slots"].long()}, TypeError, "`slots` is int64, but must be int32"),
        (lambda a: {"v_pages": a["v_pages"][:2]}, ValueError, "must have the pages and the heads of `k_pag"),
        (lambda a: {"v_pages": a["k_pages"][..., :24]}, ValueError, "as in MLA, leave out `v`"),
        (lambda a: {"v_pages": a["v_pages"][:1].expand(3, -1, -1, -1)}, ValueError, "repeats along"),
        (lambda a: {"k_pages": a["k_pages"].to(FP8)}, ValueError, r"needs `k_scales`.* \[3, 2, 64\]"),
        (lambda a: {"k_scales": torch.ones(3, 2, PAGE)}, ValueError, "Only float8_e4m3fn pages have scales"),
        (lambda a: {"k_pages": a["k_pages"].requires_grad_()}, ValueError, "has no backward pass"),
    ],
)
def test_bad_arguments(change, error, message):
    given = arguments()
    with pytest.raises(error, match=message):
        stretto.write_pages(**{**given, **change(given)})
    assert not given["k_pages"].any()
