"""Loads a model that embeds or reranks, and its tokenizer. Code that comes with a model is never run."""

import dataclasses
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from stretto._patching.install import patches_in
from stretto._serving.encoding.files import Files, inside
from stretto._serving.encoding.recipe import SCORE_ACTIVATIONS, Recipe
from stretto._serving.loading import ensure_patched


def _class_for(config: Any, recipe: Recipe) -> Any:
    mapping: Any = transformers.MODEL_MAPPING
    if recipe.pooling is None:
        mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    elif config.is_encoder_decoder or (config.architectures or [""])[0].endswith("EncoderModel"):
        mapping = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
    if type(config) not in mapping:
        raise ValueError(
            f"{config.name_or_path} has model_type {config.model_type!r}, for which transformers has no "
            f"model that can {recipe.kind}. Name another."
        )
    found = mapping[type(config)]
    return found[0] if isinstance(found, tuple) else found


def load_model(name: Any, recipe: Recipe) -> Any:
    """It goes to the current GPU if there is one, where fp32 weights become bf16."""
    if Files(name).path(inside(recipe.folder, "adapter_config.json")) is not None:
        raise ValueError(f"{name} holds a PEFT adapter. Merge it into its base model, and save that.")
    config = AutoConfig.from_pretrained(name, subfolder=recipe.folder, trust_remote_code=False)
    if any(each != "AutoConfig" for each in getattr(config, "auto_map", None) or ()):
        raise ValueError(
            f"{name} comes with code of its own, which is never run, and transformers' {config.model_type} "
            "may compute something else. If it does not, remove `auto_map` from its config.json."
        )
    kind = _class_for(config, recipe)
    # The config's own choice of attention could name a repository, whose code would then run.
    model, report = kind.from_pretrained(
        name,
        config=config,
        subfolder=recipe.folder,
        attn_implementation="sdpa" if kind._supports_sdpa else "eager",
        weights_only=True,
        output_loading_info=True,
    )
    # Only a classifier uses the pooler.
    if missing := sorted(each for each in report["missing_keys"] if not each.startswith("pooler.")):
        raise ValueError(
            f"{name} lacks {len(missing)} weights of {kind.__name__}, such as {missing[0]}. Name a model "
            f"that was trained to {recipe.kind}."
        )
    if torch.cuda.is_available():
        for parameter in model.parameters() if model.dtype == torch.float32 else ():
            parameter.data = parameter.data.bfloat16()
        model = model.cuda()
    return model.requires_grad_(False)


def load_tokenizer(name: Any, recipe: Recipe) -> Any:
    """Returns None if the model was saved without one."""
    files, names = Files(name), ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
    if not any(files.path(inside(recipe.folder, each)) for each in names):
        return None
    tokenizer = AutoTokenizer.from_pretrained(name, subfolder=recipe.folder, trust_remote_code=False)
    # Without its vocabulary, transformers makes a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError(f"The tokenizer of {name} has no vocabulary. Add its tokenizer.json.")
    return tokenizer


def check_model(model: Any, recipe: Recipe) -> None:
    name, config = type(model).__name__, model.config
    if model.main_input_name != "input_ids" or config.is_encoder_decoder:
        raise TypeError(
            f"`model_or_name` is a {name}, but must be one stack of layers that takes token ids, such as "
            "BertModel or T5EncoderModel."
        )
    devices = {str(each.device) for each in model.parameters()}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        raise ValueError(
            f"The weights of `model_or_name` are on {', '.join(sorted(devices))}, but must be on one GPU or "
            "on the CPU. Move them there."
        )
    if recipe.pooling is not None:
        return
    if config.num_labels != 1:
        raise ValueError(
            f"`model_or_name` is a {name} with {config.num_labels} labels, but a reranker has one. Use the "
            "model's own forward pass to classify."
        )
    newer = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    activation = newer or getattr(config, "sbert_ce_default_activation_function", None)
    if activation not in (None, *SCORE_ACTIVATIONS):
        raise ValueError(
            f"The config of `model_or_name` applies {activation} to its scores, but Engine implements only "
            "the sigmoid. Run this model with sentence-transformers."
        )


def patch_for_inference(model: Any) -> None:
    """A model that its owner has patched stays as it is."""
    if ensure_patched(model):
        for _, each in patches_in(model):
            each.change_options(dataclasses.replace(each.options, is_for_inference=True))
