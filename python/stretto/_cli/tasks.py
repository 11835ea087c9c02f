"""What a model is trained for, and the loss that `stretto compare` gives it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stretto._cli.batches import Batch


@dataclasses.dataclass(frozen=True)
class Task:
    noun: str
    # The names of transformers' auto classes that may build such a model, in order of preference.
    builders: tuple[str, ...]
    loss_description: str
    loss: Callable[[Any, Batch], Tensor]


def _own_loss(model: Any, batch: Batch) -> Tensor:
    loss: Tensor = model(**batch.inputs, labels=batch.labels, use_cache=False, return_dict=True).loss
    return loss


def _squared_error(results: Tensor) -> Tensor:
    """The targets are fixed and far away, so that the gradient is no small difference of rounded values."""
    targets = 4 * torch.arange(results.numel(), device=results.device).cos().view_as(results)
    return (results.float() - targets).square().mean()


def _loss_of_scores(model: Any, batch: Batch) -> Tensor:
    return _squared_error(model(**batch.inputs, use_cache=False, return_dict=True).logits)


def _loss_of_embeddings(model: Any, batch: Batch) -> Tensor:
    states = model(**batch.inputs, use_cache=False, return_dict=True).last_hidden_state.float()
    if (mask := batch.inputs.get("attention_mask")) is None:
        return _squared_error(states.mean(1))
    return _squared_error(states.where(mask[..., None] != 0, 0).sum(1) / mask.sum(1, keepdim=True))


TASKS = {
    "language": Task(
        "a causal language model",
        (
            "AutoModelForCausalLM",
            "AutoModelForImageTextToText",
            "AutoModelForMultimodalLM",
            "AutoModelForSeq2SeqLM",
        ),
        "the model's own loss",
        _own_loss,
    ),
    "reward": Task(
        "a sequence classifier",
        ("AutoModelForSequenceClassification",),
        "the squared error of each row's scores",
        _loss_of_scores,
    ),
    "embedding": Task(
        "an embedding model",
        ("AutoModel",),
        "the squared error of each row's mean hidden state",
        _loss_of_embeddings,
    ),
}
