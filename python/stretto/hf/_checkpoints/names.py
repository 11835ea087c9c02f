"""Translates between the names of a model's weights and those in its checkpoints, by transformers' tables."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from stretto._patching.module_copies import shallow_copy

# vLLM makes one matrix of each of these groups, with one global scale.
FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "gate_up", "up_proj": "gate_up"}
_OF_ONE_EXPERT = re.compile(r".*experts\.(\d+)\.(\w+)\.weight")
_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}


class ExpertPart(NamedTuple):
    """A model stacks its experts' matrices, which most checkpoints hold one by one."""

    expert: int
    role: str  # "gate", "up" or "down".


def expert_part(stored: str) -> ExpertPart | None:
    found = _OF_ONE_EXPERT.fullmatch(stored)
    return ExpertPart(int(found[1]), _ROLES[found[2]]) if found and found[2] in _ROLES else None


class Place(NamedTuple):
    """Where a stored tensor goes in the model."""

    name: str
    steps: frozenset[str]  # How transformers rearranges it on the way, by the names of its classes for that.
    dtype: torch.dtype


class Names:
    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix, self._tensors = model.base_model_prefix, model.state_dict()

    def in_model(self, stored: str) -> Place | None:
        name, pattern = rename_source_key(
            stored, self._renamings, self._converters, self._prefix, self._tensors
        )
        if name not in self._tensors:
            return (
                Place(stored, frozenset(), self._tensors[stored].dtype) if stored in self._tensors else None
            )
        used = [each for each in self._converters if pattern in each.source_patterns]
        steps = frozenset(type(step).__name__ for each in used for step in each.operations)
        return Place(name, steps, self._tensors[name].dtype)


def as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As the architecture's published checkpoints have them, whatever the model was loaded from."""
    fresh = shallow_copy(model, type(model))
    vars(fresh).pop("_weight_conversions", None)
    stored: dict[str, Tensor] = revert_weight_conversion(fresh, tensors)
    return stored
