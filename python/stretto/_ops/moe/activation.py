"""Traces the activation of `moe`, which must treat each row alone: an expert's rows are not the tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stretto._tracing import compiled
from stretto._tracing.epilogue import TracedEpilogue, close_trace, listed, trace_epilogue
from stretto._tracing.errors import unsupported
from stretto._tracing.proxy import hidden_rows
from stretto._tracing.trace import Input

Activation = Callable[..., Tensor]  # It takes gate and up, or up alone.

# Any number of rows will do that is not taken for a broadcast.
_FEW_ROWS, _MANY_ROWS = 2, 2**20 - 1


def _gate_and_up(like: Tensor, rows: int, width: int, is_trained: bool, has_gate: bool) -> list[Input]:
    return [Input((rows, width), like.dtype, is_trained)] * (2 if has_gate else 1)


def _checked(traced: TracedEpilogue, width: int) -> TracedEpilogue:
    if not traced.is_single or not traced.results[0].is_tile:
        raise _not_one_tile()
    lines = traced.program.split("\n")
    if "r" in traced.flags or "per_row" in lines or "tile" in lines:
        raise unsupported(
            f"`activation` captures a tensor that is neither a number nor {width} wide.",
            "Repeat it to that width.",
        )
    return traced


def _not_one_tile() -> Exception:
    return unsupported(
        "`activation` must return one tensor of the shape of gate and up.", "Combine its results."
    )


def trace_activation(
    activation: Activation, like: Tensor, width: int, is_trained: bool, has_gate: bool = True
) -> TracedEpilogue:
    inputs = _gate_and_up(like, _FEW_ROWS, width, is_trained, has_gate)
    traced = trace_epilogue(activation, inputs, [like], (), in_floats=True, hides_rows=True)
    return _checked(traced, width)


def begin_in_graph(
    activation: Activation, like: Tensor, width: int, is_trained: bool, has_gate: bool
) -> list[Any]:
    """Dynamo's tensors cannot hide a size, so the activation is called on two numbers of rows.

    One that changes anything outside itself must run only once, and so breaks the graph.
    """
    values, changes = [], []
    for rows in (_FEW_ROWS, _MANY_ROWS):
        product, returned = compiled.call_epilogue(
            activation, _gate_and_up(like, rows, width, is_trained, has_gate), like, ()
        )
        results, is_single = listed(returned)
        if not is_single:
            raise _not_one_tile()
        values += [product, results[0]]
        changes.append(compiled.changes_to_captured_tensors())
    if changes[0] != changes[1]:
        torch._dynamo.graph_break()
    return values


def end_in_graph(values: list[Any]) -> TracedEpilogue:
    few, many = (close_trace(values[i].trace, [values[i + 1]], True, in_floats=True) for i in (0, 2))
    if (few.program, repr(few.numbers)) != (many.program, repr(many.numbers)):
        raise hidden_rows()
    return _checked(few, values[0].trace.columns)
