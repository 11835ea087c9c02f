"""The models that are served, and the check of what they generate."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

import stretto
from bench.harness.workloads import MODELS, Model

_LLAMA_8B = dataclasses.replace(MODELS["llama-8b-8-layers"], layers=32)
SERVED = {
    "llama-1b": MODELS["llama-1b"],
    "llama-8b": _LLAMA_8B,
    "qwen3-8b": dataclasses.replace(_LLAMA_8B, family="qwen3", mlp_width=12288, layers=36, vocabulary=151936),
}


def random_prompts(shape: Model, count: int, length: int) -> list[list[int]]:
    prompts: list[list[int]] = torch.randint(shape.vocabulary, (count, length)).tolist()
    return prompts


def require_exact(model: Any, prompt: Sequence[int], completion: stretto.Completion) -> None:
    """Raises unless the log-probabilities are those of the patched model's pass over the whole sequence."""
    ids = torch.tensor([[*prompt, *completion.token_ids]], device=model.device)
    with torch.no_grad():
        hidden = model.get_decoder()(ids, use_cache=False).last_hidden_state[0, len(prompt) - 1 : -1]
        wanted = stretto.token_logprobs(hidden, model.lm_head.weight, ids[0, len(prompt) :]).logprob
    if completion.logprobs != wanted.tolist():
        gap = (torch.tensor(completion.logprobs) - wanted.cpu()).abs().max()
        raise AssertionError(
            f"the engine's log-probabilities differ from the training pass's by up to {gap:.3g}"
        )
