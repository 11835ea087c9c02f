"""Chooses, as a forward pass goes, the layers that must recompute their MLP to keep a step within a budget.

Before each layer, it forecasts the peak from what is allocated now and from how much the earlier layers took.
So it follows the size of each batch, and sees the optimizer's state and any accumulated gradients. The first
layers are those that recompute, because the backward pass reaches them when the others' memory is free.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stretto._core.saving_hooks import saving_hooks
from stretto._graph.recomputing import deciding

_CHUNK_TOKENS, _CHUNK_BYTES = 4096, 5 << 28  # The limits of the fused loss's chunk of logits.
_EAGER_BYTES_PER_LOGIT = 14  # They exist in 16 bits, and three times in fp32.


def allocated_bytes(device: torch.device) -> int | None:
    """None for a device whose memory PyTorch does not count."""
    if device.type != "cuda":
        return None
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


@dataclasses.dataclass
class _Taken:
    """What the layers of one pass have taken so far, counting the MLPs that they dropped as if kept."""

    tokens: int
    layers: int = 0
    bytes: int = 0
    mlp_bytes: int = 0  # Those of the layer that has the most.


@dataclasses.dataclass
class Budget:
    """A model's layers share it."""

    bytes: int
    layers: int
    vocabulary: int  # Zero without a head.
    has_fused_loss: bool
    _taken: _Taken | None = None

    def _after_the_layers(self, x: Tensor, tokens: int, mlp_bytes: float) -> float:
        """The most that the loss needs, or else the last layer's backward pass."""
        stream, head = tokens * x.shape[-1], self.vocabulary * x.shape[-1]
        if self.has_fused_loss:
            chunk = min(min(tokens, _CHUNK_TOKENS) * self.vocabulary * 2, _CHUNK_BYTES)
            # The head's gradient is summed in fp32. Later there are its rounded form and a copy of the head.
            loss = 4 * head + max(chunk, 2 * head * x.itemsize)
        else:
            loss = tokens * self.vocabulary * _EAGER_BYTES_PER_LOGIT + head * x.itemsize
        return max(loss, 2 * head * x.itemsize + 2 * mlp_bytes) + stream * (4 + 4 * x.itemsize)

    def _forecast(self, x: Tensor, tokens: int, index: int, allocated: int) -> float:
        """The peak, if this layer and all later ones keep their MLPs."""
        if (taken := self._taken) is None or not taken.layers:
            return torch.inf
        scale = tokens / taken.tokens
        later = (self.layers - index) * taken.bytes / taken.layers * scale
        return allocated + later + self._after_the_layers(x, tokens, taken.mlp_bytes * scale)

    def run(self, index: int, x: Tensor, work: Callable[[], Any], warn: Callable[[str, str], None]) -> Any:
        """Calls `work`, which runs the layer of that index on `x`."""
        # A checkpoint's two runs must save the same tensors, and what hooks save takes no room here.
        is_second_run = torch._C._current_graph_task_id() != -1
        if not torch.is_grad_enabled() or is_second_run or saving_hooks() is not None or not x.numel():
            return work()
        if (before := allocated_bytes(x.device)) is None:
            with deciding(True):
                return work()
        tokens = x.numel() // x.shape[-1]
        forecast = self._forecast(x, tokens, index, before)
        with deciding(recomputes := forecast > self.bytes) as layer:
            result = work()
        if index == 0 or self._taken is None or self._taken.tokens != tokens:
            self._taken = _Taken(tokens)
        taken, after = self._taken, allocated_bytes(x.device) or 0
        taken.layers += 1
        taken.bytes += after - before + recomputes * layer.mlp_bytes
        taken.mlp_bytes = max(taken.mlp_bytes, layer.mlp_bytes)
        if index == self.layers - 1 and self._forecast(x, tokens, self.layers, after) > self.bytes:
            warn(
                f"Recomputing MLPs will not keep a step within its `memory_budget` of {self.bytes} bytes",
                "Raise it, use a smaller batch, or turn on gradient checkpointing.",
            )
        return result
