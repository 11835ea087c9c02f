"""What DPO and GRPO need of a language-model head, without a tokens x vocabulary buffer."""

from collections.abc import Collection
from typing import NamedTuple, Unpack, overload

import torch
from torch import Tensor

from stretto._core import runtime
from stretto._core.arguments import as_integer, autocast_dtype, check_tensor
from stretto._core.autograd import Differentiable, call
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments
from stretto._ops.loss.lm_head import (
    HeadOptions,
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


class TopLogprobs(NamedTuple):
    """`TokenLogprobs`, and each token's likeliest labels along one more dimension, in falling order."""

    logprob: Tensor
    entropy: Tensor
    argmax: Tensor
    top_logprobs: Tensor  # fp32.
    top_labels: Tensor  # int64. Of equal logits, the first label comes first.


class _Options(HeadOptions, total=False):
    temperature: float | Tensor
    ignore_index: int


@overload
def token_logprobs(
    x: Tensor, weight: Tensor, target: Tensor, *, top_k: None = None, **options: Unpack[_Options]
) -> TokenLogprobs: ...
@overload
def token_logprobs(
    x: Tensor, weight: Tensor, target: Tensor, *, top_k: int, **options: Unpack[_Options]
) -> TopLogprobs: ...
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
    top_k: int | None = None,
) -> TokenLogprobs | TopLogprobs:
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
        top_k: returns `TopLogprobs` with this many labels, from the same GEMM, in place of `TokenLogprobs`.
            Their log-probabilities are differentiable too.
    """
    tensors = lm_head_tensors(x, weight, bias, target)
    options = lm_head_options(ignore_index, softcap, chunk_tokens)
    if top_k is not None:
        if top_k == 0:
            raise ValueError("`top_k` is 0, but must be at least 1. Leave it out for no list of labels.")
        options["top_k"] = as_integer(top_k)
    if isinstance(temperature, Tensor):
        tensors["temperatures"] = _for_each_token(temperature, target)
    else:
        options["temperature"] = float(temperature)
    operation = _TOKEN_LOGPROBS if top_k is None else _TOP_LOGPROBS
    logprob, entropy, *rest = call(operation, tensors, options, autocast_dtype(x))
    logprob = spreading_bad_labels(logprob, target, weight.shape[0], ignore_index)
    by_token = logprob.view(target.shape), entropy.view(target.shape), rest[-1].view(target.shape)
    if top_k is None:
        return TokenLogprobs(*by_token)
    top_logprobs, top_labels = (each.view(*target.shape, each.shape[1]) for each in rest[:2])
    top_logprobs = spreading_bad_labels(top_logprobs, target, weight.shape[0], ignore_index)
    return TopLogprobs(*by_token, top_logprobs, top_labels)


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
    top = (outputs["top_logprobs"], outputs["top_labels"]) if arguments.get("top_k") else ()
    saved = {name: outputs.get(name) for name in ("statistics", "listed_labels", "listed_logits")}
    return (outputs["logprob"], outputs["entropy"], *top, outputs["argmax"]), saved


_FORWARD = Operation("token_logprobs", forward_multiplications)
_BACKWARD = BackwardOperation("token_logprobs_backward", backward_multiplications)
_TOKEN_LOGPROBS = Differentiable(
    "token_logprobs", _forward, _BACKWARD, ["d_logprob", "d_entropy"], ["weight"], takes_absent_gradients=True
)
_TOP_LOGPROBS = _TOKEN_LOGPROBS._replace(upstream=["d_logprob", "d_entropy", "d_top_logprobs"])
