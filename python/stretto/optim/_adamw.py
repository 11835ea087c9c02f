"""Muon's AdamW groups, on PyTorch's fused kernel. That kernel checks little, so all is checked here."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from stretto.optim._ranks import is_distributed

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return torch.view_as_real(local) if local.is_complex() else local


def _is_dense(tensor: Tensor) -> bool:
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(axes).is_contiguous()


class AdamWStep:
    """One group's step. Creating it allocates all that the step needs, and changes no value."""

    def __init__(
        self,
        group: dict[str, Any],
        parameters: list[Any],
        gradients: list[Tensor],
        states: list[dict[str, Any]],
    ) -> None:
        self._group = group
        self._copies: list[tuple[Tensor, Tensor]] = []
        names = MOMENTS if group.get("amsgrad") else MOMENTS[:2]
        self._columns: list[list[Tensor]] = [[] for _ in range(2 + len(MOMENTS))]
        self._steps = []
        for parameter, gradient, state in zip(parameters, gradients, states, strict=True):
            step = state.get("step", 0)
            step = torch.as_tensor(step, dtype=torch.float32, device=parameter.device)
            state.update(
                {name: torch.zeros_like(parameter) for name in names if name not in state}, step=step
            )
            tensors = [parameter, gradient, *[state[name] for name in names]]
            for column, tensor in zip(self._columns, self._alike(tensors), strict=False):
                column.append(tensor)
            self._steps.append(step)

    def _alike(self, given: list[Tensor]) -> list[Tensor]:
        """The kernel walks straight through memory, so tensors of other strides go through copies."""
        tensors = [_local(each) for each in given]
        model = tensors[0] if _is_dense(tensors[0]) else tensors[0].contiguous()
        layout = model.stride(), model.dtype
        for position, tensor in enumerate(tensors):
            if (tensor.stride(), tensor.dtype) != layout:
                tensors[position] = model.new_empty_strided(model.shape, model.stride()).copy_(tensor)
                if position != 1:
                    self._copies.append((tensor, tensors[position]))
        return tensors

    def take(self, skip: Tensor | None) -> None:
        group = self._group
        # A scheduler that cycles momentum sets "momentum" in every group, because Muon's defaults have that.
        beta1 = group["momentum"] if "max_momentum" in group else group["betas"][0]
        parameters, gradients, firsts, seconds, largest = self._columns
        adam(
            parameters,
            gradients,
            firsts,
            seconds,
            largest,
            self._steps,
            fused=True,
            found_inf=skip,
            decoupled_weight_decay=group.get("decoupled_weight_decay", True),
            amsgrad=bool(group.get("amsgrad")),
            beta1=float(beta1),
            beta2=float(group["betas"][1]),
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=bool(group.get("maximize")),
        )
        for target, copy in self._copies:
            target.copy_(copy)
