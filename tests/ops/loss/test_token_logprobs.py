"""`token_logprobs` against log_softmax on real logits."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import stretto
from tests.support.accuracy import DTYPES, compare
from tests.support.loss_cases import eager_logprobs, on_path, problem

BF16 = torch.bfloat16


def check(arguments, dtype, around=contextlib.nullcontext, results=slice(2), **options):
    return compare(
        lambda x, w, target, bias: stretto.token_logprobs(x, w, target, bias=bias, **options)[results],
        lambda *given: eager_logprobs(*given, **options)[results],
        arguments,
        dtype,
        around,
    )[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.7, "chunk_tokens": 100}, {"softcap": 3.0, "temperature": 0.5}], ids=str
)
def test_options(device, dtype, options):
    logprob, entropy, *_ = check(problem(device, dtype, bias=bool(options)), dtype, **options)
    assert logprob.dtype == entropy.dtype == torch.float32


@pytest.mark.parametrize("result", [0, 1], ids=["logprob", "entropy"])
def test_the_gradient_of_one_result(device, result):
    check(problem(device, BF16), BF16, results=slice(result, result + 1))


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": (1,)},
        {"tokens": ()},
        {"tokens": (0,)},
        {"vocabulary": 1},
        {"vocabulary": 384},
        {"vocabulary": 193},
        {"width": 37},
        {"tokens": (35,), "width": 136, "vocabulary": 7001},
        {"ignore_index": 7},
    ],
    ids=str,
)
def test_sizes(device, sizes):
    check(problem(device, BF16, **sizes), BF16, ignore_index=sizes.get("ignore_index", -100))


@pytest.mark.parametrize("general", [False, True])
def test_logits_far_beyond_the_range_of_exp(device, general):
    arguments = problem(device, BF16)
    with torch.no_grad():
        arguments[0][1, ::9] *= 60
    with on_path(general):
        check(arguments, BF16, chunk_tokens=128)


def test_softcap_with_raw_logits_near_120(device):
    check(problem(device, BF16, scale=60.0), BF16, softcap=30.0)


@pytest.mark.parametrize("general", [False, True])
def test_labels_that_the_bias_rules_out(device, general):
    x, w, target, bias = problem(device, BF16, bias=True)
    with torch.no_grad():
        bias[:500] = bias[-3:] = -torch.inf
    with on_path(general):
        check([x, w, target.where(target < 0, 500 + target % 500), bias], BF16)


def test_logits_that_are_all_negative(device):
    """The last tile reaches past the vocabulary, where its products are zero."""
    x, w, target, _ = problem(device, BF16, vocabulary=200)
    check([(x.abs() * 9).detach().requires_grad_(), -w.detach().abs(), target, None], BF16)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("is_right", [True, False])
def test_confident_tokens_keep_their_small_entropy_and_its_gradient(device, general, is_right):
    _, w, likeliest, _ = problem(device, BF16, vocabulary=400, ignore_index=0)
    w = F.normalize(w.detach(), dim=1)
    x = (w[likeliest] * 36).requires_grad_()
    exact_x, target = x.detach().double().requires_grad_(), likeliest if is_right else (likeliest + 1) % 400
    with on_path(general):
        ours = stretto.token_logprobs(x, w, target)
        (found,) = torch.autograd.grad(ours.entropy.sum(), x)
    logprob, entropy, _ = eager_logprobs(exact_x, w.double(), target)
    (wanted,) = torch.autograd.grad(entropy.sum(), exact_x)
    assert entropy.max() < 1e-4
    torch.testing.assert_close(ours.logprob.double(), logprob, rtol=1e-4, atol=1e-14)
    torch.testing.assert_close(ours.entropy.double(), entropy, rtol=1e-4, atol=0)
    assert ((found - wanted).norm(dim=-1) < 1e-2 * wanted.norm(dim=-1)).all()


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("vocabulary", [5, 1003, 7001])
def test_argmax_is_the_first_of_ties(device, general, vocabulary):
    """Small integers make the logits exact, and many of them equal."""
    x, w, target, bias = problem(device, BF16, width=8, vocabulary=vocabulary, bias=True)
    x, w, bias = (torch.randint_like(each, -1, 2) for each in (x, w, bias))
    x[0, :5] = 0
    with on_path(general):
        ours = stretto.token_logprobs(x, w, target, bias=bias, temperature=0.3)
    exact = eager_logprobs(x.double(), w.double(), target, bias.double(), temperature=0.3)
    assert ours.argmax.dtype == torch.int64 and torch.equal(ours.argmax, exact[2])
    torch.testing.assert_close(tuple(ours[:2]), exact[:2], check_dtype=False, rtol=1e-5, atol=1e-6)


def test_argmax_tells_neighbouring_floats_apart(device):
    x, w, target, _ = problem(device, BF16, tokens=(3,))
    bias = torch.ones(1003, device=device)
    bias[[700, 705]] += torch.finfo(torch.float32).eps
    assert stretto.token_logprobs(x * 0, w, target.abs(), bias=bias).argmax.tolist() == [700] * 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "vocabulary"), [(72, 1536), (520, 7680), (16, 43)])
def test_a_tokens_results_do_not_depend_on_the_batch(device, dtype, width, vocabulary):
    if device == "cuda" and (dtype == torch.float32 or torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("on the general path, cuBLAS picks its kernel by the number of tokens")
    x, w, target, bias = problem(device, dtype, (263,), width, vocabulary, bias=True, ignore_index=0)

    @torch.no_grad()
    def results(x, target, **options):
        found = stretto.token_logprobs(x, w, target, bias=bias, temperature=0.7, **options)
        return torch.stack([each.double() for each in found], -1)

    whole = results(x, target)
    for picked in ([0], [262], [5, 3], list(range(100, 117)), torch.randperm(263).tolist()):
        assert torch.equal(results(x[picked], target[picked]), whole[picked])
    assert torch.equal(results(x, target, chunk_tokens=101), whole)
    assert torch.equal(results(F.pad(x, (1, 0))[:7, 1:], target[:7]), whole[:7])

    kept = torch.rand(263, device=device) < 0.3
    assert torch.equal(results(x, target.where(kept, -100))[kept], whole[kept])
    assert torch.equal(results(x.where(kept[:, None], x * 500), target)[kept], whole[kept])
    assert torch.equal(results(x.where(kept[:, None], torch.nan), target)[kept], whole[kept])


def test_a_nan_in_a_counted_token_shows(device):
    x, w, target, _ = problem(device, BF16, tokens=(9,), ignore_index=0)
    with torch.no_grad():
        x[4, 2] = torch.nan
    logprob, entropy, argmax = stretto.token_logprobs(x, w, target)
    assert logprob.isnan().nonzero().tolist() == entropy.isnan().nonzero().tolist() == [[4]]
    assert argmax[4] == 0


@pytest.mark.parametrize("trained", [0, 1, 3])
def test_frozen_inputs(device, trained):
    arguments = problem(device, BF16, tokens=(50,), bias=True)
    for position in (0, 1, 3):
        arguments[position].requires_grad_(position == trained)
    check(arguments, BF16)


def test_autocast(device):
    found = check(problem(device, torch.float32, bias=True), BF16, lambda: torch.autocast(device, BF16))
    assert {each.dtype for each in found} == {torch.float32}


@pytest.mark.parametrize("autocast", [False, True])
def test_torch_compile(device, autocast):
    def function(x, w, target, bias):
        with torch.autocast(device, BF16, enabled=autocast):
            found = stretto.token_logprobs(x, w, target, bias=bias, temperature=0.7)
            return found.logprob, found.entropy, found.argmax, stretto.linear_cross_entropy(x, w, target)

    def step(function, x, w, target, bias):
        logprob, entropy, argmax, loss = function(x, w, target, bias)
        gradients = torch.autograd.grad(logprob.sum() - entropy.square().sum() + loss, [x, w, bias])
        return logprob, entropy, argmax, loss, *gradients

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for length in (16, 25, 7):
        arguments = problem(device, torch.float32 if autocast else BF16, (2, length), bias=True)
        with torch._dynamo.config.patch(error_on_recompile=length == 7):
            assert all(map(torch.equal, step(compiled, *arguments), step(function, *arguments)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "`temperature` is 0"),
        ({"temperature": float("nan")}, ValueError, "`temperature` is nan"),
        ({"softcap": -1.0}, ValueError, "`softcap` is -1,"),
        ({"chunk_tokens": 0}, ValueError, "`chunk_tokens` is 0"),
        ({"target": torch.zeros(3, 101)}, TypeError, "must hold integer labels"),
        ({"target": torch.zeros(303, dtype=torch.long)}, ValueError, r"must be \[3, 101\]"),
        ({"weight": None}, TypeError, "`weight` must be a tensor"),
        ({"weight": torch.zeros(1003, 72)}, TypeError, "`weight` is float32"),
        ({"weight": torch.zeros(0, 72, dtype=BF16)}, ValueError, "at least one label"),
    ],
)
def test_bad_arguments(change, error, message):
    x, w, target, _ = problem("cpu", BF16)
    with pytest.raises(error, match=message):
        stretto.token_logprobs(**{"x": x, "weight": w, "target": target, **change})


@pytest.mark.parametrize("shape", [(), (3, 1), (3, 101)], ids=str)
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_trained_temperature(device, shape, softcap):
    dtype = torch.float32 if device == "cpu" else BF16
    temperature = (torch.rand(shape, device=device) + 0.5).requires_grad_()
    compare(
        lambda x, w, target, bias, heat: stretto.token_logprobs(
            x, w, target, bias=bias, temperature=heat, softcap=softcap, chunk_tokens=128
        )[:2],
        lambda *given: eager_logprobs(*given[:4], temperature=given[4][..., None], softcap=softcap)[:2],
        [*problem(device, dtype, bias=True), temperature],
        dtype,
    )


def test_temperatures_that_are_refused():
    x, w, target, _ = problem("cpu", BF16)
    with pytest.raises(ValueError, match=r"`temperature` is 0\.0"):
        stretto.token_logprobs(x, w, target, temperature=torch.tensor([[1.0], [0.0], [2.0]]))
    with pytest.raises(ValueError, match="give it a last dimension of 1"):
        stretto.token_logprobs(x, w, target, temperature=torch.ones(3))


@pytest.mark.parametrize("value", [0.0, -1.0, float("nan")])
def test_the_kernel_reports_a_bad_temperature_unless_its_token_is_ignored(device, value):
    x, w, target, _ = problem(device, BF16)
    temperature = torch.ones(target.shape, device=device)
    temperature[1, 5], target[1, 5] = value, -100
    # Under a dispatch mode, Python leaves the values to the kernel on the CPU too.
    with FlopCounterMode(display=False):
        assert stretto.token_logprobs(x, w, target, temperature=temperature).logprob.isfinite().all()
        stretto.check()
        target[1, 5] = 3
        with pytest.raises(ValueError, match=r"`temperature` in .* is not positive"):
            stretto.token_logprobs(x, w, target, temperature=temperature)
            stretto.check()


@pytest.mark.parametrize("name", ["softcap", "label_smoothing", "z_loss"])
def test_an_option_without_a_gradient_refuses_a_tensor_that_needs_one(name):
    arguments, value = problem("cpu", BF16)[:3], torch.tensor(0.5)
    wanted = stretto.linear_cross_entropy(*arguments, **{name: 0.5})
    assert stretto.linear_cross_entropy(*arguments, **{name: value}) == wanted
    with pytest.raises(ValueError, match=f"`{name}` requires a gradient"):
        stretto.linear_cross_entropy(*arguments, **{name: value.requires_grad_()})


@pytest.mark.parametrize(("name", "number"), [("ignore_index", -100), ("chunk_tokens", 64)])
@pytest.mark.parametrize("kind", [np.int64, torch.tensor, float])
def test_an_integer_option_may_be_any_whole_number(name, number, kind):
    arguments, value = problem("cpu", BF16)[:3], kind(number)

    def loss(option):
        return stretto.linear_cross_entropy(*arguments, **{name: option})

    torch.compiler.reset()
    assert loss(number) == loss(value) == torch.compile(loss, backend="aot_eager")(value)
    with pytest.raises(ValueError, match=f"`{name}` is 7.5"):
        loss(7.5)
