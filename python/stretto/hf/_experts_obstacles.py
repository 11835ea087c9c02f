"""What an experts module's gate computes, and why `stretto.moe` cannot take the module's place."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe as stock

from stretto._native import MAX_EXPERTS
from stretto._ops.moe.activation import Activation, trace_activation
from stretto._patching.obstacles import Obstacle, has_hooks, parameter_obstacle
from stretto.hf._gatings import gating_of

# Every other flag must have its default, including those that a newer transformers adds.
_DEFAULT_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(stock.use_experts_implementation).parameters.items()
    if name
    not in ("experts_class", "experts_interface", "is_transposed", "has_bias", "is_concatenated", "has_gate")
}
_UNSUPPORTED = "Stretto has no kernel for such experts, so keep transformers' own."
_FLAG_MEANINGS = {
    "has_post_expert_norm": "it has a norm of its own after each expert",
}
_gate_problems: dict[tuple[type, type], str | None] = {}


class GateAndUp:
    """What `_apply_gate` is given. In the kernel gate and up are never one tensor."""

    def __init__(self, gate: Tensor, up: Tensor, is_concatenated: bool) -> None:
        self._parts, self._is_concatenated = (gate, up), is_concatenated

    def __getitem__(self, index: Any) -> Tensor:
        if self._is_concatenated:
            raise TypeError("it slices its input, where `is_concatenated` calls for chunk(2, dim=-1)")
        rows, columns = index if isinstance(index, tuple) and len(index) == 2 else (None, None)
        has_all_rows = rows is Ellipsis or (isinstance(rows, slice) and rows == slice(None))
        bounds = (columns.start or 0, columns.stop, columns.step) if isinstance(columns, slice) else ()
        if not has_all_rows or bounds not in ((0, None, 2), (1, None, 2)):
            raise TypeError(f"it takes {index} of its input, not the even or the odd columns")
        return self._parts[1 if bounds == (1, None, 2) else 0]

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, Tensor]:
        if not self._is_concatenated:
            raise TypeError("it takes chunks of its input, but `is_concatenated` is false")
        if chunks != 2 or dim not in (-1, 1):
            raise TypeError(f"it takes {chunks} chunks along dimension {dim}, not the two halves")
        return self._parts


def gate_layout_of(experts: Any) -> str:
    if not experts.has_gate:
        return "none"
    return "concatenated" if experts.is_concatenated else "interleaved"


def first_weight_of(experts: Any) -> str:
    """The name of the parameter that `stretto.moe` calls w13."""
    return "gate_up_proj" if experts.has_gate else "up_proj"


def activation_of(experts: Any) -> Activation | None:
    """None for SwiGLU, which needs no tracing."""
    if not experts.has_gate:
        return lambda up: experts.act_fn(up)
    is_default = type(experts)._apply_gate is stock._default_apply_gate and "_apply_gate" not in vars(experts)
    if is_default and experts.is_concatenated and gating_of(experts.act_fn) == "silu":
        return None
    return lambda gate, up: experts._apply_gate(GateAndUp(gate, up, experts.is_concatenated))


def _gate_obstacle(experts: Any, w2: Tensor) -> Obstacle | None:
    activation = activation_of(experts)
    if activation is None:
        return None
    act_fn = getattr(experts, "act_fn", None)
    if isinstance(act_fn, nn.Module) and has_hooks(act_fn):
        return Obstacle("act_fn has a hook", "Remove the hook.")
    kinds = type(experts), type(act_fn)
    if not torch.compiler.is_dynamo_compiling():
        width = w2.shape[1 if experts.is_transposed else 2]
        _gate_problems[kinds] = _problem_of(activation, w2, width, experts.has_gate)
    problem = _last_problem(*kinds)
    return (
        None
        if problem is None
        else Obstacle(f"its gate cannot be traced ({problem})", "Write the gate as a valid epilogue.")
    )


def _problem_of(activation: Activation, like: Tensor, width: int, has_gate: bool) -> str | None:
    try:
        trace_activation(activation, like, width, torch.is_grad_enabled(), has_gate)
    except (TypeError, AttributeError, ValueError) as error:
        return str(error).splitlines()[0]
    return None


@torch.compiler.assume_constant_result
def _last_problem(experts_type: type, activation_type: type) -> str | None:
    """Dynamo cannot try a gate out, so it goes by what eager code last found, as `patch` did."""
    return _gate_problems.get((experts_type, activation_type))


def experts_obstacle(experts: Any) -> Obstacle | None:
    """The module itself is still called, so its own hooks and FSDP2's are no obstacle."""
    for name, default in _DEFAULT_FLAGS.items():
        if getattr(experts, name, default) != default:
            reason = _FLAG_MEANINGS.get(name, f"it sets `{name}`, which Stretto does not know")
            return Obstacle(reason, _UNSUPPORTED)
    first, w2 = first_weight_of(experts), experts.down_proj
    return (
        parameter_obstacle(first, getattr(experts, first))
        or parameter_obstacle("down_proj", w2)
        or (
            Obstacle(f"it has more than {MAX_EXPERTS} experts", _UNSUPPORTED)
            if w2.shape[0] > MAX_EXPERTS
            else None
        )
        or _gate_obstacle(experts, w2)
    )
