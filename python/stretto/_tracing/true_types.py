"""Lets `type(value)` in an epilogue give the type of the tensor that a proxy stands for.

No object can change what the builtin `type` says of it. So a function that uses that name, or calls one that
does, runs as a copy that finds a substitute under it.
"""

import dis
import functools
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from stretto._tracing.traced import Traced

_LIBRARIES = ("torch", "stretto")


class _LikeType(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 1 or not isinstance(arguments[0], Traced):
            return type(*arguments, **keywords)
        source = vars(arguments[0]).get("source")
        return Tensor if source is None else type(source)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(metaclass=_LikeType):
    """Takes the place of `type`."""


class _Globals(dict[str, Any]):
    """Holds the names that are replaced, and reads all others from the function's own globals."""

    def __init__(self, own: dict[str, Any], replaced: dict[str, Any]) -> None:
        super().__init__(
            {name: own[name] for name in ("__name__", "__builtins__") if name in own}, **replaced
        )
        self._own = own

    def __missing__(self, name: str) -> Any:
        return self._own[name]


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> tuple[frozenset[str], bool]:
    """Returns the global names that the code reads, and whether it assigns any."""
    instructions = list(dis.get_instructions(code))
    inner = [_globals_of(each) for each in code.co_consts if isinstance(each, CodeType)]
    reads = frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    assigns = any(each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for each in instructions)
    return reads.union(*[names for names, _ in inner]), assigns or any(each for _, each in inner)


def _with_substitute(cell: CellType, callers: tuple[Any, ...]) -> CellType:
    try:
        held = cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return cell
    substitute = with_true_types(held, callers)
    return cell if substitute is held else CellType(substitute)


def _only_runs_forward(module: nn.Module) -> bool:
    has_hooks = any(held for name, held in vars(module).items() if name.endswith("_hooks"))
    return not has_hooks and not _has_any_global_hook() and type(module).__call__ is nn.Module.__call__


def with_true_types(function: Any, callers: tuple[Any, ...] = ()) -> Any:
    """Returns `function` itself, unless it or a function that it names uses `type`."""
    kind = type(function)
    if kind is MethodType:
        plain = with_true_types(function.__func__, callers)
        return function if plain is function.__func__ else MethodType(plain, function.__self__)
    if kind is functools.partial:
        plain = with_true_types(function.func, callers)
        return function if plain is function.func else kind(plain, *function.args, **function.keywords)
    if not callers and isinstance(function, nn.Module) and _only_runs_forward(function):
        forward = function.forward
        plain = with_true_types(forward)
        return function if plain is forward else plain
    if kind is not FunctionType or function in callers:
        return function
    own, callers = function.__globals__, (*callers, function)
    if str(own.get("__name__")).partition(".")[0] in _LIBRARIES:
        return function
    reads, assigns = _globals_of(function.__code__)
    if assigns:  # A copy would assign to other globals.
        return function
    replaced: dict[str, Any] = {"type": _Type} if "type" in reads and "type" not in own else {}
    for name in reads & own.keys():
        if (substitute := with_true_types(own[name], callers)) is not own[name]:
            replaced[name] = substitute
    cells = tuple(_with_substitute(each, callers) for each in function.__closure__ or ())
    if not replaced and all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    namespace = _Globals(own, replaced) if replaced else own
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    return copy
