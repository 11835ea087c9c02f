"""The configurations that a quantized model's file holds beside its tensors."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig

# With another value of one of these, the weights still mean what they did.
_FREE_NAMES = frozenset(
    (
        "architectures",
        "auto_map",
        "dtype",
        "id2label",
        "initializer_range",
        "label2id",
        "max_position_embeddings",
    )
) | {"return_dict", "router_aux_loss_coef", "transformers_version", "use_cache", "problem_type"}
_FREE_STARTS, _FREE_ENDS = ("_", "output_", "rope_"), ("_token_id", "dropout")


def _as_stored(config: Any) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    return stored


def configs_of(model: nn.Module) -> dict[str, Any]:
    configs = {}
    if isinstance(config := getattr(model, "config", None), PreTrainedConfig):
        configs["config"] = _as_stored(config)
    if isinstance(generation := getattr(model, "generation_config", None), GenerationConfig):
        configs["generation_config"] = json.loads(generation.to_json_string())
        configs["generation_config"].pop("compile_config", None)  # It is for one process only.
    return configs


def _differences(own: Mapping[str, Any], stored: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """An entry that only one side has comes from another release of transformers."""
    for name in sorted(own.keys() & stored.keys()):
        if name in _FREE_NAMES or name.startswith(_FREE_STARTS) or name.endswith(_FREE_ENDS):
            continue
        if isinstance(own[name], dict) and isinstance(stored[name], dict):
            yield from _differences(own[name], stored[name], f"{prefix}{name}.")
        elif own[name] != stored[name]:
            yield f"{prefix}{name} is {own[name]!r} and not {stored[name]!r}"


def check_config(model: nn.Module, configs: Mapping[str, Any]) -> None:
    found = list(_differences(configs_of(model).get("config", {}), configs.get("config", {})))
    if found:
        raise ValueError(
            f"`model` is not like the one in the file: its {', and its '.join(found)}. "
            "Build it from the same configuration."
        )


def _rope_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(config.items()):
        if name.startswith("rope_") or name == "max_position_embeddings":
            yield name, value
        elif isinstance(value, dict):
            yield from _rope_settings(value)


def has_same_rope(model: nn.Module, configs: Mapping[str, Any]) -> bool | None:
    """None if the file holds no configuration."""
    if "config" not in configs:
        return None
    return list(_rope_settings(configs_of(model).get("config", {}))) == list(
        _rope_settings(configs["config"])
    )


def generation_config_for(model: Any, configs: Mapping[str, Any]) -> GenerationConfig | None:
    """The file's, but for the settings that the model was given and that no configuration accounts for."""
    own = getattr(model, "generation_config", None)
    if own is None or "generation_config" not in configs:
        return None
    # The constructor would refuse settings that `generate` can still be given the rest of.
    saved = dict(configs["generation_config"])
    merged = GenerationConfig(watermarking_config=saved.pop("watermarking_config", None))
    vars(merged).update(saved)
    unchosen = [
        vars(GenerationConfig()),
        vars(GenerationConfig.from_model_config(model.config)),
        configs.get("config", {}),
    ]
    for name, value in vars(own).items():
        if not name.startswith("_") and all(name not in each or each[name] != value for each in unchosen):
            setattr(merged, name, value)
    return merged
