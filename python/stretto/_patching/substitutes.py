"""`stretto.recurrent` with the arguments of transformers' own recurrences and convolution.

transformers names the kernel that each of those functions stands for. That name only proposes a substitute,
which `equivalence.py` must confirm. So a substitute may ignore options, and is refused where they matter.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from stretto import recurrent
from stretto._graph.calls import in_graph
from stretto._patching.continuations import CONTINUATIONS, carry_for
from stretto._patching.packing import Packing, packing_on


class Substitute(NamedTuple):
    function: Callable[..., Any]  # It takes a packing or None, and then the arguments by name.
    # The axes of each tensor: batch, tokens, key heads, value heads, key size, value size, channels and taps.
    # A tensor may lack the last of them.
    axes: Mapping[str, str]
    # A scan runs over whole sequences and a step over one token. A mixer is both a convolution and a scan.
    role: Literal["convolution", "scan", "step", "mixer"]
    overwrites_state: bool = False  # If so, it has no gradients.


def _restarts_in(packing: Packing, tokens: Tensor) -> Tensor:
    if packing.restarts.shape != tokens.shape[:2]:
        raise ValueError(
            f"A recurrence got {list(tokens.shape[:2])} tokens of a packed batch of "
            f"{list(packing.restarts.shape)}. Do not pack sequences while a cache records its past."
        )
    return packing.restarts


def _has_own_states(packing: Packing, initial_state: Tensor | None, returns_state: bool) -> bool:
    """Whether each sequence gets a state of its own, so that they all run side by side.

    A cache has only one state for each row. That enters the first sequence, and is cleared at each other.
    """
    return not packing.is_padded and initial_state is None and not returns_state


def _kept(state: Tensor | None) -> Tensor | None:
    """A cache overwrites its state before the backward pass would read it."""
    return state.clone() if state is not None and torch.is_grad_enabled() else state


def _as_one_row(*tensors: Tensor) -> list[Tensor]:
    return [each.flatten(0, 1).unsqueeze(0) for each in tensors]


def _delta_rule(
    packing: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    tensors, boundaries = [query, key, value, g, beta], None
    if packing is not None:
        packing = packing_on(value.device, packing)
        restarts = _restarts_in(packing, value)
        if _has_own_states(packing, initial_state, output_final_state):
            tensors, boundaries = _as_one_row(*tensors), packing.boundaries
        else:
            tensors[3] = g.masked_fill(restarts[(..., *[None] * (g.dim() - 2))], -math.inf)
    q, k, v, g, beta = tensors
    out, state = recurrent.chunk_gated_delta_rule(
        *(q, k, v, g, beta),
        initial_state=_kept(initial_state),
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cu_seqlens=boundaries,
    )
    return (out if boundaries is None else out.reshape(value.shape)).to(query.dtype), state


def _mamba2_scan(
    packing: Any,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
    **_: Any,
) -> Any:
    x, boundaries, numbers = hidden_states, None, None
    if packing is not None:
        packing = packing_on(x.device, packing)
        restarts = _restarts_in(packing, x)
        if _has_own_states(packing, initial_states, return_final_states):
            (x, dt, B, C), boundaries = _as_one_row(x, dt, B, C), packing.boundaries
        else:
            numbers = restarts.cumsum(1)
    found = recurrent.mamba_chunk_scan_combined(
        *(x, dt, A, B, C),
        D=D,
        dt_bias=dt_bias,
        initial_states=_kept(initial_states),
        seq_idx=numbers,
        cu_seqlens=boundaries,
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        return_final_states=return_final_states,
    )
    # transformers' function returns float32, and the model's norm may compute in the dtype that it gets.
    out = (found[0] if return_final_states else found).reshape(hidden_states.shape).float()
    return (out, found[1]) if return_final_states else out


def _mamba2_step(
    _packing: Any,
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
    **_: Any,
) -> Tensor:
    return recurrent.selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def _convolution(
    packing: Any, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **_: Any
) -> Tensor:
    x, boundaries = hidden_states.mT, None
    if packing is not None:
        packing = packing_on(x.device, packing)
        # A cache puts its columns before each row, where they belong to the first sequence.
        boundaries, length = packing.boundaries, packing.restarts.shape[1]
        _restarts_in(packing, x[:, -length:])
        boundaries = boundaries + (x.shape[1] - length) * ((boundaries + length - 1) // length)
        (x,) = _as_one_row(x)
    out = recurrent.causal_conv1d(x, weight, bias, activation=activation, cu_seqlens=boundaries)[0]
    # The backward pass of `flatten` makes the gradient contiguous, as the tuned kernel needs it.
    return out.flatten().view(hidden_states.mT.shape).mT


def _nothing(_packing: Any, **_: Any) -> None:
    """Without mamba-ssm, the function for a whole mixer declines, and the mixer then calls the others."""


_DELTA = {
    "query": "BTGK",
    "key": "BTGK",
    "value": "BTHV",
    "g": "BTHK",
    "beta": "BTH",
    "initial_state": "BHKV",
}
_SCAN = {"hidden_states": "BTHV", "dt": "BTH", "A": "H", "B": "BTGK", "C": "BTGK", "D": "HV", "dt_bias": "H"}
_STEP = {"hidden_states": "BHV", "dt": "BHV", "A": "HVK", "B": "BGK", "C": "BGK", "D": "HV", "dt_bias": "HV"}
_MIXER = {"zxbcdt": "BTC", "conv1d_weight": "CW", "outproj_weight": "KV", "dt_bias": "H", "A": "H", "D": "H"}
_MIXER |= {"conv1d_bias": "C", "rmsnorm_weight": "V", "outproj_bias": "K"}
# By the name of the kernel in fla, mamba-ssm or causal-conv1d.
SUBSTITUTES = {
    "chunk_gated_delta_rule": Substitute(_delta_rule, _DELTA, "scan"),
    "chunk_kda": Substitute(_delta_rule, _DELTA, "scan"),
    "fused_recurrent_gated_delta_rule": Substitute(_delta_rule, _DELTA, "step"),
    "fused_recurrent_kda": Substitute(_delta_rule, _DELTA, "step"),
    "mamba_chunk_scan_combined": Substitute(_mamba2_scan, _SCAN | {"initial_states": "BHVK"}, "scan"),
    "selective_state_update": Substitute(
        _mamba2_step, _STEP | {"state": "BHVK", "z": "BHV"}, "step", overwrites_state=True
    ),
    "causal_conv1d_fn": Substitute(
        _convolution, {"hidden_states": "BCT", "weight": "CW", "bias": "C"}, "convolution"
    ),
    "mamba_split_conv1d_scan_combined": Substitute(_nothing, _MIXER, "mixer"),
}


def overwriting_substitute(kernel: str, packing: Any, arguments: dict[str, Any]) -> Any:
    """The node of a graph. The pass moves no work across it."""
    return SUBSTITUTES[kernel].function(packing, **arguments)


@in_graph
def substitute(kernel: str, packing: Any, arguments: dict[str, Any]) -> Any:
    """The node for a function that leaves its arguments alone."""
    if (carry := carry_for(arguments)) is not None and kernel in CONTINUATIONS:
        return CONTINUATIONS[kernel](carry, **arguments)
    return SUBSTITUTES[kernel].function(packing, **arguments)
