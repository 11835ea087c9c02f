"""Attention's two native operations, whose results follow the layout of their arguments."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stretto import _native
from stretto._core import runtime
from stretto._core.autograd import Differentiable
from stretto._core.operation import BackwardOperation, Operation, allocate_named, rows_of
from stretto._core.runtime import Arguments, Shape, Spec


def _has_heads_inside_rows(tensor: Tensor) -> bool:
    """A projection's reshaped output has that layout."""
    strides = tensor.stride()
    return strides[1] < strides[2]


def _laid_out(shape: Shape, dtype: torch.dtype, has_heads_inside_rows: bool) -> Spec:
    if not has_heads_inside_rows:
        return shape, dtype
    _, heads, rows, columns = shape
    return shape, dtype, (rows * heads * columns, columns, heads * columns, 1)


def _multiplications(arguments: Arguments, of_query: int, of_value: int) -> int:
    """Like PyTorch's own formula, this counts masked pairs too."""
    query, value = arguments["query"], arguments["value"]
    pairs = rows_of(query) * value.shape[2]
    return int(pairs * (of_query * query.shape[3] + of_value * value.shape[3]))


class _Forward(Operation):
    def _allocate(self, arguments: Arguments, is_fake: bool) -> dict[str, Any]:
        _native.output_specs(self.name, arguments)
        query = arguments["query"]
        rows = tuple(query.shape)[:3]
        specs = {
            "out": _laid_out(
                (*rows, arguments["value"].shape[3]), query.dtype, _has_heads_inside_rows(query)
            ),
            "lse": (rows, torch.float32),
            "statistics": ((*rows, 2), torch.float32),
        }
        if arguments.get("returns_max_scores"):
            specs["max_scores"] = specs["lse"]
        return allocate_named(specs, query, is_fake)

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

    def _spec_of(self, name: str, arguments: Arguments, dtype: torch.dtype) -> Spec:
        tensor = arguments[name]
        # A cache copies keys and values, but their gradients go on to the same projection as the query's.
        is_inside = name in ("query", "key", "value") and (
            _has_heads_inside_rows(arguments["query"]) or _has_heads_inside_rows(tensor)
        )
        return _laid_out(tensor.shape, dtype, is_inside)


_FORWARD = _Forward("attention", lambda arguments: _multiplications(arguments, 1, 1))
_BACKWARD = _Backward("attention_backward", lambda arguments: _multiplications(arguments, 3, 2))


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(_with_lists(arguments))
    maxima = outputs.pop("max_scores", None)
    return (outputs["out"], outputs["lse"], *([] if maxima is None else [maxima])), outputs


ATTENTION = Differentiable("attention", _forward, _BACKWARD, ["d_out", "d_lse"], takes_absent_gradients=True)
