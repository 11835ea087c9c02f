"""The norm after the last layer. It is still called as a module, as FSDP2 gathers weights on that call."""

from typing import Any

import torch
from torch import Tensor

from stretto._arguments import on_meta
from stretto._norm import rms_norm
from stretto.hf._families import Family
from stretto.hf._obstacles import class_obstacle, parameter_obstacle
from stretto.hf._rehearsal import compile_ahead
from stretto.hf._state import patch_of
from stretto.hf._target import Target


def _obstacle(norm: Any) -> str | None:
    return class_obstacle(norm) or parameter_obstacle("weight", norm.weight)


def _rehearse(norm: Any, x: Tensor) -> Tensor:
    return rms_norm(x, on_meta(norm.weight), norm.variance_epsilon)


def _rehearse_tokens(norm: Any, tokens: int) -> Tensor:
    return _rehearse(norm, torch.empty(tokens, norm.weight.shape[0], dtype=norm.weight.dtype, device="meta"))


def target_for(family: Family) -> Target:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        patch = patch_of(self)
        if patch is None or patch.falls_back(_obstacle(self)):
            return type(self).forward(self, hidden_states)
        compile_ahead(patch, _rehearse, self, hidden_states)
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)

    return Target(family.norm, "final norm", forward, _obstacle, _rehearse_tokens)
