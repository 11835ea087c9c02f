"""Methods that belong to one instance, without the reference cycle that would keep its weights alive."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

Function = Callable[..., Any]
_LOST = "_stretto_lost_methods"


@functools.cache
def _with_signature(function: Any, stock: Function) -> Function:
    """Trainers and `generate` read the signature of `forward` to decide what to pass."""
    copy: Any = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    copy.__signature__ = inspect.signature(stock)
    signed: Function = copy
    return signed


def _let_go(attributes: dict[str, Any], _: Any) -> None:
    """Runs when a module is freed, and breaks the cycles between its attributes and its methods."""
    dead = {
        name: each.function
        for name, each in attributes.items()
        if type(each) is Method and each.module() is None
    }
    attributes.setdefault(_LOST, {}).update(dead)
    for name in dead:
        del attributes[name]


class Method:
    """As a bound method, but it holds its module weakly.

    It does hold the module's attributes. So if it outlives the module, as in `patch(load()).train()`, it can
    make another that has them.
    """

    __slots__ = (
        "__dict__",
        "__func__",
        "__weakref__",
        "_attributes",
        "_kind",
        "_successor",
        "function",
        "module",
    )

    def __init__(self, function: Function, module: nn.Module) -> None:
        self.function, self._attributes, self._kind = function, vars(module), type(module)
        self.module = weakref.ref(module, functools.partial(_let_go, self._attributes))
        is_forward = function.__name__ == "forward"
        self.__func__ = _with_signature(function, type(module).forward) if is_forward else function

    @property
    def __self__(self) -> nn.Module:
        module = self.module()
        if module is None:
            module = self._successor = object.__new__(self._kind)
            object.__setattr__(module, "__dict__", self._attributes)
            self.module = weakref.ref(bind_all(module, self._attributes.pop(_LOST, {})))
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self.__func__, self.__self__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.function, self.__self__)


def is_same_function(found: Any, function: Function) -> bool:
    """Also true of the copy that has a signature."""
    return inspect.isfunction(found) and found.__code__ is function.__code__


def _own_methods(module: nn.Module, attributes: dict[str, Any]) -> dict[str, Function]:
    return {
        name: each.function
        for name, each in attributes.items()
        if type(each) is Method and each.module() is module
    }


def bind_all(module: nn.Module, functions: dict[str, Function]) -> nn.Module:
    vars(module).update({name: Method(function, module) for name, function in functions.items()})
    return module


def rebind(original: nn.Module, copy: nn.Module) -> None:
    """For a copy that shares the attributes of the original."""
    bind_all(copy, _own_methods(original, vars(copy)))


def rebuilt(create: Function, arguments: tuple[Any, ...], functions: dict[str, Function]) -> nn.Module:
    return bind_all(create(*arguments), functions)


def reduce_ex(self: nn.Module, protocol: int) -> Any:
    """`copy` and `pickle` find this on the instance, so each copy gets methods of its own."""
    reduced: Any = type(self).__reduce_ex__(self, protocol)
    create, arguments, state, *rest = reduced
    if not isinstance(state, dict):
        return create, arguments, state, *rest
    own = _own_methods(self, state)
    return rebuilt, (create, arguments, own), {name: state[name] for name in state if name not in own}, *rest


def replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    replica: nn.Module = type(self)._replicate_for_data_parallel(self)  # type: ignore[no-untyped-call]
    rebind(self, replica)
    return replica


_FOR_COPIES: dict[str, Function] = {
    "__reduce_ex__": reduce_ex,
    "_replicate_for_data_parallel": replicate_for_data_parallel,
}


def bind(module: nn.Module, name: str, function: Function) -> None:
    bind_all(
        module,
        {each: _FOR_COPIES[each] for each in _FOR_COPIES if each not in vars(module)} | {name: function},
    )


def override(module: nn.Module, function: Function) -> None:
    """Unless the class lacks that method, or the instance has one of the user's."""
    name = function.__name__
    if hasattr(type(module), name) and getattr(getattr(module, name), "__func__", None) is getattr(
        type(module), name
    ):
        bind(module, name, function)


def forward_slot(module: nn.Module) -> str:
    """The attribute for our forward. Where accelerate has wrapped it for a `device_map`, ours goes inside."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"


def unbind_all(module: nn.Module) -> None:
    for name in _own_methods(module, vars(module)):
        del vars(module)[name]
        if name == "_old_forward":
            vars(module)[name] = module.__class__.forward.__get__(module)
