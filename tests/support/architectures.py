"""Builds any of transformers' language models at a tiny size, from its default configuration."""

import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
VOCABULARY = 131
_MAX_PARAMETERS = 30_000_000

# Each size, with the names that configurations have for it.
_SIZES = {
    1: """n_group topk_group num_query_groups n_groups mamba_n_groups first_k_dense_replace
        num_dense_layers""",
    2: """num_hidden_layers num_layers n_layer n_layers depth decoder_layers encoder_layers
        num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token top_k_experts
        moe_topk linear_num_key_heads""",
    4: """num_attention_heads num_heads n_head n_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads index_n_heads""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input
        mamba_chunk_size mamba_n_heads""",
    16: """head_dim v_head_dim qk_head_dim global_head_dim kv_lora_rank q_lora_rank o_lora_rank
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim mamba_d_head
        mamba_d_state state_size ssm_state_size""",
    64: "hidden_size n_embd d_model embed_dim out_hidden_size word_embed_proj_dim",
    96: """intermediate_size intermediate_size_mlp moe_intermediate_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size
        shared_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff""",
    128: "mamba_d_ssm",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# Stretto's attention draws other masks than `sdpa` does from the same seed.
_ATTENTION_DROPOUT = ("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob")


def _shrink(config):
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value)
        elif type(value) is int and name in _SIZE_OF:
            setattr(config, name, _SIZE_OF[name])
        elif type(value) is int and name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            setattr(config, name, min(value, 2))
        elif name in _ATTENTION_DROPOUT and value:
            setattr(config, name, 0.0)
        elif isinstance(value, list | tuple) and len(value) == layers and layers > 2:
            setattr(config, name, [value[0], next((each for each in value if each != value[0]), value[0])])
    if "vl_text" in config.model_type and isinstance(getattr(config, "rope_parameters", None), dict):
        config.rope_parameters["mrope_section"] = [2, 3, 3]
    if hasattr(config, "qk_rope_head_dim"):
        config.num_key_value_heads, config.head_dim = config.num_attention_heads, config.qk_rope_head_dim
    return config


def tiny_model(model_type):
    """Returns None if that architecture does not train at this size, or is still large."""
    name = CLASSES[model_type]
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            kind = getattr(transformers, name if isinstance(name, str) else name[0])
            config = _shrink(kind.config_class())
            with torch.device("meta"):
                if sum(each.numel() for each in kind(config).parameters()) > _MAX_PARAMETERS:
                    return None
            model = kind(config).float().train()
            return model if loss_and_gradients(model)["loss"].isfinite() else None
    except Exception:  # Every configuration has constraints of its own, and raises in its own way.
        return None


def loss_and_gradients(model, length=12):
    torch.manual_seed(1)  # Some models have dropout by default.
    ids = torch.randint(3, VOCABULARY, (2, length))
    loss = model(input_ids=ids, labels=ids.masked_fill(ids % 5 == 0, -100), use_cache=False).loss
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return {"loss": loss.detach(), **dict(zip(trained, gradients, strict=True))}
