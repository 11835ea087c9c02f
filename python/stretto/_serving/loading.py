"""Loads a model to serve, or finds it inside its wrappers. Code that comes with a model is never run."""

import os
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from stretto._patch import patch, register_attention
from stretto._patching.install import patches_in
from stretto._saving import from_pretrained
from stretto.hf._attention_choice import IMPLEMENTATION
from stretto.hf._checkpoints.files import Source
from stretto.hf._lm_head import head_of


def is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def _load_quantized(name: Any, scheme: str, division: Any) -> Any:
    if division is not None:
        raise ValueError(
            f"{name} is in the scheme {scheme!r}, which ranks cannot share. Serve it on one GPU."
        )
    has_gpu = torch.cuda.is_available()
    model = from_pretrained(name, device="cuda" if has_gpu else "cpu", attn_implementation=IMPLEMENTATION)
    return _for_gpu(model) if has_gpu else model.requires_grad_(False)


def _for_gpu(model: Any) -> Any:
    for parameter in model.parameters() if model.dtype == torch.float32 else ():
        parameter.data = parameter.data.bfloat16()
    return model.cuda().requires_grad_(False)


def load_model(name: Any, division: Any = None) -> Any:
    """It goes to the current GPU if there is one, where fp32 weights become bf16.

    With a `DistributedConfig`, this rank loads only its share, and transformers chooses the device.
    """
    register_attention()
    if (scheme := Source(os.fspath(name), {}).scheme()) is not None:
        return _load_quantized(name, scheme.name, division)
    # The config's own choice of attention could name a repository, whose code would then run.
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name,
        attn_implementation=IMPLEMENTATION,
        trust_remote_code=False,
        output_loading_info=True,
        **({} if division is None else {"distributed_config": division}),
    )
    model, missing = loaded[0], sorted(loaded[1]["missing_keys"])
    if missing:
        raise ValueError(
            f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}. Name a "
            "causal language model."
        )
    return _for_gpu(model) if torch.cuda.is_available() and division is None else model.requires_grad_(False)


def load_tokenizer(name: Any) -> Any:
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def language_model_in(wrapper: Any, argument: str) -> Any:
    """The transformers model inside PEFT, DDP or torch.compile, or `wrapper` itself."""
    inside = wrapper.modules() if isinstance(wrapper, nn.Module) else ()
    model = next((each for each in inside if isinstance(each, PreTrainedModel)), None)
    if model is None or head_of(model) is None or model.config.is_encoder_decoder:
        raise TypeError(
            f"`{argument}` is a {type(wrapper).__name__}, but must be a causal language model of "
            "transformers, such as LlamaForCausalLM, or the name of one."
        )
    devices = {str(each.device) for each in model.parameters()}
    if len(devices) > 1 or not devices.isdisjoint({"meta", "mps"}):
        raise ValueError(
            f"The weights of `{argument}` are on {', '.join(sorted(devices))}, but must be on one GPU or on "
            "the CPU. Move them there."
        )
    return model


def ensure_patched(model: Any) -> bool:
    """Returns whether it had to patch the model."""
    if was_stock := not patches_in(model):
        patch(model)
    return was_stock


def end_tokens_of(model: Any, tokenizer: Any, vocabulary: int) -> list[int]:
    found = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    tokens = [
        *(found if isinstance(found, list | tuple) else [found]),
        getattr(tokenizer, "eos_token_id", None),
    ]
    return sorted({each for each in tokens if each is not None and 0 <= each < vocabulary})
