"""The modules that take the place of a decoder layer's when its weights are quantized."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from stretto._core.arguments import autocast_dtype
from stretto._graph.calls import dequantize, in_graph
from stretto._ops.linear.linear import linear, mlp
from stretto._ops.moe.moe import moe
from stretto._packed import Packed
from stretto._patching.obstacles import global_obstacle, has_hooks, has_own_forward
from stretto._patching.outside import described, is_capturing, is_describing, referring, resolved
from stretto._patching.quantized import is_dequantized_for, on_own_kernels, product
from stretto._quantized import Quantized
from stretto.hf._gatings import gating_of


def _plus(product: Tensor, bias: Tensor) -> Tensor:
    # Under autocast a bias may be wider than the product, which nn.Linear does not let show.
    return (product + bias).to(product.dtype)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


class QuantizedWeight(nn.Module):
    """Holds a quantized tensor's parts as buffers, so that they move and are saved with the model."""

    def __init__(self, weight: Quantized, precision: str | None) -> None:
        super().__init__()
        self.format, self.shape, self.block, self.dtype = (
            weight.format,
            weight.shape,
            weight.block,
            weight.dtype,
        )
        self.precision = precision  # That of the GEMM that it is in.
        for part in ("codes", "scales", "outer"):
            self.register_buffer(part, getattr(weight, part))

    @property
    def value(self) -> Quantized:
        parts: Any = self._buffers
        packed = Packed(
            self.format, parts["codes"], parts["scales"], parts["outer"], self.shape[-1], *self.block
        )
        return Quantized(packed, self.dtype)

    @property
    def device(self) -> torch.device:
        """PEFT puts an adapter on the device of its weight."""
        return self.value.device

    def __getattr__(self, name: str) -> Any:
        """PEFT asks for `data` before it changes a weight, as it does to merge an adapter."""
        if name == "data":
            raise AttributeError(
                f"A weight in {self.format} cannot be changed, and rounding would lose most of an adapter "
                "that was merged into it. Keep the adapter apart, or save it, load it onto the unquantized "
                "model, merge it there and quantize the result."
            )
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves with the model, but is never cast with it, which would round the scales."""

        def without_cast(part: Tensor) -> Tensor:
            changed = fn(part)
            return changed if changed.dtype == part.dtype else part.to(changed.device)

        return super()._apply(without_cast, recurse)

    def extra_repr(self) -> str:
        return f"{self.format}, shape={list(self.shape)}, precision={self.precision}"


def _refuse_to_be_trained(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """PEFT would copy one of its `modules_to_save`, find no parameter to unfreeze, and say nothing."""
    is_saved = name == "original_module" and type(owner).__name__ == "ModulesToSaveWrapper"
    if (
        is_saved
        and module is not None
        and any(isinstance(each, QuantizedWeight) for each in module.modules())
    ):
        raise ValueError(
            f"A {type(module).__name__} has quantized weights, which cannot be trained. Give its projections "
            "adapters through `target_modules`, and leave it out of `modules_to_save`."
        )


register_module_module_registration_hook(_refuse_to_be_trained)


class QuantizedLinear(nn.Linear):
    """It is an `nn.Linear` because PEFT adapts only those."""

    runs_on_stretto = True  # How `patch` knows it.
    weight: QuantizedWeight  # type: ignore[assignment]

    def __init__(self, stock: nn.Linear) -> None:
        """Its weight is set afterwards."""
        nn.Module.__init__(self)
        self.in_features, self.out_features = stock.in_features, stock.out_features
        self.register_parameter("bias", stock.bias)

    def forward(self, x: Tensor) -> Tensor:
        weight: Any = self._modules["weight"]
        bias = self._parameters["bias"]
        if weight.precision is None and is_dequantized_for(self, x):
            parts, shape = (weight.codes, weight.scales, weight.outer), (self.out_features, self.in_features)
            dtype = autocast_dtype(x) or x.dtype
            return product(x, dequantize(weight.format, parts, shape, weight.block, dtype), bias)
        if is_capturing():
            return on_own_kernels(self, x, self.out_features)
        if bias is None:
            return linear(x, weight.value, precision=weight.precision)
        return linear(x, weight.value, _plus, bias, precision=weight.precision)


class QuantizedMLP(nn.Module):
    """Gate and up are one GEMM with the activation as its epilogue, unless that would skip something."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        for name in ("gate_proj", "up_proj", "down_proj", "act_fn"):
            self.add_module(name, getattr(stock, name))

    def forward(self, x: Tensor) -> Tensor:
        own: Any = self._modules
        gate, up, down, act_fn = own["gate_proj"], own["up_proj"], own["down_proj"], own["act_fn"]
        gating = None if is_dequantized_for(gate, x) else gating_of(act_fn)
        if gating is None or not (_is_bare(gate) and _is_bare(up) and _is_bare(down)) or global_obstacle():
            return down(act_fn(gate(x)) * up(x))
        if is_capturing():
            return on_own_kernels(self, x, down.out_features)
        w_gate, w_up, w_down = gate._modules["weight"], up._modules["weight"], down._modules["weight"]
        activation = {"silu": _swiglu, "gelu_tanh": _geglu}[gating]
        return mlp(x, (w_gate.value, w_up.value), activation, w_down.value, precision=w_down.precision)


def _is_bare(module: nn.Module) -> bool:
    is_plain = type(module) is QuantizedLinear and module._parameters["bias"] is None
    return is_plain and not has_hooks(module) and not has_own_forward(module)


@torch.compiler.allow_in_graph
@in_graph
def experts_outside(module: str, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    if is_describing(x):
        return described(x.shape, x, weights)
    experts = resolved(module)
    result: Tensor = type(experts).forward(experts, x, ids, weights)
    return result


class QuantizedExperts(nn.Module):
    def __init__(self, stock: Any) -> None:
        """Its weights are set afterwards."""
        super().__init__()
        self.num_experts = stock.num_experts
        self.gate_up_proj: QuantizedWeight
        self.down_proj: QuantizedWeight
        self.act_fn = stock.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if is_capturing():
            return experts_outside(referring(self), hidden_states, top_k_index, top_k_weights)
        w13, w2, act_fn = self.gate_up_proj, self.down_proj, self.act_fn
        is_swiglu = gating_of(act_fn) == "silu"
        y = moe(
            hidden_states,
            top_k_index,
            top_k_weights,
            w13.value,
            w2.value,
            activation=None if is_swiglu else lambda gate, up: act_fn(gate) * up,
            precision=w2.precision,
        )
        return y.to(hidden_states.dtype)
