"""What an exact model changes outside its layers: its attention, and the positions of a padded batch."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stretto._patching.methods import Method, bind, forward_slot
from stretto._patching.obstacles import has_own_forward
from stretto._patching.state import patch_of
from stretto.hf._attention_choice import demand_ours
from stretto.hf._signatures import by_name, parameters_of
from stretto.hf._structure import is_stack
from stretto.hf._watched_backbone import look_for_packing, only_watches

_MARK = "_stretto_derives_positions"


def _positions_from(mask: Tensor, length: int) -> Tensor:
    """With a cache the mask covers the earlier tokens too."""
    return ((mask != 0).cumsum(-1) - 1).clamp(min=0)[:, mask.shape[1] - length :]


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Counts each row's positions from its first real token, as `generate` does."""
    look_for_packing(self, args, kwargs)
    parameters = parameters_of(type(self).forward) if args else []
    named = by_name(parameters, args, kwargs)
    mask, ids = named.get("attention_mask"), named.get("input_ids")
    tokens = named.get("inputs_embeds") if ids is None else ids
    is_padding = isinstance(mask, Tensor) and mask.dim() == 2
    if is_padding and tokens is not None and named.get("position_ids") is None and _MARK in vars(self):
        positions = _positions_from(named["attention_mask"], tokens.shape[1]).to(tokens.device, torch.int64)
        if "position_ids" in parameters[: len(args)]:
            place = parameters.index("position_ids")
            args = (*args[:place], positions, *args[place + 1 :])
        else:
            kwargs["position_ids"] = positions
    return type(self).forward(self, *args, **kwargs)


def layers_of(backbone: nn.Module) -> list[nn.Module]:
    return [layer for stack in filter(is_stack, backbone.children()) for layer in stack.children()]


def backbones_in(model: nn.Module) -> list[Any]:
    """Those with the layers of a language model, and not of an encoder of images or sound."""
    return [
        each
        for each in model.modules()
        if isinstance(each, PreTrainedModel)
        and any(
            (patch := patch_of(inner)) is not None and patch.target.has_layer_gemms
            for layer in layers_of(each)
            for inner in layer.modules()
        )
    ]


def takes_positions(backbone: nn.Module) -> bool:
    return "position_ids" in parameters_of(type(backbone).forward)


def restore_backbone(module: nn.Module) -> None:
    """If someone has wrapped our forward, it stays in their chain, and without the mark it does nothing."""
    vars(module).pop(_MARK, None)


def prepare_backbones(model: nn.Module) -> None:
    for backbone in backbones_in(model):
        demand_ours(backbone, layers_of(backbone))
        slot = forward_slot(backbone)
        is_free = type(vars(backbone).get(slot)) is not Method and not has_own_forward(backbone, slot)
        if (is_free or only_watches(backbone)) and takes_positions(backbone):
            vars(backbone)[_MARK] = True
            bind(backbone, slot, forward)
