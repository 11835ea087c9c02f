"""`linear_cross_entropy` against F.cross_entropy on real logits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import stretto
from tests.support.accuracy import DTYPES, compare
from tests.support.loss_cases import eager_loss, problem
from tests.support.slow import slow

BF16 = torch.bfloat16


def check(arguments, dtype, around=contextlib.nullcontext, **options):
    return compare(
        lambda x, w, target, bias: stretto.linear_cross_entropy(x, w, target, bias=bias, **options),
        lambda *given: eager_loss(*given, **options),
        arguments,
        dtype,
        around,
    )[0]


OPTIONS = [
    {},
    {"reduction": "sum", "chunk_tokens": 128},
    {"reduction": "none", "chunk_tokens": 200},
    {"label_smoothing": 0.1},
    {"z_loss": 1e-2, "reduction": "sum"},
    {"softcap": 3.0},
    {"softcap": 3.0, "label_smoothing": 0.2, "z_loss": 1e-3, "reduction": "none"},
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(device, dtype, options):
    loss, *_ = check(problem(device, dtype, bias=bool(options)), dtype, **options)
    assert loss.dtype == torch.float32


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": (1,)},
        {"vocabulary": 1},
        {"width": 37},
        {"tokens": (300,), "width": 136, "vocabulary": 4099},
        slow({"tokens": (700,), "width": 264, "vocabulary": 20011}),
        {"ignore_index": 7},
    ],
    ids=str,
)
def test_sizes(device, sizes):
    check(problem(device, BF16, **sizes), BF16, reduction="sum", ignore_index=sizes.get("ignore_index", -100))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("general", [False, True])
def test_logits_far_beyond_the_range_of_exp(device, reduction, general):
    arguments = problem(device, BF16)
    with torch.no_grad():
        arguments[0][1, ::9] *= 60
    with stretto.general_path() if general else contextlib.nullcontext():
        check(arguments, BF16, reduction=reduction, chunk_tokens=128)


def test_softcap_with_raw_logits_near_120(device):
    check(problem(device, BF16, scale=60.0), BF16, softcap=30.0)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_softcap_where_every_raw_logit_is_near_120(device, reduction):
    """The slope is about 0.001 everywhere, so no other logit hides an error in it."""
    x, w, *_ = arguments = problem(device, BF16, bias=True)
    with torch.no_grad():
        x[..., 0], w[:, 0] = 120, w[:, 0].sign()
    assert (F.linear(x, w).abs() - 120).abs().max() < 15
    check(arguments, BF16, softcap=30.0, reduction=reduction)


@pytest.mark.parametrize(("tokens", "width", "labels"), [(300, 2104, 3000), (5000, 16, 700), (5000, 16, 2)])
def test_rounding_spares_the_targets_term(device, tokens, width, labels):
    """The target's term is nearly all of dW here, so dW's error must be only that of its final rounding."""
    x, w, target, _ = problem(device, BF16, tokens=(tokens,), width=width, vocabulary=3000, scale=0.5)
    target = target.remainder(labels)
    wide = w.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(eager_loss(x.detach().double(), wide, target), wide)
    (found,) = torch.autograd.grad(stretto.linear_cross_entropy(x, w, target, chunk_tokens=8192), w)
    assert (found - exact).norm() < 1.05 * (exact.to(BF16) - exact).norm()


def test_confident_tokens_keep_their_small_loss_and_gradient(device):
    x, w, target, _ = problem(device, BF16, vocabulary=40, ignore_index=0)
    x = (w[target] * 40).detach().requires_grad_()
    exact_x = x.detach().double().requires_grad_()
    ours = stretto.linear_cross_entropy(x, w, target)
    exact = eager_loss(exact_x, w.detach().double(), target)
    assert exact < 1e-5
    torch.testing.assert_close(ours.double(), exact, rtol=1e-4, atol=0)
    found, wanted = torch.autograd.grad(ours, x)[0], torch.autograd.grad(exact, exact_x)[0]
    assert (found - wanted).norm() < 5e-3 * wanted.norm()


def test_a_tokens_loss_does_not_depend_on_the_others(device):
    x, w, target, _ = problem(device, BF16, tokens=(300,))
    alone = stretto.linear_cross_entropy(x, w, target, reduction="none")
    with torch.no_grad():
        x[200:] *= 100
    assert torch.equal(stretto.linear_cross_entropy(x, w, target, reduction="none")[:200], alone[:200])


@pytest.mark.parametrize("tokens", [0, 50])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_loss_of_nothing(device, tokens, reduction):
    x, w, target, bias = problem(device, BF16, tokens=(tokens,), bias=True)
    loss = stretto.linear_cross_entropy(x, w, target.fill_(-100), bias=bias, reduction=reduction)
    assert loss == 0 if reduction == "sum" else loss.isnan()
    # Squaring makes the upstream gradient NaN as well.
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(loss.square(), [x, w, bias]))


@pytest.mark.parametrize("trained", [0, 1, 3])
def test_frozen_inputs(device, trained):
    arguments = problem(device, BF16, bias=True)
    for position in (0, 1, 3):
        arguments[position].requires_grad_(position == trained)
    check(arguments, BF16)


def test_autocast(device):
    found = check(problem(device, torch.float32), BF16, lambda: torch.autocast(device, BF16))
    assert {each.dtype for each in found} == {torch.float32}


def test_backward_twice_gives_the_same(device):
    x, w, target, _ = problem(device, BF16)
    loss = 3 * stretto.linear_cross_entropy(x, w, target)
    first = torch.autograd.grad(loss, [x, w], retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, [x, w])))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reduction": "avg"}, ValueError, "`reduction` is 'avg'"),
        ({"label_smoothing": 2}, ValueError, "`label_smoothing` is 2"),
        ({"softcap": 0}, ValueError, "`softcap` is 0"),
        ({"z_loss": float("nan")}, ValueError, "`z_loss` is nan"),
        ({"target": torch.zeros(3, 101)}, TypeError, "must hold integer labels"),
        ({"target": torch.zeros(303, dtype=torch.long)}, ValueError, r"must be \[3, 101\]"),
        ({"bias": torch.zeros(5)}, ValueError, r"`bias` has shape \[5\]"),
        ({"class_weights": torch.ones(5)}, ValueError, r"`class_weights` has shape \[5\]"),
        ({"class_weights": torch.ones(1003, dtype=torch.long)}, TypeError, "`class_weights` is int64"),
        ({"class_weights": torch.ones(1003, requires_grad=True)}, ValueError, "`class_weights` requires a"),
        ({"weight": torch.zeros(1003, 72)}, TypeError, "`weight` is float32"),
        ({"weight": torch.zeros(0, 72, dtype=BF16)}, ValueError, "at least one label"),
    ],
)
def test_bad_arguments(change, error, message):
    x, w, target, _ = problem("cpu", BF16)
    with pytest.raises(error, match=message):
        stretto.linear_cross_entropy(**{"x": x, "weight": w, "target": target, **change})
