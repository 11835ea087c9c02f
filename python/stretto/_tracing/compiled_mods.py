"""Traces mods under torch.compile, in the two phases that compiled.py describes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.overrides import TorchFunctionMode

from stretto._tracing import compiled
from stretto._tracing.mod_tables import Part, Vector
from stretto._tracing.mods import ModTrace, TracedMod, naming_errors


@torch.compiler.allow_in_graph
def _begin(like: Tensor, has_score: bool) -> list[Any]:
    if not compiled.is_describing():
        values = ModTrace(like).parameters(has_score)
        compiled.introduce_to_tracer(values)
        return values
    like = like.detach()
    score = (
        [like.new_empty((), dtype=torch.float32).requires_grad_(torch.is_grad_enabled()).clone()]
        if has_score
        else []
    )
    return [*score, *[like.new_empty((), dtype=torch.int64) for _ in range(4)]]


def _is_single(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dim() == 0


@torch.compiler.allow_in_graph
def _load(position: Any, table: Any, index: tuple[Any, ...]) -> Any:
    """`table[index]` in the mod that `position` belongs to."""
    if compiled.is_describing():
        return table[tuple(0 if _is_single(each) else each for each in index)].clone()
    return (table if isinstance(table, Vector) else Part(position.trace, table))[index]


class _IndexingAsLoads(TorchFunctionMode):
    """PyTorch would read the value of an index without dimensions, which a fake tensor does not have."""

    def __init__(self, position: Tensor) -> None:
        super().__init__()
        self.position = position

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ or function is operator.getitem:  # torch.export gives the latter.
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(_is_single(each) for each in index):
                return _load(self.position, args[0], index)
        return function(*args, **(kwargs or {}))


def call_mod(name: str, mod: Callable[..., Any], like: Tensor) -> list[Any]:
    """Calls a mod under Dynamo. Pass the result to a closing function, which gives it to `finish`."""
    parameters = _begin(like, name == "score_mod")

    def call() -> list[Any]:
        with _IndexingAsLoads(parameters[-1]):
            return [parameters[-1], mod(*parameters)]

    # Dynamo counts entering a mode as a side effect, which it refuses inside a higher-order operator.
    return _disable_side_effect_safety_checks_for_current_subtracer(call)


def finish(name: str, called: list[Any]) -> TracedMod:
    position, result = called
    with naming_errors(name):
        return position.trace.finish(name, result)
