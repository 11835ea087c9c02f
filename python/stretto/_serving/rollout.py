"""What a rollout takes from one of TRL's trainers."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from stretto._core.arguments import autocast_on
from stretto._serving.requests import Options, encoded

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_RENAMED = {"max_new_tokens": "max_tokens", "eos_token_id": "stop_token_ids"}


def prompt_ids(prompts: Sequence[Any], trainer: Any) -> list[list[int]]:
    """Tokenizes as the trainer does when it generates by itself."""
    if getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None):
        raise ValueError(
            "The trainer has tools, whose later turns would bypass `rollout`. Leave out one of the two."
        )
    for prompt in prompts:
        for message in () if isinstance(prompt, str) else prompt:
            parts = message["content"] if isinstance(message.get("content"), list) else ()
            if kinds := sorted({part["type"] for part in parts} - {"text"}):
                raise ValueError(f"A prompt has a part of type {kinds[0]!r}, but `rollout` takes only text.")
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    options = {
        "chat_template": getattr(trainer, "chat_template", None),
        **getattr(trainer, "chat_template_kwargs", {}),
    }
    return [encoded(each, tokenizer, **options) for each in prompts]


def _seed(trainer: Any, call: int) -> int:
    """It differs between ranks, between steps, and between the calls of one step."""
    parts = trainer.args.seed, trainer.accelerator.process_index, trainer.state.global_step, call
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8])


def options_of(trainer: Any, call: int) -> Options:
    found = {name: getattr(trainer.args, name) for name in _SAMPLING}
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    ends = getattr(trainer, "eos_token_ids", tokenizer.eos_token_id)
    found |= {"max_tokens": trainer.args.max_completion_length, "stop_token_ids": ends}
    for name, value in (trainer.args.generation_kwargs or {}).items():
        if name not in (*_SAMPLING, *_RENAMED):
            raise ValueError(
                f"`generation_kwargs` has {name!r}, but `rollout` follows only "
                f"{', '.join([*_SAMPLING, *_RENAMED])}."
            )
        found[_RENAMED.get(name, name)] = value
    if found["max_tokens"] is None:
        raise ValueError("`max_completion_length` is None, but `rollout` needs a limit. Set one.")
    if isinstance(found["stop_token_ids"], int):
        found["stop_token_ids"] = [found["stop_token_ids"]]
    return Options.of({**found, "seed": _seed(trainer, call), "ignore_eos": True})


def autocast_of(trainer: Any, device: torch.device) -> torch.dtype | None:
    """The dtype of the autocast that the trainer's forward passes run under."""
    with trainer.accelerator.autocast():
        return autocast_on(device)
