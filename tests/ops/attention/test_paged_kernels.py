"""Which kernels a paged call takes on Hopper, and what their machine code holds. No GPU is needed."""

import re

import pytest
import torch

import stretto
from tests.support import machine_code
from tests.support.paged_cases import FP8, PAGE
from tests.support.planned_kernels import compiled, meta
from tests.support.slow import slow_but

BF16 = torch.bfloat16


def planned(size=128, value_size=None, requests=64, queries=1, page_dtype=BF16, pages=None, **options):
    """For 32 heads on 8, and up to 32768 keys."""
    keys, values = (
        meta(9, 8, PAGE, each, dtype=page_dtype, grad=False) for each in (size, value_size or size)
    )
    keys, values = pages or (keys, keys[..., :512] if size == 576 else values)
    tables = [
        meta(*shape, dtype=torch.int32, grad=False)
        for shape in ((requests, 512), (requests,), (requests + 1,))
    ]
    if page_dtype == FP8:
        options |= dict.fromkeys(("k_scales", "v_scales"), meta(9, 8, PAGE, dtype=torch.float32, grad=False))
    q = meta(requests * queries, 32, size, dtype=BF16 if page_dtype == FP8 else page_dtype, grad=False)
    return stretto.kernels(stretto.paged_attention, q, keys, values, *tables, **options)


def block_keys(kernel):
    return re.search(r"x (\d+) keys", kernel.configuration)[1]


@pytest.mark.parametrize(
    "sizes", [(8, 8), (64, 64), (80, 80), (64, 128), (192, 128), (192, 192), (256, 256)], ids=str
)
def test_keys_come_in_the_blocks_of_training(sizes):
    key, value = (meta(1, 1, 9, each, grad=False) for each in sizes)
    (trained,) = stretto.kernels(stretto.attention, key, key, value).forward
    for requests, queries, rows in ((500, 1, 32), (8, 8, 32), (8, 16, 64), (8, 17, 128), (200, 10, 128)):
        (paged,) = planned(*sizes, requests, queries).forward
        assert block_keys(paged) == block_keys(trained) and f" {rows} rows" in paged.configuration


def test_keys_are_split_only_if_that_is_allowed_and_the_card_would_idle():
    def names(**options):
        return [each.name.removeprefix("stretto_attention_") for each in planned(**options).forward]

    assert names(requests=1) == names(requests=64, exact=False) == ["paged"]
    assert names(requests=1, exact=False, window=(127, 0)) == ["paged"]
    assert names(requests=1, exact=False) == ["paged", "paged_merge"]
    assert planned(requests=1, exact=False).forward[1].configuration == "joins 16 parts"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"architecture": 80}, "sm_80, not Hopper"),
        ({"page_dtype": torch.float32}, "the dtype is float32"),
        ({"size": 20}, "the head size 20 is not a multiple of 8"),
        ({"size": 24, "page_dtype": FP8}, "the head size 24 of an FP8 cache is not a multiple of 16"),
        ({"size": 576, "page_dtype": FP8}, "FP8 keys of MLA"),
        ({"size": 576, "pages": [meta(9, 8, PAGE, each, grad=False) for each in (576, 512)]}, "size 576"),
        ({"pages": [meta(9, 8, 128, PAGE, grad=False).mT] * 2}, "the rows of `k_pages` are not contiguous"),
        ({"scale": -1.0}, "`scale` is not positive"),
    ],
)
def test_the_general_path_gives_its_reason(options, reason):
    (kernel,) = planned(**options).forward
    assert kernel.name == "stretto_attention_paged_general" and reason in kernel.obstacle


VARIANTS = {
    "decode": {},
    "fp8": {"page_dtype": FP8},
    "mla": {"size": 576},
    "mla-parts": {"size": 576, "requests": 1, "exact": False},
    "parts": {"size": 64, "requests": 1, "exact": False},
    **{f"decode-{size}": {"size": size} for size in (64, 192, 256)},
    **{f"fp8-{size}": {"size": size, "page_dtype": FP8} for size in (64, 192, 256)},
    **{f"prefill-{size}": {"size": size, "queries": 99} for size in (64, 128, 192, 256)},
    "prefill-192/128": {"size": 192, "value_size": 128, "queries": 99},
    "prefill-fp16-softcap": {"page_dtype": torch.float16, "queries": 99, "softcap": 30.0},
}


@pytest.mark.parametrize("name", slow_but(["decode"], VARIANTS))
def test_the_tuned_kernel_neither_spills_nor_waits_for_each_product(name):
    kernel = compiled(planned(**VARIANTS[name]))[0]
    listing = machine_code.listing(kernel)
    assert kernel.spill_bytes == 0 and "HGMMA" in listing
    assert ("UTMALDG" in listing) == (not name.startswith("fp8"))
    # Warp groups that trade registers would wait for ever if the block started with fewer than they expect.
    assert "USETMAXREG" not in listing or kernel.registers == 168
