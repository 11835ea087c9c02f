"""What DPO and GRPO need of a language-model head, without a tokens x vocabulary buffer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto import _native, _runtime
from stretto._head import gradient_specs, head_inputs, head_numbers, with_cast_weight

_STATISTICS = _native.LOGPROB_STATISTICS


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
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_tokens: int | None = None,
) -> TokenLogprobs:
    """Each token's log-probability, entropy and likeliest label under the logits `x @ weight.T + bias`.

    The first two are differentiable. A token's results do not depend on the rest of the batch.
    On a GPU a label outside [0, V) gives NaN, and the next Stretto call or `stretto.check()` raises.

    Args:
        x: [..., H].
        weight: [V, H].
        target: [...], integer labels.
        bias: [V].
        temperature: divides the logits, after the softcap.
        softcap: replaces each logit z by `softcap * tanh(z / softcap)`.
        ignore_index: tokens with this label give zeros, add nothing to the gradients and cost no GEMM work.
        chunk_tokens: how many tokens' logits exist at once. By default up to 4096, within 1.25 GiB.
    """
    inputs = head_inputs(x, weight, bias, target)
    if not 1e-30 <= temperature <= 1e30:
        raise ValueError(
            f"`temperature` is {temperature}, but must be positive, from 1e-30 to 1e30. "
            "For greedy decoding pass 1.0 and read `argmax`."
        )
    numbers = [*head_numbers(ignore_index, softcap, chunk_tokens), float(temperature)]
    logprob, entropy, argmax = _runtime.apply(_TokenLogprobs, numbers, *inputs)
    return TokenLogprobs(logprob.view(target.shape), entropy.view(target.shape), argmax.view(target.shape))


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, numbers: list[float], *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        tokens, cast = inputs[0].shape[0], with_cast_weight(inputs)
        specs = [
            ((_STATISTICS, tokens), torch.float32),
            *[((tokens, 1), dtype) for dtype in (torch.float32, torch.float32, torch.int64)],
        ]
        statistics, logprob, entropy, argmax = _runtime.run("token_logprobs", cast, specs, numbers)
        ctx.save_for_backward(*cast, statistics)
        ctx.options = (numbers, inputs[1].dtype)
        ctx.set_materialize_grads(False)
        return logprob, entropy, argmax

    @staticmethod
    def backward(
        ctx: Any, d_logprob: Tensor | None, d_entropy: Tensor | None, _: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        _runtime.refuse_double_backward("token_logprobs")
        saved, (numbers, weight_dtype) = ctx.saved_tensors, ctx.options
        specs = gradient_specs(saved, weight_dtype, ctx.needs_input_grad[1:])
        gradients = _runtime.run("token_logprobs_backward", [*saved, d_logprob, d_entropy], specs, numbers)
        return (None, *gradients, None)
