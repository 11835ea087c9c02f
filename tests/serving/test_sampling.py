"""The sampler, on given logits, against fp64 and against transformers' own filters."""

import math

import pytest
import torch
from transformers import generation

import stretto
from tests.support.accuracy import randn, weight
from tests.support.serving import planned_sampling, run_head

BF16 = torch.bfloat16


def on_logits(logits, device, prompt=(0,), samples=1, **options):
    """Every position has these logits."""
    head = torch.tensor(logits, dtype=torch.float32, device=device)[:, None]
    return run_head(
        head.new_ones(len(prompt) + options.get("max_tokens", 1), 1), head, [list(prompt)], samples, **options
    )


def tokens_of(results):
    return [token for drawn, _ in results for token, _, _ in drawn]


def test_a_log_probability_includes_the_temperature(device):
    for temperature, wanted in ((0.5, -0.01815), (0, -0.12693)):
        ((drawn, _),) = on_logits([2, 0], device, temperature=temperature, top_k=1)
        assert drawn[0][:2] == (0, pytest.approx(wanted, abs=1e-5))


@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1, None, 1), (0.3, None, 0.7), (2, 3.0, 1.3)])
def test_log_probabilities_are_those_of_token_logprobs(device, scale, softcap, temperature):
    x, head = (
        randn(300, 72, dtype=BF16, device=device, grad=False),
        weight(1001, 72, BF16, device, grad=False),
    )
    bias, prompt = randn(1001, dtype=BF16, device=device, grad=False), torch.randint(1001, (280,)).tolist()
    options = {
        "bias": bias,
        "scale": scale,
        "softcap": softcap,
        "temperature": temperature,
        "top_logprobs": 3,
    }
    ((drawn, finish),) = run_head(
        x, head, [prompt], scores=True, max_tokens=21, top_p=0.9, presence_penalty=1, **options
    )
    labels, found = (torch.tensor([each[field] for each in drawn], device=device) for field in (0, 1))
    assert finish == "length" and labels[:279].tolist() == prompt[1:]
    as_trl = {"temperature": temperature / scale, "softcap": softcap and softcap / scale}
    assert torch.equal(found, stretto.token_logprobs(x, head, labels, bias=bias, **as_trl).logprob)

    logits = scale * (x.double() @ head.double().T + bias.double())
    exact = ((logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature).log_softmax(
        -1
    )
    error = found - exact.gather(1, labels[:, None])[:, 0]
    assert error.abs().max() < 2e-5 and error.norm() < 1e-6 * found.norm()
    others = torch.tensor([each[2] for each in drawn], dtype=torch.float64, device=device)
    assert torch.equal(others[..., 0].long(), exact.topk(3).indices)
    torch.testing.assert_close(others[..., 1], exact.topk(3).values, rtol=0, atol=2e-5)


FILTERS = {
    "top_k": generation.TopKLogitsWarper,
    "top_p": generation.TopPLogitsWarper,
    "min_p": generation.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 5}, {"top_p": 0.6}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.7, "min_p": 0.05}],
    ids=str,
)
def test_tokens_have_their_distribution(device, filters):
    logits, count = torch.randn(37), 4000
    scores = logits[None].double() / 0.8
    for name, value in filters.items():
        scores = FILTERS[name](value)(None, scores)
    expected = count * scores[0].softmax(0)
    results = on_logits(logits.tolist(), device, samples=200, max_tokens=20, temperature=0.8, **filters)
    counts, kept = torch.tensor(tokens_of(results)).bincount(minlength=37), expected > 0
    assert counts.sum() == counts[kept].sum() == count
    freedom = kept.sum() - 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("seed", range(8))
def test_a_filter_changes_only_draws_that_it_does_not_keep(device, seed):
    torch.manual_seed(seed)
    logits = (torch.randn(3001) * 10 ** (seed % 4 - 2)).bfloat16().float()  # Many of them tie.
    top_k, top_p = int(torch.randint(1, 2500, ())), float(torch.rand(()))
    in_top_k = logits >= logits.topk(top_k).values[-1]
    mass = logits.double().where(in_top_k, -math.inf).softmax(0)
    kept = in_top_k & ((logits[None] > logits[:, None]).double() @ mass < top_p)
    forbidden = dict.fromkeys((~kept).nonzero()[:, 0].tolist(), -math.inf)
    filtered = on_logits(logits.tolist(), device, samples=20, top_k=top_k, top_p=top_p)
    assert filtered == on_logits(logits.tolist(), device, samples=20, logit_bias=forbidden)


def test_penalties_and_biases(device):
    logits, prompt, bias = torch.randn(12).double(), [3, 3, 7], {2: 0.8, 5: -math.inf, 7: 0.5}
    penalties = {"presence_penalty": 0.3, "frequency_penalty": 0.11, "repetition_penalty": 1.3}
    results = on_logits(
        logits.tolist(), device, prompt, max_tokens=60, temperature=0, logit_bias=bias, **penalties
    )
    wanted, biased = [], logits + torch.tensor([bias.get(each, 0) for each in range(12)])
    for _ in range(60):
        scores = generation.RepetitionPenaltyLogitsProcessor(1.3)(
            torch.tensor([prompt + wanted]), biased[None]
        )[0]
        counts = torch.tensor(wanted, dtype=torch.int64).bincount(minlength=12)
        wanted.append(int((scores - 0.3 * (counts > 0) - 0.11 * counts).argmax()))
    assert tokens_of(results) == wanted
    assert [logprob for _, logprob, _ in results[0][0]] == pytest.approx(
        logits.log_softmax(0)[wanted], abs=1e-6
    )


def test_a_constraint_sees_each_token_and_limits_the_next(device):
    seen = []

    def allowed(count, last):
        seen.append((count, last))
        return b"" if count == 3 else (1 << [31, 32, 69, None, 70][count]).to_bytes(12, "little")

    logits = [30.0] + [0.0] * 69
    ((drawn, finish),) = on_logits(logits, device, max_tokens=9, allowed=allowed, logit_bias={0: 5})
    assert [token for token, _, _ in drawn] == [31, 32, 69, 0] and finish == "invalid"
    assert seen == [(0, None), (1, 31), (2, 32), (3, 69), (4, 0)] and drawn[0][1] == pytest.approx(-30)


@pytest.mark.parametrize("temperature", [0, 1e-30])
def test_greedy_takes_the_likeliest(device, temperature):
    assert (
        tokens_of(on_logits([1, 3.5, 3, -2], device, samples=9, temperature=temperature, top_p=0.5))
        == [1] * 9
    )
    assert tokens_of(on_logits([-1, 0.0, -0.0, 0.0], device, temperature=0)) == [1]


@pytest.mark.parametrize(
    ("logits", "bias"), [([0, math.nan], {}), ([0, math.inf], {}), ([0, 1], {0: -math.inf, 1: -math.inf})]
)
def test_no_token_comes_from_logits_without_a_distribution(device, logits, bias):
    assert on_logits(logits, device, logit_bias=bias, top_k=1, top_p=0.5) == [[[], "invalid"]]


def test_on_hopper_it_is_one_gemm_and_three_small_kernels():
    assert [each.kind for each in planned_sampling()] == ["gemm", "map", "map", "map"]
