"""Finds the layers, experts, final norms and heads of any transformers model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from stretto._patching.choices import has_scan
from stretto._patching.fsdp import Sharded, as_gathered, sharded_parameters
from stretto._patching.integration import Targets
from stretto._patching.layers import is_worth_capturing
from stretto._patching.target import Target
from stretto.hf._causal_lm import HEAD
from stretto.hf._experts import EXPERTS, is_experts
from stretto.hf._layers import LAYER, NORM
from stretto.hf._lm_head import head_of

# `precision` and `recompute` are for the language model, and not for an encoder of images or sound.
_OTHER_LAYER = dataclasses.replace(LAYER, has_layer_gemms=False)


def _inside_wrappers(name: str, module: Any) -> list[tuple[str, nn.Module]]:
    """FSDP1 and PyTorch's checkpointing wrap a layer. PEFT wraps a norm, and copies of it to train."""
    for attribute in ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"):
        if attribute in module._modules:
            return _inside_wrappers(f"{name}.{attribute}", module._modules[attribute])
    if "modules_to_save" in module._modules:
        copies = [(f"{name}.modules_to_save.{key}", each) for key, each in module.modules_to_save.items()]
        return [(f"{name}.original_module", module.original_module), *copies]
    return [(name, module)]


def is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and any(
        each._modules and is_worth_capturing(each) for each in module
    )


def _is_norm(module: nn.Module, sharded: Sharded) -> bool:
    """Between calls, FSDP1 flattens a module's parameters or takes them away."""
    return not module._modules and is_worth_capturing(as_gathered(module, sharded))


def _layers_and_norms(
    prefix: str, module: nn.Module, sharded: Sharded
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The layers are the items of the outermost lists of modules. The norms are those beside such a list."""
    if isinstance(module, GradientCheckpointingLayer):
        yield prefix.rstrip("."), module, True
        return
    has_stack = any(map(is_stack, module.children()))
    for attribute, child in module.named_children():
        name = f"{prefix}{attribute}"
        if is_stack(child):
            for index, item in child.named_children():
                yield from ((*each, True) for each in _inside_wrappers(f"{name}.{index}", item))
            continue
        inside = _inside_wrappers(name, child)
        if has_stack and all(_is_norm(each, sharded) for _, each in inside):
            yield from ((*each, False) for each in inside)
        else:
            yield from _layers_and_norms(f"{name}.", child, sharded)


def outermost_models(module: nn.Module) -> list[Any]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def _of_decoders(model: nn.Module) -> set[nn.Module]:
    found = {*model.modules()}
    for each in outermost_models(model):
        decoder = None
        with contextlib.suppress(AttributeError, NotImplementedError):
            decoder = each.get_decoder()
        if isinstance(decoder, nn.Module) and any(map(is_stack, decoder.modules())):
            found -= {*each.modules()} - {*decoder.modules()}
    return found


def targets_in(model: nn.Module) -> Targets:
    """The layers, their experts, the final norms and the heads, which go by their output layers' names."""
    names, decoders = {module: name for name, module in model.named_modules()}, _of_decoders(model)
    traced = list(_layers_and_norms("", model, sharded_parameters(model)))
    owners = [each for each in names if isinstance(each, PreTrainedModel)]
    scanning = set(filter(has_scan, {type(each) for each in names}))

    def target_of(layer: nn.Module) -> Target:
        target = LAYER if layer in decoders else _OTHER_LAYER
        return dataclasses.replace(target, has_scan=any(type(each) in scanning for each in layer.modules()))

    return [
        *[(name, each, target_of(each)) for name, each, is_layer in traced if is_layer],
        *[(name, each, EXPERTS) for each, name in names.items() if is_experts(each)],
        *[(name, each, NORM) for name, each, is_layer in traced if not is_layer],
        *[
            (names[head], each, HEAD)
            for each in owners
            if isinstance(head := head_of(each), nn.Module) and head in names
        ],
    ]
