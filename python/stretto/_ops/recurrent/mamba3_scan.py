"""Runs Mamba-3 on arguments that have been checked, and converts between its states and the recurrence's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto._core.autograd import call, is_any_trained
from stretto._core.precision import DTYPE_NAMES
from stretto._ops.recurrent.operation import ROTATING_RECURRENCE, ROTATING_STEP, ROTATION
from stretto._ops.recurrent.packing import Sequences

_MIN_CHUNKED_SIZE = 32
_CHUNKED_RANKS = (1, 2, 4, 8)

Results = tuple[Tensor, list[Tensor]]


class Operands(NamedTuple):
    """Those of the MIMO form, under their native names. The SISO form has rank one and no weights."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    steps: Tensor
    divisions: Tensor
    query_bias: Tensor
    key_bias: Tensor
    rates: Tensor
    skip: Tensor | None
    gate: Tensor | None
    value_weights: Tensor | None = None
    gate_weights: Tensor | None = None
    out_weights: Tensor | None = None


def run(
    operands: Operands,
    states: Sequence[Tensor] | None,
    cu_seqlens: Tensor | None,
    wants_states: bool,
    dtype: torch.dtype,
) -> Results:
    """Returns the output, and the four final states if they are wanted."""
    is_siso = operands.value_weights is None
    if states is not None and cu_seqlens is None and operands.value.shape[1] == 1:
        tensors = dict(zip(Operands._fields, operands, strict=True))
        tensors |= dict(zip(("angles", "matrix", "last_key", "last_value"), states, strict=True))
        if (is_siso or operands.out_weights is not None) and not is_any_trained(tensors):
            return _step({name: each for name, each in tensors.items() if each is not None}, is_siso, dtype)
    out, final = _scan(operands, states, cu_seqlens, wants_states)
    if is_siso:
        return out.squeeze(2), final
    if operands.gate is not None and operands.gate_weights is not None:
        out = out * F.silu(_widened(operands.gate, operands.gate_weights))
    if operands.out_weights is not None:
        out = (out * operands.out_weights.float().transpose(0, 1)).sum(2)
    return out.to(dtype), final


def _step(tensors: dict[str, Tensor], is_siso: bool, dtype: torch.dtype) -> Results:
    axes = dict.fromkeys(("query", "key", "value", "rates", "gate"), 1)
    axes |= dict.fromkeys(("log_decay", "steps", "divisions"), 2)
    token = {name: each.squeeze(axes[name]) if name in axes else each for name, each in tensors.items()}
    found = ROTATING_STEP({**token, "pairs_are_adjacent": is_siso, "out_dtype": DTYPE_NAMES[dtype]})
    return found["out"].unsqueeze(1), [
        found[f"new_{name}"] for name in ("angles", "matrix", "last_key", "last_value")
    ]


def _widened(values: Tensor, weights: Tensor | None) -> Tensor:
    """Makes [..., R, H, V] of [..., H, V]."""
    return values.unsqueeze(-3) if weights is None else values.unsqueeze(-3) * weights.float().transpose(0, 1)


def _takes_chunks(operands: Operands) -> bool:
    """Whether the chunked kernels can take the call, which they only do with values in bf16."""
    value, (rank, _, size) = operands.value, operands.query.shape[2:]
    is_large = value.shape[1] > 1 and min(size, value.shape[3]) >= _MIN_CHUNKED_SIZE
    return value.dtype == torch.bfloat16 and not value.is_cpu and is_large and rank in _CHUNKED_RANKS


def _scan(
    operands: Operands, states: Sequence[Tensor] | None, cu_seqlens: Tensor | None, wants_states: bool
) -> Results:
    """The output is [B, T, R, H, V]. Only in the SISO form has it been gated."""
    up, initial = operands.value_weights, None
    values = _widened(operands.value, up)
    if _takes_chunks(operands):
        values = values.to(torch.bfloat16)
    sequences = Sequences(operands.value, cu_seqlens) if wants_states or states is not None else None
    if sequences is not None and states is not None:
        # The last token of the earlier call now gets its share of the first step.
        last = (states[2].float().unsqueeze(-1) * _widened(states[3], up).unsqueeze(-2)).sum(1)
        share = (-sequences.first(operands.divisions.mT).float()).sigmoid() * sequences.first(
            operands.steps.mT
        )
        initial = states[1].mT + share[..., None, None] * last
    tensors = {
        "query": operands.query.flatten(1, 2),
        "key": operands.key.flatten(1, 2),
        "value": values.flatten(1, 2),
        "log_decay": operands.log_decay,
        "steps": operands.steps,
        "divisions": operands.divisions,
        "query_bias": operands.query_bias,
        "key_bias": operands.key_bias,
        "rates": operands.rates,
        "skip": None
        if operands.skip is None
        else operands.skip.float()[:, None].expand(operands.steps.shape),
        "gate": operands.gate if up is None else None,
        "initial_state": initial,
        "initial_angles": None if states is None else states[0],
        "cu_seqlens": cu_seqlens,
    }
    options = {
        "pairs_are_adjacent": up is None,
        "out_dtype": DTYPE_NAMES[values.dtype],
        "returns_final_state": bool(wants_states),
    }
    out, *final = call(ROTATING_RECURRENCE, tensors, options)
    if sequences is None or not wants_states:
        return out.view(values.shape), []
    matrix, angles = final
    key, value = (0.0, 0.0) if states is None else states[2:]
    turned = _turned(sequences.last(operands.key), operands.key_bias, angles, up is None)
    last_value = sequences.unless_empty(sequences.last(operands.value), value)
    return out.view(values.shape), [
        angles,
        matrix.mT.contiguous(),
        sequences.unless_empty(turned, key).float(),
        last_value,
    ]


def _turned(keys: Tensor, bias: Tensor, angles: Tensor, pairs_are_adjacent: bool) -> Tensor:
    """Turns one token's [N, R, G, K] for each head, by the angles [N, H, ...]."""
    still = angles.new_zeros(angles.shape[0], 1, *angles.shape[1:])
    tensors = {
        **dict.fromkeys(("query", "key"), keys),
        **dict.fromkeys(("query_bias", "key_bias"), bias),
        "rates": still,
        "steps": still.new_zeros(still.shape[:3]),
        "initial_state": angles,
    }
    options = {"pairs_are_adjacent": pairs_are_adjacent, "out_dtype": "float32", "returns_final_state": False}
    return call(ROTATION, tensors, options)[1]
