"""Gives a training step's `scaled_dot_product_attention` to Stretto's attention, where that is faster."""

import torch
from torch import Tensor
from torch.fx import Node

from stretto._core.kernel_listing import architecture_of
from stretto._core.runtime import HOPPER
from stretto._graph.calls import in_graph
from stretto._graph.nodes import (
    arguments_of,
    dtype_of,
    is_number,
    is_same,
    is_tensor,
    name_of,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.rewrite import replace
from stretto._graph.strides import allow_other_strides, escapes
from stretto._ops.attention.attention import attention

_HEAD_SIZES = range(8, 129, 8)


@in_graph
def attend(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None) -> tuple[Tensor]:
    return (attention(query, key, value, is_causal=is_causal, scale=scale, enable_gqa=True),)


def fuse_attention(node: Node) -> bool:
    defaults = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
    is_attention = name_of(node) == "scaled_dot_product_attention"
    if not (found := is_attention and arguments_of(node, "query", "key", "value", **defaults)):
        return False
    query, key, value, mask, dropout, is_causal, scale, _ = found
    result = value_of(node)
    is_tuned = (
        not result.is_cpu
        and architecture_of(result) == HOPPER
        and dtype_of(node) in (torch.bfloat16, torch.float16)
        and all(is_tensor(each) and len(shape_of(each)) == 4 for each in (query, key, value))
        and width_of(query) in _HEAD_SIZES
        and is_same(shape_of(key), shape_of(value))
        and (mask, dropout) == (None, 0)
        and type(is_causal) is bool
        and (scale is None or (is_number(scale) and scale > 0))
    )
    if not is_tuned or not result.requires_grad or escapes(node):
        return False
    results = replace([node], [], attend, query, key, value, is_causal, scale)
    for each in results or ():
        allow_other_strides(each)
    return results is not None
