"""What DPO and GRPO need of a language-model head, without a tokens x vocabulary buffer."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from stretto._core import runtime
from stretto._core.arguments import autocast_dtype, check_tensor
from stretto._core.autograd import Differentiable, call
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments
from stretto._ops.loss.lm_head import (
    backward_multiplications,
    forward_multiplications,
    lm_head_options,
    lm_head_tensors,
    spreading_bad_labels,
)


class TokenLogprobs(NamedTuple):
    """Each has the shape of `target`, and is zero for an ignored token."""

    logprob: Tensor  # fp32, of the token's label.
    entropy: Tensor  # fp32, in nats.
    argmax: Tensor  # int64: the likeliest label, and the first of several.


def token_logprobs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
) -> TokenLogprobs:
    """Each token's log-probability, entropy and likeliest label under the logits `x @ weight.T + bias`.

    The first two are differentiable, also by a `temperature` that is a tensor.
    A token's results do not depend on the rest of the batch.
    A label outside [0, V) raises IndexError. docs/loss.md says when it does so on a GPU.

    Args:
        x: [..., H].
        weight: [V, H].
        target: [...], integer labels.
        bias: [V].
        temperature: divides the logits, after the softcap. A tensor broadcasts to `target`.
        softcap: replaces each logit z by `softcap * tanh(z / softcap)`.
        ignore_index: tokens with this label give zeros, add nothing to the gradients and cost no GEMM work.
        chunk_tokens: how many tokens' logits exist at once. By default up to 4096, within 1.25 GiB.
    """
    tensors = lm_head_tensors(x, weight, bias, target)
    options = lm_head_options(ignore_index, softcap, chunk_tokens)
    if isinstance(temperature, Tensor):
        tensors["temperatures"] = _for_each_token(temperature, target)
    else:
        options["temperature"] = float(temperature)
    logprob, entropy, argmax = call(_TOKEN_LOGPROBS, tensors, options, autocast_dtype(x))
    logprob = spreading_bad_labels(logprob, target, weight.shape[0], ignore_index)
    return TokenLogprobs(logprob.view(target.shape), entropy.view(target.shape), argmax.view(target.shape))


def _for_each_token(temperature: Tensor, target: Tensor) -> Tensor:
    """On a GPU a kernel checks its values instead, as reading them here would wait for it."""
    if temperature.dim() > 0 or not temperature.is_cpu:
        check_tensor("temperature", temperature, target)
    sizes = zip(reversed(temperature.shape), reversed(target.shape), strict=False)
    if temperature.dim() > target.dim() or any(own not in (1, full) for own, full in sizes):
        raise ValueError(
            f"`temperature` has shape {list(temperature.shape)}, but must broadcast to that of `target`, "
            f"{list(target.shape)}. For one value a sequence, give it a last dimension of 1."
        )
    if temperature.is_cpu and temperature.numel() > 0 and not runtime.is_traced(temperature):
        for extreme in temperature.detach().aminmax():
            if not 1e-30 <= extreme.item() <= 1e30:
                raise ValueError(
                    f"`temperature` is {extreme.item()} for some token, but must be positive, "
                    "from 1e-30 to 1e30. For greedy decoding pass 1.0 and read `argmax`."
                )
    values = temperature.to(target.device, torch.float32, non_blocking=True)
    return values.expand(target.shape).contiguous().view(target.numel(), 1)


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(arguments)
    return (outputs["logprob"], outputs["entropy"], outputs["argmax"]), {"statistics": outputs["statistics"]}


_FORWARD = Operation("token_logprobs", forward_multiplications)
_BACKWARD = BackwardOperation("token_logprobs_backward", backward_multiplications)
_TOKEN_LOGPROBS = Differentiable(
    "token_logprobs", _forward, _BACKWARD, ["d_logprob", "d_entropy"], ["weight"], takes_absent_gradients=True
)
