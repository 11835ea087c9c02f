"""Five attention variants, each a few lines of `score_mod` or `mask_mod`, checked against plain PyTorch.

python examples/attention_variants.py
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stretto.flex_attention import and_masks, create_block_mask, flex_attention, or_masks


class Variant(NamedTuple):
    mask_mod: Callable[..., Tensor]
    score_mod: Callable[..., Tensor] | None = None
    parameters: tuple[Tensor, ...] = ()


def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def alibi(heads: int, length: int, device: str) -> Variant:
    """Each head lowers a score in proportion to the distance, at a rate of its own."""

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + (key - query) * torch.exp2((head + 1) * (-8 / heads))

    return Variant(causal, score_mod)


def relative_bias(heads: int, length: int, device: str) -> Variant:
    """Each head learns a bias for every distance below 128, and one for all that are larger."""
    bias = nn.Parameter(torch.randn(heads, 129, device=device))

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + bias[head, (query - key).clamp(0, 128)]

    return Variant(causal, score_mod, (bias,))


def prefix_lm(heads: int, length: int, device: str) -> Variant:
    """Every token sees the whole prompt, which is the first quarter, and the rest is causal."""
    return Variant(or_masks(causal, lambda batch, head, query, key: key < length // 4))


def documents_with_window(heads: int, length: int, device: str) -> Variant:
    """A token sees only its own document, and within that an eighth of the row's length."""
    starts = torch.tensor([0.05, 0.3, 0.32, 0.75], device=device) * length
    document = torch.bucketize(torch.arange(length, device=device), starts.long(), right=True)

    def is_near(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (document[query] == document[key]) & (query - key < length // 8)

    return Variant(and_masks(causal, is_near))


def neighbourhood(heads: int, length: int, device: str) -> Variant:
    """The tokens are an image's pixels, row by row. Each sees a square that is kept inside the image."""
    width = 2 ** (length.bit_length() // 2)
    height = length // width
    reach = min(6, (height - 1) // 2)

    def is_near(own: Tensor, other: Tensor, size: int) -> Tensor:
        return (own.clamp(reach, size - 1 - reach) - other).abs() <= reach

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return is_near(query // width, key // width, height) & is_near(query % width, key % width, width)

    return Variant(mask_mod)


VARIANTS = (alibi, relative_bias, prefix_lm, documents_with_window, neighbourhood)


def in_plain_pytorch(query: Tensor, key: Tensor, value: Tensor, variant: Variant) -> Tensor:
    """Calls the same functions on tensors of all positions, and so stores every score."""
    scores = query.double() @ key.double().mT / math.sqrt(query.shape[-1])
    positions = torch.meshgrid(
        *[torch.arange(size, device=query.device) for size in scores.shape], indexing="ij"
    )
    if variant.score_mod is not None:
        scores = variant.score_mod(scores, *positions)
    return scores.masked_fill(~variant.mask_mod(*positions), -math.inf).softmax(-1) @ value.double()


def largest_error(
    make: Callable[[int, int, str], Variant], device: str, heads: int = 4, length: int = 512
) -> float:
    """The largest relative error of the output and of all gradients."""
    variant = make(heads, length, device)
    inputs = [torch.randn(1, heads, length, 64, device=device).bfloat16().requires_grad_() for _ in range(3)]
    mask = create_block_mask(variant.mask_mod, None, None, length, length, device)
    out = flex_attention(inputs[0], inputs[1], inputs[2], variant.score_mod, mask)
    exact = in_plain_pytorch(inputs[0], inputs[1], inputs[2], variant)
    upstream = torch.randn_like(out)
    found, wanted = (
        (each, *torch.autograd.grad(each, [*inputs, *variant.parameters], upstream.to(each.dtype)))
        for each in (out, exact)
    )
    return max(((x.double() - y).norm() / y.norm()).item() for x, y in zip(found, wanted, strict=True))


if __name__ == "__main__":
    for each in VARIANTS:
        error = largest_error(each, "cuda" if torch.cuda.is_available() else "cpu")
        print(f"{each.__name__:24}largest relative error {error:.1e}")
