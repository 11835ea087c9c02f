"""The proxy that an epilogue receives in place of a tensor. It records each operation in the trace."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from stretto._tracing import shapes
from stretto._tracing.elementwise import overwrite, trace_of
from stretto._tracing.errors import EpilogueError, unsupported
from stretto._tracing.refusals import unknown
from stretto._tracing.traced import ROWS, TRAINED, Traced
from stretto._tracing.vocabulary import FUNCTIONS, Function, masked_fill, where

OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
# Maps the name of each in-place operation to that of its out-of-place form.
IN_PLACE = {f"__i{name}__": f"__{name}__" for name in OPERATORS} | {
    f"{name}_": name
    for name in FUNCTIONS
    if any(hasattr(owner, f"{name}_") for owner in (Tensor, torch, F))
    and name not in ("squeeze", "unsqueeze", "detach")
}
# These attributes are the same for every value, and are read from a real tensor of the call.
OF_THE_INPUT = ("device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested", "is_quantized")


class UnknownAttributeError(EpilogueError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


class _HiddenRows:
    """Takes the place of `shape[0]` in an activation of `moe`, and raises when it is used as a number."""

    def refuse(self, *_: Any) -> NoReturn:
        raise hidden_rows()

    __index__ = __int__ = __float__ = __bool__ = __neg__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refuse


def hidden_rows() -> EpilogueError:
    return unsupported(
        "`activation` depends on its rows' number or order, but each expert has its own rows.",
        "Treat each row alone, and use only the last dimension's size.",
    )


def _into_tensor(function: Function, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traces `target += value`, where `target` is an ordinary tensor, as an out-of-place operation.

    The kernel never writes `target`, so the trace checks that nothing can read it afterwards.
    """
    result = function(target.clone(), *args, **kwargs)
    trace_of([result]).overwritten.append(StorageWeakRef(target.untyped_storage()))
    return result


def name_of(function: Callable[..., Any]) -> str:
    """A library's own operator keeps its namespace, so that it never passes for PyTorch's of that name."""
    qualified = getattr(function, "_qualified_op_name", "aten::")
    return function.__name__ if qualified.startswith("aten::") else qualified


class Proxy(Traced):
    unknown = staticmethod(unknown)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if "out" in kwargs:
            kwargs = dict(kwargs)
            if kwargs.pop("out") is not None:
                raise unsupported(
                    f"`{name}` cannot write to `out` in an epilogue.", "Use the value that it returns."
                )
        if function is Tensor.where:
            return Proxy.where(*args, **kwargs)
        if name in FUNCTIONS:
            return FUNCTIONS[name](*args, **kwargs)
        if name in IN_PLACE:
            if isinstance(args[0], Traced):
                return getattr(args[0], name)(*args[1:], **kwargs)
            return _into_tensor(FUNCTIONS[IN_PLACE[name]], *args, **kwargs)
        if name in ("register_hook", "retain_grad", "register_post_accumulate_grad_hook"):
            raise unsupported(
                f"`{name}` cannot run in an epilogue, as its gradients exist only inside a kernel.",
                "Apply it to the call's result, or change the gradient with an autograd.Function.",
            )
        is_attribute = name in ("__get__", "__set__")
        raise cls.unknown(
            getattr(getattr(function, "__self__", None), "__name__", name) if is_attribute else name
        )

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Handles the `detach` that autograd applies to a result that it saves.

        Other operators that bypass `__torch_function__`, such as those of `torch.tensor`, are refused.
        """
        if function is not torch.ops.aten.detach.default:
            raise cls.unknown(str(function))
        (value,) = args
        if value.heads is not None:
            return value.detach()
        number = value.trace.append(f"detach {value._number}") if value._traits & TRAINED else value._number
        saved = cls(value.trace, number, value._traits & ~TRAINED, value.ndim, value.dtype)
        saved.is_aliased, saved.integer = True, value.integer
        return saved

    def __getattr__(self, name: str) -> NoReturn:
        """Refuses unknown attributes.

        For one that the user attached to an operand the error is no AttributeError, so that `getattr` with a
        default cannot silently give a wrong value.
        """
        source = vars(self).get("source")
        if source is not None and name in vars(source):
            raise unsupported(
                f"An epilogue cannot read the attribute `{name}` of an operand.",
                "Pass it as another operand.",
            )
        raise UnknownAttributeError(str(self.unknown(name)))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a {self.dtype} value of an epilogue>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __bool__(self) -> NoReturn:
        raise unsupported(
            "An epilogue cannot branch on a tensor's values, as they exist only inside the kernel.",
            "Use torch.where(condition, a, b).",
        )

    def __getitem__(self, index: Any) -> Any:
        return shapes.indexed(self, index)

    def __setitem__(self, mask: Any, value: Any) -> None:
        is_mask = (
            isinstance(mask, Tensor) and mask.dtype == torch.bool and tuple(mask.shape) == tuple(self.shape)
        )
        if not is_mask or getattr(value, "ndim", 0) != 0:
            raise unsupported(
                "An epilogue can assign only a number, under a mask of the full shape.", "Use torch.where."
            )
        overwrite(self, masked_fill(self, mask, value))

    def __pos__(self) -> Any:
        return self

    def where(self, condition: Any, other: Any) -> Any:
        return where(condition, self, other)

    def __len__(self) -> int:
        return self.shape[0]

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:  # type: ignore[override]
        return self.shape if dim is None else self.shape[dim]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.nn.Parameter if self._is_param else Tensor

    @property
    def shape(self) -> Any:  # type: ignore[override]
        if self.trace.hides_rows and self.traits & ROWS:
            return (_HIDDEN_ROWS, *self.sizes[1:])
        return self.sizes

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return bool((self if self.heads is None else self._flat).traits & TRAINED)

    @property
    def data(self) -> Any:  # type: ignore[override]
        return self.detach()


def _reflected(function: Function) -> Function:
    return lambda self, other: function(other, self)


def _in_place(function: Function) -> Function:
    return lambda self, *args, **kwargs: overwrite(self, function(self, *args, **kwargs))


def _refused(name: str) -> Function:
    def refuse(self: Proxy, *_: Any) -> NoReturn:
        raise self.unknown(name)

    return refuse


def _of_the_input(name: str) -> property:
    return property(lambda self: getattr(self.trace.like, name))


def _add_methods() -> None:
    for name, function in FUNCTIONS.items():
        if name != "where":
            setattr(Proxy, name, function)
    for name in OPERATORS:
        setattr(Proxy, f"__r{name}__", _reflected(FUNCTIONS[f"__{name}__"]))
        setattr(_HiddenRows, f"__{name}__", _HiddenRows.refuse)
        setattr(_HiddenRows, f"__r{name}__", _HiddenRows.refuse)
    for name, plain in IN_PLACE.items():
        setattr(Proxy, name, _in_place(FUNCTIONS[plain]))
    for name in OF_THE_INPUT:
        setattr(Proxy, name, _of_the_input(name))
    for name in ("matmul", "rmatmul"):
        setattr(Proxy, f"__{name}__", _refused("@"))
    for name in ("float", "int", "iter"):
        setattr(Proxy, f"__{name}__", _refused(name))


_HIDDEN_ROWS = _HiddenRows()
Integral.register(_HiddenRows)
_add_methods()
