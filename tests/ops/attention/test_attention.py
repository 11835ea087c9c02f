"""`stretto.attention` against fp64, for each option and size."""

import contextlib
import math
import random

import pytest
import torch
import torch.nn.functional as F

import stretto
from tests.support.accuracy import DTYPES, randn
from tests.support.attention_cases import assert_close, boundaries, check, operands, reference, with_gradients
from tests.support.devices import cases
from tests.support.slow import slow

BF16 = torch.bfloat16
# One for each tuned kernel, with and without padding.
SIZES = [
    (64, 64),
    (128, 128),
    (192, 128),
    (192, 192),
    (256, 256),
    (8, 8),
    (72, 40),
    (40, 136),
    (136, 64),
    (248, 200),
]
POSITIONS = {
    "unmasked": {},
    "causal": {"is_causal": True},
    "end": {"is_causal": True, "q_offset": "end"},
    "ahead": {"is_causal": True, "q_offset": 77},
    "behind": {"is_causal": True, "q_offset": -150},
    "window": {"window": (130, 0)},
    "both sides": {"window": (20, 45)},
    "left open": {"window": (None, 3)},
    "right open": {"window": (3, None), "q_offset": 5},
    "diagonal": {"window": (0, 0)},
    "nothing": {"is_causal": True, "q_offset": -(2**35)},
}


on_each_path = pytest.mark.parametrize(
    ("device", "path"),
    [
        ("cpu", "reference"),
        *[pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("tuned", "general")],
    ],
    indirect=["path"],
)


@pytest.fixture
def path(request):
    with stretto.general_path() if request.param == "general" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [64, 128])
def test_each_dtype(device, dtype, size):
    check(*operands(device, dtype, size=size), is_causal=True)


@cases("size, value_size", both=[*SIZES, (20, 7), (264, 300)])
def test_each_head_size(device, size, value_size):
    tensors = operands(device, BF16, batch=1, queries=333, keys=290, size=size, value_size=value_size)
    check(*tensors, is_causal=True)
    check(*tensors)


@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize(("queries", "keys", "size"), [(300, 450, 64), (450, 300, 128), (200, 200, 256)])
@on_each_path
def test_each_band(device, path, positions, queries, keys, size):
    check(*operands(device, BF16, batch=1, queries=queries, keys=keys, size=size), **POSITIONS[positions])


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (7, 1), (12, 2)])
def test_grouped_heads(device, heads, kv_heads):
    check(*operands(device, BF16, heads=heads, kv_heads=kv_heads, queries=150), is_causal=True)


@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 300), (300, 1), (128, 128), (129, 257), (0, 5), (5, 0)]
)
def test_edge_lengths(device, queries, keys):
    check(*operands(device, BF16, queries=queries, keys=keys), is_causal=True, q_offset="end", slack=2)


def test_an_empty_batch(device):
    check(*operands(device, BF16, batch=0), sinks=randn(4, dtype=BF16, device=device))


@pytest.mark.parametrize("size", [64, 128, 256])
@on_each_path
def test_a_soft_cap(device, path, size):
    check(*operands(device, BF16, size=size), softcap=1.5, is_causal=True, scale=0.2)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@on_each_path
def test_sinks(device, path, dtype):
    sinks = torch.tensor([0.5, -math.inf, 6.0, -2.0], dtype=dtype, device=device, requires_grad=True)
    check(*operands(device, BF16), sinks=sinks, is_causal=True, q_offset=-30)


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.01])
def test_any_scale(device, scale):
    check(*operands(device, BF16, queries=90), scale=scale, is_causal=True)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("positions", ["unmasked", "causal", "both sides"])
@on_each_path
def test_packed_sequences(device, path, size, positions):
    packing = boundaries([130, 1, 0, 64, 290, 17], device, start=3)
    check(
        *operands(device, BF16, batch=1, queries=510, size=size), cu_seqlens=packing, **POSITIONS[positions]
    )


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_narrow_window_with_grouped_heads(device, size, is_packed):
    """On a GPU there are enough key blocks that the heads of a group are not divided."""
    kv_heads = 32 if device == "cuda" else 1
    tensors = operands(device, BF16, 1, 3 * kv_heads, kv_heads, queries=900, size=size)
    check(*tensors, window=(130, 10), cu_seqlens=boundaries([700, 200], device) if is_packed else None)


@pytest.mark.parametrize("size", [64, slow(128), slow(256)])
@pytest.mark.parametrize("source", ["out", "lse"])
def test_packed_rows_without_a_gradient(device, size, source):
    """The sequences have a gradient at the start, nowhere, in one late row of one head, and everywhere."""
    tensors = operands(device, BF16, batch=1, queries=1200, size=size)
    named = dict(zip(("query", "key", "value"), tensors, strict=True))
    options = {"is_causal": True, "cu_seqlens": boundaries([400, 200, 400, 200], device)}
    upstream = [torch.randn_like(tensors[0]), torch.randn_like(tensors[0][..., 0])]
    has_gradient = torch.zeros(1, 4, 1200, device=device, dtype=BF16)
    has_gradient[..., :70] = has_gradient[0, 2, 900] = has_gradient[..., 1000:] = 1
    upstream[0] *= has_gradient[..., None] * (source == "out")
    upstream[1] *= has_gradient * (source == "lse")
    found = with_gradients(
        lambda **each: stretto.attention(**each, **options, enable_gqa=True, return_lse=True), named, upstream
    )
    wide = {name: each.detach().double().requires_grad_() for name, each in named.items()}
    exact = with_gradients(lambda **each: reference(**each, **options), wide, upstream)
    for name in ("d_query", "d_key", "d_value"):
        assert_close(name, found[name], exact[name], BF16)
        # The lone row's share is too small to show in the whole.
        late, wanted = (each[name][:, :, 600:1000].double() for each in (found, exact))
        assert (late - wanted).norm() <= 0.02 * wanted.norm()
        assert not found[name][:, :, 70:600].any()


@on_each_path
def test_packed_keys_of_their_own(device, path):
    of_queries, of_keys = (
        boundaries([5, 140, 0, 70], device),
        boundaries([200, 90, 30, 0], device, dtype=torch.int64),
    )
    tensors = operands(device, BF16, batch=1, queries=215, keys=330)
    check(*tensors, cu_seqlens=of_queries, cu_seqlens_k=of_keys, is_causal=True, q_offset="end")


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 70, 90), (1, 4, 70, 90), (2, 4, 1, 90), (4, 70, 1)])
def test_a_mask(device, shape):
    tensors = operands(device, torch.float32, queries=70, keys=90, size=16)
    check(*tensors, attn_mask=torch.rand(shape).to(device) > 0.4, is_causal=True)
    bias = randn(*shape, dtype=torch.float32, device=device, grad=False)
    bias[torch.rand(shape) > 0.8] = -math.inf
    check(*tensors, attn_mask=bias.requires_grad_(), softcap=3.0, slack=4)


def dropout_factors(query, key, seed, dropout_p, **options):
    """With equal scores and one-hot values, the output shows which weights a seed drops."""
    keys, size = key.shape[2:]
    one_hot = torch.eye(keys, dtype=key.dtype, device=key.device).split(size, 1)
    parts = []
    for part in one_hot:
        torch.manual_seed(seed)
        value = F.pad(part, (0, size - part.shape[1])).expand_as(key)
        parts.append(
            stretto.attention(0 * query, key, value, dropout_p=dropout_p, enable_gqa=True, **options)
        )
    return (torch.cat(parts, -1)[..., :keys] != 0).double() / (1 - dropout_p)


@pytest.mark.parametrize("size", [64, 128, 256])
@on_each_path
def test_dropout_drops_the_same_weights_in_both_passes(device, path, size):
    query, key, value = operands(device, BF16, queries=270, size=size)
    kept = dropout_factors(query, key, 5, 0.3)

    def seeded(**arguments):
        torch.manual_seed(5)
        return stretto.attention(**arguments)

    check(query, key, value, ours=seeded, kept=kept, dropout_p=0.3, is_causal=True)


def test_dropout_is_independent_across_rows_keys_heads_and_calls(device):
    query, key, _ = operands(device, BF16, queries=256)
    first, second = (dropout_factors(query, key, seed, 0.25) - 1 for seed in (1, 2))
    limit = 5 * first.numel() ** -0.5
    assert abs(first.mean()) < limit
    for other in (second, *[first.roll(1, axis) for axis in range(4)], first.mT):
        assert abs((first * other).mean()) < 2 * limit


def test_dropping_everything_gives_zeros(device):
    tensors = operands(device, BF16)
    out = stretto.attention(*tensors, dropout_p=1.0, enable_gqa=True)
    assert not any(each.any() for each in (out, *torch.autograd.grad(out.sum(), tensors)))


LAYOUTS = {
    "heads outside": lambda t: t.contiguous(),
    "columns outside": lambda t: t.mT.contiguous().mT,
    "misaligned": lambda t: F.pad(t, (1, 2))[..., 1:-2],
    "sliced": lambda t: F.pad(t, (8, 8, 1, 1))[..., 1:-1, 8:-8],
    "broadcast": lambda t: t[:1, :1].expand_as(t),
    "one row": lambda t: t[:, :, :1].expand_as(t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    tensors = [
        LAYOUTS[layout](each.detach()).requires_grad_() for each in operands(device, BF16, queries=140)
    ]
    check(*tensors, is_causal=True, slack=4 if layout == "one row" else 1)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_results_follow_the_layout_of_their_arguments(device, is_transposed):
    tensors = [
        each if is_transposed else each.detach().contiguous().requires_grad_()
        for each in operands(device, BF16)
    ]
    out = stretto.attention(*tensors, enable_gqa=True)
    assert out.stride() == tensors[0].stride() and not out._is_view()
    for gradient, tensor in zip(torch.autograd.grad(out.sum(), tensors), tensors, strict=True):
        assert gradient.stride() == tensor.stride()


def test_gradients_of_cached_keys_and_values_follow_the_layout_of_the_query(device):
    query, *projected = operands(device, BF16)
    cached = [each.contiguous() for each in projected]
    found, expected = (
        torch.autograd.grad(stretto.attention(query, *each, enable_gqa=True).sum(), each)
        for each in (cached, projected)
    )
    for gradient, wanted in zip(found, expected, strict=True):
        assert gradient.transpose(1, 2).is_contiguous() and torch.equal(gradient, wanted)


@pytest.mark.parametrize("trained", range(3))
def test_one_gradient_alone(device, trained):
    tensors = [
        each.detach().requires_grad_(index == trained) for index, each in enumerate(operands(device, BF16))
    ]
    check(*tensors, is_causal=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(9, 8), (7, 8), (7, 4), (9, 7)],
        [(3, 9, 8), (3, 7, 8), (3, 7, 4), (3, 1, 7)],
        [(2, 3, 9, 8), (1, 3, 7, 8), (7, 4), (7,)],
        [(2, 1, 9, 8), (2, 3, 7, 8), (2, 1, 7, 4), (2, 1, 9, 7)],
        [(2, 5, 3, 9, 8), (5, 1, 7, 8), (2, 1, 3, 7, 4), (5, 1, 9, 7)],
        [(2, 5, 3, 9, 8), (2, 5, 3, 7, 8), (2, 5, 3, 7, 4), (9, 7)],
    ],
)
def test_it_broadcasts_like_pytorch(device, shapes):
    tensors = [randn(*shape, dtype=torch.float32, device=device) for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in tensors]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = F.scaled_dot_product_attention(*wide)
    out = stretto.attention(*tensors)
    pairs = zip(
        torch.autograd.grad(out.square().sum(), tensors),
        torch.autograd.grad(exact.square().sum(), wide),
        strict=True,
    )
    for found, wanted in [(out, exact), *pairs]:
        assert_close("a result", found, wanted, torch.float32)


@pytest.mark.parametrize("seed", range(24))
def test_random_calls(device, seed):
    draw = random.Random(seed)
    kv_heads, size = draw.randint(1, 3), draw.choice([24, 64, 96, 128, 256])
    options = {
        "is_causal": draw.random() < 0.6,
        "window": (draw.choice([None, draw.randint(0, 300)]), draw.choice([None, draw.randint(0, 300)])),
        "q_offset": draw.choice([0, "end", draw.randint(-100, 200)]),
    }
    batch, queries, keys = draw.randint(1, 2), draw.randint(1, 400), draw.randint(1, 400)
    if draw.random() < 0.5:
        batch, count = 1, draw.randint(1, 6)
        for name, length in (("cu_seqlens", queries), ("cu_seqlens_k", keys)):
            options[name] = torch.tensor(sorted(draw.randint(0, length) for _ in range(count)), device=device)
    heads = kv_heads * draw.randint(1, 4)
    sinks = randn(heads, dtype=torch.float32, device=device) if draw.random() < 0.4 else None
    torch.manual_seed(seed)
    check(
        *operands(device, BF16, batch, heads, kv_heads, queries, keys, size),
        sinks=sinks,
        slack=1.5,
        **options,
    )


@pytest.mark.hopper
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("positions", ["unmasked", "causal", "window", "packed"])
def test_many_waves_of_tiles_are_right_and_repeat(size, positions):
    if positions == "packed":
        options = {"is_causal": True, "cu_seqlens": boundaries([1900, 40, *[7] * 300, 1100], "cuda")}
        tensors = operands("cuda", BF16, 1, 16, 8, 5140, size=size)
    else:
        options, tensors = POSITIONS[positions], operands("cuda", BF16, 3, 24, 12, 1700, size=size)
    check(*tensors, **options)
    named, upstream = (
        dict(zip(("query", "key", "value"), tensors, strict=True)),
        [torch.randn_like(tensors[0])],
    )
    first, *others = (
        with_gradients(
            lambda **each: stretto.attention(**each, **options, enable_gqa=True, return_lse=True),
            named,
            upstream,
        )
        for _ in range(5)
    )
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.hopper
@pytest.mark.parametrize("scale", [0.125, 200.0])
def test_either_path_can_finish_what_the_other_began(scale):
    """A switch may change between the two passes. The second scale makes every row's exponents huge."""
    tensors = operands("cuda", BF16)
    upstream, gradients = torch.randn_like(tensors[0]), []
    for forward in (contextlib.nullcontext, stretto.general_path):
        # Small integers have exact products, so both paths see the same scores.
        whole = [each.detach().round().requires_grad_() for each in tensors]
        with forward():
            out = stretto.attention(*whole, scale=scale, enable_gqa=True)
        for backward in (contextlib.nullcontext, stretto.general_path):
            with backward():
                gradients += torch.autograd.grad(out, whole[2], upstream, retain_graph=True)
    for each in gradients[1:]:
        assert_close("dV", each, gradients[0].double(), BF16)
