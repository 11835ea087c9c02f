"""Says what a fused graph does."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import Graph, Node

from stretto._graph import calls, epilogues, exact
from stretto._graph.dequantizing import function_of
from stretto._graph.latent_heads import keys_and_values
from stretto._graph.nodes import name_of
from stretto._graph.products import is_dequantized, plain_product
from stretto._graph.rotated_tail import product_with_rotated_tail

_ORDER = ("norms", "projections", "RoPE", "gated MLP", "MLP", "experts", "residuals", "epilogues", "loss")


class Summary(NamedTuple):
    work: tuple[str, ...]
    stock_products: int  # Those that PyTorch still multiplies: routers, and those with nothing to fuse.
    formats: tuple[str, ...]  # Those of the weights that it dequantizes.


def _work_of(node: Node) -> set[str]:
    args: Any = node.args
    target = function_of(node)
    if target is calls.before_attention:
        return {"projections"} | ({"norms"} if any(args[2]) else set()) | ({"RoPE"} if args[5] else set())
    if target is calls.after_attention:
        return {"projections", "gated MLP", "residuals"} | ({"norms"} if any(args[3]) else set())
    if target is epilogues.mlp:
        return {"gated MLP" if len(args[1][1]) == 3 else "MLP"}
    simple: dict[Any, str] = {
        epilogues.product_with_epilogue: "epilogues",
        product_with_rotated_tail: "RoPE",
        calls.norm: "norms",
        calls.gated_norm: "norms",
        keys_and_values: "projections",
        exact.product: "projections",
        calls.experts: "experts",
        calls.cross_entropy: "loss",
    }
    return {simple[target]} if target in simple else set()


def _stock_products(node: Node) -> int:
    if function_of(node) is not node.target:
        return int(function_of(node) is F.linear)
    return 2 if name_of(node) == "multi_head_attention_forward" else int(plain_product(node) is not None)


def _work_in_order(work: set[str]) -> tuple[str, ...]:
    return tuple(each for each in _ORDER if each in work)


def summary_of(graph: Graph) -> Summary:
    work = {each for node in graph.nodes for each in _work_of(node)}
    formats = sorted({str(node.args[0]) for node in graph.nodes if is_dequantized(node)})
    return Summary(_work_in_order(work), sum(map(_stock_products, graph.nodes)), tuple(formats))
