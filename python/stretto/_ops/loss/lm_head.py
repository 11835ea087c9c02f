"""The arguments that the functions of a language model's head share."""

from typing import TypedDict

import torch
from torch import Tensor

from stretto._core.arguments import (
    as_integer,
    as_matrix,
    as_number,
    autocast_dtype,
    check_input,
    check_shape,
    check_tensor,
)
from stretto._core.faults import has_other_ranks
from stretto._core.operation import elements, rows_of
from stretto._core.runtime import Arguments


class HeadOptions(TypedDict, total=False):
    """The keywords that every function of a head takes, for their overloads."""

    bias: Tensor | None
    softcap: float | None
    chunk_tokens: int | None


def lm_head_tensors(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Arguments:
    """Flattens the tokens of x and of the labels. C++ checks the rest."""
    check_input("x", x)
    check_tensor("target", target, x)
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise TypeError(
            f"`target` is {target.dtype}, but must hold integer labels. Probabilities are not supported."
        )
    check_shape("target", target, x.shape[:-1], "one label for each row of x")
    labels = target.long().contiguous().view(target.numel(), 1)
    return {
        "x": as_matrix(x).to(autocast_dtype(x) or x.dtype),
        "weight": weight,
        "bias": bias,
        "target": labels,
    }


def lm_head_options(ignore_index: int, softcap: float | None, chunk_tokens: int | None) -> Arguments:
    cap = None if softcap is None else as_number("softcap", softcap)
    return {
        "ignore_index": as_integer(ignore_index),
        "softcap": cap,
        "chunk_tokens": as_integer(chunk_tokens),
    }


def spreading_bad_labels(result: Tensor, target: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    """Makes the gradients NaN if a label is bad, which tells the other ranks not to step either."""
    if not (result.is_cuda and result.requires_grad and has_other_ranks()):
        return result
    labels = target.long()
    is_bad = ((labels < 0) | (labels >= vocabulary)) & (labels != ignore_index)
    return result * torch.where(is_bad.any(), torch.nan, 1.0).float()


def forward_multiplications(call: Arguments) -> int:
    return rows_of(call["x"]) * elements(call["weight"])


def backward_multiplications(call: Arguments) -> int:
    return (("x" in call["wanted"]) + ("weight" in call["wanted"])) * forward_multiplications(call)
