"""A transformers experts module on `stretto.moe`: patched, or through `experts_implementation="stretto"`."""

from typing import Any

import torch
from torch import Tensor, nn

from stretto._core.arguments import autocast_dtype
from stretto._ops.moe.context import MoEContext
from stretto._ops.moe.moe import moe
from stretto._ops.moe.plan import plan_moe
from stretto.hf._experts_obstacles import activation_of, experts_obstacle, first_weight_of, gate_layout_of
from stretto.hf._obstacles import Obstacle, class_obstacle
from stretto.hf._rehearsal import compile_ahead, twin_on_meta
from stretto.hf._signatures import by_name, parameters_of, unknown_parameter
from stretto.hf._state import Patch, patch_of, precision_of
from stretto.hf._target import Target

IMPLEMENTATION = "stretto"
WORK = "experts"
_NOUN = "a layer's experts"
_PARAMETERS = ("hidden_states", "top_k_index", "top_k_weights")


@torch.compiler.disable
def _context_without_memory(w2: Tensor, top_k: int) -> MoEContext:
    """Nothing fits in it, so gate and up are always recomputed. One rank takes any number of tokens."""
    experts, width, inner = w2.shape
    plan = plan_moe(
        tokens=1, hidden=width, intermediate=inner, experts=experts, top_k=top_k, activation_bytes=0
    )
    return MoEContext(plan, device=w2.device)


def _fused(
    experts: Any,
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    recomputes: bool = False,
    precision: str | None = None,
) -> Tensor:
    first = first_weight_of(experts)
    w13, w2 = getattr(experts, first), experts.down_proj
    if experts.is_transposed:
        w13, w2 = w13.mT, w2.mT
    y = moe(
        x if autocast_dtype(x) else x.to(w13.dtype),
        ids,
        scores,
        w13,
        w2,
        activation=activation_of(experts),
        gate_layout=gate_layout_of(experts),
        context=_context_without_memory(w2, ids.shape[-1])
        if recomputes and torch.is_grad_enabled()
        else None,
        b13=getattr(experts, f"{first}_bias") if experts.has_bias else None,
        b2=experts.down_proj_bias if experts.has_bias else None,
        precision=precision,
    )
    return y.to(x.dtype)


def _rehearse(experts: Any, *inputs: Any) -> Tensor:
    return _fused(twin_on_meta(experts), *inputs)


def _rehearse_tokens(experts: Any, tokens: int) -> Tensor:
    w2 = experts.down_proj
    width = w2.shape[2 if experts.is_transposed else 1]
    x = torch.empty(tokens, width, dtype=w2.dtype, device="meta", requires_grad=True)
    ids, scores = x.new_empty(tokens, 1, dtype=torch.int64), x.new_empty(tokens, 1)
    return _rehearse(experts, x, ids, scores, False, precision_of(experts))


def experts_forward(
    self: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """What transformers' interface calls. Stretto was asked for by name, so nothing else stands in for it."""
    if (obstacle := experts_obstacle(self)) is not None:
        raise ValueError(
            f'`experts_implementation` is "{IMPLEMENTATION}", which cannot run {type(self).__name__}, '
            f'because {obstacle.reason}. Call model.set_experts_implementation("grouped_mm").'
        )
    compile_ahead(_UNPATCHED, _rehearse, self, hidden_states, top_k_index, top_k_weights)
    return _fused(self, hidden_states, top_k_index, top_k_weights)


def uses_interface(module: nn.Module) -> bool:
    """Whether it is an experts module whose class's forward leads to `experts_forward`."""
    config = getattr(module, "config", None)
    is_chosen = getattr(config, "_experts_implementation", None) == IMPLEMENTATION
    return is_chosen and "is_concatenated" in vars(module) and class_obstacle(module) is None


INTERFACE = Target(nn.Module, _NOUN, WORK, experts_forward, experts_obstacle, _rehearse_tokens)
# Remembers the rehearsals of all modules that come through the interface, so that they stay as they are.
_UNPATCHED = Patch(INTERFACE)


def target_for(stock_type: Any) -> Target:
    parameters = parameters_of(stock_type.forward)
    too_new = unknown_parameter(parameters, _PARAMETERS)

    def obstacle(experts: Any) -> Obstacle | None:
        return too_new or class_obstacle(experts) or experts_obstacle(experts)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        patch = patch_of(self)
        if patch is None or patch.falls_back(obstacle(self)):
            return type(self).forward(self, *args, **kwargs)
        given = by_name(parameters, args, kwargs)
        x, ids, scores = (given[name] for name in _PARAMETERS)
        compile_ahead(patch, _rehearse, self, x, ids, scores, patch.recomputes_mlp, patch.precision)
        return _fused(self, x, ids, scores, patch.recomputes_mlp, patch.precision)

    return Target(stock_type, _NOUN, WORK, forward, obstacle, _rehearse_tokens, has_layer_gemms=True)
