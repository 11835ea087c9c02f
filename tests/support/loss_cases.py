"""The loss and `token_logprobs`, fused and in plain PyTorch, and arguments for them."""

import contextlib
import functools
import math

import torch
import torch.nn.functional as F

import stretto
from tests.support.accuracy import randn, weight


def eager_loss(
    x, w, target, bias=None, *, softcap=None, z_loss=0.0, chunk_tokens=None, class_weights=None, **options
):
    logits = F.linear(x, w, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    reduction, counts = (
        options.pop("reduction", "mean"),
        target.flatten() != options.get("ignore_index", -100),
    )
    weights = None if class_weights is None else class_weights.to(logits.dtype)
    losses = F.cross_entropy(logits, target.flatten(), weights, reduction=reduction, **options)
    z_losses = z_loss * logits.logsumexp(-1).square() * counts
    if reduction == "none":
        return (losses + z_losses).view(target.shape)
    return losses + z_losses.sum() / (counts.sum() if reduction == "mean" else 1)


def problem(
    device, dtype, tokens=(3, 101), width=72, vocabulary=1003, bias=False, scale=2.0, ignore_index=-100
):
    target = torch.randint(vocabulary, tokens).masked_fill(torch.rand(tokens) < 0.2, ignore_index)
    return [
        randn(*tokens, width, dtype=dtype, device=device, scale=scale),
        weight(vocabulary, width, dtype, device),
        target.to(device),
        randn(vocabulary, dtype=dtype, device=device) if bias else None,
    ]


def eager_logprobs(x, w, target, bias=None, *, temperature=1.0, softcap=None, ignore_index=-100, **_):
    logits = F.linear(x, w, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logprobs, counts = (logits / temperature).log_softmax(-1), target != ignore_index
    logprob = logprobs.gather(-1, target.where(counts, 0)[..., None])[..., 0]
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
    return logprob.where(counts, 0), entropy.where(counts, 0), logits.argmax(-1).where(counts, 0)


def on_path(general):
    return stretto.general_path() if general else contextlib.nullcontext()


def early(x, w, target, bias, **options):
    return stretto.linear_cross_entropy(x, w, target, bias=bias, reduction="sum", **options)


def recomputed(x, w, target, bias, **options):
    return stretto.linear_cross_entropy(
        x, w, target, bias=bias, reduction="none", label_smoothing=0.1, **options
    )


def logprobs(x, w, target, bias, **options):
    found = stretto.token_logprobs(x, w, target, bias=bias, **options)
    return 0.25 * found.entropy - found.logprob


def eager_objective(*arguments):
    logprob, entropy, _ = eager_logprobs(*arguments)
    return 0.25 * entropy - logprob


EAGER = {
    early: functools.partial(eager_loss, reduction="sum"),
    recomputed: functools.partial(eager_loss, reduction="none", label_smoothing=0.1),
    logprobs: eager_objective,
}


def _log_softmax(x, w, bias, scale, softcap, temperature):
    logits = F.linear(x, w, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return (logits / temperature).log_softmax(-1)


def eager_top_logprobs(x, w, target, bias, labels, *, temperature=1.0, softcap=None, **_):
    """The log-probabilities of given labels, since rounding may change which are the likeliest."""
    found = _log_softmax(x, w, bias, 1, softcap, temperature).gather(-1, labels)
    return found.where(target[..., None] != -100, 0)


def eager_distillation(x, w, teacher_x, teacher_w, mask=None, bias=None, teacher_bias=None, **options):
    """Returns the loss and the student's entropy."""
    get, beta = options.get, options.get("beta", 0.0)
    student = _log_softmax(x, w, bias, get("logit_scale", 1), get("softcap"), get("temperature", 1))
    teacher = _log_softmax(
        teacher_x,
        teacher_w,
        teacher_bias,
        get("teacher_logit_scale", 1),
        get("teacher_softcap"),
        get("temperature", 1),
    ).detach()

    def kl(first, second):
        return (first.exp() * (first - second)).sum(-1)

    if beta in (0, 1):
        losses = kl(student, teacher) if beta else kl(teacher, student)
    else:
        mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
        losses = beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
    mask = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask
    results = [each.where(mask, 0) for each in (losses, -kl(student, 0).detach())]
    if get("reduction") == "none":
        return tuple(results)
    return tuple(each.sum() / (1 if get("reduction") == "sum" else mask.sum()) for each in results)


def distillation(x, w, teacher_x, teacher_w, mask=None, bias=None, teacher_bias=None, **options):
    return stretto.linear_distillation_loss(
        x,
        w,
        teacher_x,
        teacher_w,
        mask=mask,
        bias=bias,
        teacher_bias=teacher_bias,
        return_entropy=True,
        **options,
    )


def distillation_problem(device, dtype, teacher_width=104, teacher_dtype=None, **sizes):
    x, w, target, bias = problem(device, dtype, **sizes)
    teacher_x, teacher_w, _, teacher_bias = (
        each if each is None else each.detach()
        for each in problem(device, teacher_dtype or dtype, **{**sizes, "width": teacher_width})
    )
    return [x, w, teacher_x, teacher_w, target >= 0, bias, teacher_bias]
