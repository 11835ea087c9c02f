"""Puts our forward functions on a model's instances, and takes them off. No class or module is changed."""

import dataclasses
import inspect
import types
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stretto.hf import _causal_lm, _final_norm, _llama
from stretto.hf._obstacles import has_own_forward
from stretto.hf._state import ATTRIBUTE, Patch, patch_of


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of module that can be fused."""

    stock_type: type[nn.Module]
    work: str
    forward: Callable[..., Any]
    obstacle: Callable[[Any], str | None]
    rehearse: Callable[[Any, int, Any], Tensor]

    def __post_init__(self) -> None:
        # Trainers and `generate` read the signature to decide what to pass.
        self.forward.__signature__ = inspect.signature(self.stock_type.forward)  # type: ignore[attr-defined]


LOSS = Target(
    _llama.CAUSAL_LM, "head and loss", _causal_lm.forward, _causal_lm.loss_obstacle, _causal_lm.rehearse
)
LAYER = Target(
    _llama.LAYER,
    "norms, projections, RoPE, SwiGLU, residuals",
    _llama.forward,
    _llama.layer_obstacle,
    _llama.rehearse,
)
FINAL_NORM = Target(
    _llama.NORM, "final norm", _final_norm.forward, _final_norm.obstacle, _final_norm.rehearse
)


def targets_in(model: nn.Module) -> list[tuple[str, nn.Module, Target]]:
    """In the order in which they run."""
    modules = list(model.named_modules())
    return [
        *[(name, module, LAYER) for name, module in modules if isinstance(module, LAYER.stock_type)],
        *[
            (f"{name}.norm".lstrip("."), module.norm, FINAL_NORM)
            for name, module in modules
            if isinstance(module, _llama.BACKBONE)
        ],
        *[
            (f"{name}.lm_head".lstrip("."), module, LOSS)
            for name, module in modules
            if isinstance(module, LOSS.stock_type)
        ],
    ]


def _permanent_obstacle(module: nn.Module, target: Target, lazy_logits: bool) -> str | None:
    if type(module).forward is not target.stock_type.forward:
        return f"{type(module).__name__} overrides forward"
    if target is LOSS and not lazy_logits:
        return 'it was patched with logits="eager"'
    if has_own_forward(module):
        return "its forward had been replaced already; call stretto.patch before anything else wraps it"
    return None


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """nn.DataParallel copies a module's attributes, which would leave our methods bound to the original."""
    replica = type(self)._replicate_for_data_parallel(self)
    for name in ("forward", _REPLICATE):
        method = replica.__dict__.get(name)
        if isinstance(method, types.MethodType) and method.__self__ is self:
            replica.__dict__[name] = types.MethodType(method.__func__, replica)
    return replica


_REPLICATE = _replicate_for_data_parallel.__name__


def patch_model(model: nn.Module, *, lazy_logits: bool) -> None:
    found = targets_in(model)
    if not found:
        warnings.warn(
            f"stretto.patch found no Llama layer in {type(model).__name__}, which runs stock.", stacklevel=3
        )
    for _, module, target in found:
        before = patch_of(module)
        if before is not None and before.obstacle is None and (lazy_logits or target is not LOSS):
            continue
        _restore(module, target)
        obstacle = _permanent_obstacle(module, target, lazy_logits)
        setattr(module, ATTRIBUTE, Patch(obstacle))
        if obstacle is None:
            module.forward = types.MethodType(target.forward, module)
            setattr(module, _REPLICATE, types.MethodType(_replicate_for_data_parallel, module))


def unpatch_model(model: nn.Module) -> None:
    for _, module, target in targets_in(model):
        _restore(module, target)


def _restore(module: nn.Module, target: Target) -> None:
    # If someone has wrapped our forward since, it stays in their chain, and without its Patch it runs stock.
    module.__dict__.pop(ATTRIBUTE, None)
    module.__dict__.pop(_REPLICATE, None)
    if getattr(module.__dict__.get("forward"), "__func__", None) is target.forward:
        del module.forward
