"""In an exact graph, takes from PyTorch the work whose rounding would depend on the shape of the batch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stretto._graph.calls import in_graph
from stretto._graph.nodes import (
    arguments_of,
    before_widening,
    cast_input,
    dtype_of,
    name_of,
    operands_of,
    value_of,
)
from stretto._graph.products import factors_of, plain_product
from stretto._graph.rewrite import is_ever_written
from stretto._ops.linear.linear import linear

_WIDTH_STEP = 8  # The tuned GEMM takes widths that are multiples of this.


def _with_bias(product: Tensor, bias: Tensor) -> Tensor:
    return product + bias


@in_graph
def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    is_transposed: bool,
    factors_dtype: torch.dtype,
    dtype: torch.dtype,
) -> Tensor:
    x, weight = x.to(factors_dtype).contiguous(), (weight.T if is_transposed else weight).to(factors_dtype)
    width = weight.shape[0]
    more_columns, more_k = (-size % _WIDTH_STEP for size in weight.shape)
    if more_columns or more_k:
        x, weight = F.pad(x, (0, more_k)), F.pad(weight, (0, more_k, 0, more_columns))
        bias = None if bias is None else F.pad(bias, (0, more_columns))
    epilogue: Any = () if bias is None else (_with_bias, bias)
    result: Tensor = linear(x, weight, *epilogue, out_dtype=dtype)
    return result[..., :width].contiguous() if more_columns else result


def _logistic(x: Tensor) -> Tensor:
    """PyTorch's own has a vector and a scalar loop on the CPU, which round differently. Its `exp` has one."""
    is_positive = x >= 0
    small = torch.where(is_positive, -x, x).exp()
    return torch.where(is_positive, 1, small) / (1 + small)


@in_graph
def sigmoid(x: Tensor) -> Tensor:
    return _logistic(x.float()).to(x.dtype)


@in_graph
def silu(x: Tensor) -> Tensor:
    wide = x.float()
    return (wide * _logistic(wide)).to(x.dtype)


def _call_instead(node: Node, function: Callable[..., Any], *args: Any) -> None:
    inputs = node.all_input_nodes
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, {}
    for each in inputs:
        if not each.users and cast_input(each) is not None:
            node.graph.erase_node(each)


def take_product(node: Node, base_dtype: torch.dtype | None) -> None:
    """`base_dtype` is given for an adapter's product, which is multiplied as its base weights are."""
    if plain_product(node) is None or (factors := factors_of(node)) is None:
        return
    x, weight, bias, is_transposed = factors
    # A router may widen both factors to fp32, which the tuned GEMM does not take. Its sums are fp32 anyway.
    narrow = before_widening(x), before_widening(weight)
    if dtype_of(narrow[0]) == dtype_of(narrow[1]) and not is_ever_written([*narrow, x, weight]):
        x, weight = narrow
    factors_dtype = base_dtype or torch.promote_types(dtype_of(x), dtype_of(weight))
    _call_instead(node, product, x, weight, bias, is_transposed, factors_dtype, dtype_of(node))


def take_activation(node: Node) -> None:
    if value_of(node).is_cuda:
        return
    if found := operands_of(node, "sigmoid", 1):
        _call_instead(node, sigmoid, found[0])
    elif name_of(node) == "silu" and (given := arguments_of(node, "input", inplace=False)) and not given[1]:
        _call_instead(node, silu, given[0])
