"""Checks that name a tensor as the caller of each function knows it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core.arguments import check_floating, check_shape, check_tensor

# Options of flash-linear-attention and mamba-ssm that choose among their kernels, and change no result.
_TUNING = frozenset(
    (
        *("chunk_size", "safe_gate", "disable_recompute", "use_graph", "max_num_seqs", "backend"),
        *("cu_seqlens_cpu", "chunk_indices", "state_dtype"),
    )
)


def check(name: str, tensor: Any, like: Tensor | None, sizes: Sequence[int | None], meaning: str) -> None:
    """Requires a floating tensor on the device of `like`. None in `sizes` admits any size."""
    check_floating(name, tensor, like)
    check_shape(name, tensor, sizes, meaning)


def check_if_given(name: str, tensor: Any, like: Tensor, sizes: Sequence[int | None], meaning: str) -> None:
    if tensor is not None:
        check(name, tensor, like, sizes, meaning)


def check_boundaries(cu_seqlens: Any, like: Tensor) -> None:
    if cu_seqlens is None:
        return
    check_tensor("cu_seqlens", cu_seqlens, like)
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"`cu_seqlens` is {cu_seqlens.dtype}, but must be int32 or int64. Cast it.")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0 or like.shape[0] != 1:
        raise ValueError(
            f"`cu_seqlens` has shape {list(cu_seqlens.shape)} and the batch is {like.shape[0]}, but it must "
            "be a vector such as [0, 5, 12] that divides a batch of one. Join the batch along the length."
        )


def ignore_tuning(function: str, options: Mapping[str, Any]) -> None:
    """Refuses any other option that is set, since the result would silently lack it."""
    for name, value in options.items():
        if name not in _TUNING and value is not None and value is not False:
            raise TypeError(
                f"Stretto's `{function}` has no option `{name}`. See docs/recurrent.md for those it has."
            )
