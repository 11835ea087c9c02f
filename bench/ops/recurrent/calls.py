"""Calls with random inputs that both `stretto.recurrent` and its peers accept."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.harness.harness import Harness


class Call(NamedTuple):
    function: str
    peer_module: str | None
    tensors: dict[str, Tensor]  # In training, all of these get gradients.
    options: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    call: Callable[[Harness, "Workload"], Call]
    batch: int
    length: int  # A length of 1 is a decoding step.
    key_heads: int
    heads: int
    value_size: int = 128
    key_size: int = 128
    sequences: int = 1  # The number that are packed in a row.

    @property
    def keys(self) -> tuple[int, ...]:
        return self.batch, self.length, self.key_heads, self.key_size

    @property
    def values(self) -> tuple[int, ...]:
        return self.batch, self.length, self.heads, self.value_size


def _uniform(harness: Harness, low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape, device=harness.device).uniform_(low, high)


def _state(harness: Harness, shape: Workload) -> Tensor:
    return harness.randn(shape.batch, shape.heads, shape.value_size, shape.key_size).float()


def gated_delta_net(harness: Harness, shape: Workload) -> Call:
    tensors = {
        "q": harness.randn(*shape.keys),
        "k": harness.randn(*shape.keys),
        "v": harness.randn(*shape.values),
        "g": _uniform(harness, -0.2, 0, *shape.values[:3]),
        "beta": harness.randn(*shape.values[:3]).sigmoid(),
    }
    options: dict[str, Any] = {"use_qk_l2norm_in_kernel": True}
    if shape.sequences > 1:
        ends = F.pad((torch.rand(shape.sequences) + 0.1).cumsum(0), (1, 0))
        options["cu_seqlens"] = (ends / ends[-1] * shape.length).round().to(harness.device, torch.int32)
    if shape.length > 1:
        return Call("chunk_gated_delta_rule", "fla.ops.gated_delta_rule", tensors, options)
    tensors["initial_state"] = _state(harness, shape).mT.contiguous()
    options["output_final_state"] = True
    return Call("fused_recurrent_gated_delta_rule", "fla.ops.gated_delta_rule", tensors, options)


def kda(harness: Harness, shape: Workload) -> Call:
    call = gated_delta_net(harness, shape)
    gate = {
        "g": harness.randn(*shape.values[:3], shape.key_size),
        "A_log": _uniform(harness, -1, 1, shape.heads),
        "dt_bias": _uniform(harness, -5, -2, shape.heads * shape.key_size),
    }
    function = "chunk_kda" if shape.length > 1 else "fused_recurrent_kda"
    return Call(function, "fla.ops.kda", call.tensors | gate, call.options | {"use_gate_in_kernel": True})


def bounded_kda(harness: Harness, shape: Workload) -> Call:
    call = kda(harness, shape)
    return call._replace(options=call.options | {"safe_gate": True, "lower_bound": -5.0})


def convolution(harness: Harness, shape: Workload) -> Call:
    """It has four taps, and runs over the queries, the keys and the values of a delta rule."""
    channels = 2 * shape.key_heads * shape.key_size + shape.heads * shape.value_size
    tensors = {"x": harness.randn(shape.batch, shape.length, channels), "weight": harness.weight(channels, 4)}
    return Call("causal_conv1d", "fla.modules.convolution", tensors, {"activation": "silu"})


def gated_norm(harness: Harness, shape: Workload) -> Call:
    tensors = {"x": harness.randn(*shape.values), "z": harness.randn(*shape.values)}
    return Call("gated_rms_norm", None, tensors | {"weight": harness.gain(shape.value_size)}, {})


def mamba2(harness: Harness, shape: Workload) -> Call:
    tensors = {
        "x": harness.randn(*shape.values),
        "dt": harness.randn(*shape.values[:3]) - 4,
        "A": _uniform(harness, -16, -1, shape.heads),
        "B": harness.randn(*shape.keys),
        "C": harness.randn(*shape.keys),
        "D": _uniform(harness, 0, 1, shape.heads),
    }
    options: dict[str, Any] = {"dt_softplus": True}
    if shape.length > 1:
        options["chunk_size"] = 128
        return Call("mamba_chunk_scan_combined", "mamba_ssm.ops.triton.ssd_combined", tensors, options)
    state = _state(harness, shape)
    step = {name: tensors[name][:, 0] for name in ("x", "B", "C")} | {
        "state": state,
        "dt": tensors["dt"][:, 0, :, None].expand(state.shape[:3]),
        "A": tensors["A"][:, None, None].expand(state.shape[1:]),
        "D": tensors["D"][:, None].expand(state.shape[1:3]),
    }
    bias = torch.zeros_like(tensors["D"])[:, None].expand(state.shape[1:3])
    module = "mamba_ssm.ops.triton.selective_state_update"
    return Call("selective_state_update", module, step | {"dt_bias": bias}, options)


def mamba3(harness: Harness, shape: Workload) -> Call:
    by_head = shape.batch, shape.heads, shape.length
    tensors = {
        "Q": harness.randn(*shape.keys),
        "K": harness.randn(*shape.keys),
        "V": harness.randn(*shape.values),
        "ADT": _uniform(harness, -0.2, 0, *by_head),
        "DT": _uniform(harness, 0.001, 0.1, *by_head),
        "Trap": harness.randn(*by_head),
        "Q_bias": _uniform(harness, 0, 1, shape.heads, shape.key_size),
        "K_bias": _uniform(harness, 0, 1, shape.heads, shape.key_size),
        "Angles": harness.randn(*shape.values[:3], shape.key_size // 4),
        "D": _uniform(harness, 0, 1, shape.heads),
        "Z": harness.randn(*shape.values),
    }
    return Call("mamba3_siso_combined", "mamba_ssm.ops.triton.mamba3.mamba3_siso_combined", tensors, {})


def mamba3_mimo(harness: Harness, shape: Workload) -> Call:
    """It has rank 4, and no peer in Triton."""
    tensors = mamba3(harness, shape).tensors
    tensors |= {name: harness.randn(*shape.keys[:2], 4, *shape.keys[2:]) for name in ("Q", "K")}
    widths = dict.fromkeys(("Q_bias", "K_bias"), shape.key_size)
    widths |= dict.fromkeys(("MIMO_V", "MIMO_Z", "MIMO_Out"), shape.value_size)
    tensors |= {name: _uniform(harness, 0, 1, shape.heads, 4, width) for name, width in widths.items()}
    return Call("mamba3_mimo_combined", None, tensors, {})


def mamba3_step(harness: Harness, shape: Workload) -> Call:
    tensors = mamba3(harness, shape).tensors
    tensors |= {name: tensors[name][:, 0] for name in ("Q", "K", "V", "Angles", "Z")}
    tensors |= {name: tensors[name][..., 0] for name in ("ADT", "DT", "Trap")}
    last_key = harness.randn(shape.batch, shape.heads, shape.key_size).float()
    states = (
        _uniform(harness, 0, 6, *tensors["Angles"].shape),
        _state(harness, shape),
        last_key,
        tensors["V"].clone(),
    )
    return Call("mamba3_siso_step", None, tensors, {"Input_States": states})
