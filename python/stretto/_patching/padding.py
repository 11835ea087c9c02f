"""Runs a layer's graph on the tokens of a padded batch alone, once a step has shown that this is safe.

A loss may use the results at padding, and nothing tells of that before its backward pass. So a layer's first
padded step runs whole. If no gradient reaches the padding of its result, later steps skip the padding, and a
kernel checks in each that there is still none.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core.arguments import as_result
from stretto._graph.token_axes import Axes
from stretto._ops.layer.padding import Rows, repad, rows_from, unpad
from stretto._patching.fused_graph import FusedGraph
from stretto._patching.outside import current
from stretto._patching.state import Patch

# With less padding, moving the tokens costs more than it saves.
_MIN_SHARE = 1 / 16
# Of the positions times the square of the width. Below this a GPU waits for the host, and skipping adds about
# 40% to the host's work.
_MIN_WORK_ON_GPU = 1 << 34


def _tokens_first(tensor: Tensor, axes: Axes) -> Tensor:
    return tensor if axes == (-tensor.dim(), 1 - tensor.dim()) else tensor.movedim(axes, (0, 1))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[0] * tensor.shape[1], -1)


def _from_rows(rows: Tensor, shape: Sequence[int], axes: Axes) -> Tensor:
    tensor = as_result(rows, shape)
    return tensor if axes == (-len(shape), 1 - len(shape)) else tensor.movedim((0, 1), axes)


class Tokens:
    """The positions of one padded batch that layers compute. An unpadded graph calls its methods.

    It is no dataclass, because FSDP copies those among a layer's arguments.

    Args:
        is_token: [batch, length], on the host.
        make_mask: gives attention's mask for the tokens as one row.
    """

    def __init__(self, is_token: Tensor, device: torch.device, make_mask: Callable[[], Any]) -> None:
        self.is_token, self.device, self._make_mask = is_token, device, make_mask
        # Whether each patch skips the padding. A checkpoint's second run must do as its first did.
        self.choices: dict[int, bool] = {}
        # All layers select from the same tables. Each entry keeps its table alive, so its key stays unique.
        self._selections: dict[Any, tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def rows(self) -> Rows:
        return rows_from(self.is_token.flatten(), self.device)

    @functools.cached_property
    def mask(self) -> Any:
        return self._make_mask()

    @functools.cached_property
    def is_worth_it(self) -> bool:
        skipped, slots = int((~self.is_token).sum()), self.is_token.numel()
        return slots * _MIN_SHARE <= skipped < slots

    def padded_size(self, tensor: Tensor, axes: Axes) -> torch.Size:
        sizes = list(tensor.shape)
        for axis, size in zip(
            axes, self.is_token.shape if axes[1:] else [self.is_token.numel()], strict=True
        ):
            sizes[axis] = size
        return torch.Size(sizes)

    def unpad(self, tensor: Tensor, axes: Axes) -> Tensor:
        tensor = _tokens_first(tensor, axes)
        return _from_rows(unpad(_as_rows(tensor), self.rows), (1, -1, *tensor.shape[2:]), axes)

    def repad(
        self, tensor: Tensor, axes: Axes, fill: Tensor | None = None, is_result: bool = False
    ) -> Tensor:
        tensor = _tokens_first(tensor, axes)
        rows = repad(
            _as_rows(tensor), self.rows, None if fill is None else _as_rows(fill.detach()), is_result
        )
        return _from_rows(rows, (*self.is_token.shape, *tensor.shape[2:]), axes)

    def result(self, tensor: Tensor, axes: Axes, fill: Tensor | None) -> Tensor:
        return self.repad(tensor, axes, fill, is_result=True)

    def select(self, tensor: Tensor, axes: Axes) -> Tensor:
        """Like `unpad`, for a tensor of any dtype that broadcasts to the batch."""
        if tensor.requires_grad or tensor.is_inference():
            return self._select(tensor, axes)
        key = id(tensor), tensor._version, axes
        if key not in self._selections:
            self._selections[key] = tensor, self._select(tensor, axes)
        return self._selections[key][1]

    def _select(self, tensor: Tensor, axes: Axes) -> Tensor:
        rows = self.rows.tokens.flatten()
        if len(axes) == 1:
            return tensor.index_select(axes[0], rows)
        tensor = _tokens_first(tensor[(None,) * (-min(axes) - tensor.dim())], axes)
        batch, length = self.is_token.shape
        chosen = tensor.expand(batch, length, *tensor.shape[2:])[rows // length, rows % length]
        return chosen.unsqueeze(0).movedim((0, 1), axes)


def tokens_in(objects: Sequence[Any]) -> Tokens | None:
    """They come with attention's mask."""
    for each in objects:
        if type(found := getattr(each, "__dict__", {}).get("tokens")) is Tokens:
            return found
    return None


def _note_gradient(patch: Patch, tokens: Tokens, axes: Axes, gradient: Tensor | None) -> None:
    """This waits for the device. A gradient that is zero everywhere shows nothing."""
    if gradient is not None and not patch.padding_is_used:
        has_any = _as_rows(_tokens_first(gradient, axes).abs() > 0).any(1).cpu()
        if has_any.any():
            patch.padding_is_used = bool((has_any & ~tokens.is_token.flatten()).any())


def _is_trained(inputs: Sequence[Any]) -> bool:
    """Without a backward pass, nothing would notice a use of the padding."""
    return current.module.training and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)


def run_on(tokens: Tokens, patch: Patch, graph: FusedGraph, *inputs: Any) -> Any:
    if not (patch.options.skips_padding and tokens.is_worth_it):
        return graph(*inputs)
    if (unpadded := graph.unpadded) is None:
        patch.failures.may_mix_tokens = True
    may_skip = not patch.failures.may_mix_tokens and _is_trained(inputs)
    skips = tokens.choices.setdefault(id(patch), may_skip and patch.padding_is_used is False)
    if unpadded is None or not (skips or (may_skip and patch.padding_is_used is None)):
        return graph(*inputs)
    stream = inputs[unpadded.stream]
    fits = stream.shape[:2] == tokens.is_token.shape and stream.device == tokens.device
    is_small = stream.is_cuda and stream.numel() * stream.shape[-1] < _MIN_WORK_ON_GPU
    if is_small or not (fits and all(holds(tokens) for holds in unpadded.conditions)):
        return graph(*inputs)
    if skips:
        return graph.run_unpadded(tokens, *inputs)
    results = graph(*inputs)
    for result, axes in zip(results, unpadded.results, strict=True):
        if axes is not None and result.requires_grad:
            result.register_hook(functools.partial(_note_gradient, patch, tokens, axes))
    return results
