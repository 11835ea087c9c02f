"""Lets a captured graph call code that Dynamo has not traced, such as attention or a cache.

A node's arguments can only be tensors and constants. So a module or another object becomes a reference, a
string that leads to it from the call in progress.
"""

import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import FakeTensor

from stretto._graph.calls import in_graph

_MODULE, _OBJECT = "stretto.module:", "stretto.object:"
PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype)


class _Current(threading.local):
    """The call of a captured module that this thread is making."""

    def __init__(self) -> None:
        # Given defaults on the class, Dynamo 2.11 would read those in place of the thread's values.
        self.module: Any = None
        self.objects: tuple[Any, ...] = ()  # Its arguments that a node cannot take.
        self.patch: Any = None
        self.modes: Any = ()  # The dispatch modes that the caller had entered.
        self.is_tracing = False
        self.is_decoding = False  # Quantized weights then run on their own kernels.
        self.choices: list[Any] = []  # Whose recurrences the trace in progress has chosen.
        # The same for the last packed layer under the user's torch.compile, and a reference to its trace.
        self.compiled_choices: list[Any] = []
        self.compiled_trace: Callable[[], Any] = lambda: None
        self.varying_size: int | None = None  # A trace takes axes of this size to have any size.


current = _Current()


@torch.compiler.assume_constant_result
def _is_ours() -> bool:
    return current.is_tracing


def is_capturing() -> bool:
    """Whether Dynamo is tracing this code for `patch`, and not for the user's own torch.compile."""
    return torch.compiler.is_dynamo_compiling() and _is_ours()


def marked(reason: str) -> str:
    """A reason to end a trace, in a form that `marked_in` finds in any of Dynamo's errors."""
    return f"<stretto: {reason}>"


def marked_in(error: BaseException) -> str | None:
    found = re.search(r"<stretto: ([\w ,.']+)>", str(error))
    return None if found is None else found[1]


def refuse(reason: str) -> None:
    """Ends the trace, if Dynamo is tracing this."""
    torch._dynamo.graph_break(marked(reason))


def is_describing(tensor: Tensor) -> bool:
    """Whether a node is to give only a result of the right shape, to Dynamo or to a rehearsal."""
    return type(tensor) is FakeTensor or current.module is None


def described(shape: Any, *sources: Tensor) -> Tensor:
    """A result without values, through which gradients reach the sources."""
    result = sources[0].new_empty(shape)
    for each in sources:
        result = result + (each * 2).sum().to(result.dtype)  # The factor makes its gradient dense.
    return result


@torch.compiler.allow_in_graph
@in_graph
def unknown(value: Any) -> Any:
    """Marks a result that may turn out to be None. A graph may pass it on, but not compute with it."""
    return value


@torch.compiler.assume_constant_result
def _uses_of(index: int, use: str | None) -> tuple[str, ...]:
    """Notes a use of one of the objects in the trace in progress, and returns all so far."""
    uses = (
        vars(InstructionTranslator.current_tx().output).setdefault("_stretto_uses", {}).setdefault(index, {})
    )
    uses.update({} if use is None else {use: None})
    return tuple(uses)


def _index_of(value: Any) -> int:
    for index, each in enumerate(current.objects):
        if each is value:
            return index
    refuse("it passes on an object that it made itself")
    return -1


def _note_use(value: Any, use: str) -> int:
    """Dynamo reads an object before the graph runs and changes it after, so no node may have it too."""
    index = _index_of(value)
    if len(_uses_of(index, use)) > 1:
        refuse("it reads its cache after it has passed that on")
    return index


def begin_tracing(value: Any) -> int:
    """From here on Dynamo traces what is done with this one of the objects. Returns its index among them."""
    return _note_use(value, "traced")


def is_traced(value: Any) -> bool:
    return "traced" in _uses_of(_index_of(value), None)


def _path_to(module: nn.Module, root: nn.Module) -> str | None:
    children = [(name, child) for name, child in root._modules.items() if child is not None]
    for name, child in children:
        if child is module:
            return name
    for name, child in children:
        if (path := _path_to(module, child)) is not None:
            return f"{name}.{path}"
    return None


def _module_at(path: str) -> nn.Module:
    module: Any = current.module
    for name in path.split(".") if path else ():
        module = module._modules[name]
    found: nn.Module = module
    return found


def referring(value: Any) -> Any:
    """`value` as the argument of a node. Dynamo traces this."""
    if isinstance(value, PLAIN):
        return value
    if type(value) in (tuple, list):
        return type(value)([referring(each) for each in value])
    if type(value) is dict:
        return {name: referring(each) for name, each in value.items()}
    if isinstance(value, nn.Module):
        path = "" if value is current.module else _path_to(value, current.module)
        if path is not None:
            return _MODULE + path
    return f"{_OBJECT}{_note_use(value, 'referred to')}"


def resolved(value: Any) -> Any:
    """Undoes `referring` while the graph runs."""
    if type(value) is str:
        if value.startswith(_MODULE):
            return _module_at(value.removeprefix(_MODULE))
        return current.objects[int(value.removeprefix(_OBJECT))] if value.startswith(_OBJECT) else value
    if isinstance(value, dict):
        return {name: resolved(each) for name, each in value.items()}
    if type(value) is tuple:
        return tuple(map(resolved, value))
    return list(map(resolved, value)) if isinstance(value, list) else value
