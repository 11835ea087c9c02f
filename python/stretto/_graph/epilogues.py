"""Grows an epilogue over the elementwise operations after any product, and an MLP where another follows."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from stretto._core.kernel_listing import recording
from stretto._graph import calls
from stretto._graph.nodes import (
    CASTS,
    cast_input,
    dtype_of,
    has_effects,
    is_floating,
    is_same,
    is_tensor,
    name_of,
    only_user,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.options import Options
from stretto._graph.products import Product, described, parts_of, plain_product, siblings_of
from stretto._graph.rewrite import replace
from stretto._ops.linear.linear import linear

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "pow", "neg", "abs", "square", "reciprocal", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"),
    *("sigmoid", "relu", "leaky_relu", "silu", "gelu", "softplus"),
    *("clamp", "minimum", "maximum", "where", "gt", "ge", "lt", "le"),
    *CASTS,
}
# More operations or operands than these would spill a GEMM's registers.
_MAX_OPERATIONS, _MAX_OPERANDS = 24, 3


def is_tuned(product: Product) -> bool:
    """Whether its widths suit the tuned GEMM. For others, cuBLAS and PyTorch are as good."""
    return all((width_of(each) or 1) % 8 == 0 for each in (product.x, product.output))


def _is_operand(node: Node, like: Node) -> bool:
    """Whether the kernel reads it as it is: a number, a row, a column or a whole tile."""
    if not is_tensor(node) or value_of(node).device != value_of(like).device:
        return False
    *lead, width = shape_of(like)
    shapes = [(), (1,), (width,), (*lead, 1), (*lead, width)]
    return (is_floating(node) or dtype_of(node) == torch.bool) and any(
        is_same(shape_of(node), each) for each in shapes
    )


def _grow(products: Sequence[Product]) -> list[Node]:
    """The elementwise operations on the products, in the graph's order."""
    like, inside = products[0].output, {each.output for each in products}
    pending, grown = {user for each in inside for user in each.users}, list[Node]()
    while pending and len(grown) < _MAX_OPERATIONS:
        pending.remove(node := min(pending))
        if name_of(node) not in _ELEMENTWISE or has_effects(node) or not is_tensor(node):
            continue
        if name_of(node) in CASTS and (cast_input(node) not in inside or len(node.all_input_nodes) > 1):
            continue
        others = [each for each in node.all_input_nodes if each not in inside]
        if is_same(shape_of(node), shape_of(like)) and all(_is_operand(each, like) for each in others):
            grown.append(node)
            inside.add(node)
            pending |= {*node.users}
    return grown


def _needed_for(output: Node, grown: Sequence[Node]) -> list[Node]:
    needed = {output}
    for node in reversed(grown):
        if node in needed:
            needed |= {*node.all_input_nodes}
    return [each for each in grown if each in needed]


@functools.cache
def _function_from(source: str) -> Callable[..., Any]:
    """A plain function, of which `linear` remembers the trace. Layers that are alike share it."""
    (code,) = (
        each for each in compile(source, "<epilogue>", "exec").co_consts if isinstance(each, types.CodeType)
    )
    names = {"torch": torch, "native": torch._C._nn, "inf": torch.inf, "nan": torch.nan}
    return types.FunctionType(code, {**names, "__name__": __name__})


def _source_of(products: Sequence[Product], steps: Sequence[Node], operands: Sequence[Node]) -> str:
    """The function takes the products, then the biases of those that have one, and then the operands."""
    graph, values = Graph(), dict[Node, Node]()
    for index, each in enumerate(products):
        values[each.output] = graph.placeholder(f"product_{index}")
    biases = {
        each.output: graph.placeholder(f"bias_{index}") for index, each in enumerate(products) if each.bias
    }
    for index, operand in enumerate(operands):
        values[operand] = graph.placeholder(f"operand_{index}")
    for output, bias in biases.items():
        values[output] = graph.call_method("add", (values[output], bias))
    for index, node in enumerate(steps):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"step_{index}")
    graph.output(values[steps[-1] if steps else products[0].output])
    # A function that reads a private attribute would be traced again in every call.
    return graph.python_code("self").src.replace("(self, ", "(", 1).replace("torch._C._nn.", "native.")


def _is_valid(epilogue: Callable[..., Any], products: Sequence[Product], operands: Sequence[Node]) -> bool:
    """Tries it on small meta tensors, since an operation may have an argument that epilogues lack."""

    def small(node: Node) -> torch.Tensor:
        shape = [1 if is_same(each, 1) else 8 for each in shape_of(node)]
        return torch.empty(shape, dtype=dtype_of(node), device="meta")

    x = small(products[0].node if len(shape_of(products[0].x)) == 2 else products[0].output)
    biases = [small(each.bias) for each in products if each.bias]
    try:
        with recording(), torch.no_grad():
            linear(x, [x.new_empty(8, 8)] * len(products), epilogue, *biases, *map(small, operands))
    except (TypeError, ValueError, NameError):
        return False
    return True


def _next_product(activation: Node, stock: set[Node]) -> Product | None:
    """The product that is the activation's only use."""
    user = only_user(activation)
    for node in () if user is None else (user, *user.users):
        product = plain_product(node)
        if product is not None and product.x is activation and node not in stock and is_tuned(product):
            return product
    return None


def _suits_mlp(last: Product, options: Options) -> bool:
    """An MLP gains only in the backward pass and in low precision, and its last product has no epilogue."""
    is_inference = options.is_for_inference and not (options.is_exact or value_of(last.node).requires_grad)
    return not is_inference or options.precision is not None


def _fuse(products: Sequence[Product], steps: Sequence[Node], stock: set[Node], options: Options) -> bool:
    inside = {*steps, *(each.output for each in products)}
    operands = list(
        dict.fromkeys(each for node in steps for each in node.all_input_nodes if each not in inside)
    )
    output, x = steps[-1] if steps else products[0].output, products[0].x
    if len(operands) > _MAX_OPERANDS or not is_floating(output) or not value_of(output).is_contiguous():
        return False
    source = _source_of(products, steps, operands)
    if not _is_valid(_function_from(source), products, operands):
        return False
    costly, common = [each.node for each in products], (source, tuple(operands), options.precision)
    last = _next_product(output, stock) if steps else None
    if last is not None and dtype_of(last.node) == dtype_of(products[0].node) and _suits_mlp(last, options):
        weights = described([*products, last])
        if replace([last.output], [*costly, last.node], mlp, x, weights, *common, options.recomputes_mlp):
            return True
    return (
        replace([output], costly, product_with_epilogue, x, described(products), *common, dtype_of(output))
        is not None
    )


@calls.in_graph
def product_with_epilogue(
    x: torch.Tensor, weights: Any, source: str, operands: Any, precision: str | None, dtype: torch.dtype
) -> tuple[torch.Tensor]:
    return calls.linear(x, weights, _function_from(source), operands, precision, dtype)


@calls.in_graph
def mlp(
    x: torch.Tensor, weights: Any, source: str, operands: Any, precision: str | None, recomputes: bool
) -> tuple[torch.Tensor]:
    return calls.mlp(x, weights, _function_from(source), operands, precision, recomputes)


def fuse_epilogue(node: Node, stock: set[Node], options: Options) -> bool:
    """Fuses the longest epilogue that has one result. Products in `stock` are left alone."""
    first = plain_product(node)
    if first is None or not is_tuned(first):
        return False
    siblings = [plain_product(each) for each in siblings_of(first) if each not in stock]
    parts = [part for each in siblings if each is not None for part in parts_of(each)]
    own = [each for each in parts if each.node is node]
    alike = [each for each in parts if width_of(each.output) == width_of(own[0].output) and is_tuned(each)]
    grown = _grow(alike) if alike else []
    # Inductor adds a residual in the kernel that reads it next, which is faster for both GPU and host.
    free = {*CASTS, "add"} if options.is_for_inductor and options.precision is None else CASTS
    for output in reversed(grown):
        steps = _needed_for(output, grown)
        used = [each for each in alike if any(each.output in step.all_input_nodes for step in steps)]
        is_worth_it = any(name_of(each) not in free for each in steps)
        is_possible = len(used) <= 2 and all(each in used for each in own)
        if is_worth_it and is_possible and _fuse(used, steps, stock, options):
            return True
    return options.precision is not None and _fuse([first], [], stock, options)
