"""Finds the products of activations and weights, with their biases, LoRA adapters and merged parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from stretto._graph.calls import dequantize
from stretto._graph.nodes import (
    RESHAPES,
    after_casts,
    arguments_of,
    before_casts,
    before_widening,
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
    shape_of,
    value_of,
    width_of,
)


class Adapter(NamedTuple):
    a: Node
    b: Node
    scale: float
    dropout: float
    products: tuple[Node, Node]


class Product(NamedTuple):
    """`output` is `x @ weight.T + bias`, plus the adapter's term, or some columns of that."""

    node: Node  # The multiplication itself.
    output: Node
    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool = False  # If so, the weight is [K, N].
    adapter: Adapter | None = None
    # A merged weight is cut into rows of these sizes, of which this product has one part.
    sizes: tuple[int, ...] = ()
    part: int = 0


def _is_parameter(node: Any) -> bool:
    """Whether it is an input of the graph, or a cast of one."""
    return isinstance(node, Node) and before_casts(node).op in ("placeholder", "get_attr")


def is_dequantized(node: Any) -> bool:
    return isinstance(node, Node) and node.target is dequantize


def factors_of(node: Node) -> tuple[Any, Any, Any, bool] | None:
    """The input, the weight, the bias, and whether the weight is [K, N]."""
    name = name_of(node)
    if name == "linear" and (found := arguments_of(node, "input", "weight", bias=None)):
        return found[0], found[1], found[2], False
    if name == "addmm" and (found := arguments_of(node, "input", "mat1", "mat2")):
        return found[1], found[2], found[0], True
    if name in ("matmul", "mm") and (found := arguments_of(node, "input", "other")):
        x, right = found
        if name_of(right) in ("T", "mT", "t") and _is_parameter(right.args[0]):
            return x, right.args[0], None, False
        return (x, right, None, True) if _is_parameter(right) else None
    return None


def plain_product(node: Node) -> Product | None:
    """The product that `node` multiplies, without any adapter."""
    if (factors := factors_of(node)) is None:
        return None
    x, weight, bias, is_transposed = factors
    if not all(map(is_floating, (node, x, weight))) or len(shape_of(weight)) != 2 or len(shape_of(x)) < 2:
        return None
    if not width_of(node) or not width_of(x):
        return None
    if bias is not None and not (is_floating(bias) and is_same(shape_of(bias), (width_of(node),))):
        return None
    # Code that multiplies with `addmm` flattens the tokens before, and restores them after.
    user, whole = only_user(node), x.args[0] if name_of(x) in RESHAPES else x
    if user is not None and is_reshape_of(user, node) and is_reshape_of(x, whole):
        restores = is_same(shape_of(user), (*shape_of(whole)[:-1], width_of(node)))
        if restores and width_of(whole) == width_of(x):
            return Product(node, user, whole, weight, bias, is_transposed)
    return Product(node, node, x, weight, bias, is_transposed)


def uncast_input(product: Product) -> Node:
    """A quantized product casts its own input, which other operations get as it was."""
    return (cast_input(product.x) if is_dequantized(product.weight) else None) or product.x


def _stands_for(source: Node, x: Node) -> bool:
    return cast_input(source) is x or before_widening(source) is before_widening(x)


def _adapter(term: Any, base: Product) -> Adapter | None:
    # Over a 4-bit weight, PEFT casts the term to the dtype of the product before it adds them.
    if (uncast := cast_input(term)) is not None and dtype_of(term) == dtype_of(base.output):
        term = uncast
    scaled = [pair for pair in either_order(term, "mul") if is_number(pair[1])]
    low, scale = scaled[0] if scaled else (term, 1.0)
    up = plain_product(low) if isinstance(low, Node) else None
    down = None if up is None else plain_product(up.x)
    if up is None or down is None or any(each.bias or each.is_transposed for each in (up, down)):
        return None
    source, dropout = down.x, 0.0
    if name_of(source) == "dropout":
        found = arguments_of(source, "input", p=0.5, training=True, inplace=False)
        if found is None or not is_number(found[1]) or found[1] >= 1 or found[2:] != [True, False]:
            return None
        source, dropout = found[:2]
    if not (_stands_for(source, base.x) or _stands_for(source, uncast_input(base))):
        return None
    return Adapter(down.weight, up.weight, float(scale), dropout, (down.node, up.node))


def product_from(node: Node) -> Product | None:
    """The product that `node` multiplies, with the adapter that is added to it."""
    product = plain_product(node)
    if product is not None and is_dequantized(product.weight):
        # bitsandbytes multiplies in a dtype of its own, and casts the result back.
        product = product._replace(output=after_casts(product.output))
    total = None if product is None else only_user(product.output)
    if product is None or total is None:
        return product
    terms = [other for own, other in either_order(total, "add") if own is product.output]
    if not terms or (adapter := _adapter(terms[0], product)) is None:
        return product
    rounded = only_user(total)
    is_rounded = rounded is not None and cast_input(rounded) is total and dtype_of(rounded) == dtype_of(node)
    return product._replace(output=rounded if rounded and is_rounded else total, adapter=adapter)


def column_range(node: Node, whole: Node) -> tuple[int, int] | None:
    index = node.args[1] if name_of(node) == "getitem" else None
    if not isinstance(index, tuple) or not index or not isinstance(columns := index[-1], slice):
        return None
    has_all_rows = index[:-1] in ((...,), (slice(None),) * (len(shape_of(whole)) - 1))
    bounds = columns.start, columns.stop, columns.step
    if not has_all_rows or any(isinstance(each, Node) for each in bounds) or columns.step not in (None, 1):
        return None
    return columns.indices(width_of(whole) or 0)[:2]


def parts_along_columns(whole: Node) -> list[Node] | None:
    """The parts in order, if `whole` is used only to be cut along its last axis, and each part is used."""
    cut = only_user(whole)
    if cut is not None and name_of(cut) in ("chunk", "split"):
        axis = cut.args[2] if len(cut.args) > 2 else cut.kwargs.get("dim", 0)
        by_index = {each.args[1]: each for each in cut.users if name_of(each) == "getitem"}
        count = len(value_of(cut))
        is_whole = len(cut.users) == count and {*by_index} == {*range(count)}
        return [by_index[index] for index in range(count)] if is_whole and is_last_axis(axis, whole) else None
    ranges = [(column_range(each, whole), each) for each in whole.users]
    ordered = sorted((found, each) for found, each in ranges if found is not None)
    starts, ends = ([found[side] for found, _ in ordered] for side in (0, 1))
    is_whole = len(ordered) == len(ranges) > 1 and [0, *ends] == [*starts, width_of(whole)]
    return [each for _, each in ordered] if is_whole else None


def parts_of(product: Product) -> list[Product]:
    """A merged product as one for each of its parts, and any other as it is."""
    # Each part would draw its own mask for an adapter's dropout.
    has_dropout = product.adapter is not None and product.adapter.dropout > 0
    parts = None if has_dropout else parts_along_columns(product.output)
    sizes = tuple(width_of(each) or 0 for each in parts or ())
    if parts is None or not all(sizes):
        return [product]
    return [product._replace(output=each, sizes=sizes, part=index) for index, each in enumerate(parts)]


def product_at(output: Any) -> Product | None:
    """The product, or the part of a merged one, whose result is `output` or is cast to it."""
    nearby = [output] if isinstance(output, Node) else []
    for _ in range(6):
        for node in nearby:
            product = product_from(node)
            for each in () if product is None else (product, *parts_of(product)):
                if output in (each.output, after_casts(each.output)):
                    return each
        nearby = [each for node in nearby for each in node.all_input_nodes[:2]]
    return None


def siblings_of(product: Product) -> list[Node]:
    """The nodes that multiply the same input, in the graph's order."""
    return sorted(
        each
        for each in {*product.x.users, product.node}
        if (found := plain_product(each)) and found.x is product.x
    )


def described(products: Sequence[Product]) -> tuple[Any, ...]:
    """The products as an argument of a node, which `calls.projections` reads."""
    wholes = list({each.node: each for each in products}.values())
    weights = tuple(
        (each.weight, each.is_transposed, each.bias, each.adapter and each.adapter[:4], each.sizes)
        for each in wholes
    )
    nodes = [each.node for each in wholes]
    return weights, tuple((nodes.index(each.node), each.part) for each in products)
