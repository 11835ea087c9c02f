"""Whatever is done with lazy logits gives the unpatched model's values and gradients, fused or not."""

import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

import stretto
from tests.support.models import llama, tokens
from tests.support.training import watching_logits

V = 1001
BF16 = torch.bfloat16


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), **options)


def class_weights(logits):
    return torch.linspace(0, 2, logits.shape[-1], device=logits.device)


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])


def smoothed(logits, labels):
    return LabelSmoother(0.2)(
        {"logits": logits}, labels.masked_fill(labels % 5 == 0, -100), shift_labels=True
    )


FUSED = {
    "shifted": lambda z, y: flat(z[:, :-1].contiguous().float(), y[:, 1:]),
    "module": lambda z, y: nn.CrossEntropyLoss(label_smoothing=0.1, ignore_index=7)(
        z.view(-1, V), y.view(-1)
    ),
    "classes second": lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"),
    "permuted": lambda z, y: F.cross_entropy(z.permute(0, 2, 1).float(), y, reduction="sum"),
    "masked": lambda z, y: F.cross_entropy(z[y % 3 == 0], y[y % 3 == 0]),
    "one row": lambda z, y: F.cross_entropy(z[1], y[1]),
    "padded vocabulary": lambda z, y: flat(z[..., :900], y % 900),
    "temperature": lambda z, y: flat(z / 0.7, y),
    "soft cap": lambda z, y: flat(torch.tanh(z / 3) * 3, y),
    "scaled soft cap": lambda z, y: flat(5 * (0.4 * z).tanh() / 2, y),
    "nll": lambda z, y: F.nll_loss(F.log_softmax(z.flatten(0, 1), dim=-1), y.flatten()),
    "class weights": lambda z, y: flat(z, y, weight=class_weights(z)),
    "class weights in a module": lambda z, y: nn.CrossEntropyLoss(
        class_weights(z[..., :900]), reduction="none", label_smoothing=0.1
    )(z[..., :900].transpose(1, 2) / 2, y % 900),
    "weighted nll": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten(), class_weights(z)),
    "gather": picked,
    "gather in fp32": lambda z, y: -torch.gather(F.log_softmax(z, 2, dtype=torch.float32), 2, y[..., None]),
    "label smoother": smoothed,
    "label smoother under a cap": lambda z, y: smoothed(2 * torch.tanh(z / 2), y),
    "two losses": lambda z, y: flat(z, y) + picked(z * 2, y).mean(),
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1.0

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def with_hook(z, y):
    z.register_hook(lambda gradient: gradient * 3)
    return flat(z.float(), y)


def write_to_the_base(z, y):
    view, scaled = z[:, 1:], z * 2
    z[..., :10] -= 5
    return flat(view, y[:, 1:]) + flat(scaled, y)


def write_to_a_view(z, y):
    z[:, 1:].mul_(3)
    return flat(z, y)


def without_gradients(z, y):
    with torch.no_grad():
        scaled = z * 2
    return flat(scaled, y) + flat(z, y)


UNFUSED = {
    "soft labels": lambda z, y: F.cross_entropy(z.flatten(0, 1), F.one_hot(y.flatten(), V) * 0.5),
    "z-loss first": lambda z, y: z.logsumexp(-1).square().mean() + flat(z, y),
    "negative scale": lambda z, y: flat(-z, y),
    "later columns": lambda z, y: flat(z[..., 100:], y % 900),
    "columns of log-probabilities": lambda z, y: F.nll_loss(z.log_softmax(-1)[0, :, :900], y[0] % 900),
    "nll of logits": lambda z, y: F.nll_loss(z.flatten(0, 1), y.flatten()),
    "softmax over tokens": lambda z, y: z.log_softmax(1).gather(-1, y[..., None]),
    "tokens as classes": lambda z, y: F.cross_entropy(z, y.new_zeros(len(z), V)),
    "two picks": lambda z, y: z.log_softmax(-1).gather(-1, torch.stack([y, y // 2], -1)),
    "gather of logits": lambda z, y: z.gather(-1, y[..., None]),
    "two caps": lambda z, y: flat(z.tanh().tanh(), y),
    "a tensor factor": lambda z, y: flat(z * torch.tensor(2.0), y),
    "floor division": lambda z, y: flat(z.div(1000, rounding_mode="floor") + z, y),
    "narrowed": lambda z, y: flat(z.half().float(), y),
    "autograd function": lambda z, y: flat(Reversed.apply(z), y),
    "detached": lambda z, y: flat(z.detach(), y) + flat(z, y),
    "no_grad": without_gradients,
    "hook": with_hook,
    "write to the base": write_to_the_base,
    "write to a view": write_to_a_view,
}


def pair_of(device="cpu", dtype=torch.float32):
    unpatched = llama(device, dtype, num_hidden_layers=1).train()
    unpatched.lm_head.bias = nn.Parameter(torch.randn(V).to(unpatched.lm_head.weight))
    return stretto.patch(copy.deepcopy(unpatched)), unpatched


def outcome(model, loss_of, ids):
    loss = loss_of(model(ids).logits, ids)
    weights = torch.linspace(0.5, 1, loss.numel(), device=ids.device).view(loss.shape)
    return loss, torch.autograd.grad((loss * weights).sum(), list(model.parameters()))


def assert_same(loss_of, device="cpu"):
    """Returns whether the patched model computed its logits."""
    (patched, unpatched), ids = pair_of(device), tokens(device)
    with watching_logits() as compute:
        loss, gradients = outcome(patched, loss_of, ids)
    wanted, wanted_gradients = outcome(unpatched, loss_of, ids)
    torch.testing.assert_close(loss, wanted, rtol=1e-4, atol=1e-4)
    for found, right in zip(gradients, wanted_gradients, strict=True):
        assert (found - right).abs().max() <= 2e-3 * right.abs().max() + 2e-6
    return compute.called


@pytest.mark.parametrize("name", FUSED)
def test_a_known_loss_is_fused(device, name):
    assert not assert_same(FUSED[name], device)


@pytest.mark.parametrize("name", UNFUSED)
def test_anything_else_reads_the_logits(name):
    with pytest.warns(stretto.FusionWarning, match="read the logits before a loss"):
        assert assert_same(UNFUSED[name])


@pytest.mark.filterwarnings("ignore::stretto.FusionWarning")
@pytest.mark.parametrize(
    "weights", [torch.ones(V - 1), torch.ones(V).double(), torch.ones(V).requires_grad_()]
)
def test_bad_class_weights_get_pytorchs_own_error(weights):
    ids, messages = tokens("cpu"), []
    for model in pair_of():
        with pytest.raises(RuntimeError) as error:
            flat(model(ids).logits, ids, weight=weights)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


STEPS = [
    lambda z, y: (z.float(), y),
    lambda z, y: (z * 1.5, y),
    lambda z, y: (z / 2, y),
    lambda z, y: (z.tanh(), y),
    lambda z, y: (z.contiguous(), y),
    lambda z, y: (z[..., ::2, :], y[..., ::2]),
    lambda z, y: (z[None], y[None]),
    lambda z, y: (z[..., :-3], y % 900),
    lambda z, y: (z.reshape(-1, z.shape[-1]), y.flatten()),
    lambda z, y: (z[y % 7 != 0], y[y % 7 != 0]),
    lambda z, y: (z.log_softmax(-1), y),
    lambda z, y: (-z, y),
]


@pytest.mark.parametrize("seed", range(25))
def test_random_steps(seed):
    choices = random.Random(seed)
    steps, last = choices.choices(STEPS, k=4), choices.choice([flat, picked, lambda z, _: z.square().mean()])
    assert_same(lambda *pair: last(*functools.reduce(lambda pair, step: step(*pair), steps, pair)))


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("name", ["module", "soft cap", "gather", "label smoother"])
def test_dtypes_are_pytorchs_and_the_error_is_no_larger(device, name, autocast):
    (patched, unpatched), ids = pair_of(device, torch.float32 if autocast else BF16), tokens(device)
    exact = outcome(copy.deepcopy(unpatched).double(), FUSED[name], ids)
    with torch.autocast(device, BF16, enabled=autocast), watching_logits() as compute:
        ours, eager = (outcome(model, FUSED[name], ids) for model in (patched, unpatched))
    assert ours[0].dtype == eager[0].dtype and not compute.called
    assert (ours[1][-2] - exact[1][-2]).norm() <= 1.3 * (eager[1][-2] - exact[1][-2]).norm()


def test_an_index_may_change_before_the_logits_are_read():
    (patched, unpatched), ids, index = pair_of(), tokens(), torch.tensor([1, 0])
    rows = patched(ids).logits[index]
    index.zero_()
    torch.testing.assert_close(rows + 0, unpatched(ids).logits[[1, 0]], rtol=1e-4, atol=1e-4)


def test_a_loss_that_is_taken_after_a_step_is_that_of_the_forward_pass():
    (patched, unpatched), ids = pair_of(), tokens()
    logits = patched(ids).logits
    patched.lm_head.weight.data *= 2
    torch.testing.assert_close(flat(logits, ids), flat(unpatched(ids).logits, ids))


@pytest.mark.parametrize("name", ["cross_entropy", "dropout"])
def test_a_replaced_function_runs_once(monkeypatch, name):
    original = getattr(F, name)
    monkeypatch.setattr(F, name, lambda z, *args, **kwargs: original(z * 2, *args, **kwargs))
    assert assert_same(lambda z, y: flat(z if name == "cross_entropy" else F.dropout(z, 0.0).add(0), y)) == (
        name == "dropout"
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_with_labels_is_fused_and_without_is_eager(mode):
    (patched, unpatched), ids = pair_of(), tokens()
    with mode(), watching_logits() as compute:
        torch.testing.assert_close(patched(ids, labels=ids).loss, unpatched(ids, labels=ids).loss)
        assert type(patched(ids).logits) is torch.Tensor and not compute.called


def test_hooks_on_the_head_run():
    pair, ids, losses = pair_of(), tokens(), []
    for model in pair:
        model.lm_head.register_forward_pre_hook(lambda _, args: args[0] + 0.1)
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
        with watching_logits() as compute:
            losses.append(model(ids, labels=ids).loss)
        assert not compute.called
    torch.testing.assert_close(*losses)
