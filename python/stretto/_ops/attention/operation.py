"""Attention's two native operations, whose results follow the layout of their arguments."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stretto import _native
from stretto._core import runtime
from stretto._core.autograd import Differentiable
from stretto._core.operation import BackwardOperation, Operation, allocate_named, rows_of
from stretto._core.runtime import Arguments


def _follow_layout(new: Tensor, like: Tensor) -> None:
    """Puts the heads inside the rows if `like` has them there, as a projection's reshaped output does."""
    if like.stride(1) < like.stride(2):
        _, heads, rows, columns = new.shape
        new.as_strided_(new.shape, (rows * heads * columns, columns, heads * columns, 1))


def _multiplications(arguments: Arguments, of_query: int, of_value: int) -> int:
    """Like PyTorch's own formula, this counts masked pairs too."""
    query, value = arguments["query"], arguments["value"]
    pairs = rows_of(query) * value.shape[2]
    return int(pairs * (of_query * query.shape[3] + of_value * value.shape[3]))


class _Forward(Operation):
    def _allocate(self, arguments: Arguments, is_fake: bool) -> dict[str, Any]:
        _native.output_specs(self.name, arguments)
        query = arguments["query"]
        rows = tuple(query.shape[:3])
        specs = {
            "out": ((*rows, arguments["value"].shape[3]), query.dtype),
            "lse": (rows, torch.float32),
            "statistics": ((*rows, 2), torch.float32),
        }
        if arguments.get("returns_max_scores"):
            specs["max_scores"] = specs["lse"]
        outputs = allocate_named(specs, query, is_fake)
        _follow_layout(outputs["out"], query)
        return outputs

    def _run(self, arguments: Arguments) -> dict[str, Any]:
        outputs = self._allocate(arguments, is_fake=False)
        runtime.launch(self.name, arguments["query"], {**arguments, **outputs})
        return outputs

    def _describe(self, arguments: Arguments) -> Any:
        return self._in_order(self._allocate(arguments, is_fake=True))


def _with_lists(arguments: Arguments) -> Arguments:
    """Autograd takes a mod's tables one by one, as "score_mod_tables.0" and so on. This gathers them."""
    if "score_mod" not in arguments and "mask_mod" not in arguments:
        return arguments
    gathered: Arguments = {"score_mod_tables": [], "mask_mod_tables": []}
    for name, each in arguments.items():
        if "." in name:
            gathered[name.partition(".")[0]].append(each)
        else:
            gathered[name] = each
    return gathered


class _Backward(BackwardOperation):
    def gradients(self, arguments: Arguments, wanted: dict[str, torch.dtype]) -> dict[str, Any]:
        found = super().gradients(_with_lists(arguments), wanted)
        for number, each in enumerate(found.get("d_score_mod_tables", ())):
            found[f"d_score_mod_tables.{number}"] = each
        return found

    def allocate(
        self, arguments: Arguments, wanted: dict[str, torch.dtype], is_fake: bool = False
    ) -> dict[str, Any]:
        gradients = super().allocate(arguments, wanted, is_fake)
        for name in wanted.keys() & {"query", "key", "value"}:
            _follow_layout(gradients[f"d_{name}"], arguments[name])
        return gradients


_FORWARD = _Forward("attention", lambda arguments: _multiplications(arguments, 1, 1))
_BACKWARD = _Backward("attention_backward", lambda arguments: _multiplications(arguments, 3, 2))


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(_with_lists(arguments))
    maxima = outputs.pop("max_scores", None)
    return (outputs["out"], outputs["lse"], *([] if maxima is None else [maxima])), outputs


ATTENTION = Differentiable("attention", _forward, _BACKWARD, ["d_out", "d_lse"], takes_absent_gradients=True)
