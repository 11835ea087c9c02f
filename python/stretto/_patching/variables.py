"""Reads the variables by which Dynamo knows a call's function and arguments."""

import inspect
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.immutable_collections import immutable_list

from stretto._patching.outside import PLAIN


class NoArgumentError(Exception):
    """A node cannot take the value."""


def unpacked(value: Any, as_fake: bool) -> Any:
    """One of Dynamo's variables, as the argument of a node or as its fake value."""
    value = value.realize()
    if isinstance(value, variables.TensorVariable | SymNodeVariable):
        fake = value.as_proxy().node.meta["example_value"]
        if isinstance(fake, torch.SymInt) or type(fake) is torch._subclasses.FakeTensor:
            return fake if as_fake else value.as_proxy()
    elif type(value) is variables.TupleVariable:
        return tuple(unpacked(each, as_fake) for each in value.items)
    elif type(value) is variables.ListVariable:
        # A node has a copy of the list, so a probe must fail if the function changes it.
        return immutable_list(unpacked(each, as_fake) for each in value.items)
    elif isinstance(value, variables.ConstantVariable) and isinstance(value.value, PLAIN):
        return value.value
    raise NoArgumentError


def arguments_of(args: Any, kwargs: Any, as_fake: bool) -> tuple[Any, Any]:
    named = {name: unpacked(each, as_fake) for name, each in kwargs.items()}
    return tuple(unpacked(each, as_fake) for each in args), named


def function_of(callee: Any) -> Any:
    """The plain function that is called, if guards can find it again."""
    if type(callee) is variables.UserFunctionVariable:
        function = callee.fn
    else:
        # Dynamo has other kinds of variable for a function that it is told not to trace.
        function = vars(callee).get("value") or vars(callee).get("wrapper_obj")
    return function if inspect.isfunction(function) and callee.source is not None else None


def specialised(value: Any) -> Any:
    """A fake tensor or a constant. The graph is specialised to a number that varies."""
    value = value.realize()
    if isinstance(value, SymNodeVariable):
        return value.evaluate_expr()
    if type(value) in (variables.TupleVariable, variables.ListVariable):
        return tuple(map(specialised, value.items))
    return unpacked(value, as_fake=True)


def is_none(value: Any) -> bool:
    value = value.realize()
    return isinstance(value, variables.ConstantVariable) and value.value is None
