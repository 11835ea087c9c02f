"""`stretto fit`: whether an engine's share of a model and its cache fit each card."""

import dataclasses
from typing import Any

import torch

from stretto._cli.errors import CommandError
from stretto._cli.loading import find, outline
from stretto._serving.cache import SHARE_OF_FREE_GPU_MEMORY
from stretto._serving.ranks.share import bytes_on_a_rank, division_of, key_heads_on_a_rank

_GIB = 2**30
_BYTES = 2  # Those of bf16.


@dataclasses.dataclass(frozen=True)
class _Need:
    weight_bytes: int
    token_bytes: int


def _channels_of_a_token(model: Any, ranks: int) -> int:
    """The keys and values of all layers, on one rank."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    if others := {*kinds} - {"full_attention", "sliding_attention"}:
        raise CommandError(
            f"The model has layers of the type {min(others)!r}, whose cache this command does not know."
        )
    if not hasattr(config, "num_attention_heads"):
        raise CommandError("The model has no attention heads, so this command does not know its cache.")
    if hasattr(config, "qk_nope_head_dim"):
        channels: int = config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    else:
        channels = 2 * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
    return len(kinds) * key_heads_on_a_rank(model, ranks) * channels


def _need_of(model: Any, ranks: int) -> _Need:
    try:
        if ranks > 1:
            division_of(model, ranks)
    except ValueError as error:
        raise CommandError(str(error)) from error
    return _Need(bytes_on_a_rank(model, ranks), _BYTES * _channels_of_a_token(model, ranks))


def fit(model: str, gpus: int, gib: int, tokens: int) -> int:
    """Returns 0 if it fits, and otherwise 1."""
    built = outline(find(model, None), torch.bfloat16)
    need = _need_of(built, gpus)
    room = max(int(SHARE_OF_FREE_GPU_MEMORY * (gib * _GIB - need.weight_bytes)), 0) // need.token_bytes
    print(
        f"{type(built).__name__}: {built.num_parameters() / 1e9:,.1f} billion parameters in bf16, on {gpus} "
        f"x {gib} GiB"
    )
    print(
        f"Each card holds {need.weight_bytes / _GIB:,.1f} GiB of weights, and {need.token_bytes / 1024:,g} "
        "KiB for each cached token"
    )
    print(f"The cache has room for {room:,} tokens of all requests together, and {tokens:,} are wanted")
    print("It fits" if room >= tokens else "It does not fit")
    return 0 if room >= tokens else 1
