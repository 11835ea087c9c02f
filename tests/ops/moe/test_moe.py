"""`stretto.moe` on one rank."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto import _native
from tests.support.accuracy import DTYPES, TILES, assert_as_accurate, compare, randn, tuning
from tests.support.graphs import captured
from tests.support.moe_cases import assert_equal, ours, problem, reference, vectors_for, with_gradients

BF16 = torch.bfloat16


def check(arguments, dtype, **options):
    return compare(*(functools.partial(each, **options) for each in (ours, reference)), arguments, dtype)[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_accuracy(device, dtype):
    check(problem(device, dtype), dtype)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1, "top_k": 1, "experts": 1},
        {"tokens": 3, "width": 13, "inner": 7},
        {"tokens": 20, "top_k": 19, "experts": 3},
        {"tokens": 2, "experts": 1024, "width": 8, "inner": 8},
    ],
    ids=str,
)
def test_odd_sizes(device, sizes):
    check(problem(device, BF16, **sizes), BF16)


@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(("width", "inner"), [(512, 384), (328, 200)])
def test_every_tile(tile, width, inner):
    arguments = problem("cuda", BF16, tokens=2500, width=width, inner=inner, experts=7, top_k=3)
    with tuning(**TILES[tile]):
        check([*arguments, *vectors_for(arguments[4])[:2]], BF16)


@pytest.mark.hopper
def test_many_routes_and_experts():
    check(problem("cuda", BF16, tokens=20011, width=256, inner=128, experts=300, top_k=8), BF16)


@pytest.mark.parametrize("norm", ["no norm", "plain", "one gain", "a gain each"])
def test_biases_and_the_norm(device, norm):
    arguments = problem(device, BF16)
    b13, b2, gains = vectors_for(arguments[4])
    gain = {"one gain": gains[0], "a gain each": gains}.get(norm)
    check([*arguments, b13, b2, gain], BF16, norm_eps=None if norm == "no norm" else 1e-5)


ACTIVATIONS = {
    "clamped": functools.partial(stretto.fn.clamped_swiglu, limit=2.0),
    "0 / 0 in padding": lambda gate, up: gate * up / (gate * gate + up * up).sqrt(),
    "normed": lambda gate, up: F.rms_norm(F.gelu(gate) * up, gate.shape[-1:], eps=1e-6),
    "ignores up": lambda gate, up: gate * gate,
    "ignores gate": lambda gate, up: up,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    check(problem(device, BF16), BF16, activation=ACTIVATIONS[name])


def test_clamped_swiglu_is_that_of_gpt_oss():
    gate, up = torch.tensor([-9.0, 1.0, 9.0]), torch.tensor([-9.0, 2.0, 9.0])
    wanted = [-9 * torch.tensor(-9 * 1.702).sigmoid() * -6, torch.tensor(1.702).sigmoid() * 3, 7 * 8]
    assert stretto.fn.clamped_swiglu(gate, up).tolist() == pytest.approx(list(map(float, wanted)), rel=1e-4)


def test_captured_tensors_get_gradients(device):
    def capturing(function):
        def call(power, slopes, *arguments):
            # At the zeros of padding, both of these gradients are NaN.
            return function(*arguments, activation=lambda g, u: (g * g).log() * slopes * u + power * (u / u))

        return call

    captured = [randn(dtype=BF16, device=device), randn(40, dtype=BF16, device=device)]
    compare(capturing(ours), capturing(reference), [*captured, *problem(device, torch.float32)], BF16)


def test_a_captured_tensor_without_a_slope_gets_zeros(device):
    x, *_ = arguments = problem(device, BF16)
    limits = randn(40, dtype=BF16, device=device)
    y = ours(*arguments, activation=lambda gate, up: torch.where(gate > limits, gate, up) + limits.detach())
    d_limits, dx = torch.autograd.grad(y.sum(), [limits, x], materialize_grads=True)
    assert dx.any() and not d_limits.any()


@pytest.mark.parametrize("counts", [[0, 37, 0, 1], [0, 0, 0, 0], [128, 0, 256, 129], [0, 0, 0, 600]], ids=str)
def test_empty_experts_get_zeros(device, counts):
    ids = torch.repeat_interleave(torch.tensor([*counts, 5]))
    arguments = problem(device, BF16, tokens=len(ids), top_k=1)
    arguments[1] = ids[torch.randperm(len(ids)), None].to(device, torch.int32)
    _, _, _, *of_experts = check([*arguments, *vectors_for(arguments[4])[:2]], BF16)
    for gradient in of_experts:
        assert [bool(gradient[:, expert].any()) for expert in range(4)] == [count > 0 for count in counts]


def test_no_tokens(device):
    arguments = problem(device, BF16, tokens=0)
    y, *gradients = check([*arguments, *vectors_for(arguments[4])], BF16, norm_eps=1e-5)
    assert y.shape == (0, 72) and not any(each.any() for each in gradients)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_token_keeps_its_bits_wherever_its_rows_lie(dtype):
    x, ids, *_ = arguments = problem("cpu", dtype)
    dy = torch.randn_like(x)
    y, dx, *_ = with_gradients(ours, arguments, dy)
    for first in range(1, 8):
        ids[:first] = -1
        moved_y, moved_dx, *_ = with_gradients(ours, arguments, dy)
        assert torch.equal(moved_y[first:], y[first:]) and torch.equal(moved_dx[first:], dx[first:])


def test_nan_stays_with_its_token_and_off_routes_are_never_read(device):
    x, ids, scores, w13, w2 = arguments = problem(device, BF16)
    ids[ids == 3] = ids[0] = -1
    dy = torch.randn_like(x)
    clean = with_gradients(ours, arguments, dy)
    with torch.no_grad():
        x[0] = dy[0] = w13[3] = w2[3] = scores[ids == -1] = float("nan")
    assert_equal(with_gradients(ours, arguments, dy), clean)
    with torch.no_grad():
        x[1], ids[1] = float("nan"), 0
    y, dx, *_ = with_gradients(ours, arguments, dy)
    assert y[1].isnan().all() and torch.equal(y[2:], clean[0][2:]) and torch.equal(dx[2:], clean[1][2:])


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone(device, wanted):
    arguments = problem(device, BF16)
    arguments += vectors_for(arguments[4])[:2]
    dy, leaves = torch.randn_like(arguments[0]), [each for each in arguments if each.requires_grad]
    y, *gradients = with_gradients(ours, arguments, dy)
    for position, leaf in enumerate(leaves):
        leaf.requires_grad_(position == wanted)
    torch.testing.assert_close(with_gradients(ours, arguments, dy), [y, gradients[wanted]])


def test_any_layout(device):
    x, ids, scores, w13, w2 = problem(device, BF16)

    def strided(function):
        def call(x, ids, scores, w13, w2):
            routed = (each.mT.contiguous().mT.view(3, 50, -1).transpose(0, 1) for each in (x, ids, scores))
            return function(*routed, w13.mT, w2.mT)

        return call

    transposed = [each.detach().mT.contiguous().requires_grad_() for each in (w13, w2)]
    compare(strided(ours), strided(reference), [x, ids, scores.float(), *transposed], BF16)
    assert torch.equal(ours(x[0], ids[0], scores[0], w13, w2), ours(x[:1], ids[:1], scores[:1], w13, w2)[0])


def test_autocast(device):
    arguments = problem(device, torch.float32)
    autocast = functools.partial(torch.autocast, device, BF16)

    def in_pytorch(x, *rest):
        return reference(x if x.dtype == torch.float64 else x.to(BF16), *rest)

    found, _ = compare(ours, in_pytorch, arguments, BF16, autocast)
    assert found[0].dtype == BF16


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("is_turned", [False, True])
def test_adding_gradients_to_buffers(device, dtype, is_turned):
    x, ids, _, w13, w2 = arguments = problem(device, BF16)
    ids[ids == 1] = -1
    before = [torch.randn_like(each, dtype=dtype) for each in (w13, w2)]
    buffers = [each.mT.contiguous().mT if is_turned else each.clone() for each in before]
    dy = torch.randn_like(x)
    ours(*arguments, add_gradients_to=buffers).backward(dy)
    assert w13.grad is None and w2.grad is None and x.grad is not None

    wide = [each.detach().double().requires_grad_() if each.requires_grad else each for each in arguments]
    exact, eager = with_gradients(reference, wide, dy.double()), with_gradients(reference, arguments, dy)
    for buffer, start, *gradients in zip(buffers, before, eager[3:], exact[3:], strict=True):
        assert_as_accurate(buffer, start + gradients[0].to(dtype), start + gradients[1], BF16)
        assert torch.equal(buffer[1], start[1])


def test_compiled(device):
    torch.compiler.reset()
    function = functools.partial(ours, activation=ACTIVATIONS["clamped"])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for tokens in (150, 70):
        arguments = problem(device, BF16, tokens=tokens)
        dy = torch.randn_like(arguments[0])
        assert_equal(with_gradients(compiled, arguments, dy), with_gradients(function, arguments, dy))


@pytest.mark.hopper
def test_a_graph_replays_under_new_routing():
    arguments = problem("cuda", BF16, tokens=900, width=256, inner=128, experts=8)
    ids, dy = arguments[1], torch.randn_like(arguments[0])
    graph, replayed = captured(lambda: with_gradients(ours, arguments, dy))
    for routing in (torch.randint_like(ids, 8), torch.full_like(ids, 5), torch.full_like(ids, -1)):
        ids.copy_(routing)
        graph.replay()
        assert_equal(replayed, with_gradients(ours, arguments, dy))


@pytest.mark.hopper
def test_new_token_counts_compile_nothing():
    def step(tokens):
        arguments = problem("cuda", BF16, tokens=tokens, width=256, inner=128)
        with_gradients(ours, arguments, torch.randn_like(arguments[0]))

    step(1001)
    counts = _native.compile_counts()
    for tokens in (1000, 1024, 2777, 8999):
        step(tokens)
    assert _native.compile_counts() == counts


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"expert_ids": zeros(150, 2)}, TypeError, "`expert_ids` is bfloat16"),
        ({"expert_ids": zeros(149, 2).long()}, ValueError, "`expert_ids` has shape [149, 2]"),
        (
            {"expert_ids": zeros(150, 0).long(), "scores": zeros(150, 0)},
            ValueError,
            "each token needs a route",
        ),
        ({"scores": zeros(150, 3)}, ValueError, "`scores` has shape [150, 3], but must be [150, 2]"),
        ({"w13": zeros(4, 72, 80)}, ValueError, "`w13` has shape [4, 72, 80], but must be [4, 80, 72]"),
        ({"w2": zeros(4, 72, 40).float()}, TypeError, "`w2` is float32"),
        ({"w13": zeros(0, 80, 72), "w2": zeros(0, 72, 40)}, ValueError, "must not be empty"),
        ({"b13": zeros(80)}, ValueError, "`b13` has shape [80], but must have 2 dimension"),
        ({"b13": zeros(1, 80)}, ValueError, "`b13` has shape [1, 80], but must be [4, 80]"),
        ({"norm_weight": zeros(72)}, ValueError, "`norm_eps` is not"),
        ({"norm_eps": -1.0}, ValueError, "`norm_eps` is -1,"),
        ({"norm_eps": torch.ones((), requires_grad=True)}, ValueError, "`norm_eps` requires a gradient"),
        ({"context": "world"}, TypeError, "`context` is a str"),
        ({"add_gradients_to": zeros(2)}, TypeError, "must be a pair"),
        ({"add_gradients_to": (None, zeros(4, 72, 80)[..., ::2])}, ValueError, "must be contiguous"),
        ({"activation": "silu"}, TypeError, "`activation` must be a function"),
        ({"activation": lambda g, u: (g, u)}, stretto.EpilogueError, "must return one tensor"),
        ({"activation": lambda g, u: g - u.mean(0)}, ValueError, "looks across tokens"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("x", "expert_ids", "scores", "w13", "w2"), problem("cpu", BF16), strict=True))
    with pytest.raises(error, match=re.escape(message)):
        stretto.moe(**{**arguments, **change})


@pytest.mark.parametrize("bad", [5, 57, -2, 2**40])
def test_an_id_that_is_neither_an_experts_nor_off_raises(device, bad):
    x, ids, *rest = problem(device, BF16)
    wrong = ids.clone()
    wrong[7, 1] = bad
    with pytest.raises(IndexError, match=rf"`expert_ids` .* holds {bad}, but must be in \[0, 4\)"):
        assert stretto.moe(x, wrong, *rest)[7].isnan().all()
        stretto.check()
    assert stretto.moe(x, ids, *rest).isfinite().all()


def test_a_buffer_is_added_to_only_if_its_weights_gradient_is_asked_for(device):
    x, ids, scores, *weights = problem(device, BF16)
    buffers = [torch.zeros_like(each, dtype=torch.float32) for each in weights]
    y = stretto.moe(x, ids, scores, *weights, add_gradients_to=buffers).sum()
    (dx,) = torch.autograd.grad(y, x, retain_graph=True)
    assert [bool(each.any()) for each in buffers] == [False, False]
    y.backward(inputs=[x, weights[1]], retain_graph=True)
    assert [bool(each.any()) for each in buffers] == [False, True] and torch.equal(x.grad, dx)
    y.backward()
    assert buffers[0].any() and all(each.grad is None for each in weights)
