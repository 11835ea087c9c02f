"""Llama's decoder layer, on the two fused halves."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

from stretto._arguments import needs_gradient
from stretto._layer import AttentionInputs, after_attention, before_attention
from stretto.hf._obstacles import class_obstacle, global_obstacle, is_replaced, module_obstacle
from stretto.hf._signatures import COMMON, by_name, parameters_of, unknown_parameter
from stretto.hf._state import patch_of

LAYER = llama.LlamaDecoderLayer
BACKBONE = llama.LlamaModel
NORM = llama.LlamaRMSNorm
CAUSAL_LM = llama.LlamaForCausalLM
_SILU: Any = ACT2CLS["silu"]
_PARAMETERS = parameters_of(LAYER.forward)
_TOO_NEW = unknown_parameter(_PARAMETERS, (*COMMON, "hidden_states", "position_embeddings"))


def layer_obstacle(layer: Any) -> str | None:
    attention, mlp = layer.self_attn, layer.mlp
    return (
        _TOO_NEW
        or global_obstacle()
        or class_obstacle(layer)
        or (
            "apply_rotary_pos_emb is not the stock one"
            if is_replaced(llama, "apply_rotary_pos_emb")
            else None
        )
        or module_obstacle("self_attn", attention, llama.LlamaAttention)
        or module_obstacle("mlp", mlp, llama.LlamaMLP)
        or module_obstacle("input_layernorm", layer.input_layernorm, llama.LlamaRMSNorm)
        or module_obstacle("post_attention_layernorm", layer.post_attention_layernorm, llama.LlamaRMSNorm)
        or module_obstacle("self_attn.q_proj", attention.q_proj, nn.Linear)
        or module_obstacle("self_attn.k_proj", attention.k_proj, nn.Linear)
        or module_obstacle("self_attn.v_proj", attention.v_proj, nn.Linear)
        or module_obstacle("self_attn.o_proj", attention.o_proj, nn.Linear)
        or module_obstacle("mlp.gate_proj", mlp.gate_proj, nn.Linear)
        or module_obstacle("mlp.up_proj", mlp.up_proj, nn.Linear)
        or module_obstacle("mlp.down_proj", mlp.down_proj, nn.Linear)
        or module_obstacle("mlp.act_fn", mlp.act_fn, _SILU, nn.SiLU)
    )


def _call_obstacle(layer: Any, options: dict[str, Any]) -> str | None:
    if options.get("output_attentions", layer.self_attn.config.output_attentions):
        return "attention weights were asked for"
    if options.get("position_embeddings") is None or needs_gradient(*options["position_embeddings"]):
        return "cos and sin are missing or need gradients"
    return None


def _first_half(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, get: Any = getattr) -> AttentionInputs:
    norm, attention = layer.input_layernorm, layer.self_attn
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    w_q, w_k, w_v = (get(each, "weight") for each in projections)
    biases = [get(each, "bias") for each in projections]
    return before_attention(
        x, get(norm, "weight"), w_q, w_k, w_v, cos, sin, eps=norm.variance_epsilon, biases=biases
    )


def _second_half(layer: Any, attended: Tensor, residual: Tensor, get: Any = getattr) -> Tensor:
    norm, mlp = layer.post_attention_layernorm, layer.mlp
    projections = (layer.self_attn.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    w_out, w_gate, w_up, w_down = (get(each, "weight") for each in projections)
    biases = [get(each, "bias") for each in projections]
    gain, eps = get(norm, "weight"), norm.variance_epsilon
    return after_attention(
        attended.flatten(2), residual, w_out, gain, w_gate, w_up, w_down, eps=eps, biases=biases
    )


def rehearse(layer: Any, tokens: int, get: Any) -> Tensor:
    """Both halves without attention, on meta tensors. `get(module, name)` gives a parameter's stand-in."""
    gain = get(layer.input_layernorm, "weight")
    x = torch.empty(1, tokens, gain.shape[0], dtype=gain.dtype, device="meta", requires_grad=True)
    table = torch.empty(1, tokens, layer.self_attn.head_dim, dtype=gain.dtype, device="meta")
    q, _, _, residual = _first_half(layer, x, table, table, get)
    return _second_half(layer, q.contiguous(), residual, get)


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of LlamaDecoderLayer.forward on one instance."""
    options = by_name(_PARAMETERS, args, kwargs)
    patch = patch_of(self)
    if patch is None or patch.falls_back(layer_obstacle(self) or _call_obstacle(self, options)):
        return type(self).forward(self, *args, **kwargs)

    attention = self.self_attn
    mask, cache, old_cache = (
        options.pop(name, None) for name in ("attention_mask", "cache", "past_key_values")
    )
    cache = old_cache if cache is None else cache
    q, k, v, residual = _first_half(self, options.pop("hidden_states"), *options.pop("position_embeddings"))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, kwargs=options)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, llama.eager_attention_forward
    )
    dropout = attention.attention_dropout if attention.training else 0.0
    attended, _ = attend(attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **options)
    return _second_half(self, attended, residual)
