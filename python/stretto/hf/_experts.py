"""A transformers experts module on `stretto.moe`: patched, or through `experts_implementation="stretto"`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from stretto._core.arguments import autocast_dtype
from stretto._graph.calls import in_graph
from stretto._graph.recomputing import is_dropped
from stretto._ops.moe.context import MoEContext
from stretto._ops.moe.moe import moe
from stretto._ops.moe.plan import plan_moe
from stretto._patching.obstacles import Obstacle, class_obstacle, has_own_forward
from stretto._patching.outside import described, is_capturing, is_describing, referring, resolved
from stretto._patching.rehearsal import compile_ahead, twin_on_meta
from stretto._patching.state import Patch, patch_of, precision_of
from stretto._patching.target import Target
from stretto.hf._experts_obstacles import activation_of, experts_obstacle, first_weight_of, gate_layout_of
from stretto.hf._signatures import by_name, unknown_parameter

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


def is_experts(module: nn.Module) -> bool:
    """Whether it finds its implementation through transformers' experts interface."""
    return "is_concatenated" in vars(module)


def uses_interface(module: nn.Module) -> bool:
    """Whether it is an experts module that was given `experts_forward` by name."""
    config = getattr(module, "config", None)
    return is_experts(module) and getattr(config, "_experts_implementation", None) == IMPLEMENTATION


def _obstacle(experts: Any) -> Obstacle | None:
    """For `explain`, since a forward that the user has replaced may never ask the interface."""
    replaced = (
        Obstacle("its forward has been replaced", "Restore its forward.")
        if has_own_forward(experts)
        else None
    )
    return replaced or class_obstacle(experts) or experts_obstacle(experts)


INTERFACE = Target(_NOUN, WORK, None, _obstacle, _rehearse_tokens, is_demanded=True)
EXPERTS = Target(_NOUN, WORK, None, _obstacle, _rehearse_tokens, has_layer_gemms=True)
# Remembers the rehearsals of all modules that come through the interface, so that they stay as they are.
_UNPATCHED = Patch(INTERFACE)
_eager_forwards: list[Callable[..., Any]] = []


def _stock_implementation(name: str, eager: Callable[..., Any]) -> Any:
    return type(ALL_EXPERTS_FUNCTIONS).get_interface(ALL_EXPERTS_FUNCTIONS, name, eager)


def _run(name: str, eager: Callable[..., Any], experts: Any, *args: Any, **kwargs: Any) -> Any:
    stock, patch = _stock_implementation(name, eager), patch_of(experts)
    if patch is None:
        return stock(experts, *args, **kwargs)
    if is_capturing():
        return run_outside(name, _number_of(eager), referring(experts), referring(args), referring(kwargs))
    given = by_name(_PARAMETERS, args, kwargs)
    obstacle = unknown_parameter(list(given), _PARAMETERS) or experts_obstacle(experts)
    if stock is not eager and name != IMPLEMENTATION and not stock.__module__.startswith("transformers."):
        obstacle = Obstacle(f'its implementation is "{name}", which is not transformers\' own', None)
    if patch.falls_back(obstacle):
        return stock(experts, *args, **kwargs)
    x, ids, scores = (given[each] for each in _PARAMETERS)
    if torch.compiler.is_compiling():
        recomputes = patch.compiled_options.recomputes_mlp
    else:
        columns = getattr(experts, first_weight_of(experts)).shape[2 if experts.is_transposed else 1]
        recomputes = is_dropped(x, ids.shape[-1] * columns) or patch.recomputes_mlp
    inputs: Any = x, ids, scores, recomputes, patch.precision
    compile_ahead(patch, _rehearse, experts, *inputs)
    return _fused(experts, *inputs)


@torch.compiler.assume_constant_result
def _number_of(eager: Callable[..., Any]) -> int:
    if eager not in _eager_forwards:
        _eager_forwards.append(eager)
    return _eager_forwards.index(eager)


@torch.compiler.allow_in_graph
@in_graph
def run_outside(name: str, eager: int, experts: str, args: Any, kwargs: Any) -> Any:
    x, _, scores = (by_name(_PARAMETERS, args, kwargs)[each] for each in _PARAMETERS)
    if is_describing(x) or patch_of(resolved(experts)).is_rehearsed:  # type: ignore[union-attr]
        return described(x.shape, x, scores)
    return _run(name, _eager_forwards[eager], resolved(experts), *resolved(args), **resolved(kwargs))


def _get_implementation(name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
    """Experts that are not patched get what they got before."""
    return functools.partial(_run, name, eager)


vars(ALL_EXPERTS_FUNCTIONS)["get_interface"] = _get_implementation
