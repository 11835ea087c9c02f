"""The model families that can be patched, each described by how it differs from Llama."""

import importlib
from typing import Any


class Family:
    """The classes that transformers has for one architecture.

    Args:
        name: what their names start with.
        folder: their package in `transformers.models`.
        head_norms: whether attention has a `q_norm` and a `k_norm` over each head, before RoPE.
        attention_options: attributes that attention passes on to the attention function, by their names.
    """

    def __init__(
        self, name: str, folder: str, *, head_norms: bool = False, attention_options: tuple[str, ...] = ()
    ) -> None:
        self.name, self.head_norms, self.attention_options = name, head_norms, attention_options
        self.source: Any = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        self.causal_lm, self.backbone, self.layer, self.attention, self.mlp, self.norm = (
            getattr(self.source, name + part)
            for part in ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm")
        )


FAMILIES = (
    Family("Llama", "llama"),
    Family("Qwen3", "qwen3", head_norms=True, attention_options=("sliding_window",)),
)
FAMILY_NAMES = " or ".join(family.name for family in FAMILIES)
