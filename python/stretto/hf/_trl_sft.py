"""Saves TRL's SFT trainer one of the head's four GEMMs.

That trainer asks for each token's log-probability, entropy and correctness, and then takes their plain sum.
The fused loss gives all three, and finds the gradients of that sum in its forward pass.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from stretto._core.arguments import autocast_dtype
from stretto._core.autograd import is_any_trained
from stretto._core.saving_hooks import without_saving_hooks
from stretto._ops.loss.cross_entropy import LossMetrics, linear_cross_entropy
from stretto._ops.loss.token_logprobs import token_logprobs
from stretto.hf._trainers import calling_trainer


def expects_plain_sum(hidden: Tensor, weight: Tensor) -> bool:
    """This is only a guess. If it is wrong, the gradients are still right, and take longer."""
    # On other devices TRL passes the ignored tokens too, and gives them a gradient of zero.
    drops_ignored = getattr(sys.modules.get("trl.trainer.utils"), "_use_triton", None)
    return (
        is_any_trained({"hidden": hidden, "weight": weight})
        and (autocast_dtype(hidden) or hidden.dtype) != torch.float16
        and drops_ignored is not None
        and drops_ignored(hidden.device)
        and getattr(getattr(calling_trainer(), "args", None), "loss_type", None) == "nll"
    )


class _PartsOfSum(torch.autograd.Function):
    """Gives log-probabilities the gradients of their summed loss, if all have the same upstream gradient."""

    @staticmethod
    def forward(
        ctx: Any, logprob: Tensor, targets: Tensor, softcap: float | None, _: Tensor, *operands: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(targets, *operands)
        ctx.softcap, ctx.autocast = softcap, autocast_dtype(logprob)
        return logprob.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # This waits for the GPU, as the trainer's metrics have just done.
        if (upstream == upstream[:1]).all():
            return None, None, None, -upstream[:1].sum(), None, None, None
        targets, *operands = ctx.saved_tensors
        leaves: list[Any] = [
            each if each is None else each.detach().requires_grad_(is_needed)
            for each, is_needed in zip(operands, ctx.needs_input_grad[4:], strict=True)
        ]
        hidden, weight, bias = leaves
        with torch.enable_grad(), torch.autocast(targets.device.type, ctx.autocast, ctx.autocast is not None):
            logprob = token_logprobs(hidden, weight, targets, bias=bias, softcap=ctx.softcap).logprob
        logprob.backward(upstream)
        return None, None, None, None, *(each if each is None else each.grad for each in leaves)


def summed_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None
) -> LossMetrics:
    """Their `logprob` is differentiable."""
    # The weight's gradient is saved, and offloading it would take longer than the GEMM that this saves.
    with without_saving_hooks():
        loss, metrics = linear_cross_entropy(
            hidden, weight, targets, bias=bias, softcap=softcap, reduction="sum", return_metrics=True
        )
        logprob = _PartsOfSum.apply(metrics.logprob, targets, softcap, loss, hidden, weight, bias)
    return metrics._replace(logprob=logprob)
