"""The substitutes as an engine runs them, with each sequence going on from a state that it keeps."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from stretto import recurrent
from stretto._patching.outside import is_describing

# Takes the sequences' initial states in fp32 and their boundaries, and returns the output and the final
# states.
Scan = Callable[[Tensor, Tensor], Any]
# Takes the shape of one sequence's state. It runs the scan, keeps the final states, and returns the output.
Carry = Callable[[tuple[int, ...], Scan], Tensor]


class _Step(threading.local):
    carry: Carry | None = None


_step = _Step()


@contextlib.contextmanager
def carrying_with(carry: Carry) -> Iterator[None]:
    _step.carry = carry
    try:
        yield
    finally:
        _step.carry = None


def carry_for(arguments: Mapping[str, Any]) -> Carry | None:
    """None unless an engine is making this call on real tensors."""
    if _step.carry is None:
        return None
    first = next(each for each in arguments.values() if isinstance(each, Tensor))
    return None if first.is_meta or is_describing(first) else _step.carry


def _delta_rule(
    carry: Carry,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool,
    **_: Any,
) -> tuple[Tensor, None]:
    def scan(states: Tensor, boundaries: Tensor) -> Any:
        return recurrent.chunk_gated_delta_rule(
            query, key, value, g, beta, None, states, True, use_qk_l2norm_in_kernel, cu_seqlens=boundaries
        )

    return carry((value.shape[2], key.shape[3], value.shape[3]), scan).to(query.dtype), None


def _mamba2_scan(
    carry: Carry, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> Tensor:
    kept = {name: options[name] for name in ("D", "dt_bias", "dt_softplus", "dt_limit")}

    def scan(states: Tensor, boundaries: Tensor) -> Any:
        return recurrent.mamba_chunk_scan_combined(
            hidden_states,
            dt,
            A,
            B,
            C,
            initial_states=states,
            cu_seqlens=boundaries,
            return_final_states=True,
            **kept,
        )

    return carry((*hidden_states.shape[2:], B.shape[3]), scan).float()


def _convolution(
    carry: Carry, hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **_: Any
) -> Tensor:
    x = hidden_states.mT

    def scan(states: Tensor, boundaries: Tensor) -> Any:
        return recurrent.causal_conv1d(
            x, weight, bias, None, states.to(x.dtype), True, activation, cu_seqlens=boundaries
        )

    return carry(tuple(weight.shape), scan).mT


CONTINUATIONS: dict[str, Callable[..., Any]] = {
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
    "mamba_chunk_scan_combined": _mamba2_scan,
    "causal_conv1d_fn": _convolution,
}
