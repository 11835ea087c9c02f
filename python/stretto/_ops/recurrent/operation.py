"""The native operations that run along sequences and carry a state."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from stretto._core.autograd import Differentiable, call
from stretto._core.operation import BackwardOperation, Operation, Specs
from stretto._core.precision import DTYPE_NAMES, DTYPES_BY_NAME
from stretto._core.runtime import Arguments


def count_sequences(tokens: Tensor, cu_seqlens: Tensor | None) -> int:
    return tokens.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _with_state(arguments: Arguments, out: Tensor, dtype: torch.dtype, state: tuple[Any, ...]) -> Specs:
    """`state` has one sequence's sizes and then their dtype."""
    specs: Specs = {"out": (tuple(out.shape), dtype)}
    if arguments["returns_final_state"]:
        specs["final_state"] = ((count_sequences(out, arguments.get("cu_seqlens")), *state[:-1]), state[-1])
    return specs


def _recurrence_specs(arguments: Arguments) -> Specs:
    value = arguments["value"]
    state = value.shape[2], arguments["key"].shape[3], value.shape[3], torch.float32
    return _with_state(arguments, value, DTYPES_BY_NAME[arguments["out_dtype"]], state)


def _conv_specs(arguments: Arguments) -> Specs:
    x = arguments["x"]
    return _with_state(arguments, x, x.dtype, (*arguments["weight"].shape, x.dtype))


def _rotation_specs(arguments: Arguments) -> Specs:
    query, (heads, angles) = arguments["query"], arguments["rates"].shape[2:]
    turned = (*query.shape[:2], heads, query.shape[3]), DTYPES_BY_NAME[arguments["out_dtype"]]
    specs: Specs = {"turned_query": turned, "turned_key": turned}
    if arguments["returns_final_state"]:
        specs["final_state"] = (
            (count_sequences(query, arguments.get("cu_seqlens")), heads, angles),
            torch.float32,
        )
    return specs


def _rotating_specs(arguments: Arguments) -> Specs:
    specs = _recurrence_specs(arguments)
    if arguments["returns_final_state"]:
        specs["final_angles"] = ((specs["final_state"][0][0], *arguments["rates"].shape[2:]), torch.float32)
    return specs


def _step_specs(arguments: Arguments) -> Specs:
    value = arguments["value"]
    return {
        "out": (tuple(value.shape), DTYPES_BY_NAME[arguments["out_dtype"]]),
        **{
            f"new_{name}": (tuple(arguments[name].shape), torch.float32)
            for name in ("angles", "matrix", "last_key")
        },
        "new_last_value": (tuple(value.shape), value.dtype),
    }


def _differentiable(
    name: str, operation: Operation, results: Collection[str] = ("out", "final_state")
) -> Differentiable:
    def forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
        return tuple([each for each in operation(arguments).values() if each is not None]), {}

    backward = BackwardOperation(f"{operation.name}_backward")
    upstream = [f"d_{each}" for each in results]
    return Differentiable(name, forward, backward, upstream, takes_absent_gradients=True)


_RECURRENCE = _differentiable("recurrent", Operation("recurrence", specs=_recurrence_specs))
ROTATION = _differentiable(
    "recurrent", Operation("rotation", specs=_rotation_specs), ["turned_query", "turned_key", "final_state"]
)
ROTATING_RECURRENCE = _differentiable(
    "recurrent",
    Operation("rotating_recurrence", specs=_rotating_specs),
    ["out", "final_state", "final_angles"],
)
ROTATING_STEP = Operation("rotating_step", specs=_step_specs)
CAUSAL_CONV = _differentiable("recurrent.causal_conv1d", Operation("causal_conv", specs=_conv_specs))


def recurrence(
    tensors: Arguments, out_dtype: torch.dtype, returns_final_state: bool, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes the fields of stretto::Recurrence."""
    options |= {"out_dtype": DTYPE_NAMES[out_dtype], "returns_final_state": bool(returns_final_state)}
    out, *state = call(_RECURRENCE, tensors, options)
    return out, state[0] if state else None
