"""The training step that `stretto compare` runs."""

import copy
import dataclasses
import gc
from typing import Any

import torch
from torch import Tensor

from stretto._cli.batches import Batch
from stretto._cli.tasks import Task


@dataclasses.dataclass(frozen=True)
class Precision:
    description: str
    weights: torch.dtype
    autocasts: bool = False
    # The loss is multiplied by this, as a GradScaler does. Otherwise the gradients of a mean over many tokens
    # underflow in fp16.
    loss_scale: float = 1.0

    def around(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.autocasts)


PRECISIONS = {
    "bf16": Precision("bf16", torch.bfloat16),
    "fp16": Precision("fp16 with the loss scaled by 1024", torch.float16, loss_scale=1024.0),
    "fp32": Precision("fp32", torch.float32),
    "autocast": Precision("fp32 weights under bf16 autocast", torch.float32, autocasts=True),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    loss: Tensor
    gradients: dict[str, Tensor]  # Still multiplied by the loss scale.


def step(model: Any, task: Task, batch: Batch, precision: Precision) -> Outcome:
    """Runs a forward and a backward pass. It leaves no gradient on the model, even if it fails."""
    try:
        with precision.around(batch.labels.device):
            loss = task.loss(model, batch)
        (loss * precision.loss_scale).backward()
        gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
        return Outcome(loss.detach(), gradients)
    finally:
        model.zero_grad()


def sharing_parameters(model: Any) -> Any:
    """A copy of a model that can be patched or compiled on its own, but holds no weights of its own."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def release_memory() -> None:
    """Frees unused GPU memory.

    Call it outside any `except` block, because the traceback keeps the failed step's tensors alive.
    """
    gc.collect()
    torch.cuda.empty_cache()
