"""A model's head as the operands of one matrix product, whatever PEFT and FSDP2 have made of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto._core.arguments import autocast_dtype
from stretto._patching import fsdp
from stretto._patching.obstacles import Obstacle, global_obstacle
from stretto._patching.rehearsal import stand_in
from stretto.hf._linears import linear_obstacle, projection_of

_RANK_STEP = 64  # Rows that start on a 128-byte line still do with an adapter beside them.


class Operands(NamedTuple):
    """The logits are `hidden @ weight.T + bias`, in the dtype of `hidden`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def head_of(model: Any) -> Any:
    """A transformers model's output layer, or None."""
    return type(model).get_output_embeddings(model)


def head_obstacle(model: Any) -> Obstacle | None:
    head = head_of(model)
    if fsdp.is_sharded(head):
        head = fsdp.without_fsdp(fsdp.as_gathered(head, fsdp.sharded_parameters(head)))
    return global_obstacle() or linear_obstacle("lm_head", head, is_called=True)


def operands_of(head: Any, hidden: Tensor, get: Callable[[Any, str], Any] = getattr) -> Operands:
    """For a head without an obstacle. `get` fetches its parameters."""
    dtype = autocast_dtype(hidden) or hidden.dtype
    weight, bias, adapter = projection_of(head, get, dtype)
    if adapter is None:
        # The weight stays as it is, so that an fp32 one gets a gradient that was never rounded.
        return Operands(hidden.to(dtype), weight, bias)
    # x Wᵀ + low Bᵀ = [x, low] [W, B]ᵀ
    a, b, scale, dropout = adapter
    low = F.linear(F.dropout(hidden.to(a.dtype), dropout), a) * scale
    padding = (0, -a.shape[0] % _RANK_STEP)
    return Operands(
        torch.cat([hidden.to(dtype), F.pad(low.to(dtype), padding)], -1),
        torch.cat([weight.to(dtype), F.pad(b.to(dtype), padding)], -1),
        bias,
    )


def unsharded(head: Any) -> Any:
    return fsdp.without_fsdp(head) if fsdp.is_sharded(head) else head


def stand_in_operands(model: Any, tokens: int) -> Operands:
    head = unsharded(head_of(model))
    weight = projection_of(head, stand_in).weight
    hidden = torch.empty(tokens, weight.shape[1], dtype=weight.dtype, device="meta", requires_grad=True)
    return operands_of(head, hidden, stand_in)
