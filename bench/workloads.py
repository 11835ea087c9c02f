"""The shapes that are measured."""

from typing import Any

BATCH = 8
SEQUENCE = 2048
TOKENS = BATCH * SEQUENCE

LLAMAS: dict[str, dict[str, Any]] = {
    "llama-1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": True,
    },
    "llama-8b-8-layers": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "tie_word_embeddings": False,
    },
}

# Width and MLP width.
MLPS = {"llama-1b": (2048, 8192), "qwen3-0.6b": (1024, 3072), "llama-8b": (4096, 14336)}
