"""A decoder layer, on the two fused halves."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stretto._arguments import needs_gradient
from stretto._layer import AttentionInputs, after_attention, before_attention
from stretto.hf._families import Family
from stretto.hf._obstacles import class_obstacle, global_obstacle, is_replaced, module_obstacle
from stretto.hf._rehearsal import compile_ahead, stand_in
from stretto.hf._signatures import COMMON, by_name, parameters_of, unknown_parameter
from stretto.hf._state import patch_of
from stretto.hf._target import Target

_SILU: Any = ACT2CLS["silu"]


def _layer_obstacle(family: Family, layer: Any) -> str | None:
    attention, mlp, input_norm = layer.self_attn, layer.mlp, layer.input_layernorm
    return (
        global_obstacle()
        or class_obstacle(layer)
        or (
            "apply_rotary_pos_emb is not the stock one"
            if is_replaced(family.source, "apply_rotary_pos_emb")
            else None
        )
        or module_obstacle("self_attn", attention, family.attention)
        or module_obstacle("mlp", mlp, family.mlp)
        or module_obstacle("input_layernorm", input_norm, family.norm)
        or module_obstacle("post_attention_layernorm", layer.post_attention_layernorm, family.norm)
        or module_obstacle("self_attn.q_proj", attention.q_proj, nn.Linear)
        or module_obstacle("self_attn.k_proj", attention.k_proj, nn.Linear)
        or module_obstacle("self_attn.v_proj", attention.v_proj, nn.Linear)
        or module_obstacle("self_attn.o_proj", attention.o_proj, nn.Linear)
        or module_obstacle("mlp.gate_proj", mlp.gate_proj, nn.Linear)
        or module_obstacle("mlp.up_proj", mlp.up_proj, nn.Linear)
        or module_obstacle("mlp.down_proj", mlp.down_proj, nn.Linear)
        or module_obstacle("mlp.act_fn", mlp.act_fn, _SILU, nn.SiLU)
        or (
            _head_norm_obstacle(family, attention, input_norm.variance_epsilon) if family.head_norms else None
        )
    )


def _head_norm_obstacle(family: Family, attention: Any, eps: float) -> str | None:
    for name, norm in (("self_attn.q_norm", attention.q_norm), ("self_attn.k_norm", attention.k_norm)):
        obstacle = module_obstacle(name, norm, family.norm)
        if obstacle is not None:
            return obstacle
        if norm.variance_epsilon != eps:
            return f"{name} has another eps than input_layernorm"
    return None


def _call_obstacle(layer: Any, options: dict[str, Any]) -> str | None:
    if options.get("output_attentions", layer.self_attn.config.output_attentions):
        return "attention weights were asked for"
    if options.get("position_embeddings") is None or needs_gradient(*options["position_embeddings"]):
        return "cos and sin are missing or need gradients"
    return None


def _first_half(
    family: Family, layer: Any, x: Tensor, cos: Tensor, sin: Tensor, get: Any = getattr
) -> AttentionInputs:
    norm, attention = layer.input_layernorm, layer.self_attn
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    w_q, w_k, w_v = (get(each, "weight") for each in projections)
    biases = [get(each, "bias") for each in projections]
    gain, eps = get(norm, "weight"), norm.variance_epsilon
    q_gain = k_gain = None
    if family.head_norms:
        q_gain, k_gain = get(attention.q_norm, "weight"), get(attention.k_norm, "weight")
    return before_attention(
        x, gain, w_q, w_k, w_v, cos, sin, eps=eps, biases=biases, q_gain=q_gain, k_gain=k_gain
    )


def _attend(
    family: Family, attention: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Tensor:
    mask, cache, old_cache = (
        options.pop(name, None) for name in ("attention_mask", "cache", "past_key_values")
    )
    cache = old_cache if cache is None else cache
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = cache.update(k, v, attention.layer_idx, kwargs=options)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(
        attention.config._attn_implementation, family.source.eager_attention_forward
    )
    dropout = attention.attention_dropout if attention.training else 0.0
    own = {name: getattr(attention, name) for name in family.attention_options}
    return attend(attention, q, k, v, mask, dropout=dropout, scaling=attention.scaling, **own, **options)[0]


def _second_half(layer: Any, attended: Tensor, residual: Tensor, get: Any = getattr) -> Tensor:
    norm, mlp = layer.post_attention_layernorm, layer.mlp
    projections = (layer.self_attn.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    w_out, w_gate, w_up, w_down = (get(each, "weight") for each in projections)
    biases = [get(each, "bias") for each in projections]
    gain, eps = get(norm, "weight"), norm.variance_epsilon
    return after_attention(
        attended.flatten(2), residual, w_out, gain, w_gate, w_up, w_down, eps=eps, biases=biases
    )


def _rehearse(layer: Any, x: Tensor, cos: Tensor, sin: Tensor, *, family: Family) -> Tensor:
    q, _, _, residual = _first_half(family, layer, x, cos, sin, stand_in)
    return _second_half(layer, q.contiguous(), residual, stand_in)


def target_for(family: Family) -> Target:
    parameters = parameters_of(family.layer.forward)
    too_new = unknown_parameter(parameters, (*COMMON, "hidden_states", "position_embeddings"))
    rehearse = functools.partial(_rehearse, family=family)

    def obstacle(layer: Any) -> str | None:
        return too_new or _layer_obstacle(family, layer)

    def rehearse_tokens(layer: Any, tokens: int) -> Tensor:
        gain = layer.input_layernorm.weight
        x = torch.empty(1, tokens, gain.shape[0], dtype=gain.dtype, device="meta", requires_grad=True)
        table = x.new_empty(1, tokens, layer.self_attn.head_dim)
        return rehearse(layer, x, table, table)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = by_name(parameters, args, kwargs)
        patch = patch_of(self)
        if patch is None or patch.falls_back(obstacle(self) or _call_obstacle(self, options)):
            return type(self).forward(self, *args, **kwargs)
        x, (cos, sin) = options.pop("hidden_states"), options.pop("position_embeddings")
        compile_ahead(patch, rehearse, self, x, cos, sin)
        q, k, v, residual = _first_half(family, self, x, cos, sin)
        return _second_half(self, _attend(family, self.self_attn, q, k, v, options), residual)

    return Target(
        family.layer, "norms, projections, RoPE, SwiGLU, residuals", forward, obstacle, rehearse_tokens
    )
