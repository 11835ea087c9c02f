"""The hooks through which checkpointing and offloading see each tensor that autograd saves."""

import contextlib
from typing import Any

import torch


def saving_hooks() -> Any:
    """The pair that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def without_saving_hooks() -> contextlib.AbstractContextManager[Any]:
    if saving_hooks() is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
