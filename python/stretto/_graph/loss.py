"""Finds a head whose logits go only to `cross_entropy`, so that they need never exist."""

import torch
from torch.fx import Node

from stretto._graph import calls
from stretto._graph.nodes import (
    arguments_of,
    before_widening,
    dtype_of,
    is_number,
    is_reshape_of,
    is_tensor,
    name_of,
    shape_of,
    width_of,
)
from stretto._graph.products import described, product_at
from stretto._graph.rewrite import replace


def fuse_loss(node: Node) -> bool:
    defaults = {
        "weight": None,
        "size_average": None,
        "ignore_index": -100,
        "reduce": None,
        "reduction": "mean",
    }
    found = name_of(node) == "cross_entropy" and arguments_of(
        node, "input", "target", **defaults, label_smoothing=0.0
    )
    if not found:
        return False
    logits, target, weight, size_average, ignore_index, reduce, reduction, smoothing = found
    if (weight, size_average, reduce) != (None, None, None) or not (
        is_number(ignore_index) and is_number(smoothing)
    ):
        return False
    if (
        not (is_tensor(logits) and is_tensor(target))
        or len(shape_of(logits)) != 2
        or dtype_of(target) != torch.int64
    ):
        return False
    logits = before_widening(logits)
    while (
        logits.args and is_reshape_of(logits, logits.args[0]) and width_of(logits) == width_of(logits.args[0])
    ):
        logits = before_widening(logits.args[0])
    head = product_at(logits)
    if head is None or head.adapter is not None or head.sizes:
        return False
    options = ignore_index, reduction, smoothing, dtype_of(node)
    return (
        replace([node], [head.node], calls.cross_entropy, head.x, described([head]), target, *options)
        is not None
    )
