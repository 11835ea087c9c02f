"""A small model of each family whose recurrences Stretto replaces. Heads and states have `size` channels."""

import torch
import transformers

from tests.support.models import small_model

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "pad_token_id": 0, "eos_token_id": 2}
_TYPES = ["linear_attention", "full_attention"]
_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 2, "num_experts_per_tok": 2}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 16}


def _delta(size):
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return {
        **_SIZES,
        **heads,
        "layer_types": _TYPES,
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
    }


def _with_long_memory(model):
    """Most families begin with decays that would hide a wrong state after a token or two."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-3, 0)
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-2, 0)
        elif name.endswith("conv1d.weight"):
            parameter.data.normal_(0, 0.5)
    return model


def _model(name, place, sizes):
    return _with_long_memory(small_model(name, *place, **sizes))


def qwen3_5(*place, size=8, **changes):
    return _model("Qwen3_5", place, _delta(size) | changes)


def qwen3_5_moe(*place, size=8):
    return _model("Qwen3_5Moe", place, _delta(size) | _SHARED_EXPERT)


def qwen3_next(*place, size=8):
    return _model("Qwen3Next", place, _delta(size) | _SHARED_EXPERT)


def olmo_hybrid(*place, size=8, **changes):
    return _model("OlmoHybrid", place, _delta(size) | {"linear_value_head_dim": 2 * size} | changes)


def _wide(size):
    """Mamba-2's eight heads are together twice as wide as the model."""
    return {**_SIZES, "hidden_size": 4 * size, "head_dim": size}


def _mamba(size):
    heads = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_head": size, "mamba_d_state": size}
    return {**_wide(size), **heads, "mamba_chunk_size": 16}


def mamba2(*place, size=8):
    heads = {"num_heads": 8, "n_groups": 2, "state_size": size, "chunk_size": 16, "num_hidden_layers": 1}
    return _model("Mamba2", place, _wide(size) | heads | {"time_step_limit": (0.15, 0.6)})


def nemotron_h(*place, size=8):
    heads = {"mamba_num_heads": 8, "n_groups": 2, "mamba_head_dim": size, "ssm_state_size": size}
    layers = {"layers_block_type": [*_TYPES, "mlp"], "num_hidden_layers": 3, "chunk_size": 16}
    return _model("NemotronH", place, _wide(size) | heads | layers)


def granite(*place, size=8):
    layers = {"layer_types": _TYPES, "num_local_experts": 2, "shared_intermediate_size": 16}
    return _model("GraniteMoeHybrid", place, _mamba(size) | layers)


def bamba(*place, size=8):
    return _model("Bamba", place, _mamba(size) | {"attn_layer_indices": [1]})


def zamba2(*place, size=8):
    heads = {"n_mamba_heads": 8, "mamba_ngroups": 2, "mamba_d_state": size, "chunk_size": 16}
    layers = {"layers_block_type": ["linear_attention", "hybrid"], "num_key_value_heads": 4}
    sizes = {name: each for name, each in _wide(size).items() if name != "head_dim"}
    return _model("Zamba2", place, sizes | heads | layers)


def falcon_h1(*place, size=8):
    multipliers = {"ssm_multipliers": [0.5, 2.0, 1.5, 3.0, 0.7], "ssm_in_multiplier": 2.0}
    return _model("FalconH1", place, _mamba(size) | multipliers | {"mamba_d_ssm": 8 * size})


def _kda(size):
    ranks = {"kv_lora_rank": 16, "v_head_dim": 8, "qk_nope_head_dim": 8, "num_key_value_heads": 4}
    sizes = {name: each for name, each in _SIZES.items() if name != "head_dim"}
    heads = {"linear_head_dim": size, "linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2}
    return {**sizes, **ranks, **heads, "bos_token_id": 1}


def kimi_linear(*place, size=8):
    return _model("KimiLinear", place, _kda(size) | {"layer_types": _TYPES, "qk_rope_head_dim": 8})


def glm5_next(device="cpu", dtype=torch.float32, size=8):
    """It has no class for text alone."""
    text = {"vocab_size": 1001, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.05}
    text |= _kda(size) | {"layer_types": _TYPES, "q_lora_rank": 16}
    text |= {"index_head_dim": 8, "index_n_heads": 2, "index_kpool": 2, "index_topk": 128}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32, "intermediate_size": 16}
    config = transformers.Glm5NextConfig(
        text_config=text, vision_config=vision | {"projection_intermediate_size": 16}
    )
    return _with_long_memory(transformers.Glm5NextForConditionalGeneration(config)).to(device, dtype)


DELTA_NETS = [qwen3_5, qwen3_5_moe, qwen3_next, olmo_hybrid]
MAMBAS = [mamba2, nemotron_h, granite, bamba, zamba2, falcon_h1]
KDAS = [kimi_linear, glm5_next]
