"""Finds experts that all multiply every token, scaled by a score that is zero unless the token chose them.

Llama4 is written so. A gated MLP without biases maps zero to zero, so only the chosen experts need to run.
"""

import math
from typing import Any

from torch.fx import Node

from stretto._graph import calls
from stretto._graph.after_attention import gating_of
from stretto._graph.nodes import (
    arguments_of,
    cast_input,
    dtype_of,
    either_order,
    is_floating,
    is_last_axis,
    is_number,
    is_reshape_of,
    is_same,
    name_of,
    only_user,
    operands_of,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.options import Options
from stretto._graph.products import parts_along_columns
from stretto._graph.rewrite import replace
from stretto._native import MAX_EXPERTS


def _before_reshapes(node: Any) -> Any:
    while isinstance(node, Node) and node.args and is_reshape_of(node, node.args[0]):
        node = node.args[0]
    return node


def _before_own_casts(node: Any) -> Any:
    """Looks through casts of tensors that have no other use."""
    while (source := cast_input(node)) is not None and only_user(source) is node:
        node = source
    return node


def _chosen_by(scores: Node) -> Node | None:
    """The indices from `topk` outside which the scores are zero."""
    scattered, fill = _before_own_casts(scores), 0.0
    if (found := operands_of(scattered, "sigmoid", 1)) and only_user(found[0]) is scattered:
        scattered, fill = _before_own_casts(found[0]), -math.inf
    found = operands_of(scattered, "scatter_", 4) or operands_of(scattered, "scatter", 4)
    if found is None or only_user(found[0]) is not scattered or not is_last_axis(found[1], scores):
        return None
    filled = (None, 0.0) if operands_of(found[0], "zeros_like", 1) else operands_of(found[0], "full_like")
    if filled is None or not is_number(filled[1]) or filled[1] != fill:
        return None
    item = operands_of(indices := found[2], "getitem")
    top = arguments_of(item[0], "input", "k", dim=-1) if item and name_of(item[0]) == "topk" else None
    is_whole = (
        top is not None and is_last_axis(top[2], scores) and is_same(shape_of(top[0]), shape_of(scores))
    )
    return indices if is_whole else None


def _tokens_and_scores(routed: Node) -> tuple[Node, Node] | None:
    """Where `routed` is `x.repeat(experts, 1) * scores.T.reshape(-1, 1)`."""
    for repeated, column in either_order(routed, "mul"):
        copies, by_expert = operands_of(repeated, "repeat", 3), _before_reshapes(column)
        swap = operands_of(by_expert, "transpose", 3)
        if not (swap and swap[1:] in ((0, 1), (1, 0))) and name_of(by_expert) not in ("t", "T"):
            continue
        scores = by_expert.args[0]
        if copies is None or not is_floating(x := copies[0]) or not is_floating(scores):
            continue
        is_matrix = len(shape_of(x)) == 2 and is_same(shape_of(column), (shape_of(repeated)[0], 1))
        if is_matrix and copies[2] == 1 and is_same(shape_of(scores), (shape_of(x)[0], value_of(copies[1]))):
            return x, scores
    return None


def _first_product(activation: Any) -> tuple[str, Node] | None:
    """The gating, and the batched product whose halves are gate and up."""
    for gated, up in either_order(activation, "mul"):
        if (gating := gating_of(gated)) is not None and gated.args and (item := operands_of(up, "getitem")):
            whole = item[0].args[0] if name_of(item[0]) in ("chunk", "split") else item[0]
            if operands_of(whole, "bmm") and parts_along_columns(whole) == [gated.args[0], up]:
                return (gating, whole) if width_of(gated) == width_of(up) else None
    return None


def fuse_dense_experts(node: Node, options: Options) -> bool:
    """`node` is the sum over the experts."""
    summed = arguments_of(node, "input", "dim") if name_of(node) == "sum" else None
    if summed is None or type(summed[1]) is not int or summed[1] != 0:
        return False
    down = operands_of(second := _before_reshapes(summed[0]), "bmm")
    if down is None or (found := _first_product(down[0])) is None:
        return False
    gating, first = found
    batches, w13, w2 = *first.args, down[1]
    if (inputs := _tokens_and_scores(_before_reshapes(batches))) is None:
        return False
    x, scores = inputs
    experts = width_of(scores) or MAX_EXPERTS + 1
    shapes = [shape_of(each) for each in (batches, second, summed[0])]  # type: ignore[arg-type]
    if experts > MAX_EXPERTS or not all(is_same(each, (experts, *shape_of(x))) for each in shapes):
        return False
    if (ids := _chosen_by(scores)) is None or not all(map(is_floating, (w13, w2))):
        return False
    settings = gating, dtype_of(node), options.precision, options.recomputes_mlp
    return replace([node], [first, second], calls.experts, x, ids, scores, w13, w2, *settings) is not None
