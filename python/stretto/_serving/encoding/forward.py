"""Runs a model's own forward pass on a batch of texts, either packed into one row or as a rectangle."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from stretto._patching.module_copies import copy_tree, shallow_copy
from stretto._serving import attention as paged
from stretto._serving.encoding.attention import IMPLEMENTATION, attending_within
from stretto._serving.encoding.rows import Integers, Row, counting, packed_batches, padded_batches, upload
from stretto._serving.twin import twin_of

Layout = Literal["packed", "padded", "by length"]
_NO_TOKEN = -1


@dataclasses.dataclass(frozen=True)
class Positions:
    """They count from zero, or as in RoBERTa from after the id of the padding, which itself never counts."""

    padding: int | None = None

    @property
    def first(self) -> int:
        return 0 if self.padding is None else self.padding + 1

    def of(self, row: Row) -> Integers:
        if self.padding is None:
            return counting(row.lengths)
        counts = row.ids != self.padding
        totals = np.cumsum(counts)
        before = np.repeat((totals - counts)[row.starts], row.lengths)
        return (totals - before) * counts + self.padding


def _twin(model: Any, is_packed: bool) -> Any:
    """The engine's twin has a config of its own, in which this chooses the attention."""
    twin, config = twin_of(model, None, None), model.config.get_text_config()
    for each in twin.modules():
        own = vars(each).get("config")
        if own is not None and getattr(own, "_attn_implementation", None) == paged.IMPLEMENTATION:
            own._attn_implementation = IMPLEMENTATION if is_packed else config._attn_implementation
    return twin


class Forward:
    """A model as it is at this moment, in evaluation mode.

    A call returns a classifier's logits as [texts, 1], or else the last hidden states as [tokens, width] with
    the index at which each text begins in them. The texts' lengths must not rise.
    """

    def __init__(self, model: Any, classifies: bool, layout: Layout, positions: Positions | None) -> None:
        self.twin, self.device = _twin(model, layout == "packed"), model.device
        self._classifies, self._layout, self._positions = classifies, layout, positions
        self._head = _Head(self.twin) if classifies and layout == "packed" else None
        self._run = self.twin if classifies and self._head is None else self.twin.base_model
        self._parameters = inspect.signature(type(self._run).forward).parameters
        config = self.twin.config.get_text_config()
        self.padding: int = getattr(config, "pad_token_id", None) or 0

    def batches(self, lengths: Sequence[int], budget: int) -> Iterator[slice]:
        if self._layout == "packed":
            return packed_batches(lengths, budget)
        if self._classifies and getattr(self.twin.config.get_text_config(), "pad_token_id", None) is None:
            budget = 1  # transformers' classifiers of decoders take only one text then.
        return padded_batches(lengths, budget, self._layout == "padded")

    def __call__(self, row: Row) -> tuple[Tensor, Integers]:
        if self._layout != "packed":
            return self.rectangle(row)
        assert self._positions is not None
        ids = upload(row.ids[None], self.device)
        boundaries = upload(np.append(row.starts, len(row.ids)).astype(np.int32), self.device)
        with attending_within(boundaries):
            # With a mask, transformers does not wait for the device to look for packed sequences.
            states = self._call(
                input_ids=ids,
                attention_mask=torch.ones_like(ids, dtype=torch.bool),
                position_ids=upload(self._positions.of(row)[None], self.device),
                token_type_ids=None if row.types is None else upload(row.types[None], self.device),
            ).last_hidden_state.view(len(row.ids), -1)
        return states if self._head is None else self._head(states, row), row.starts

    def rectangle(self, row: Row, positions: Integers | None = None) -> tuple[Tensor, Integers]:
        indices, is_token = row.padded()
        output = self._call(
            input_ids=upload(np.where(is_token, row.ids[indices], self.padding), self.device),
            attention_mask=upload(is_token.astype(np.int64), self.device),
            position_ids=None if positions is None else upload(positions[indices], self.device),
            token_type_ids=None if row.types is None else upload(row.types[indices] * is_token, self.device),
        )
        starts = np.arange(len(indices)) * indices.shape[1]
        if self._classifies:
            return output.logits.float(), starts
        return output.last_hidden_state.reshape(indices.size, output.last_hidden_state.shape[-1]), starts

    def _call(self, **tensors: Tensor | None) -> Any:
        given: dict[str, Any] = {name: each for name, each in tensors.items() if each is not None}
        if "use_cache" in self._parameters:
            given["use_cache"] = False
        if "token_type_ids" not in self._parameters:
            given.pop("token_type_ids", None)
        return self._run(**given, return_dict=True)


class _Finished(nn.Module):
    """Stands for a backbone whose hidden states have been computed."""

    def __init__(self, pooler: nn.Module | None) -> None:
        super().__init__()
        self.pooler = pooler
        self.states: Any = None

    def forward(self, *_: Any, **__: Any) -> Any:
        states, self.states = self.states, None
        pooled = None if self.pooler is None else self.pooler(states)
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=states, pooler_output=pooled)


def _widen(_: nn.Module, copied: Any) -> None:
    copied._parameters = {
        name: None if each is None else nn.Parameter(each.detach().float(), requires_grad=False)
        for name, each in copied._parameters.items()
    }


class _Head:
    """A classifier's own code after its backbone, in fp32, since 16-bit logits would often tie.

    That code picks or averages each text's tokens in a padded batch, so the packed states are given as one.
    """

    def __init__(self, twin: Any) -> None:
        outline = shallow_copy(twin, type(twin))
        finished = _Finished(getattr(twin.base_model, "pooler", None))
        outline._modules = {**twin._modules, twin.base_model_prefix: finished}
        self._model = copy_tree(outline, _widen)
        self._model.config = copy.deepcopy(twin.config)
        config = self._model.config.get_text_config()
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = _NO_TOKEN
        self._padding = config.pad_token_id

    def __call__(self, states: Tensor, row: Row) -> Tensor:
        found, device = [], states.device
        for texts in padded_batches(row.lengths.tolist(), 2 * len(row.ids)):
            indices, is_token = row.padded(texts)
            self._model.base_model.states = states[upload(indices, device)].float()
            with torch.autocast(device.type, enabled=False):
                output = self._model(
                    input_ids=upload(np.where(is_token, row.ids[indices], self._padding), device),
                    attention_mask=upload(is_token.astype(np.int64), device),
                    return_dict=True,
                )
            found.append(output.logits)
        return torch.cat(found)
