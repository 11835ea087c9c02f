"""Puts our forward functions on a model's instances, and takes them off. No class or module is changed."""

import types
import warnings
from typing import Any

from torch import nn

from stretto.hf import _causal_lm, _decoder_layer, _final_norm
from stretto.hf._families import FAMILIES, FAMILY_NAMES
from stretto.hf._obstacles import has_own_forward
from stretto.hf._state import ATTRIBUTE, Patch, patch_of
from stretto.hf._target import Target
from stretto.hf._trl import adapt_to_trl, trl_obstacle
from stretto.hf._wrappers import wrappers_of

_LAYERS = {family.layer: _decoder_layer.target_for(family) for family in FAMILIES}
# A final norm is told from the other norms by the backbone that holds it.
_FINAL_NORMS = {family.backbone: _final_norm.target_for(family) for family in FAMILIES}
_LOSSES = {family.causal_lm: _causal_lm.target_for(family) for family in FAMILIES}


def _instances(model: nn.Module, targets: dict[type, Target]) -> list[tuple[str, Any, Target]]:
    return [
        (name, module, target)
        for name, module in model.named_modules()
        for kind, target in targets.items()
        if isinstance(module, kind)
    ]


def _final_norms(name: str, backbone: Any, target: Target) -> list[tuple[str, nn.Module, Target]]:
    """PEFT may have put the norm, and copies of it to train, inside a wrapper."""
    inside = list(backbone.norm.named_modules(prefix=f"{name}.norm".lstrip(".")))
    norms = [(path, each) for path, each in inside if isinstance(each, target.stock_type)]
    return [(path, each, target) for path, each in norms or inside[:1]]


def targets_in(model: nn.Module) -> list[tuple[str, nn.Module, Target]]:
    """In the order in which they run."""
    backbones, models = _instances(model, _FINAL_NORMS), _instances(model, _LOSSES)
    return [
        *_instances(model, _LAYERS),
        *[norm for backbone in backbones for norm in _final_norms(*backbone)],
        *[(f"{name}.lm_head".lstrip("."), module, target) for name, module, target in models],
    ]


def _permanent_obstacle(module: nn.Module, target: Target, keeps_stock_head: bool) -> str | None:
    if type(module).forward is not target.stock_type.forward:
        return f"{type(module).__name__} overrides forward"
    if keeps_stock_head:
        return 'it was patched with logits="eager"'
    if has_own_forward(module):
        return "its forward had been replaced already; call stretto.patch before anything else wraps it"
    return None


def wrapper_obstacle(module: nn.Module, target: Target) -> str | None:
    """Why calls of a patched module no longer reach our forward."""
    if wrappers_of(module, target.forward) is None:
        return "its forward has been replaced since stretto.patch"
    return trl_obstacle(module, target)


def train(self: nn.Module, mode: bool = True) -> nn.Module:
    """Trainers call this once they have wrapped the forward, and PEFT, which skips hooks, passes it on."""
    adapt_to_trl(self, next(target for kind, target in _LOSSES.items() if isinstance(self, kind)))
    return type(self).train(self, mode)


def _replicate_for_data_parallel(self: nn.Module) -> nn.Module:
    """nn.DataParallel copies a module's attributes, which would leave our methods bound to the original."""
    replica = type(self)._replicate_for_data_parallel(self)
    for name in ("forward", "train", _REPLICATE):
        method = replica.__dict__.get(name)
        if isinstance(method, types.MethodType) and method.__self__ is self:
            replica.__dict__[name] = types.MethodType(method.__func__, replica)
    return replica


_REPLICATE = _replicate_for_data_parallel.__name__


def patch_model(model: nn.Module, *, lazy_logits: bool, recomputes_mlp: bool) -> None:
    found = targets_in(model)
    if not found:
        warnings.warn(
            f"stretto.patch found no {FAMILY_NAMES} layer in {type(model).__name__}, which runs stock.",
            stacklevel=3,
        )
    for _, module, target in found:
        before, keeps_stock_head = patch_of(module), not lazy_logits and target in _LOSSES.values()
        recomputes = recomputes_mlp and target in _LAYERS.values()
        if (
            before is not None
            and before.obstacle is None
            and has_own_forward(module)
            and not keeps_stock_head
        ):
            before.recomputes_mlp = recomputes
            continue
        _restore(module, target)
        obstacle = _permanent_obstacle(module, target, keeps_stock_head)
        setattr(module, ATTRIBUTE, Patch(obstacle, recomputes))
        if obstacle is None:
            module.forward = types.MethodType(target.forward, module)
            setattr(module, _REPLICATE, types.MethodType(_replicate_for_data_parallel, module))
            if target in _LOSSES.values() and getattr(module.train, "__func__", None) is type(module).train:
                module.train = types.MethodType(train, module)  # type: ignore[method-assign]


def unpatch_model(model: nn.Module) -> None:
    for _, module, target in targets_in(model):
        _restore(module, target)


def _restore(module: nn.Module, target: Target) -> None:
    # If someone has wrapped our forward since, it stays in their chain, and without its Patch it runs stock.
    module.__dict__.pop(ATTRIBUTE, None)
    module.__dict__.pop(_REPLICATE, None)
    for name, ours in (("forward", target.forward), ("train", train)):
        if getattr(module.__dict__.get(name), "__func__", None) is ours:
            delattr(module, name)
