"""Reads the nodes of Dynamo's graphs, in which one operation has many spellings."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from stretto._core.precision import FLOATING

_NAMESPACES = ("torch", "torch._C._nn", "torch.functional", "torch.nn.functional", "_operator")
_SYNONYMS = {
    "truediv": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "clip": "clamp",
    "swapaxes": "transpose",
}
_IN_PLACE_OPERATORS = {
    *("setitem", "delitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
CASTS = {"to", "float", "bfloat16", "half", "type", "type_as"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"}
# A function with this attribute changes no tensor and no mode, so other nodes may move across it.
LEAVES_TENSORS_ALONE = "_stretto_leaves_tensors_alone"


def _is_pytorchs(function: Any) -> bool:
    return bool(function.__globals__["__name__"].startswith("torch."))


def name_of(node: Any) -> str | None:
    """The name of one of PyTorch's own operations, whether it is a method, a function or an operator."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return None
    target: Any = node.target
    if target in (torch.ops.aten.numpy_T, torch.ops.aten.mT):
        return "T" if target is torch.ops.aten.numpy_T else "mT"
    if target is getattr:
        return str(node.args[1])
    if node.op == "call_function":
        # A wrapper of the user's may have copied the name and the module of PyTorch's function.
        home = (
            target.__globals__["__name__"]
            if inspect.isfunction(target)
            else getattr(target, "__module__", "")
        )
        if home not in _NAMESPACES:
            return None
        target = target.__name__
    elif inspect.isfunction(method := getattr(Tensor, target, None)) and not _is_pytorchs(method):
        return None
    return _SYNONYMS.get(target, target)


def arguments_of(node: Node, *required: str, **defaults: Any) -> list[Any] | None:
    """The node's arguments in the order of these names, or None if it has others."""
    names = [*required, *defaults]
    given = defaults | dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    return (
        [given[name] for name in names]
        if len(node.args) <= len(names) == len(given) and {*names} == {*given}
        else None
    )


def operands_of(node: Any, name: str, count: int = 2) -> tuple[Any, ...] | None:
    """The arguments of an operation of that name, if it has that many and no keyword."""
    return node.args if name_of(node) == name and len(node.args) == count and not node.kwargs else None


def either_order(node: Any, name: str) -> list[tuple[Any, Any]]:
    """Both orders of the operands of a sum or a product, or none if the node is something else."""
    pair = operands_of(node, name)
    return [] if pair is None else [(pair[0], pair[1]), (pair[1], pair[0])]


def value_of(node: Any) -> Any:
    """The fake value that Dynamo computed for a node."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    """Whether it is a plain tensor on a device that Stretto runs on."""
    value = value_of(node)
    is_plain = type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested
    return is_plain and value.device.type in ("cpu", "cuda", "meta")


def is_floating(node: Any) -> bool:
    return is_tensor(node) and value_of(node).dtype in FLOATING


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def shape_of(node: Node) -> tuple[Any, ...]:
    return tuple(value_of(node).shape)


def dtype_of(node: Node) -> torch.dtype:
    dtype: torch.dtype = value_of(node).dtype
    return dtype


def is_same(first: Any, second: Any) -> bool:
    """Compares sizes or shapes without specialising the graph to them."""
    return statically_known_true(sym_eq(first, second))


def width_of(node: Node) -> int | None:
    """The last size, unless it is symbolic."""
    shape = shape_of(node)
    size = shape[-1] if shape else None
    return size.node.maybe_as_int() if isinstance(size, torch.SymInt) else size


def is_last_axis(axis: Any, node: Node) -> bool:
    (axis,) = axis if isinstance(axis, tuple | list) and len(axis) == 1 else (axis,)
    return type(axis) is int and axis in (-1, len(shape_of(node)) - 1)


def cast_input(node: Any) -> Node | None:
    """What a node casts from one floating dtype to another, if that is all it does."""
    if name_of(node) not in CASTS or not is_floating(node) or not is_floating(source := node.args[0]):
        return None
    return source if value_of(node).device == value_of(source).device else None


def before_casts(node: Any) -> Any:
    while (source := cast_input(node)) is not None:
        node = source
    return node


def before_widening(node: Any) -> Any:
    """Looks through casts that lose nothing."""
    while (source := cast_input(node)) is not None and dtype_of(node) in (torch.float32, dtype_of(source)):
        node = source
    return node


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def after_casts(node: Node) -> Node:
    while (user := only_user(node)) is not None and cast_input(user) is node:
        node = user
    return node


def is_reshape_of(node: Any, source: Any) -> bool:
    """`view` with a dtype is no reshape."""
    is_named = name_of(node) in RESHAPES and node.args[0] is source and is_tensor(node)
    return is_named and dtype_of(node) == dtype_of(source)


def is_in_place(node: Node) -> bool:
    name = name_of(node) or ""
    if name in _IN_PLACE_OPERATORS or (name.endswith("_") and name not in ("and_", "or_", "not_")):
        return True
    if name and inspect.isfunction(node.target):
        return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))
    return bool(node.kwargs.get("inplace"))


def written_by(node: Node) -> list[Tensor]:
    """The tensors that a node may change. For an unknown function, those that anything has changed."""
    if node.op not in ("call_method", "call_function") or not has_effects(node):
        return []
    if name_of(node) is not None and is_in_place(node) and is_tensor(node.args[0]):
        return [value_of(node.args[0])]
    tensors = [value_of(each) for each in node.all_input_nodes if is_tensor(each)]
    return [each for each in tensors if each.is_inference() or each._version > 0]


def has_effects(node: Node) -> bool:
    """Whether it may change a tensor or a mode, such as that of gradients or of autocast."""
    if node.op in ("placeholder", "get_attr", "output") or hasattr(node.target, LEAVES_TENSORS_ALONE):
        return False
    name = name_of(node)
    return name is None or name.startswith(("_", "set_")) or "out" in node.kwargs or is_in_place(node)


def changes_mode(node: Node) -> bool:
    """Whether it enters or leaves autocast, `no_grad` or the like."""
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    return name.startswith(("_enter_", "_exit_", "_set_"))


def is_residual_sum(node: Node) -> bool:
    pair = operands_of(node, "add")
    return pair is not None and all(
        is_tensor(each) and is_same(shape_of(each), shape_of(node)) for each in pair
    )
