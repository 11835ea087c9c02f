"""`score_mod`, and the gradients of the tensors that it indexes, against fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto.flex_attention import AuxRequest
from tests.support.accuracy import randn
from tests.support.attention_cases import assert_close, boundaries, check, operands, reference

BF16, FP32 = torch.bfloat16, torch.float32


def alibi(score, b, h, i, j):
    return score + (j - i) * torch.exp2(-(h + 1) * 2.0)


def relative(score, b, h, i, j, bias):
    return score + bias[h, (j - i).clamp(-20, 20) + 20]


def bucketed(score, b, h, i, j, bias):
    distance = (i - j).abs()
    far = 8 + (torch.log2(distance.clamp(min=8) / 8 + 1e-3) * 3).long()
    return score + bias[torch.where(distance < 8, distance, far.clamp(max=15)), h]


# Each has the shapes of its tables, for a batch of 2 with 4 heads, 150 queries and 200 keys.
MODS = {
    "alibi": (alibi, {}),
    "identity": (lambda score, b, h, i, j: score, {}),
    "constant": (lambda score, b, h, i, j: (i == j).float(), {}),
    "soft cap": (lambda score, b, h, i, j: 2 * torch.tanh(score / 2), {}),
    "negative slope": (lambda score, b, h, i, j: torch.where((i + j + b) % 3 == 0, -score, score.sin()), {}),
    "minus infinity": (lambda score, b, h, i, j: torch.where(j < i, score, -math.inf), {}),
    "activation": (lambda score, b, h, i, j: torch.log(F.gelu(score) + 1), {}),
    "relative": (relative, {"bias": (4, 41)}),
    "bucketed": (bucketed, {"bias": (16, 4)}),
    "from the end": (lambda score, b, h, i, j, bias: score + bias[i - j], {"bias": (200,)}),
    "slopes": (
        lambda score, b, h, i, j, slopes: score - slopes[h].abs() * (i - j).abs() / 50,
        {"slopes": (4,)},
    ),
    "temperature": (lambda score, b, h, i, j, heat: score + score * heat / 4, {"heat": ()}),
    "rows and columns": (
        lambda score, b, h, i, j, x, y: score * x[b, i].tanh() + y[j],
        {"x": (2, 150), "y": (200,)},
    ),
    "one table twice": (lambda score, b, h, i, j, x: score + x[i] * x[j], {"x": (200,)}),
    "dense": (lambda score, b, h, i, j, bias: score + bias[b, h, i, j], {"bias": (2, 4, 150, 200)}),
}


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", MODS)
def test_a_mod_and_its_tables(device, dtype, name):
    mod, shapes = MODS[name]
    tables = {key: randn(*shape, dtype=dtype, device=device) for key, shape in shapes.items()}
    check(*operands(device, dtype, queries=150, keys=200, size=32), score_mod=mod, tables=tables)


@pytest.mark.parametrize(("size", "value_size"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("is_trained", [False, True])
def test_every_head_size(device, size, value_size, is_trained):
    tensors = operands(device, BF16, batch=1, queries=140, size=size, value_size=value_size)
    bias = randn(4, 41, dtype=BF16, device=device, grad=is_trained)
    check(*tensors, score_mod=relative, tables={"bias": bias}, is_causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "softcap": 1.5},
        {"window": (30, 5), "q_offset": 17},
        {"is_causal": True, "q_offset": "end"},
        {"q_offset": -(2**35), "scale": 0.3},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float16, FP32])
def test_with_other_options(device, dtype, options):
    bias, sinks = randn(4, 41, dtype=dtype, device=device), randn(4, dtype=dtype, device=device)
    tensors = operands(device, dtype, batch=1, queries=70, keys=150, size=16)
    check(*tensors, sinks=sinks, score_mod=relative, tables={"bias": bias}, **options)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("q_offset", [0, "end"])
def test_positions_restart_in_each_packed_sequence(device, dtype, q_offset):
    packing = {
        "cu_seqlens": boundaries([70, 0, 1, 130], device, 3),
        "cu_seqlens_k": boundaries([90, 4, 0, 140], device),
    }
    tables = {"x": randn(140, dtype=dtype, device=device)}
    mod = lambda score, b, h, i, j, x: score + x[i] * x[j]  # noqa: E731
    tensors = operands(device, dtype, batch=1, queries=210, keys=240, size=16)
    check(*tensors, score_mod=mod, tables=tables, q_offset=q_offset, **packing)


def test_a_float_mask_is_added_after_the_mod(device):
    mask = randn(70, 70, dtype=FP32, device=device)
    check(*operands(device, FP32, queries=70, size=16), mask, score_mod=MODS["soft cap"][0])


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_dropout_follows_the_mod(device, dtype):
    tensors, mod = operands(device, dtype, batch=1, queries=64, size=64), MODS["negative slope"][0]

    def seeded(*args, **options):
        torch.manual_seed(1)
        return stretto.attention(*args, **options)

    identity = torch.eye(64, dtype=dtype, device=device).expand(1, 2, 64, 64)
    kept = seeded(tensors[0] * 0, tensors[1], identity, dropout_p=0.5, enable_gqa=True).detach().double() * 64
    check(*tensors, score_mod=mod, ours=seeded, kept=kept, dropout_p=0.5)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_huge_scores(device, dtype):
    # This form of ALiBi leaves out the query's position, which the softmax does not see.
    check(
        *operands(device, dtype, batch=1, queries=300, size=16),
        score_mod=lambda s, b, h, i, j: s + 4.0 * j,
        is_causal=True,
        slack=2 if dtype == BF16 else 64,
    )


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_row_of_the_most_negative_float_is_uniform(device, dtype):
    query, key, value = operands(device, dtype, kv_heads=4, queries=70, size=16)
    lowest = torch.finfo(FP32).min
    by_mod = stretto.attention(query, key, value, lambda s, b, h, i, j: torch.where(i < 0, s, lowest))
    by_mask = stretto.attention(query, key, value, torch.full((70, 70), lowest, device=device))
    for out in (by_mod, by_mask):
        assert_close("out", out, value.double().mean(2, keepdim=True).expand_as(out), dtype)
        assert all(each.isfinite().all() for each in torch.autograd.grad(out.sum(), (query, key, value)))


def test_integers_are_exact(device):
    ids = 10**15 + torch.randint(4, (70,), device=device)
    small = torch.randint(2**30, 2**31 - 1, (70,), dtype=torch.int32, device=device)

    def mod(score, b, h, i, j):
        hashed = (i * 2654435761 + j * 40503) % 1009
        wrapped = small[i] + small[j]
        return score + (ids[i] == ids[j]) + hashed / 500 + (wrapped // 2**27) / 8 + ((i - j) // 7 & 3)

    check(*operands(device, FP32, queries=70, size=16), score_mod=mod)


def test_vectors_are_written_out(device):
    query, key, value = operands(device, FP32, kv_heads=4, queries=70, size=16)
    rope_query, rope_key = (
        randn(2, 4, 70, 8, dtype=FP32, device=device),
        randn(2, 70, 8, dtype=FP32, device=device),
    )
    out = stretto.attention(
        query, key, value, lambda s, b, h, i, j: s + 0.25 * torch.dot(rope_query[b][h, i], rope_key[b, j, :])
    )
    trained = query, rope_query, rope_key
    joined = torch.cat([query, rope_query], -1), torch.cat([key, rope_key[:, None].expand(-1, 4, -1, -1)], -1)
    exact = reference(*[each.double() for each in (*joined, value)], scale=0.25)[0]
    upstream = torch.randn_like(out)
    assert_close("out", out, exact, FP32)
    for found, wanted in zip(
        torch.autograd.grad(out, trained, upstream),
        torch.autograd.grad(exact, trained, upstream.double()),
        strict=True,
    ):
        assert_close("a gradient", found, wanted.double(), FP32)


def test_an_embedding_and_a_tensor_computed_in_the_mod(device):
    tables = {"weight": randn(5, 4, dtype=FP32, device=device), "logs": randn(4, dtype=FP32, device=device)}

    def mod(score, b, h, i, j, weight, logs):
        is_traced = score.ndim == 0
        bias = F.embedding((i + j) % 5, weight)[h] if is_traced else weight[(i + j) % 5, h]
        return score * (logs / 4).exp()[h] + bias

    check(*operands(device, FP32, queries=40, size=16), score_mod=mod, tables=tables)


def test_a_backward_pass_that_the_user_wrote(device):
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return -gradient.clamp(-0.05, 0.05)

    check(*operands(device, FP32, queries=40, size=16), score_mod=lambda s, b, h, i, j: Clipped.apply(s))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_large_table_and_tiny_gradients(device, dtype):
    tables = {"bias": randn(4, 260, 260, dtype=FP32, device=device)}
    tensors = operands(device, dtype, queries=260, size=16)
    mod = lambda s, b, h, i, j, bias: s + bias[h, i, j]  # noqa: E731
    check(*tensors, score_mod=mod, tables=tables, is_causal=True)
    out = stretto.attention(*tensors, lambda *each: mod(*each, **tables), enable_gqa=True)
    upstream = torch.randn_like(out)
    large, tiny = (
        torch.autograd.grad(out, tables["bias"], upstream * each, retain_graph=True)[0]
        for each in (1, 2**-70)
    )
    assert torch.equal(tiny * 2.0**70, large)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_tables_gradient_repeats_bit_for_bit_and_keeps_a_nan(device, dtype):
    bias = randn(4, 41, dtype=FP32, device=device)
    out = stretto.attention(
        *operands(device, dtype, size=16), lambda *each: relative(*each, bias), enable_gqa=True
    )
    upstream = torch.randn_like(out)
    first, *later = (torch.autograd.grad(out, bias, upstream, retain_graph=True)[0] for _ in range(3))
    assert all(torch.equal(first, each) for each in later)
    upstream[0, 1, 5, 0] = math.nan
    assert torch.autograd.grad(out, bias, upstream)[0][1].isnan().any()


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("mod", [None, alibi])
def test_max_scores(device, dtype, mod):
    query, key, value = operands(device, dtype, kv_heads=4, queries=150, size=16)
    sinks = torch.full((4,), 50.0, device=device)
    options = {"window": (40, 0), "q_offset": -3, "softcap": 3.0 if mod else None, "sinks": sinks}
    out, aux = stretto.attention(query, key, value, mod, return_aux=AuxRequest(max_scores=True), **options)
    scores = query.double() @ key.double().mT / 4
    i, j = torch.arange(-3, 147, device=device)[:, None], torch.arange(150, device=device)
    if mod:
        scores = mod(3 * (scores / 3).tanh(), 0, torch.arange(4, device=device)[:, None, None], i, j)
    exact = scores.where((j <= i) & (j >= i - 40), -math.inf).amax(-1)
    assert_close("max_scores", aux.max_scores, exact, dtype)
    assert aux.lse is None and not aux.max_scores.requires_grad
    assert torch.equal(out, stretto.attention(query, key, value, mod, **options))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_no_read_passes_a_table_of_the_sequences_length(device, dtype):
    # The neighbours in memory are NaN, and the last tile has more rows than the sequence.
    memory = torch.full((400,), math.nan, device=device)
    table = memory[100:226].normal_().requires_grad_()
    check(
        *operands(device, dtype, queries=126, size=16),
        score_mod=MODS["one table twice"][0],
        tables={"x": table},
    )


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_bad_index_that_is_not_chosen_leaves_the_gradients_alone(device, dtype):
    def mod(s, b, h, i, j, table):
        index = i - j if s.ndim == 0 else (i - j).clamp(0, 9)
        return torch.where((i >= j) & (i - j < 10), s / table[index], s)

    table = (torch.rand(10, device=device) + 1).requires_grad_()
    check(*operands(device, dtype, batch=1, queries=40, size=16), score_mod=mod, tables={"table": table})


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_an_index_outside_its_table_raises_only_if_it_counts(device, dtype):
    tensors, table = operands(device, dtype, kv_heads=4, queries=150, size=16), torch.randn(10, device=device)
    exact = stretto.attention(*tensors, lambda s, b, h, i, j: s + table[(i - j).clamp(0, 9)], window=(9, 0))
    masked = stretto.attention(*tensors, lambda s, b, h, i, j: s + table[i - j], window=(9, 0))
    not_chosen = stretto.attention(
        *tensors, lambda s, b, h, i, j: torch.where((i >= j) & (i - j < 10), s + table[i - j], -math.inf)
    )
    by_mask_mod = stretto.attention(
        *tensors, lambda s, b, h, i, j: s + table[i - j], mask_mod=lambda b, h, i, j: (i >= j) & (i - j < 10)
    )
    for out in (masked, not_chosen, by_mask_mod):
        assert_close("out", out, exact.double(), dtype)
        assert torch.autograd.grad(out.sum(), tensors[0])[0].isfinite().all()
    stretto.check()
    with pytest.raises(
        IndexError, match=r"`score_mod` in .* reads index 10 of dimension 0 .* size there is 10"
    ):
        stretto.attention(*tensors, lambda s, b, h, i, j: s + table[i - j], window=(10, 0))
        stretto.check()
