"""Experts from a checkpoint: their matrices as stacks, and a module for any gate."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe as stock_experts

from stretto._ops.moe.moe import moe
from stretto._ops.quantize.layouts import joined, like, stacked
from stretto._patching.module_copies import shallow_copy
from stretto._patching.outside import is_capturing, referring
from stretto._quantized import Quantized
from stretto.hf._checkpoints.names import ExpertPart
from stretto.hf._experts_obstacles import activation_of, gate_layout_of
from stretto.hf._quantized_modules import QuantizedExperts, experts_outside


def has_usual_gate(experts: Any) -> bool:
    """Whether it computes `act_fn(gate) * up` without biases, as `QuantizedExperts` does."""
    is_default = getattr(experts._apply_gate, "__func__", None) is stock_experts._default_apply_gate
    return is_default and experts.is_concatenated and not experts.has_bias


class QuantizedExpertsWithGate(QuantizedExperts):
    """For experts with biases, interleaved rows or a gate of their own, such as GPT-OSS's."""

    def __init__(self, stock: Any) -> None:
        """Its weights are set afterwards."""
        nn.Module.__init__(self)
        self.num_experts = len(stock.down_proj)
        for name in ("gate_up_proj_bias", "down_proj_bias"):
            self.register_parameter(name, getattr(stock, name) if stock.has_bias else None)
        # Only its gate is used. It is no submodule, so that nothing takes it for experts.
        vars(self)["_stock"] = shallow_copy(stock, type(stock))
        vars(self._stock)["_parameters"] = {}

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if is_capturing():  # The rest of its layer is then fused around it.
            return experts_outside(referring(self), hidden_states, top_k_index, top_k_weights)
        biases: Any = self._parameters
        y = moe(
            hidden_states,
            top_k_index,
            top_k_weights,
            self.gate_up_proj.value,
            self.down_proj.value,
            activation=activation_of(self._stock),
            gate_layout=gate_layout_of(self._stock),
            b13=biases["gate_up_proj_bias"],
            b2=biases["down_proj_bias"],
            precision=self.down_proj.precision,
        )
        return y.to(hidden_states.dtype)


def stacks_of(stock: Any, parts: Mapping[ExpertPart, Quantized]) -> dict[str, Quantized]:
    """`parts` has the gate, up and down of every expert."""
    gate, up, down = (
        stacked([parts[ExpertPart(expert, role)] for expert in range(len(stock.down_proj))])
        for role in ("gate", "up", "down")
    )
    if has_usual_gate(stock) and gate.outer is not None and up.outer is not None and down.outer is not None:
        # A stack has one outer scale for an expert's gate and up, but ModelOpt may give each its own. The
        # expert's output is linear in up, so down can make up for the difference.
        outer = (down.outer.double() * up.outer.double() / gate.outer.double()).float()
        if torch.isfinite(outer).all():
            up, down = like(up, up.codes, up.scales, gate.outer), like(down, down.codes, down.scales, outer)
    return {"gate_up_proj": joined(gate, up), "down_proj": down}
