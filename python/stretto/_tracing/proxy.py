"""The stand-in for a tensor that an epilogue is called with."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from stretto._tracing import reductions
from stretto._tracing.elementwise import overwrite
from stretto._tracing.errors import EpilogueError, unsupported
from stretto._tracing.trace import Traced
from stretto._tracing.vocabulary import FUNCTIONS, Function, where


def _unknown(name: str) -> EpilogueError:
    return unsupported(
        f"`{name}` cannot run in an epilogue.",
        "Use the operations of docs/epilogues.md or stretto.fn.custom, or apply it to the call's result.",
    )


class _UnknownAttributeError(EpilogueError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class Proxy(Traced):
    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = function.__name__
        if name == "where" and function is not torch.where:
            return Proxy.where(*args, **(kwargs or {}))
        if name not in FUNCTIONS:
            raise _unknown(name)
        return FUNCTIONS[name](*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> NoReturn:
        raise _UnknownAttributeError(str(_unknown(name)))

    def __bool__(self) -> NoReturn:
        raise unsupported(
            "An epilogue cannot branch on a tensor's values, as they exist only inside the kernel.",
            "Use torch.where(condition, a, b).",
        )

    def __getitem__(self, index: Any) -> Any:
        adds_last = isinstance(index, tuple) and index and index[-1] is None
        if adds_last and (index[:-1] == (Ellipsis,) or index[:-1] == (slice(None),) * self.ndim):
            return reductions.unsqueeze(self, -1)
        raise unsupported(
            "An epilogue cannot index or slice a value.",
            "For a gate and an up projection pass two weights. For one column of each row use `gather`.",
        )

    def __pos__(self) -> Any:
        return self

    def where(self, condition: Any, other: Any) -> Any:
        return where(condition, self, other)

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def device(self) -> torch.device:
        return self.trace.x.device


def _reflected(function: Function) -> Function:
    return lambda self, other: function(other, self)


def _in_place(function: Function) -> Function:
    return lambda self, other: overwrite(self, function(self, other))


def _refused(name: str) -> Function:
    def refuse(*_: Any) -> NoReturn:
        raise _unknown(name)

    return refuse


def _add_methods() -> None:
    for name, function in FUNCTIONS.items():
        if name != "where":
            setattr(Proxy, name, function)
    for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor"):
        setattr(Proxy, f"__r{name}__", _reflected(FUNCTIONS[f"__{name}__"]))
        setattr(Proxy, f"__i{name}__", _in_place(FUNCTIONS[f"__{name}__"]))
    for name, symbol in {"matmul": "@", "floordiv": "//", "mod": "%"}.items():
        setattr(Proxy, f"__{name}__", _refused(symbol))
        setattr(Proxy, f"__r{name}__", _refused(symbol))
    for name in ("float", "int", "iter", "setitem"):
        setattr(Proxy, f"__{name}__", _refused(name))


_add_methods()
