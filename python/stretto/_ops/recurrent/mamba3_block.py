"""Mamba-3's mixer as a module, with the parameters of mamba-ssm's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto._ops.recurrent.mamba3 import mamba3_mimo_combined, mamba3_siso_combined


class Mamba3(nn.Module):
    """Takes the place of a block's attention.

    Its state dict is that of mamba-ssm's `Mamba3` without an output norm.

    Args:
        d_model: the width of the input and the output.
        d_state: the size of a query and of a key.
        expand: the inner width over `d_model`.
        headdim: the size of a value.
        ngroups: how many different queries and keys the heads have.
        rope_fraction: the share of a key's channels that turn.
        dt_min: the smallest step size at initialisation.
        dt_max: the largest one.
        A_floor: the slowest rate of decay.
        is_mimo: gives each token `mimo_rank` queries and keys.
        mimo_rank: see `is_mimo`.
        device: that of the parameters.
        dtype: that of the projections and norms. The other parameters are float32.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: int = 2,
        headdim: int = 64,
        ngroups: int = 1,
        *,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        A_floor: float = 1e-4,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inner, pairs = int(expand * d_model), int(d_state * rope_fraction) // 2
        if (
            min(headdim, ngroups) < 1
            or inner % (headdim * ngroups) != 0
            or d_state % 2
            or not 0 < 2 * pairs <= d_state
        ):
            raise ValueError(
                f"The inner width {inner} must be a multiple of `headdim` {headdim} times `ngroups` "
                f"{ngroups}. `d_state` {d_state} must be even, and `rope_fraction` {rope_fraction} must "
                "turn from one of its pairs to all."
            )
        heads, rank = inner // headdim, mimo_rank if is_mimo else 1
        self.is_mimo, self.A_floor, self.dt_range = is_mimo, A_floor, (dt_min, dt_max)
        self.value_shape, self.key_shape = (heads, headdim), (rank, ngroups, d_state)
        # The input's projection gives the gate, the value, the key, the query, the step, the rate, the step's
        # division and the angles.
        self.widths = [inner, inner, *[math.prod(self.key_shape)] * 2, heads, heads, heads, pairs]

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=torch.float32))

        self.in_proj = nn.Linear(d_model, sum(self.widths), bias=False, device=device, dtype=dtype)
        self.dt_bias, self.D = parameter(heads), parameter(heads)
        self.B_bias, self.C_bias = parameter(heads, rank, d_state), parameter(heads, rank, d_state)
        self.B_norm, self.C_norm = (nn.RMSNorm(d_state, 1e-5, device=device, dtype=dtype) for _ in range(2))
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = (parameter(heads, rank, headdim) for _ in range(3))
        self.out_proj = nn.Linear(inner, d_model, bias=False, device=device, dtype=dtype)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Resets those that belong to no submodule. The step sizes are spread evenly in their logarithm."""
        steps = self.dt_bias.uniform_(*map(math.log, self.dt_range)).exp()
        self.dt_bias.copy_(steps.expm1().log())
        for each in (self.D, self.B_bias, self.C_bias, *([self.mimo_z] if self.is_mimo else [])):
            each.fill_(1)
        for each in (self.mimo_x, self.mimo_o) if self.is_mimo else ():
            each.fill_(1 / self.key_shape[0])

    def forward(
        self,
        u: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        states: Sequence[Tensor] | None = None,
        return_states: bool = False,
    ) -> Any:
        """Mixes [B, T, d_model]. To decode, pass the `states` that `return_states` gave after the output."""
        gate, value, key, query, step, rate, division, angles = self.in_proj(u).split(self.widths, -1)
        gate, value = gate.unflatten(-1, self.value_shape), value.unflatten(-1, self.value_shape)
        key = self.B_norm(key.unflatten(-1, self.key_shape).to(self.B_norm.weight.dtype))
        query = self.C_norm(query.unflatten(-1, self.key_shape).to(self.C_norm.weight.dtype))
        step, rate = F.softplus(step.float() + self.dt_bias), rate.float()
        # The rate grows linearly for a positive input, and falls only like a reciprocal for a negative one.
        rate = torch.where(rate < 0, 1 / (1 + rate.abs()), 1 + rate).clamp(min=self.A_floor)
        steps = (-rate * step).mT, step.mT, division.mT
        angles = angles.unsqueeze(2).expand(-1, -1, self.value_shape[0], -1)
        rest: Any = angles, self.D, gate, states, None, return_states, cu_seqlens
        if self.is_mimo:
            weights = self.C_bias, self.B_bias, self.mimo_x, self.mimo_z, self.mimo_o
            found = mamba3_mimo_combined(query, key, value, *steps, *weights, *rest)
        else:
            found = mamba3_siso_combined(
                query[:, :, 0], key[:, :, 0], value, *steps, self.C_bias[:, 0], self.B_bias[:, 0], *rest
            )
        out = self.out_proj((found[0] if return_states else found).flatten(2))
        return (out, list(found[1:])) if return_states else out
