"""Puts our forward functions on a model's instances, and takes them off. No class or module is changed."""

import dataclasses
import types
import warnings
from typing import Any

from torch import nn

from stretto.hf import _causal_lm, _decoder_layer, _experts, _final_norm
from stretto.hf._families import FAMILIES, FAMILY_NAMES
from stretto.hf._obstacles import has_own_forward
from stretto.hf._quantized_modules import QuantizedExperts
from stretto.hf._state import ATTRIBUTE, Patch, patch_of
from stretto.hf._target import Target
from stretto.hf._trl import adapt_to_trl, trl_obstacle
from stretto.hf._wrappers import wrappers_of

_LAYERS = {family.layer: _decoder_layer.target_for(family) for family in FAMILIES}
_MIXTURES = {family.layer: family for family in FAMILIES if family.has_experts}
_SPARSE_LAYERS = {
    layer: dataclasses.replace(_LAYERS[layer], work="norms, attention's projections, RoPE")
    for layer in _MIXTURES
}
_EXPERTS = {layer: _experts.target_for(family.experts) for layer, family in _MIXTURES.items()}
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


def _unwrapped(name: str, owner: Any, part: str, target: Target) -> list[tuple[str, nn.Module, Target]]:
    """PEFT may have put that part, and copies of it to train, inside a wrapper."""
    inside = list(owner.get_submodule(part).named_modules(prefix=f"{name}.{part}".lstrip(".")))
    found = [(path, each) for path, each in inside if isinstance(each, target.stock_type)]
    return [(path, each, target) for path, each in found or inside[:1]]


def _layers_and_experts(model: nn.Module) -> list[tuple[str, nn.Module, Target]]:
    layers, experts = [], []
    for name, layer, target in _instances(model, _LAYERS):
        kind = target.stock_type
        is_sparse = kind in _MIXTURES and _MIXTURES[kind].is_sparse(layer)
        layers.append((name, layer, _SPARSE_LAYERS[kind] if is_sparse else target))
        if is_sparse and not isinstance(getattr(layer.mlp, "experts", None), QuantizedExperts):
            part = "mlp.experts" if hasattr(layer.mlp, "experts") else "mlp"
            experts += _unwrapped(name, layer, part, _EXPERTS[kind])
    return layers + experts


def targets_in(model: nn.Module) -> list[tuple[str, nn.Module, Target]]:
    """The layers, their experts, the final norms and the heads."""
    backbones, models = _instances(model, _FINAL_NORMS), _instances(model, _LOSSES)
    return [
        *_layers_and_experts(model),
        *[
            norm
            for name, backbone, target in backbones
            for norm in _unwrapped(name, backbone, "norm", target)
        ],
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


def patch_model(model: nn.Module, *, lazy_logits: bool, recomputes_mlp: bool, precision: str | None) -> None:
    found = targets_in(model)
    if not found:
        warnings.warn(
            f"stretto.patch found no {FAMILY_NAMES} layer in {type(model).__name__}, which runs stock.",
            stacklevel=3,
        )
    for _, module, target in found:
        before, keeps_stock_head = patch_of(module), not lazy_logits and target in _LOSSES.values()
        recomputes = recomputes_mlp and target in (*_LAYERS.values(), *_EXPERTS.values())
        own_precision = None if target in (*_FINAL_NORMS.values(), *_LOSSES.values()) else precision
        if (
            before is not None
            and before.obstacle is None
            and has_own_forward(module)
            and not keeps_stock_head
        ):
            if before.precision != own_precision:
                before.rehearsed_modes.clear()
            before.recomputes_mlp, before.precision = recomputes, own_precision
            continue
        restore(module, target)
        obstacle = _permanent_obstacle(module, target, keeps_stock_head)
        setattr(module, ATTRIBUTE, Patch(obstacle, recomputes, own_precision))
        if obstacle is None:
            module.forward = types.MethodType(target.forward, module)
            setattr(module, _REPLICATE, types.MethodType(_replicate_for_data_parallel, module))
            if target in _LOSSES.values() and getattr(module.train, "__func__", None) is type(module).train:
                module.train = types.MethodType(train, module)  # type: ignore[method-assign]


def unpatch_model(model: nn.Module) -> None:
    for _, module, target in targets_in(model):
        restore(module, target)


def restore(module: nn.Module, target: Target) -> None:
    # If someone has wrapped our forward since, it stays in their chain, and without its Patch it runs stock.
    module.__dict__.pop(ATTRIBUTE, None)
    module.__dict__.pop(_REPLICATE, None)
    for name, ours in (("forward", target.forward), ("train", train)):
        if getattr(module.__dict__.get(name), "__func__", None) is ours:
            delattr(module, name)
