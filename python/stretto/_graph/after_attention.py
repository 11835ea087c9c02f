"""Finds the half of a layer after attention: a projection, a gated MLP, their norms and both residuals."""

from typing import Any

import torch
from torch.fx import Node

from stretto._graph import calls
from stretto._graph.nodes import (
    after_casts,
    arguments_of,
    before_casts,
    before_widening,
    dtype_of,
    either_order,
    is_floating,
    is_same,
    name_of,
    only_user,
    shape_of,
    value_of,
)
from stretto._graph.norms import Norm, norm_after, norm_at
from stretto._graph.options import Options
from stretto._graph.products import Product, described, product_at, product_from, uncast_input
from stretto._graph.rewrite import replace


def gating_of(node: Any) -> str | None:
    if name_of(node) == "silu" and (found := arguments_of(node, "input", inplace=False)):
        return None if found[1] else "silu"
    if name_of(node) == "gelu" and (found := arguments_of(node, "input", approximate="none")):
        return "gelu_tanh" if found[1] == "tanh" else None
    return None


def _gate_and_up(activation: Node) -> tuple[str, Product, Product] | None:
    for gated, other in either_order(before_casts(activation), "mul"):
        if (gating := gating_of(gated)) is not None and gated.args:
            gate, up = product_at(gated.args[0]), product_at(other)
            if gate and up and gate.x is up.x and gate.output is not up.output:
                return (gating, gate, up) if shape_of(gate.output)[-1] == shape_of(up.output)[-1] else None
    return None


def _projection_and_residual(stream: Node) -> list[tuple[Product, Norm | None, Node]]:
    found = []
    for term, residual in either_order(stream, "add"):
        norm = norm_at(term)
        product = product_at(term if norm is None else norm.x)
        if product is None or product.sizes or not is_floating(residual):
            continue
        if is_same(shape_of(residual), shape_of(product.output)):
            found.append((product, norm, residual))
    return found


def fuse_after_attention(node: Node, options: Options) -> bool:
    """`node` is the MLP's last projection."""
    down = product_from(node)
    if down is None or (mlp := _gate_and_up(down.x)) is None:
        return False
    gating, gate, up = mlp
    before_mlp, after_mlp = norm_at(gate.x), norm_after(down.output)
    stream = before_widening(uncast_input(gate)) if before_mlp is None else before_mlp.x
    term = after_casts(down.output) if after_mlp is None else after_mlp.output
    if (total := only_user(term)) is None or (term, stream) not in either_order(total, "add"):
        return False
    if not is_same(shape_of(down.output), shape_of(total)) or not value_of(total).is_contiguous():
        return False
    for out, after_out, residual in _projection_and_residual(stream):
        products, norms = (out, gate, up, down), (after_out, before_mlp, after_mlp)
        present = [each for each in norms if each is not None]
        settings = {(each.eps, each.offset) for each in present}
        dtypes = {dtype_of(each.node) for each in products}
        if len(settings) > 1 or any(each.gain is None for each in present):
            continue
        if len(dtypes) > 1 or dtype_of(residual) not in (*dtypes, torch.float32):
            continue
        results = replace(
            [total],
            [each.node for each in products] + [each.node for each in present],
            calls.after_attention,
            out.x,
            residual,
            described(products),
            tuple(each and each.gain for each in norms),
            settings.pop() if settings else (1.0, 0.0),
            gating,
            dtype_of(total),
            options.precision,
            options.recomputes_mlp,
        )
        if results is not None:
            return True
    return False
