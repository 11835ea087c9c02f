"""`stretto.paged_attention` against fp64 and against the bits of `stretto.attention`."""

import itertools
import math
import random

import pytest
import torch

import stretto
from tests.support.accuracy import DTYPES
from tests.support.attention_cases import boundaries
from tests.support.devices import cases
from tests.support.paged_cases import PAGE, Batch, ints

BF16 = torch.bfloat16
DECODE = [(1, 1), (63, 1), (64, 1), (65, 1), (0, 1), (129, 1), (400, 1)]
MIXED = [(130, 1), (70, 70), (0, 2), (5, 0), (300, 37), (128, 3)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("requests", "padding"), [(DECODE, 0), (MIXED, 5)], ids=["decode", "mixed"])
def test_each_dtype(device, dtype, requests, padding):
    Batch(device, dtype, requests, padding=padding).check()


@cases(
    "size, value_size",
    both=[(128, 128), (192, 128), (20, 12)],
    slow_on_gpu=[(8, 8), (80, 80), (64, 128), (192, 192), (256, 256), (264, 136)],
)
def test_head_sizes(device, size, value_size):
    for requests in (DECODE, MIXED):
        Batch(device, BF16, requests, heads=2, kv_heads=1, size=size, value_size=value_size).check()


@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (14, 2), (71, 1)])
def test_groups_that_do_not_divide_a_tile(device, heads, kv_heads):
    Batch(device, BF16, [(70, 1), (140, 11), (3, 3)], heads, kv_heads, size=16).check()
    Batch(device, BF16, [(70, 1), (140, 1)], heads, kv_heads, size=16).check()


@pytest.mark.parametrize("left", [0, 30, 64, 200])
def test_a_window_reads_nothing_before_it(device, left):
    Batch(device, BF16, [*MIXED, (400, 1)], window=(left, 0)).check()


@pytest.mark.parametrize("options", [{"softcap": 2.0}, {"scale": 0.3}, {"scale": -0.2}], ids=str)
def test_options_with_sinks(device, options):
    Batch(device, BF16, MIXED, padding=2).check(sinks=torch.randn(4, device=device), **options)


@cases(
    "dtype, size",
    both=[(BF16, 128), (torch.float32, 24)],
    slow_on_gpu=[(torch.float16, 64), (BF16, 80), (BF16, 192), (BF16, 256)],
)
def test_an_fp8_cache_stands_for_its_rounded_values(device, dtype, size):
    Batch(device, dtype, MIXED, 2, 1, size, is_fp8=True, window=(100, 0)).check()


@pytest.mark.parametrize("is_fp8", [False, True])
def test_mla_takes_its_values_from_its_keys(device, is_fp8):
    batch = Batch(device, BF16, [(130, 1), (0, 1), (67, 5)], 16, 1, 576, 512, is_latent=True, is_fp8=is_fp8)
    assert batch.v_pages.data_ptr() == batch.k_pages.data_ptr()
    batch.check(scale=192**-0.5)


@pytest.mark.parametrize("window", [None, (700, 0)], ids=str)
def test_keys_may_be_split_unless_exact(device, window):
    batch = Batch(device, BF16, [(1500, 2), (100, 1), (0, 1)], padding=1, window=window)
    batch.check(sinks=torch.randn(4, device=device), exact=False)


def test_any_strides(device):
    batch = Batch(device, BF16, MIXED, heads_inside=True)
    batch.check()
    out, _ = batch.attend()

    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0]

    tables = {name: spread(getattr(batch, name)) for name in ("page_table", "lengths", "query_starts")}
    assert torch.equal(batch.attend(q=batch.q.transpose(0, 1).contiguous().transpose(0, 1), **tables)[0], out)
    assert torch.equal(batch.attend(q=spread(batch.q))[0], out)
    batch.k_pages, batch.v_pages = spread(batch.k_pages), spread(batch.v_pages)
    batch.check()


@pytest.mark.parametrize("seed", range(12))
def test_random_batches(device, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    lengths = [choose([0, 1, 2, 63, 64, 65, 127, 128, 129, 191, 257]) for _ in range(choose([1, 3, 6]))]
    requests = [(each, min(choose([0, 1, 1, 4, 17, 66]), each or 3)) for each in lengths]
    kv_heads = choose([1, 2])
    batch = Batch(
        device,
        choose(DTYPES),
        requests,
        heads=kv_heads * choose([1, 3, 4]),
        kv_heads=kv_heads,
        size=choose([16, 64]),
        padding=choose([0, 1, 70]),
        is_fp8=choose([False, False, True]),
        heads_inside=choose([False, True]),
        window=choose([None, (0, 0), (63, 0), (100, None)]),
    )
    batch.check(sinks=choose([None, torch.randn(batch.q.shape[1], device=device)]))


def generated_in_chunks(sequences, chooser, **options):
    """Each sequence's outputs from a loop like an engine's, with random chunks, batches and pages."""
    _, key, value = sequences[0]
    device, width = key.device, max(-(-len(each[0]) // PAGE) for each in sequences)
    table = torch.randperm(len(sequences) * width, device=device).int().view(-1, width)
    k_pages, v_pages = (
        each.new_full((table.numel(), each.shape[1], PAGE, each.shape[2]), math.nan) for each in (key, value)
    )
    outputs = [[] for _ in sequences]
    done = [0] * len(sequences)
    while waiting := [number for number, each in enumerate(sequences) if done[number] < len(each[0])]:
        running = chooser.sample(waiting, chooser.randint(1, len(waiting)))
        ends = [min(done[each] + chooser.choice([1, 1, 5, 70]), len(sequences[each][0])) for each in running]
        spans = {each: torch.arange(done[each], end) for each, end in zip(running, ends, strict=True)}
        q, k, v = (torch.cat([sequences[each][i][span] for each, span in spans.items()]) for i in range(3))
        slots = torch.cat([table.cpu()[each, at // PAGE] * PAGE + at % PAGE for each, at in spans.items()])
        stretto.write_pages(k, v, k_pages, v_pages, slots.to(device, torch.int32))
        counts = list(map(len, spans.values()))
        out = stretto.paged_attention(
            q, k_pages, v_pages, table[running], ints(ends, device), boundaries(counts, device), **options
        )
        for each, end, rows in zip(running, ends, out.split(counts), strict=True):
            done[each] = end
            outputs[each].append(rows)
    return [torch.cat(each) for each in outputs]


@pytest.mark.parametrize("window", [None, (70, 0)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_generating_in_any_chunks_gives_the_bits_of_training_in_any_layout(device, dtype, window):
    if device != "cpu" and (dtype == torch.float32 or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("on a GPU, only the tuned kernels promise equal bits")
    lengths = [200, 65, 131]
    sequences = [[torch.randn(each, heads, 32).to(device, dtype) for heads in (4, 2, 2)] for each in lengths]
    options = {"window": window, "softcap": 20.0, "sinks": torch.randn(4, device=device)}
    generated = generated_in_chunks(sequences, random.Random(0), **options)

    def trained(rows, **layout):
        tensors = [torch.stack(each).transpose(1, 2) for each in zip(*rows, strict=True)]
        return stretto.attention(*tensors, is_causal=True, enable_gqa=True, **options, **layout).transpose(
            1, 2
        )

    def padded(left, right, tensors):
        return [torch.nn.functional.pad(each, (0, 0, 0, 0, left, right), value=3.0) for each in tensors]

    packed = [torch.cat(each) for each in zip(*sequences, strict=True)]
    assert torch.equal(trained([packed], cu_seqlens=boundaries(lengths, device))[0], torch.cat(generated))
    on_the_right = trained([padded(0, 200 - len(each[0]), each) for each in sequences])
    for sequence, row, expected in zip(sequences, on_the_right, generated, strict=True):
        length = len(expected)
        assert torch.equal(trained([sequence])[0], expected) and torch.equal(row[:length], expected)
        on_the_left = [padded(37, 0, sequence)]
        assert torch.equal(
            trained(on_the_left, cu_seqlens=boundaries([length], device, 37))[0, 37:], expected
        )
        if device == "cpu":
            mask = torch.arange(37 + length) >= 37
            assert torch.equal(trained(on_the_left, attn_mask=mask)[0, 37:], expected)


def test_nan_in_the_rest_of_a_page_stays_there(device):
    pages = torch.full((2, 1, PAGE, 64), math.nan, dtype=BF16, device=device)
    pages[0, :, :1] = pages[1, :, :3] = 1
    q = torch.ones(2, 2, 64, dtype=BF16, device=device)
    out = stretto.paged_attention(q, pages, pages, ints([[0], [1]], device), ints([1, 3], device))
    assert torch.equal(out, q)


def test_offsets_have_64_bits(device):
    # The CPU commits only the memory that is touched.
    pages = torch.empty(65537, 4, PAGE, 128, dtype=BF16, device=device)
    key = torch.randn(PAGE, 4, 128).to(device, BF16)
    for page in (0, 65536):
        stretto.write_pages(key, None, pages, None, ints(range(page * PAGE, (page + 1) * PAGE), device))
    assert torch.equal(pages[65536].transpose(0, 1), key)
    q = torch.randn(1, 4, 128).to(device, BF16)
    arguments = q, pages, pages, ints([[0]], device), ints([PAGE], device)
    expected = stretto.paged_attention(*arguments)
    pages[0] = math.nan
    arguments[3].fill_(65536)
    assert torch.equal(stretto.paged_attention(*arguments), expected) and expected.isfinite().all()


def test_a_window_of_512_at_position_600_sees_keys_89_to_600(device):
    keys = torch.zeros(10, 1, PAGE, 8, dtype=BF16, device=device)
    values = torch.zeros(10 * PAGE, 8, dtype=BF16, device=device)
    values[[88, 89, 600, 601], [0, 1, 2, 3]] = 512
    tables = ints([list(range(10))], device), ints([601], device)
    out = stretto.paged_attention(keys[0, :, :1], keys, values.view_as(keys), *tables, window=(511, 0))
    assert out[0, 0, :4].tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize(("tokens", "requests", "pages"), list(itertools.product([0, 3], [0, 2], [0, 1])))
def test_calls_without_work_give_zeros(device, tokens, requests, pages):
    q = torch.ones(tokens, 2, 8, dtype=BF16, device=device)
    pool = q.new_full((pages, 1, PAGE, 8), math.nan)
    zeros = torch.zeros(requests + 1, dtype=torch.int32, device=device)
    out, lse = stretto.paged_attention(q, pool, pool, zeros[1:, None], zeros[1:], zeros, return_lse=True)
    stretto.check()
    assert out.shape == q.shape and not out.any() and (lse == -math.inf).all()


@pytest.mark.gpu
@pytest.mark.parametrize("exact", [True, False])
def test_a_graph_replays_with_new_tables(exact):
    batch = Batch("cuda", BF16, [(700, 3), (70, 1)], padding=4)
    batch.attend(exact=exact)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = batch.attend(exact=exact)
    for lengths, starts in (([700, 70], [0, 3, 4]), ([65, 9], [0, 1, 8]), ([0, 70], [0, 0, 2])):
        batch.lengths.copy_(ints(lengths))
        batch.query_starts.copy_(ints(starts))
        graph.replay()
        assert torch.equal(out, batch.attend(exact=exact)[0])
