"""Takes the place of `torch.nn.attention.flex_attention`, so that a program changes only its import."""

from typing import Any

from torch import Tensor
from torch.nn.attention import flex_attention as _pytorchs
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from stretto._ops.attention.attention import attention
from stretto._ops.attention.block_mask import create_block_mask
from stretto._ops.attention.mods import Mod

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def __getattr__(name: str) -> Any:
    """Programs also import private names, such as `_mask_mod_signature`."""
    return getattr(_pytorchs, name)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`stretto.attention`, with the order of arguments of PyTorch's `flex_attention`."""
    options: dict[str, Any] = {
        "return_lse": return_lse,
        "return_aux": return_aux,
        "kernel_options": kernel_options,
    }
    return attention(
        query,
        key,
        value,
        score_mod=score_mod,
        block_mask=block_mask,
        scale=scale,
        enable_gqa=enable_gqa,
        **options,
    )
