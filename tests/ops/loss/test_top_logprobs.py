"""The `top_k` of `token_logprobs` against a stable sort of real logits."""

import random

import pytest
import torch
import torch.nn.functional as F

import stretto
from tests.support.accuracy import DTYPES, compare
from tests.support.loss_cases import eager_logprobs, eager_top_logprobs, on_path, problem
from tests.support.slow import slow_but

BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "chunk_tokens": 32}], ids=["default", "capped"])
def test_values_and_gradients(device, dtype, options):
    x, w, target, bias = problem(device, dtype, tokens=(2, 37), vocabulary=403, bias=bool(options))
    labels = stretto.token_logprobs(x, w, target, bias=bias, top_k=5).top_labels
    target[0] = labels[0, :, 1].where(target[0] >= 0, -100)
    temperature = (0.5 + torch.rand(2, 37, device=device)).requires_grad_() if options else 0.7

    def ours(x, w, bias, temperature):
        found = stretto.token_logprobs(x, w, target, bias=bias, temperature=temperature, top_k=5, **options)
        return found.logprob, found.entropy, found.top_logprobs

    def eager(x, w, bias, temperature):
        given = {**options, "temperature": temperature[..., None] if options else temperature}
        return *eager_logprobs(x, w, target, bias, **given)[:2], eager_top_logprobs(
            x, w, target, bias, labels, **given
        )

    compare(ours, eager, [x, w, bias, temperature], dtype)


@pytest.mark.parametrize("seed", slow_but(range(8), range(60)))
def test_the_order_with_many_ties(device, seed):
    """Small integers make every logit exact."""
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    vocabulary, tokens = choose([1, 191, 192, 193, 1000, 7001]), choose([1, 9, 70])
    k = min(vocabulary, choose([1, 2, 40, 200, 1024]))
    x, w = (torch.randint(-2, 3, (rows, 16)).to(device, BF16) for rows in (tokens, vocabulary))
    bias = (
        torch.zeros(vocabulary).masked_fill(torch.rand(vocabulary) < choose([0, 0.9]), -torch.inf).to(device)
    )
    bias[0] = 0
    target = torch.zeros(tokens, dtype=torch.long).masked_fill(torch.rand(tokens) < 0.2, -100).to(device)
    with on_path(seed % 4 == 3):
        found = stretto.token_logprobs(x, w, target, bias=bias, top_k=k, chunk_tokens=choose([None, 4]))
    logits = F.linear(x.double(), w.double(), bias.double())
    labels, counts = logits.sort(descending=True, stable=True).indices[:, :k], target[:, None] == 0
    assert torch.equal(found.top_labels, labels.where(counts, 0))
    wanted = logits.log_softmax(-1).gather(-1, labels).where(counts, 0)
    torch.testing.assert_close(found.top_logprobs, wanted.float())


def test_the_list_agrees_with_the_other_results_bit_for_bit(device):
    x, w, target, _ = problem(device, BF16)
    found = stretto.token_logprobs(x, w, target, top_k=3, temperature=0.7)
    assert all(map(torch.equal, found[:3], stretto.token_logprobs(x, w, target, temperature=0.7)))
    assert torch.equal(found.top_labels[..., 0], found.argmax)
    third = stretto.token_logprobs(x, w, found.top_labels[..., 2].where(target >= 0, -100), temperature=0.7)
    assert torch.equal(found.top_logprobs[..., 2], third.logprob)


def test_confident_tokens_keep_their_small_gradient(device):
    _, w, target, _ = problem(device, BF16, vocabulary=40, ignore_index=0)
    x = (w[target] * 40).detach().requires_grad_()
    wide = x.detach().double().requires_grad_()
    ours = stretto.token_logprobs(x, w, target, top_k=2).top_logprobs[..., 0].sum()
    exact = F.linear(wide, w.detach().double()).log_softmax(-1).amax(-1).sum()
    found, wanted = torch.autograd.grad(ours, x)[0], torch.autograd.grad(exact, wide)[0]
    assert (found - wanted).norm() < 5e-3 * wanted.norm()


def test_nan_gives_nan_and_labels_in_range(device):
    x, w, target, _ = problem(device, BF16, tokens=(5,), vocabulary=200, ignore_index=0)
    found = stretto.token_logprobs(x.detach().fill_(torch.nan), w, target, top_k=200)
    assert found.top_logprobs.isnan().all()
    assert ((found.top_labels >= 0) & (found.top_labels < 200)).all()


def test_no_tokens(device):
    x, w, target, _ = problem(device, BF16, tokens=(0, 3))
    found = stretto.token_logprobs(x, w, target, top_k=4)
    assert found.top_logprobs.shape == found.top_labels.shape == (0, 3, 4)
    assert not torch.autograd.grad(found.top_logprobs.sum(), w)[0].any()


@pytest.mark.parametrize(("k", "vocabulary"), [(0, 10), (-1, 10), (11, 10), (1025, 2000), (2.5, 10)])
def test_a_bad_k(k, vocabulary):
    x, w, target, _ = problem("cpu", BF16, tokens=(2,), vocabulary=vocabulary)
    with pytest.raises((ValueError, TypeError), match="`top_k`"):
        stretto.token_logprobs(x, w, target, top_k=k)
