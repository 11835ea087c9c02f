"""Takes out of a graph what would hide a pattern: operations that do nothing, and questions about sizes."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from stretto._graph.nodes import (
    CASTS,
    RESHAPES,
    after_casts,
    arguments_of,
    before_casts,
    cast_input,
    changes_mode,
    dtype_of,
    has_effects,
    is_floating,
    name_of,
    only_user,
    operands_of,
    value_of,
)

_OUT_OF_PLACE = {
    "iadd": operator.add,
    "add_": operator.add,
    "imul": operator.mul,
    "mul_": operator.mul,
}
_MAKE_NEW_TENSORS = {"linear", "add", "mul", "silu", "gelu", "relu", "sigmoid"}
# Unused nodes of other kinds stay, because they may draw random numbers or change something.
_REMOVABLE = {"size", "getitem", "chunk", "split", "unsqueeze", "transpose", *CASTS, *RESHAPES}
# Making a module, as each lookup in transformers' table of activations does, leaves the second.
_WITHOUT_EFFECT = (getattr, torch._C._log_api_usage_once)


def _passed_through(node: Node) -> Any:
    """The input that a node returns as it is, or None."""
    if name_of(node) == "dropout":
        found = arguments_of(node, "input", p=0.5, training=True, inplace=False)
        return found[0] if found is not None and (found[1] == 0 or found[2] is False) else None
    # PEFT copies the product of a 4-bit weight, though that is a new tensor which nothing else uses.
    if (copied := operands_of(node, "clone", 1)) and name_of(product := before_casts(copied[0])) == "linear":
        return copied[0] if only_user(after_casts(product)) is node else None
    source = cast_input(node)
    asks_for_more = any(name in node.kwargs for name in ("copy", "memory_format")) or True in node.args
    return source if source is not None and dtype_of(source) == dtype_of(node) and not asks_for_more else None


def _known_size(size: Any, symbols: dict[Any, Node]) -> Any:
    if not isinstance(size, torch.SymInt):
        return size if type(size) is int else None
    constant = size.node.maybe_as_int()
    return symbols.get(size.node.expr) if constant is None else constant


def _size_without_tensor(node: Node, symbols: dict[Any, Node]) -> Any:
    """A size in terms of the graph's inputs, so that asking for it no longer needs the tensor."""
    asks_size = name_of(node) == "size" or (name_of(node) == "getitem" and name_of(node.args[0]) == "size")
    if not asks_size:
        return None
    value = value_of(node)
    if not isinstance(value, tuple):
        return _known_size(value, symbols)
    sizes = tuple(_known_size(each, symbols) for each in value)
    is_shape_argument = all(name_of(user) in ("view", "reshape") for user in node.users)
    return sizes if is_shape_argument and None not in sizes else None


def _substitute(node: Node, value: Any) -> None:
    def swapped(each: Node) -> Any:
        return value if each is node else each

    for user in list(node.users):
        user.args, user.kwargs = map_arg(user.args, swapped), map_arg(user.kwargs, swapped)
    node.graph.erase_node(node)


def _make_out_of_place(node: Node) -> None:
    """Nothing can tell that a new tensor was changed in place, if nothing has used it before."""
    name = name_of(node) or ""
    if name not in _OUT_OF_PLACE or (pair := operands_of(node, name)) is None:
        return
    target, other = pair
    if name_of(target) not in _MAKE_NEW_TENSORS or has_effects(target) or not is_floating(target):
        return
    keeps_dtype = not isinstance(other, Node) or (is_floating(other) and dtype_of(other) == dtype_of(node))
    if keeps_dtype and min(target.users) is node and not _has_change_of_mode(target, node):
        target.replace_all_uses_with(node, lambda user: user is not node)
        node.op, node.target = "call_function", _OUT_OF_PLACE[name]


def _has_change_of_mode(first: Node, last: Node) -> bool:
    """Under `no_grad`, a change in place keeps the tensor's history, which a new tensor would lack."""
    while (first := first.next) is not last:
        if changes_mode(first):
            return True
    return False


def simplify(graph: Graph) -> None:
    inputs = [(value_of(each), each) for each in graph.nodes if each.op == "placeholder"]
    symbols = {value.node.expr: node for value, node in inputs if isinstance(value, torch.SymInt)}
    for node in list(graph.nodes):
        simpler = _passed_through(node)
        simpler = _size_without_tensor(node, symbols) if simpler is None else simpler
        if simpler is not None and not any(user.op == "output" for user in node.users):
            _substitute(node, simpler)
    for node in reversed(list(graph.nodes)):
        if not node.users and (name_of(node) in _REMOVABLE or node.target in _WITHOUT_EFFECT):
            graph.erase_node(node)
    for node in graph.nodes:
        _make_out_of_place(node)
