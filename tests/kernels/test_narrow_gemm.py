"""The narrow GEMM, which a decoding step takes for its few rows, gives the bits of the training GEMM."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

import stretto
from stretto._core import kernel_listing, runtime
from stretto._ops.layer.after_attention import Gains, second_half
from stretto._ops.layer.projections import Adapter, Norms, Projection
from tests.support.accuracy import TILES, randn, tuning, weight
from tests.support.epilogue_cases import CASES, arguments_for
from tests.support.layer_cases import (
    after_arguments,
    before_arguments,
    fused_after,
    fused_before,
    with_head_norms,
)
from tests.support.precision_cases import mlp_problem, our_mlp
from tests.support.slow import slow_but
from tests.support.workloads import decoded, frozen, with_epilogue

BF16 = torch.bfloat16


def epilogue(name, columns=1088, k=1216, dtype=BF16):
    def make(device, rows):
        return with_epilogue(CASES[name]), arguments_for(CASES[name], (rows,), columns, k, dtype, device)

    return make


def before(arguments=before_arguments, dtype=BF16, width=1024, **sizes):
    return lambda device, rows: (
        fused_before,
        arguments(device, dtype, batch=1, length=rows, width=width, **sizes),
    )


def partial_rope(device, rows):
    x, gain, weights, _, cos, sin = before_arguments(device, BF16, 1, rows, 256, 32, (12, 4, 4))
    return functools.partial(stretto.before_attention, head_size=128), [x, gain, *weights, cos, sin]


def after(dtype=BF16, **sizes):
    return lambda device, rows: (fused_after, after_arguments(device, dtype, rows, **sizes))


def adapted(device, rows):
    """Each product has a second, short term, and a norm follows each block."""

    def call(attention, residual, gain, weights, adapters):
        parts = [
            Projection(each, None, Adapter(*pair, 0.5)) for each, pair in zip(weights, adapters, strict=True)
        ]
        return second_half(
            attention, residual, parts, Gains(gain, gain, gain), Norms(1e-6), gating="gelu_tanh"
        )

    *tensors, weights, _ = after_arguments(device, BF16, rows, width=1024, inner=2048)
    adapters = [
        [weight(*shape, BF16, device) for shape in ((8, k), (n, 8))] for n, k in (w.shape for w in weights)
    ]
    return call, [*tensors, weights, adapters]


def in_fp8(width, inner):
    def make(device, rows):
        return our_mlp("fp8"), mlp_problem(device, BF16, rows, width, inner)

    return make


def head(softcap=None, vocabulary=5003):
    def make(device, rows):
        x, matrix = randn(rows, 320, dtype=BF16, device=device), weight(vocabulary, 320, BF16, device)
        targets = torch.randint(vocabulary, (rows,)).to(device)
        return functools.partial(stretto.token_logprobs, softcap=softcap), [x, matrix, targets]

    return make


CALLS = {
    "qkv_rope": before(heads=(16, 4, 4)),
    "qkv_rope_ragged": before(width=136, bias=True, dtype=torch.float16),
    "qkv_partial_rope": partial_rope,
    "qk_norm_rope": before(with_head_norms, head=128, heads=(8, 2, 2)),
    "mlp": after(width=2048, inner=4096),
    "mlp_ragged": after(bias=True),
    "mlp_lora": adapted,
    "mlp_fp8": in_fp8(1152, 2304),
    "mlp_fp8_ragged": in_fp8(136, 328),
    "head": head(vocabulary=9000),
    "capped_head": head(softcap=5.0),
    **{name: epilogue(name) for name in ("residual_norm", "row_reductions", "interleaved_rope", "positions")},
}
SLOW_CALLS = {name: epilogue(name) for name in CASES if name not in CALLS}


def assert_same_bits(make, counts):
    for rows in counts:
        function, arguments = make("cuda", rows)
        arguments = frozen(arguments)
        calls = [functools.partial(way, function) for way in (runtime.exactly, decoded)]
        kernel_listing.compile_all(
            [each for call in calls for each in stretto.kernels(call, *arguments).forward]
        )
        trained = tree_leaves(calls[0](*arguments))
        torch.cuda.synchronize()
        for settled in ((), tree_leaves(arguments)):
            for ours, wanted in zip(tree_leaves(calls[1](*arguments, settled=settled)), trained, strict=True):
                assert ours is wanted is None or torch.equal(ours, wanted), f"with {rows} rows"


def products_of(make, rows):
    function, arguments = make("meta", rows)
    found = stretto.kernels(functools.partial(decoded, function), *frozen(arguments)).forward
    return [each for each in found if each.kind != "map"]


@pytest.mark.hopper
@pytest.mark.parametrize("name", CALLS)
def test_the_bits_are_those_of_training(name):
    assert_same_bits(CALLS[name], (1, 13, 64, 200))


@pytest.mark.hopper
@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW_CALLS)
def test_so_they_are_for_every_epilogue(name):
    assert_same_bits(SLOW_CALLS[name], [13])


@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES)
def test_row_sums_follow_the_tile_of_training(tile):
    with tuning(**TILES[tile]):
        assert_same_bits(CALLS["residual_norm"], (3, 200))


@pytest.mark.parametrize("name", CALLS)
def test_only_few_rows_take_it(name):
    for rows, kernel in ((1, "narrow"), (64, "narrow"), (257, "gemm")):
        assert {each.name.split("_")[1] for each in products_of(CALLS[name], rows)} == {kernel}


@pytest.mark.parametrize("name", slow_but(["mlp_ragged"], CALLS))
def test_it_neither_spills_nor_waits_for_each_wgmma(name):
    for kernel in products_of(CALLS[name], 1):
        assert kernel.spill_bytes == 0 and "serialized" not in kernel.compiler_log
