"""`linear_distillation_loss` against the same divergences of real logits."""

import contextlib
import functools
import random

import pytest
import torch

import stretto
from tests.support.accuracy import DTYPES, assert_as_accurate, compare
from tests.support.loss_cases import distillation, distillation_problem, eager_distillation, on_path
from tests.support.slow import slow, slow_but

BF16 = torch.bfloat16
BETAS = [0.0, 0.3, 1.0]
SMALL = {"tokens": (2, 37), "vocabulary": 403}


def check(arguments, dtype, around=contextlib.nullcontext, **options):
    ours, eager = (functools.partial(each, **options) for each in (distillation, eager_distillation))
    return compare(ours, eager, arguments, dtype, around)[0]


OPTIONS = [
    {},
    {"reduction": "none", "temperature": 2.0, "chunk_tokens": 32, "teacher_softcap": 4.0},
    {"reduction": "sum", "softcap": 3.0, "logit_scale": 0.5, "teacher_logit_scale": 1.5, "temperature": 0.7},
]


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", OPTIONS, ids=["default", "none", "sum"])
def test_options(device, dtype, beta, options):
    arguments = distillation_problem(device, dtype, bias=bool(options), **SMALL)
    loss, entropy, *_ = check(arguments, dtype, beta=beta, **options)
    assert loss.dtype == entropy.dtype == torch.float32
    assert not entropy.requires_grad


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize(
    ("general", "reduction"), [(False, "mean"), slow(False, "none"), slow(True, "mean"), slow(True, "none")]
)
def test_chunks_in_several_pieces(device, beta, general, reduction):
    """The mask ends the last chunk's tokens inside its first piece, and leaves its second piece empty."""
    arguments = distillation_problem(device, BF16, tokens=(1100,), width=24, vocabulary=211, bias=True)
    with on_path(general):
        check(arguments, BF16, beta=beta, chunk_tokens=700, reduction=reduction)


@pytest.mark.gpu
@pytest.mark.parametrize("beta", BETAS)
def test_a_real_vocabulary(beta):
    arguments = distillation_problem("cuda", BF16, 512, tokens=(5500,), width=256, vocabulary=50257)
    check(arguments, BF16, beta=beta)


@pytest.mark.parametrize("seed", slow_but(range(6), range(40)))
def test_random_calls(device, seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    arguments = distillation_problem(
        device,
        BF16,
        choose([8, 37, 200]),
        choose(DTYPES),
        tokens=choose([(9,), (2, 3, 11), (270,)]),
        width=choose([16, 37]),
        vocabulary=choose([2, 191, 192, 193, 400]),
        bias=choose([False, True]),
    )
    arguments[4] = choose([None, arguments[4]])
    check(
        arguments,
        BF16,
        beta=choose([0.0, 1e-3, 0.5, 0.999, 1.0]),
        temperature=choose([0.3, 1.0, 4.0]),
        softcap=choose([None, 5.0]),
        teacher_softcap=choose([None, 30.0]),
        reduction=choose(["mean", "sum", "none"]),
        chunk_tokens=choose([None, 7, 260]),
    )


@pytest.mark.parametrize("beta", BETAS)
def test_logits_far_beyond_the_range_of_exp(device, beta):
    arguments = distillation_problem(device, BF16, **SMALL)
    with torch.no_grad():
        arguments[0][:, ::2] *= 60
        arguments[2][:, ::3] *= 60
    check(arguments, BF16, beta=beta, reduction="none")


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_a_student_that_nearly_agrees(device, dtype, beta):
    x, w, *_ = distillation_problem(device, dtype, scale=4.0, **SMALL)
    teacher_x = x.detach() + 0.1 * torch.randn_like(x)
    check([x, w, teacher_x, w.detach()], dtype, beta=beta, reduction="none")


@pytest.mark.parametrize("beta", BETAS)
def test_a_student_that_is_its_teacher_has_nothing_to_learn(device, beta):
    x, w, *_ = distillation_problem(device, BF16, **SMALL)
    loss = stretto.linear_distillation_loss(x, w, x, w, beta=beta, reduction="sum")
    assert loss.abs() < 1e-4
    assert all(each.abs().max() < 2e-5 for each in torch.autograd.grad(loss, (x, w)))


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("lowest", [-torch.inf, -1e9])
def test_labels_that_both_biases_rule_out(device, beta, lowest):
    x, w, teacher_x, teacher_w, mask, *biases = distillation_problem(device, BF16, bias=True, **SMALL)
    kept = 150  # The whole second block of columns is ruled out.
    biases = [each.detach().index_fill(0, torch.arange(kept, 403, device=device), lowest) for each in biases]
    found = distillation(x, w, teacher_x, teacher_w, mask, *biases, beta=beta)
    wanted = distillation(
        x, w[:kept], teacher_x, teacher_w[:kept], mask, *(b[:kept] for b in biases), beta=beta
    )
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each[0], (x, w)) for each in (found, wanted)))


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("value", [1e5, -1e5, torch.nan])
@pytest.mark.parametrize("position", [5, 6])
def test_logits_that_cannot_be_stored_give_nan(device, beta, value, position):
    arguments = distillation_problem(device, BF16, bias=True, **SMALL)
    arguments[position] = torch.full_like(arguments[position], value)
    assert distillation(*arguments, beta=beta)[0].isnan()


def test_masked_tokens_are_never_read(device):
    x, w, teacher_x, teacher_w, mask, *_ = distillation_problem(device, BF16, **SMALL)
    results = []
    for filler in (0, torch.nan):
        inputs = [each.where(mask[..., None], filler) for each in (x, teacher_x)]
        loss, entropy = distillation(inputs[0], w, inputs[1], teacher_w, mask, beta=0.5)
        results.append((loss, entropy, *torch.autograd.grad(loss, (inputs[0], w))))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("tokens", [0, 50])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_loss_of_nothing(device, tokens, reduction):
    arguments = distillation_problem(device, BF16, tokens=(tokens,), bias=True)
    arguments[4].fill_(False)
    loss, _ = distillation(*arguments, reduction=reduction)
    assert loss.isnan() if reduction == "mean" else (loss == 0).all()
    gradients = torch.autograd.grad(loss.sum(), [arguments[place] for place in (0, 1, 5)])
    assert all((each == 0).all() for each in gradients)


@pytest.mark.parametrize("trained", [0, 1, 5])
def test_frozen_inputs(device, trained):
    arguments = distillation_problem(device, BF16, bias=True, **SMALL)
    for position in (0, 1, 5):
        arguments[position].requires_grad_(position == trained)
    check(arguments, BF16)


def test_the_teacher_gets_no_gradient(device):
    x, w, teacher_x, teacher_w, *_ = distillation_problem(device, BF16, **SMALL)
    stretto.linear_distillation_loss(x, w, teacher_x.requires_grad_(), teacher_w.requires_grad_()).backward()
    assert x.grad is not None
    assert teacher_x.grad is teacher_w.grad is None


def test_autocast(device):
    arguments = distillation_problem(device, torch.float32, **SMALL)
    found = check(arguments, BF16, lambda: torch.autocast(device, BF16))
    assert {each.dtype for each in found} == {torch.float32}


def test_a_loss_scale_keeps_fp16s_small_gradients(device):
    x, w, *rest = distillation_problem(device, torch.float16, scale=0.01, tokens=(40,), vocabulary=20000)
    wide = [each.detach().double().requires_grad_() for each in (x, w, *rest[:2])]
    found, eager, exact = (
        torch.autograd.grad(function(*given)[0] * 2**16, given[1])[0]
        for function, given in (
            (distillation, (x, w, *rest[:2])),
            (eager_distillation, (x, w, *rest[:2])),
            (eager_distillation, wide),
        )
    )
    assert_as_accurate(found, eager, exact, torch.float16)


@pytest.mark.parametrize("reduction", ["mean", slow("none")])
def test_under_torch_compile(reduction):
    arguments = distillation_problem("cpu", BF16, bias=True, **SMALL)
    compiled = torch.compile(distillation, fullgraph=True, backend="aot_eager")
    results = [each(*arguments, beta=0.5, reduction=reduction) for each in (compiled, distillation)]
    found, wanted = ((*each, *torch.autograd.grad(each[0].sum(), arguments[:2])) for each in results)
    assert all(map(torch.equal, found, wanted))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, "`beta` is 1.5"),
        ({"beta": float("nan")}, ValueError, "`beta` is nan"),
        ({"temperature": 0}, ValueError, "`temperature` is 0"),
        (
            {"temperature": torch.ones((), requires_grad=True)},
            ValueError,
            "`temperature` requires a gradient",
        ),
        ({"teacher_softcap": -1}, ValueError, "`teacher_softcap` is -1"),
        ({"logit_scale": 0}, ValueError, "`logit_scale` is 0"),
        ({"reduction": "batchmean"}, ValueError, "`reduction` is 'batchmean'"),
        ({"mask": torch.zeros(2, 37, dtype=torch.long)}, TypeError, "`mask` is int64, but must be bool"),
        ({"mask": torch.zeros(74, dtype=torch.bool)}, ValueError, r"`mask` has shape \[74\]"),
        ({"teacher_x": torch.zeros(37, 2, 104)}, ValueError, r"`teacher_x` has shape \[37, 2, 104\]"),
        ({"teacher_weight": torch.zeros(410, 104, dtype=BF16)}, ValueError, "410 rows and `weight` has 403"),
        ({"teacher_weight": torch.zeros(403, 72, dtype=BF16)}, ValueError, r"must be \[403, 104\]"),
        ({"teacher_weight": torch.zeros(403, 104)}, TypeError, "`teacher_weight` is float32"),
        ({"teacher_bias": torch.zeros(5)}, ValueError, r"`teacher_bias` has shape \[5\]"),
    ],
)
def test_bad_arguments(change, error, message):
    names = ("x", "weight", "teacher_x", "teacher_weight")
    arguments = dict(zip(names, distillation_problem("cpu", BF16, **SMALL), strict=False))
    with pytest.raises(error, match=message):
        stretto.linear_distillation_loss(**{**arguments, **change})
