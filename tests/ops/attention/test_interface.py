"""How `stretto.attention` refuses bad input, and how it works with the rest of PyTorch."""

import math
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stretto
from stretto import _native
from tests.support import machine_code
from tests.support.attention_cases import boundaries, check, operands

BF16 = torch.bfloat16


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


PACKING = torch.tensor([0, 4, 6])
REFUSED = [
    ({"query": [1.0]}, TypeError, "`query` must be a tensor"),
    ({"query": zeros(8)}, ValueError, r"`query` has shape \[8\]"),
    ({"key": zeros(1, 4, 6, 8, dtype=torch.float32)}, TypeError, "`key` is float32, but `query` is bfloat16"),
    ({"value": zeros(1, 4, 6, 8, dtype=torch.float64)}, TypeError, "`value` is torch.float64"),
    ({"query": zeros(1, 4, 6, 8, dtype=torch.int32)}, TypeError, "`query` is int32"),
    ({"key": zeros(1, 4, 6, 16)}, ValueError, "`key` has a head size of 16, but `query` has 8"),
    ({"value": zeros(1, 4, 7, 8)}, ValueError, r"`value` has shape \[1, 4, 7, 8\]"),
    ({"value": zeros(1, 4, 6, 0)}, ValueError, "at least one head, of a size from 1"),
    ({"query": zeros(2, 4, 6, 8), "key": zeros(3, 4, 6, 8)}, ValueError, "do not broadcast"),
    ({"query": zeros(1, 8, 6, 8)}, ValueError, "enable_gqa=True"),
    (
        {"query": zeros(1, 6, 6, 8), "enable_gqa": True},
        ValueError,
        "6 heads, which is not a multiple of the 4",
    ),
    ({"query": zeros(1, 1, 1, 8).expand(1, 4, 2**28 + 1, 8)}, ValueError, "a length of at most"),
    ({"key": torch.zeros(1, 4, 6, 8, device="meta")}, ValueError, "`key` is on meta"),
    ({"attn_mask": zeros(6, 5)}, ValueError, r"`attn_mask` has shape \[6, 5\], but must broadcast"),
    ({"attn_mask": zeros(6, 6, dtype=torch.int64)}, TypeError, "`attn_mask` is int64"),
    ({"attn_mask": zeros(6, 6), "cu_seqlens": PACKING}, ValueError, "cannot be combined"),
    ({"sinks": zeros(3)}, ValueError, "one logit for each of the 4 heads"),
    ({"window": 4}, TypeError, r"\(n - 1, 0\)"),
    ({"window": (-1, 0)}, ValueError, "`window` holds -1"),
    ({"q_offset": "start"}, ValueError, '"end"'),
    ({"q_offset": 2**50}, ValueError, "`q_offset` is"),
    ({"softcap": 0.0}, ValueError, "`softcap` is 0"),
    ({"scale": math.nan}, ValueError, "`scale` is nan"),
    ({"dropout_p": 1.5}, ValueError, "`dropout_p` is 1.5"),
    ({"cu_seqlens": [0, 6]}, TypeError, "`cu_seqlens` must be a tensor"),
    ({"cu_seqlens": PACKING.float()}, TypeError, "`cu_seqlens` is float32"),
    ({"cu_seqlens": PACKING[None]}, ValueError, "a vector of boundaries"),
    ({"cu_seqlens": PACKING[:0]}, ValueError, "has 0 entries"),
    ({"cu_seqlens_k": PACKING}, ValueError, "Pass both"),
    ({"cu_seqlens": PACKING, "cu_seqlens_k": PACKING[:2]}, ValueError, "the same sequences"),
    ({"cu_seqlens": PACKING, "query": zeros(2, 4, 6, 8)}, ValueError, "a batch of one"),
    ({"cu_seqlens": PACKING, "query": zeros(1, 4, 9, 8)}, ValueError, "Pass `cu_seqlens_k`"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), REFUSED, ids=[each[2] for each in REFUSED])
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        stretto.attention(**{name: zeros(1, 4, 6, 8) for name in ("query", "key", "value")} | arguments)


def test_bad_arguments_of_merging():
    with pytest.raises(ValueError, match="`outs` has 1 entries and `lses` has 0"):
        stretto.merge_attention([zeros(2, 8)], [])
    with pytest.raises(ValueError, match=r"`lses\[1\]` has shape \[3\]"):
        stretto.merge_attention([zeros(2, 8)] * 2, [zeros(2), zeros(3)])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 150, 100, 200], r"\[2\]` in .* is 100, but must be in \[150, 200\]"),
        ([-1, 50, 100, 200], r"\[0\]` in .* is -1, but must be in \[0, 200\]"),
        ([0, 50, 100, 2**40], rf"\[3\]` in .* is {2**40}, but must be in \[100, 200\]"),
    ],
)
@pytest.mark.parametrize("name", ["cu_seqlens", "cu_seqlens_k"])
def test_bad_boundaries_are_reported(device, values, message, name):
    tensors, good = operands(device, BF16, batch=1), boundaries([50, 50, 100], device)
    packing = {"cu_seqlens": good, name: torch.tensor(values, device=device)}
    with pytest.raises(IndexError, match=name + message):
        stretto.attention(*tensors, enable_gqa=True, **packing).sum().backward()
        stretto.check()
    check(*tensors, cu_seqlens=good)


def step(function, tensors):
    out = function(*tensors)
    return [out, *torch.autograd.grad(out.square().sum(), tensors)]


def causal(query, key, value, **options):
    return stretto.attention(query, key, value, is_causal=True, enable_gqa=True, **options)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_compile_needs_one_graph_for_all_lengths(device, backend):
    def layer(query, key, value, packing):
        return causal(2 * query, key, value, window=(40, 0), cu_seqlens=packing).transpose(1, 2).flatten(2)

    torch._dynamo.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for index, lengths in enumerate(([30, 70], [90, 11, 52])):
        tensors, packing = operands(device, BF16, batch=1, queries=sum(lengths)), boundaries(lengths, device)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            found = step(lambda *each, packing=packing: compiled(*each, packing), tensors)
        assert all(
            map(torch.equal, found, step(lambda *each, packing=packing: layer(*each, packing), tensors))
        )


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_repeats_dropout(device, use_reentrant):
    def gradients(wrap):
        torch.manual_seed(1)
        tensors = operands(device, BF16)
        wrap(lambda *each: causal(*each, dropout_p=0.5), *tensors).square().sum().backward()
        return [each.grad for each in tensors]

    found = gradients(lambda *arguments: checkpoint(*arguments, use_reentrant=use_reentrant))
    assert all(map(torch.equal, found, gradients(lambda function, *each: function(*each))))


def test_autocast(device):
    tensors = operands(device, torch.float32)
    with torch.autocast(device, BF16):
        out = causal(*tensors)
    assert torch.equal(out, causal(*[each.bfloat16() for each in tensors]))
    assert torch.autograd.grad(out.sum(), tensors)[0].dtype == torch.float32


def test_there_is_no_double_backward():
    tensors = operands("cpu", BF16, queries=4)
    with pytest.raises(NotImplementedError, match="attention has no double backward"):
        torch.autograd.grad(causal(*tensors).sum(), tensors, create_graph=True)


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        step(causal, operands("cpu", BF16, queries=10))
    assert counter.get_total_flops() == 7 * 2 * (2 * 4 * 10 * 10 * 64)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_boundaries_and_draws_new_dropout():
    tensors, packing = operands("cuda", BF16, batch=1), boundaries([120, 80], "cuda")

    def work():
        return step(lambda *each: causal(*each, cu_seqlens=packing), tensors), causal(
            *tensors, dropout_p=0.5
        ).detach()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            results, dropped = work()
        graph.replay()
        first = dropped.clone()
        packing[1] = 33
        graph.replay()
        assert all(map(torch.equal, results, work()[0])) and not torch.equal(first, dropped)


def planned(size=64, value_size=None, dtype=BF16, architecture=90, **options):
    tensors = operands("meta", dtype, batch=1, size=size, value_size=value_size)
    passes = stretto.kernels(causal, *tensors, architecture=architecture, **options)
    return passes.forward + passes.backward


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float32}, "the dtype is float32"),
        ({"size": 20}, "the head size 20"),
        ({"value_size": 264}, "the head size 264"),
        ({"architecture": 80}, "sm_80"),
        ({"attn_mask": zeros(200, 200)}, "`attn_mask`"),
        ({"scale": -1.0}, "`scale`"),
        ({"softcap": 1e4}, "`softcap`"),
    ],
)
def test_the_listing_says_why_a_call_takes_the_general_path(options, reason):
    found = planned(**options)
    assert reason in found[0].obstacle and all(each.kind == "map" for each in found)


def test_the_small_kernels_and_the_general_path_compile_for_an_older_card():
    sinks, bias = zeros(4).requires_grad_(), zeros(200, 200).requires_grad_()
    found = (
        planned(architecture=80, sinks=sinks, attn_mask=bias)
        + planned(architecture=80, cu_seqlens=PACKING)[:1]
    )
    assert len(found) == 8 and all(each.registers > 0 for each in found)


@pytest.mark.parametrize(
    "sizes",
    [
        (128, 128),
        *[
            pytest.param(each, marks=pytest.mark.slow)
            for each in ((64, 64), (192, 128), (192, 192), (256, 256))
        ],
    ],
)
def test_no_wgmma_is_serialized_and_the_inner_loops_do_not_spill(sizes):
    tuned = [each for each in planned(*sizes) if each.kind == "attention"]
    assert len(tuned) == 2
    for kernel in tuned:
        assert "serialized" not in kernel.compiler_log and kernel.spill_bytes < 128
    for kernel in tuned if sizes == (128, 128) else tuned[:1]:
        assert not machine_code.spills(machine_code.listing(kernel).splitlines())


def test_the_listing_prints_the_layouts_that_the_kernels_use():
    def in_cute(text):
        return re.sub(r"\d+", r"cute::Int<\g<0>>", text).replace("(", "cute::tuple<").replace(")", ">")

    configurations = "; ".join(each.configuration for each in planned(192, 128) if each.kind == "attention")
    tiles = re.findall(r"tile Sw<3,3,3> o (\((\d+),\(64,(\d)\)\)):([^;]+)", configurations)
    fragments = re.findall(r"fragment (\S+,(\d+)\)\)):([^;]+)", configurations)
    assert len(tiles) == 6 and len(fragments) == 2
    pairs = [
        (f"TileLayout<{rows}, {64 * int(panels)}>", shape, stride) for shape, rows, panels, stride in tiles
    ]
    pairs += [(f"AccumulatorLayout<{8 * int(count)}>", shape, stride) for shape, count, stride in fragments]
    source = "#include <kernels/attention/layouts.hpp>\nusing namespace stretto::abi::attention;\n"
    source += "static_assert(cute::is_same_v<TileSwizzle, cute::Swizzle<3, 3, 3>>);\n"
    for used, shape, stride in pairs:
        printed = f"cute::Layout<{in_cute(shape)}, {in_cute(stride)}>"
        source += (
            f"static_assert(cute::is_same_v<decltype(cute::coalesce({used}{{}})), "
            f"decltype(cute::coalesce({printed}{{}}))>);\n"
        )
    assert "error" not in _native.compile(source, 90)
