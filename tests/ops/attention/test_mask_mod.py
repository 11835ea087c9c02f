"""`mask_mod`, PyTorch's BlockMask and `create_block_mask`."""

import random

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex

import stretto
from stretto.flex_attention import BlockMask, and_masks, create_block_mask, noop_mask, or_masks
from tests.support.accuracy import randn
from tests.support.attention_cases import assert_close, boundaries, check, operands

BF16, FP32 = torch.bfloat16, torch.float32


def causal(b, h, i, j):
    return i >= j


def neighbourhood(b, h, i, j):
    return ((i // 18 - j // 18).abs() <= 2) & ((i % 18 - j % 18).abs() <= 3)


def documents(device):
    ids = torch.tensor([0] * 100 + [1] * 3 + [2] * 197, device=device)
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j) & (i - j < 150)


MASKS = {
    "causal": lambda device: causal,
    "everything": lambda device: noop_mask,
    "nothing": lambda device: lambda b, h, i, j: i < 0,
    "prefix": lambda device: or_masks(causal, lambda b, h, i, j: j < 140),
    "dilated": lambda device: and_masks(causal, lambda b, h, i, j: (i - j) % 3 == 0),
    "neighbourhood": lambda device: neighbourhood,
    "documents": documents,
    "holes": lambda device: lambda b, h, i, j: (i // 64 + j // 128) % 2 == 0,
    "by batch and head": lambda device: lambda b, h, i, j: (j // 128 == (h + b) % 3) & (i // 64 != h),
}


def through_block_mask(create=create_block_mask, **creating):
    def ours(query, key, value, mask_mod, **options):
        sizes = *query.shape[:3], key.shape[2]
        return stretto.attention(
            query, key, value, block_mask=create(mask_mod, *sizes, query.device, **creating), **options
        )

    return ours


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_mod(device, dtype, name):
    check(*operands(device, dtype, queries=270, keys=300, size=16), mask_mod=MASKS[name](device))


@pytest.mark.parametrize("block_size", [128, 16, (100, 256)], ids=str)
@pytest.mark.parametrize("name", ["causal", "documents", "by batch and head"])
def test_a_block_mask(device, name, block_size):
    ours = through_block_mask(BLOCK_SIZE=block_size)
    check(*operands(device, BF16, queries=270, keys=300, size=16), mask_mod=MASKS[name](device), ours=ours)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256)])
@pytest.mark.parametrize("name", ["documents", "by batch and head"])
def test_every_head_size(device, size, value_size, name):
    tensors = operands(
        device, BF16, batch=1, heads=3, kv_heads=1, queries=280, size=size, value_size=value_size
    )
    check(*tensors, mask_mod=MASKS[name](device))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("seed", range(6))
def test_random_masks_with_all_other_options(device, dtype, seed):
    pick = random.Random(seed)
    heads, kv_heads = pick.choice([(1, 1), (4, 2), (5, 1)])
    lengths, of_keys = ([pick.choice([0, 1, 63, 130, 200]) for _ in range(3)] for _ in range(2))
    options = {"q_offset": pick.choice([0, 9, "end"]), "window": pick.choice([None, (100, None), (140, 20)])}
    if seed % 2:
        options |= {"cu_seqlens": boundaries(lengths, device, 2), "cu_seqlens_k": boundaries(of_keys, device)}
    tensors = operands(
        device,
        dtype,
        2 - seed % 2,
        heads,
        kv_heads,
        sum(lengths) + 5,
        sum(of_keys) + 1,
        pick.choice([16, 72]),
    )
    coarse, fine = torch.rand(heads, 7, 7, device=device) < 0.6, torch.rand(11, 13, device=device) < 0.9
    head = (lambda h: h) if seed % 3 else (lambda h: 0)
    check(
        *tensors,
        sinks=randn(heads, dtype=dtype, device=device) if seed < 3 else None,
        mask_mod=lambda b, h, i, j: (
            coarse[head(h), i // 64 % 7, j // 128 % 7] & (fine[i % 11, j % 13] | (i > 100))
        ),
        score_mod=pick.choice([None, lambda s, b, h, i, j: s - (i - j).abs() / 100]),
        **options,
    )


def test_with_a_float_mask_that_gets_a_gradient(device):
    mask = randn(150, 150, dtype=FP32, device=device)
    check(*operands(device, FP32, queries=150, size=16), mask, mask_mod=MASKS["by batch and head"](device))


@pytest.mark.parametrize("size", [64, 128])
def test_causal_as_a_mask_mod_has_the_bits_of_the_built_in_one(device, size):
    tensors = operands(device, BF16, batch=1, queries=300, size=size)
    outs = [
        stretto.attention(*tensors, enable_gqa=True, **each)
        for each in ({"is_causal": True}, {"mask_mod": causal})
    ]
    gradients = [torch.autograd.grad(out, tensors, outs[0].detach()) for out in outs]
    assert torch.equal(*outs) and all(map(torch.equal, *gradients))


@pytest.mark.parametrize("options", [{}, {"BLOCK_SIZE": (48, 200)}, {"separate_full_blocks": False}], ids=str)
@pytest.mark.parametrize("name", MASKS)
def test_create_block_mask_equals_pytorchs(device, name, options):
    arguments = MASKS[name](device), 2, 3, 270, 300, device
    ours = create_block_mask(*arguments, **options)
    theirs = torch_flex.create_block_mask(*arguments, BLOCK_SIZE=options.get("BLOCK_SIZE", 128))
    assert (ours.shape, ours.BLOCK_SIZE, ours.mask_mod) == (theirs.shape, theirs.BLOCK_SIZE, theirs.mask_mod)
    if "separate_full_blocks" in options:
        assert ours.full_kv_num_blocks is None and torch.equal(ours.to_dense(), theirs.to_dense())
        return
    for name in (
        f"{kind}{axis}_{part}"
        for kind in ("", "full_")
        for axis in ("kv", "q")
        for part in ("num_blocks", "indices")
    ):
        found, wanted = getattr(ours, name), getattr(theirs, name)
        assert torch.equal(found, wanted) and found.dtype == wanted.dtype and found.is_contiguous(), name


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_the_lists_decide_and_full_blocks_are_not_masked(device, dtype):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    # The mask has no dimensions for the batch and the heads, and its lists are in no order.
    lists = ints([1, 0, 2]), ints([[2, 9], [9, 9], [2, 0]]), ints([1, 2, 0]), ints([[0, 9], [2, 1], [9, 9]])
    mask = BlockMask((180, 190), *lists, None, None, None, None, (64, 64), lambda b, h, i, j: j % 2 == 0)
    kinds = ints([[2, 0, 1], [0, 2, 2], [1, 0, 1]])

    def meant(b, h, i, j):
        return (kinds[i // 64, j // 64] == 2) | ((kinds[i // 64, j // 64] == 1) & (j % 2 == 0))

    def ours(mask_mod, **arguments):
        return stretto.attention(**arguments, block_mask=mask)

    check(*operands(device, dtype, queries=180, keys=190, size=16), mask_mod=meant, ours=ours)


def test_a_shared_block_mask_still_gives_the_mod_its_batch_and_head(device):
    def mod(b, h, i, j):
        return (i >= j) & ((i // 128 > j // 128) | ((j + b + h) % 4 != 0))

    def ours(query, key, value, mask_mod, **options):
        mask = torch_flex.create_block_mask(mask_mod, None, None, 256, 256, device)
        return stretto.attention(query, key, value, None, mask, **options)

    check(*operands(device, BF16, queries=256, size=16), mask_mod=mod, ours=ours)


def test_a_changed_tensor_is_always_seen(device):
    tensors, ends = (
        operands(device, BF16, kv_heads=4, queries=100, size=16),
        torch.tensor([50, 50], device=device),
    )
    mask = create_block_mask(lambda b, h, i, j: j < ends[b], 2, None, 100, 100, device)
    for end in (50, 20):
        ends.data.fill_(end)  # This does not even change its version.
        exact = stretto.attention(tensors[0], *[each[:, :, :end] for each in tensors[1:]]).double()
        for options in ({"block_mask": mask}, {"mask_mod": mask.mask_mod}):
            assert_close("out", stretto.attention(*tensors, **options), exact, BF16)
    out = stretto.attention(*tensors, block_mask=mask)
    ends += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(device, queries, keys):
    tensors = operands(device, BF16, queries=queries, keys=keys, size=16)
    tables = {"bias": randn(3, dtype=BF16, device=device)}
    mod = lambda s, b, h, i, j, bias: s + bias[j % 3]  # noqa: E731
    check(*tensors, mask_mod=causal, score_mod=mod, tables=tables, ours=through_block_mask())


def test_bad_indices_raise(device):
    tensors, ids = operands(device, BF16, kv_heads=4, queries=150, size=16), torch.zeros(149, device=device)

    def raises(pattern, function):
        with pytest.raises(IndexError, match=pattern):
            function()
            stretto.check()

    short = lambda b, h, i, j: ids[j] == 0  # noqa: E731
    raises("`mask_mod` in .* reads index 149", lambda: stretto.attention(*tensors, mask_mod=short))
    raises("`mask_mod` in .* reads index 149", lambda: create_block_mask(short, 1, 1, 150, 150, device))
    mask = create_block_mask(causal, 1, 1, 150, 150, device)
    mask.kv_indices[0, 0, 1, 0] = -1
    raises("lists the block -1", lambda: stretto.attention(*tensors, block_mask=mask))
    mask.kv_num_blocks[0, 0, 1], mask.kv_indices[0, 0, 1, 0] = 3, 1
    raises("counts 3 blocks in a row", lambda: stretto.attention(*tensors, block_mask=mask))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mask_mod", [lambda b, h, i, j: (i - j).abs() < 500, lambda b, h, i, j: (j < 1100) & (j % 2 == 0)]
)
def test_a_long_mask_takes_no_memory_for_its_empty_blocks(mask_mod):
    length = 131072
    tensors = operands("cuda", BF16, batch=1, heads=1, kv_heads=1, queries=length)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = stretto.attention(*tensors, mask_mod=mask_mod)
    out.backward(out.detach())
    assert torch.cuda.max_memory_allocated() - before < length**2 / 64
    last = [each.detach().double() for each in (tensors[0][:, :, -3:], *tensors[1:])]
    seen = mask_mod(
        0, 0, torch.arange(length - 3, length, device="cuda")[:, None], torch.arange(length, device="cuda")
    )
    assert_close("out", out[:, :, -3:], torch.nn.functional.scaled_dot_product_attention(*last, seen), BF16)
