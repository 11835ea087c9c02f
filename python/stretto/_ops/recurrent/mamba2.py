"""Mamba-2's scan and decoding step, under the names of mamba-ssm."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto._core import runtime
from stretto._core.arguments import check_floating, check_shape, check_tensor
from stretto._core.operation import InPlaceOperation
from stretto._ops.recurrent.arguments import check, check_boundaries, check_if_given, ignore_tuning
from stretto._ops.recurrent.operation import count_sequences, recurrence

_UPDATE = InPlaceOperation("state_update")


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    **tuning: Any,
) -> Any:
    """Mamba-2's selective scan.

    Args:
        x: [B, T, H, V].
        dt: the step sizes, [B, T, H]. They get `dt_bias`, then any softplus, and are then kept within
            `dt_limit`.
        A: the rates of decay, [H].
        B: [B, T, G, K], where G divides H.
        C: [B, T, G, K].
        chunk_size: has no effect.
        D: [H] or [H, V]. `D * x` is added to the output.
        z: like `x`. Its SiLU then multiplies the output.
        dt_bias: [H].
        initial_states: [N, H, V, K], for the N sequences.
        seq_idx: integers of [B, T]. The state is cleared wherever they change.
        cu_seqlens: boundaries that divide a batch of one into sequences, each with a state of its own.
        dt_softplus: applies a softplus to the step sizes.
        dt_limit: the smallest and the largest step size.
        return_final_states: also returns each sequence's final state, in float32.
        return_varlen_states: the same. If both are set, the last sequence's state comes before those of all.
        tuning: options that have no effect.
    """
    ignore_tuning("mamba_chunk_scan_combined", tuning)
    check("x", x, None, [None] * 4, "batch, tokens, heads and head size")
    heads, width = x.shape[2:]
    check("dt", dt, x, x.shape[:3], "batch, tokens and heads")
    check("A", A, x, [heads], "one for each head")
    check("B", B, x, (*x.shape[:2], None, None), "batch, tokens, groups and state size")
    check("C", C, x, B.shape, "the shape of B")
    check_if_given(
        "D", D, x, (heads, width) if getattr(D, "ndim", 1) == 2 else [heads], "heads, and perhaps head size"
    )
    check_if_given("z", z, x, x.shape, "the shape of x")
    check_if_given("dt_bias", dt_bias, x, [heads], "one for each head")
    check_boundaries(cu_seqlens, x)
    sizes = count_sequences(x, cu_seqlens), heads, width, B.shape[3]
    check_if_given("initial_states", initial_states, x, sizes, "sequences, heads, head size and state size")

    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = F.softplus(dt) if dt_softplus else dt
    if not (dt_softplus and dt_limit[0] <= 0 and dt_limit[1] == math.inf):
        dt = dt.clamp(*dt_limit)
    log_decay = dt * A
    if seq_idx is not None:
        log_decay = log_decay.masked_fill(_restarts(seq_idx, cu_seqlens, x).unsqueeze(-1), -math.inf)
    # The kernel adds a `D` that has one number for each head.
    skip, D = (D.float().expand(dt.shape), None) if D is not None and D.dim() == 1 else (None, D)
    tensors = {
        "query": C,
        "key": B,
        "value": x,
        "log_decay": log_decay.unsqueeze(-1),
        "beta": dt,
        "skip": skip,
        "initial_state": None if initial_states is None else initial_states.mT,
        "cu_seqlens": cu_seqlens,
    }
    dtype = x.dtype if D is None and z is None else torch.float32
    out, states = recurrence(tensors, dtype, return_final_states or return_varlen_states, is_delta_rule=False)
    if D is not None:
        out = torch.addcmul(out, x, D.float())
    out = (out if z is None else out * F.silu(z.float())).to(x.dtype)
    if states is None:
        return out
    states = states.mT.contiguous()
    return (out, states[-1:], states) if return_final_states and return_varlen_states else (out, states)


def _restarts(seq_idx: Tensor, cu_seqlens: Tensor | None, x: Tensor) -> Tensor:
    """The tokens whose number differs from the one before, unless they have their own initial state."""
    check_tensor("seq_idx", seq_idx, x)
    check_shape("seq_idx", seq_idx, x.shape[:2], "batch and tokens")
    restarts = seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)
    if cu_seqlens is None:
        return restarts
    tokens = torch.arange(x.shape[1], device=x.device)
    return restarts & (torch.bucketize(tokens, cu_seqlens) == torch.bucketize(tokens, cu_seqlens, right=True))


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    **others: Any,
) -> Tensor:
    """One decoding step of Mamba or Mamba-2. It overwrites `state`, returns the output, and has no gradients.

    Args:
        state: [B, H, V, K]. Without the heads here, no other tensor has heads or groups.
        x: [B, H, V].
        dt: [B, H, V].
        A: [H, V, K].
        B: [B, G, K].
        C: [B, G, K].
        D: [H, V].
        z: [B, H, V].
        dt_bias: [H, V].
        dt_softplus: applies a softplus to `dt + dt_bias`.
        others: options of mamba-ssm that must not be set.
    """
    ignore_tuning("selective_state_update", others)
    check_floating("state", state)
    given: dict[str, Any] = {
        "x": x,
        "dt": dt,
        "A": A,
        "B": B,
        "C": C,
        "D": D,
        "z": z,
        "dt_bias": dt_bias,
        "state": state,
    }
    ranks = {"x": 3, "dt": 3, "A": 3, "B": 3, "C": 3, "D": 2, "z": 3, "dt_bias": 2, "state": 4}
    arguments: dict[str, Any] = {"dt_softplus": bool(dt_softplus)}
    for name, each in given.items():
        if each is not None or name not in ("D", "z", "dt_bias"):
            check_floating(name, each, state)
            heads_axis = 0 if name in ("A", "D", "dt_bias") else 1
            arguments[name.lower()] = each.unsqueeze(heads_axis) if each.dim() == ranks[name] - 1 else each
    (out,) = runtime.allocate([(tuple(arguments["x"].shape), x.dtype)], x.device)
    _UPDATE({**arguments, "out": out})
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(state)
    return out.view(x.shape)
