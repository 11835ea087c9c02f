"""Tells when an epilogue is certain to trace as it did before, so that eager calls can skip tracing.

That is so if all it can read from outside is constants and functions known to have no state. Its bytecode
lists those reads, and they are looked up again on every call. Anything else, such as a captured tensor,
module or list, gives no fingerprint, and the epilogue is then traced every time.
"""

import builtins
import dis
import functools
import math
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from stretto import fn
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

# The number of a closure cell or -1 for a global, its name, and the attributes that are read from it.
_Read = tuple[int, str, tuple[str, ...]]


def _reads_in(code: CodeType, cells: tuple[str, ...]) -> set[_Read] | None:
    reads: set[_Read] = set()
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        is_cell = operation.endswith("_DEREF") and name in cells
        if operation.startswith(_UNTRACKED) or (operation in _ATTRIBUTE_READS and name.startswith("_")):
            return None
        if is_cell and operation != "LOAD_DEREF":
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


@functools.lru_cache(maxsize=1024)
def _reads_of(code: CodeType) -> tuple[_Read, ...] | None:
    reads = _reads_in(code, code.co_freevars)
    return None if reads is None else tuple(reads)


def fingerprint(value: Any, depth: int = 0) -> Hashable | None:
    """Equal for two values only if an epilogue cannot tell them apart. None if that cannot be promised."""
    if id(value) in _STATELESS_BY_ID:
        return id(value)
    kind: Any = type(value)
    if kind in _CONSTANTS:
        return kind, value or repr(value)  # 0.0 equals -0.0.
    if depth > _DEEPEST_CALL:
        return None
    if kind is tuple:
        parts = [fingerprint(each, depth + 1) for each in value]
    elif kind is FunctionType and not value.__dict__ and not value.__kwdefaults__:
        reads = _reads_of(value.__code__)
        if reads is None:
            return None
        parts = [value.__code__, fingerprint(value.__defaults__, depth + 1) if value.__defaults__ else ()]
        try:
            for cell, name, attributes in reads:
                if cell >= 0:
                    read = value.__closure__[cell].cell_contents
                else:
                    read = value.__globals__[name] if name in value.__globals__ else getattr(builtins, name)
                for attribute in attributes:
                    if type(read) is not ModuleType:
                        return None  # Another object's attribute could be a property with effects.
                    read = getattr(read, attribute)
                parts.append(fingerprint(read, depth + 1))
        except (AttributeError, ValueError):
            return None  # A name that is not bound. Tracing reports it, if it matters.
    else:
        return None
    return None if None in parts else tuple(parts)
