"""Splits a merged weight into its projections, so that neither pass copies it or its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def split_rows(weight: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """`weight.split(sizes)`, whose backward pass concatenates only gradients that are not adjacent already.

    The halves of a layer give those of q, k and v, and those of gate and up, as the rows of one tensor.
    """
    if torch.compiler.is_compiling() or not (weight.requires_grad and torch.is_grad_enabled()):
        return tuple(weight.split(list(sizes)))
    parts: tuple[Tensor, ...] = _SplitRows.apply(weight, list(sizes))
    return parts


def _whole_of(parts: Sequence[Tensor]) -> Tensor | None:
    """The tensor of which `parts` are all the rows in order, if there is one."""
    whole, row = parts[0]._base, 0
    if type(whole) is not Tensor or whole.shape[1:] != parts[0].shape[1:]:
        return None
    for part in parts:
        offset = whole.storage_offset() + row * whole.stride(0)
        if part._base is not whole or part.stride() != whole.stride() or part.storage_offset() != offset:
            return None
        row += len(part)
    return whole if row == len(whole) else None


class _SplitRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        return tuple(weight.split(sizes))

    @staticmethod
    def backward(ctx: Any, *parts: Tensor) -> tuple[Tensor, None]:
        whole = None if torch.is_grad_enabled() else _whole_of(parts)
        return torch.cat(parts) if whole is None else whole, None
