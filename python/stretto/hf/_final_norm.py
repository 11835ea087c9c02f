"""The norm after the last layer. It is still called as a module, as FSDP2 gathers weights on that call."""

from typing import Any

import torch
from torch import Tensor

from stretto._norm import rms_norm
from stretto.hf._obstacles import class_obstacle, parameter_obstacle
from stretto.hf._state import patch_of


def obstacle(norm: Any) -> str | None:
    return class_obstacle(norm) or parameter_obstacle("weight", norm.weight)


def rehearse(norm: Any, tokens: int, get: Any) -> Tensor:
    gain = get(norm, "weight")
    return rms_norm(
        torch.empty(tokens, gain.shape[0], dtype=gain.dtype, device="meta"), gain, norm.variance_epsilon
    )


def forward(self: Any, hidden_states: Tensor) -> Any:
    """Takes the place of the norm's forward on one instance."""
    patch = patch_of(self)
    if patch is None or patch.falls_back(obstacle(self)):
        return type(self).forward(self, hidden_states)
    return rms_norm(hidden_states, self.weight, self.variance_epsilon)
