"""The class weights and the metrics of `linear_cross_entropy`."""

import functools
import itertools

import pytest
import torch

import stretto
from tests.support.accuracy import DTYPES, assert_as_accurate, compare
from tests.support.loss_cases import eager_logprobs, eager_loss, on_path, problem
from tests.support.slow import slow_but

BF16 = torch.bfloat16
SMALL = {"tokens": (2, 37), "vocabulary": 403}
OPTIONS = {
    "plain": {},
    "smoothed": {"label_smoothing": 0.2, "chunk_tokens": 32},
    "z_loss": {"z_loss": 1e-2},
    "capped": {"softcap": 3.0, "chunk_tokens": 32},
    "all": {"softcap": 3.0, "label_smoothing": 0.1, "z_loss": 1e-2, "ignore_index": 7},
}
REDUCTIONS = ["mean", "sum", "none"]


def weighted(function, x, w, target, bias, weights, **options):
    return function(x, w, target, bias=bias, class_weights=weights, **options)


def check(arguments, weights, dtype, **options):
    functions = (stretto.linear_cross_entropy, eager_loss)
    compare(
        *(functools.partial(weighted, each, **options) for each in functions), [*arguments, weights], dtype
    )


@pytest.mark.parametrize(("name", "reduction"), list(itertools.product(OPTIONS, REDUCTIONS)))
@pytest.mark.parametrize("dtype", slow_but([BF16, torch.float32], DTYPES))
def test_class_weights(device, dtype, name, reduction):
    options = OPTIONS[name]
    arguments = problem(device, dtype, bias=True, ignore_index=options.get("ignore_index", -100), **SMALL)
    weights = (3 * torch.rand(403) - 0.5).relu().to(device, dtype)
    check(arguments, weights, dtype, reduction=reduction, **options)


@pytest.mark.parametrize("name", ["plain", "smoothed"])
def test_weights_that_sum_to_less_than_one(device, name):
    check(problem(device, BF16, **SMALL), 1e-4 * torch.rand(806, device=device)[::2], BF16, **OPTIONS[name])


@pytest.mark.parametrize("z_loss", [0, 1e-30])
@pytest.mark.parametrize("label", [-100, 5])
def test_the_mean_of_no_weight_is_nan_and_teaches_nothing(device, label, z_loss):
    x, w, target, _ = problem(device, BF16, **SMALL)
    weights = torch.ones(403, device=device)
    weights[5] = 0
    loss = stretto.linear_cross_entropy(x, w, target.fill_(label), class_weights=weights, z_loss=z_loss)
    assert loss.isnan()
    assert all(each.abs().max() < 1e-20 for each in torch.autograd.grad(loss, [x, w]))


@pytest.mark.parametrize("name", ["plain", "capped", "all"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_metrics(device, dtype, name):
    options = {"ignore_index": -100, **OPTIONS[name]}
    x, w, target, bias = problem(device, dtype, bias=True, ignore_index=options["ignore_index"], **SMALL)
    with torch.no_grad():
        x[1, ::9] *= 60  # These tokens overflow the first launch.
    wide = [each.detach().double() for each in (x, w, bias)]
    likeliest = torch.nn.functional.linear(*wide).argmax(-1)
    target[:, ::2] = likeliest[:, ::2]
    counts = target != options["ignore_index"]
    options["class_weights"] = torch.rand(403, device=device) if name == "all" else None

    loss, metrics = stretto.linear_cross_entropy(x, w, target, bias=bias, return_metrics=True, **options)
    assert torch.equal(metrics.correct, (target == likeliest) & counts)
    torch.testing.assert_close(metrics.accuracy, metrics.correct.sum() / counts.sum())
    eager = eager_logprobs(x, w, target, bias, **options)
    exact = eager_logprobs(*wide[:2], target, wide[2], **options)
    assert_as_accurate(metrics.logprob, eager[0], exact[0], dtype)
    assert_as_accurate(metrics.entropy, eager[1], exact[1], dtype)
    assert not any(each.requires_grad for each in metrics)

    alone = stretto.linear_cross_entropy(x, w, target, bias=bias, **options)
    torch.testing.assert_close(*((each, *torch.autograd.grad(each, [x, w, bias])) for each in (loss, alone)))


@pytest.mark.parametrize("general", [False, True])
def test_of_equal_logits_only_the_first_is_correct(device, general):
    w = torch.zeros(600, 8, dtype=BF16, device=device)
    w[[3, 4, 599]] = 1
    target = torch.tensor([3, 4, 599, 0], device=device)
    with on_path(general):
        _, metrics = stretto.linear_cross_entropy(torch.ones_like(w[:4]), w, target, return_metrics=True)
    assert metrics.correct.tolist() == [True, False, False, False]
    assert metrics.accuracy == 0.25


@pytest.mark.parametrize("tokens", [0, 9])
def test_the_accuracy_of_nothing(device, tokens):
    x, w, target, _ = problem(device, BF16, tokens=(tokens,))
    _, (accuracy, *by_token) = stretto.linear_cross_entropy(x, w, target.fill_(-100), return_metrics=True)
    assert accuracy.isnan()
    assert all(each.shape == target.shape and not each.any() for each in by_token)


def test_under_torch_compile():
    x, w, target, _ = problem("cpu", BF16, **SMALL)
    weights = torch.rand(403)

    def both(x, w):
        loss, metrics = stretto.linear_cross_entropy(x, w, target, class_weights=weights, return_metrics=True)
        listed = stretto.token_logprobs(x, w, target, top_k=3)
        return loss + listed.top_logprobs.mean(), *metrics, listed.top_labels

    results = [each(x, w) for each in (torch.compile(both, fullgraph=True, backend="aot_eager"), both)]
    assert all(map(torch.equal, *((*each, *torch.autograd.grad(each[0], [x, w])) for each in results)))
