"""Decides when an epilogue or a mod is certain to give the same trace again, so that calls can skip tracing.

That is certain if all that the epilogue reads from outside is constants, functions known to have no state,
and tensors whose values only the kernel reads. The bytecode lists those reads. On every call they are looked
up again, and what they find makes up the fingerprint. An epilogue that reads anything else, such as a list or
a module of the user's own class, has no fingerprint and is traced every time.
"""

import builtins
import dataclasses
import dis
import math
from collections.abc import Callable, Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.overrides import TorchFunctionMode

from stretto import fn
from stretto._tracing.traced import Traced
from stretto._tracing.vocabulary import FUNCTIONS

_CONSTANTS = frozenset((int, float, bool, str, type(None), torch.dtype))
_STATELESS_BY_ID = {
    id(function): function
    for function in (
        *(abs, bool, float, int, len, max, min, range, sum, tuple, zip),
        *(math.exp, math.log, math.log2, math.pow, math.sqrt),
        *(getattr(module, name) for module in (torch, F) for name in FUNCTIONS if hasattr(module, name)),
        *(getattr(fn, name) for name in fn.__all__ if name != "custom"),
    )
}
_KNOWN_MODULES: dict[type, Any] = {
    kind: kind.forward
    for kind in (
        *(nn.GELU, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Identity),
        *(nn.ELU, nn.Mish, nn.LogSigmoid, nn.Dropout),
        *(nn.Softmax, nn.LogSoftmax, nn.LayerNorm, nn.RMSNorm),
    )
}
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_UNTRACKED = (
    "IMPORT_",
    "LOAD_NAME",
    "LOAD_BUILD",
    "LOAD_FROM",
    "STORE_GLOBAL",
    "STORE_ATTR",
    "DELETE_GLOBAL",
)
_DEEPEST_CALL = 6
_PLAIN_LOOKUP: Any = (nn.Module.__getattr__, object.__getattribute__)
# The attributes and functions that the tracer itself uses on a tensor. They reveal nothing that the
# fingerprint does not already hold.
_ABOUT_LAYOUT = frozenset(
    ("shape", "dim", "ndim", "dtype", "device", "is_cpu", "is_meta", "requires_grad", "is_floating_point")
) | {"is_inference", "_version", "_set_grad_enabled"}

# A read from outside a function: the index of its closure cell (or -1 for a global), its name, and the chain
# of attributes that is read from it.
_Read = tuple[int, str, tuple[str, ...]]


def _reads_in(code: CodeType, cells: tuple[str, ...]) -> set[_Read] | None:
    """What a function's bytecode reads from outside, or None if it does something that cannot be tracked."""
    reads: set[_Read] = set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        is_cell = operation.endswith("_DEREF") and name in cells
        if operation.startswith(_UNTRACKED) or (operation in _ATTRIBUTE_READS and name.startswith("_")):
            return None
        compares_objects = operation == "IS_OP" and instructions[position - 1].opname != "LOAD_CONST"
        if compares_objects or (is_cell and operation != "LOAD_DEREF"):
            return None
        if is_cell or operation == "LOAD_GLOBAL":
            end = position + 1
            while instructions[end].opname in _ATTRIBUTE_READS and not instructions[end].is_jump_target:
                end += 1
            attributes = tuple(each.argval for each in instructions[position + 1 : end])
            reads.add((cells.index(name) if is_cell else -1, name, attributes))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _reads_in(constant, cells)
            if inner is None:
                return None
            reads |= inner
    return reads


@dataclasses.dataclass(eq=False)
class _Scanned:
    """A code object and its reads.

    Fingerprints hold this, which is hashed by identity, because a code object is slow to hash.
    """

    code: CodeType
    reads: tuple[_Read, ...] | None


_scanned: dict[int, _Scanned] = {}
_MAX_SCANNED = 1024


def _scan(code: CodeType) -> _Scanned:
    if len(_scanned) >= _MAX_SCANNED:
        _scanned.clear()
    reads = _reads_in(code, code.co_freevars)
    return _scanned.setdefault(id(code), _Scanned(code, None if reads is None else tuple(reads)))


def _attribute(owner: Any, name: str) -> Any:
    """Reads a plain attribute of a module.

    Raises AttributeError for any that could be a property with effects.
    """
    kind = type(owner)
    is_plain = isinstance(owner, nn.Module) and (kind.__getattr__, kind.__getattribute__) == _PLAIN_LOOKUP
    if is_plain and not hasattr(kind, name):
        return getattr(owner, name)
    raise AttributeError(name)


def _of_tensor(tensor: Tensor, captured: list[Tensor]) -> Hashable | None:
    if tensor.__dict__ and not all(name.startswith("_") for name in tensor.__dict__):
        return None
    for position, known in enumerate(captured):
        if known is tensor:
            return Tensor, position
    captured.append(tensor)
    return (
        type(tensor),
        tensor.shape,
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_contiguous(),
    )


def _state_of(module: nn.Module) -> tuple[Any, ...]:
    """All that the result of one of `_KNOWN_MODULES` can depend on.

    For a module with a hook or a replaced `forward`, it returns something that has no fingerprint.
    """
    own = vars(module)
    hooks = (
        own["_forward_hooks"],
        own["_forward_pre_hooks"],
        own["_backward_hooks"],
        own["_backward_pre_hooks"],
    )
    is_plain = (
        not any((*hooks, own["_buffers"], own["_modules"]))
        and not _has_any_global_hook()
        and type(module).forward is _KNOWN_MODULES[type(module)]
    )
    public = [value for name, value in own.items() if name[0] != "_"]
    return (type(module).__name__, *public, *own["_parameters"].values()) if is_plain else (module.forward,)


def fingerprint(value: Any, captured: list[Tensor] | None = None, depth: int = 0) -> Hashable | None:
    """A key that is equal for two values only if an epilogue cannot tell them apart. None if there is none.

    The tensors that are found are appended to `captured`. The key leaves out their values, so it is valid
    only if a `ValueWatch` sees PyTorch compute nothing from them while the epilogue is traced.
    """
    if id(value) in _STATELESS_BY_ID:
        return id(value)
    kind: Any = type(value)
    if kind in _CONSTANTS:
        return kind, value or repr(value)  # `repr` tells 0.0 from -0.0, which compare equal.
    if depth > _DEEPEST_CALL:
        return None
    if kind is FunctionType and not value.__dict__ and not value.__kwdefaults__:
        scanned = _scanned.get(id(value.__code__)) or _scan(value.__code__)
        if scanned.reads is None:
            return None
        parts = [
            scanned,
            fingerprint(value.__defaults__, captured, depth + 1) if value.__defaults__ else (),
        ]
        try:
            for cell, name, attributes in scanned.reads:
                if cell >= 0:
                    read = value.__closure__[cell].cell_contents
                else:
                    read = value.__globals__[name] if name in value.__globals__ else getattr(builtins, name)
                for attribute in attributes:
                    read = (
                        getattr(read, attribute) if type(read) is ModuleType else _attribute(read, attribute)
                    )
                parts.append(
                    id(read) if id(read) in _STATELESS_BY_ID else fingerprint(read, captured, depth + 1)
                )
        except (AttributeError, ValueError):
            return None  # Tracing reports a name that is not bound, if it matters.
    elif kind is tuple or kind in _KNOWN_MODULES:
        parts = [
            fingerprint(each, captured, depth + 1) for each in (value if kind is tuple else _state_of(value))
        ]
    elif captured is not None and (kind is Tensor or kind is nn.Parameter):
        return _of_tensor(value, captured)
    else:
        return None
    return None if None in parts else tuple(parts)


class ValueWatch(TorchFunctionMode):
    """Notices when PyTorch itself works on a tensor, as in `scale.exp()` or `float(scale)`."""

    has_seen_work = False

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self:
                return function(*arguments)

        return call

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        given = args[1] if name == "__getitem__" and type(args[1]) is tuple else args
        if name not in _ABOUT_LAYOUT and not any(isinstance(each, Traced) for each in given):
            self.has_seen_work = True
        return function(*args, **(kwargs or {}))
