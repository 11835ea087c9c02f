"""Runs a model's own forward pass on one packed row of tokens, as far as the input of its head."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._patching.continuations import Carry, carrying_with
from stretto._patching.install import patches_in
from stretto._patching.methods import bind, forward_slot
from stretto._patching.state import Patch
from stretto._serving.attention import Attend, UnsupportedError, attending_with
from stretto._serving.twin import twin_of
from stretto.hf._causal_lm import HEAD
from stretto.hf._lazy_logits import LazyLogits, lazy_logits
from stretto.hf._lm_head import head_obstacle, head_of, operands_of
from stretto.hf._logit_values import HeadCall


class Logits(NamedTuple):
    """The struct of include/stretto/sampling.hpp."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float
    softcap: float | None


class Forward:
    """A model as it is at this moment, under one dtype of autocast and with one adapter."""

    def __init__(self, model: Any, autocast: torch.dtype | None, adapter: str | None = None) -> None:
        self.twin, self._autocast = twin_of(model, autocast, adapter), autocast
        head = head_of(self.twin)
        if (obstacle := head_obstacle(self.twin)) is not None:
            raise UnsupportedError(obstacle.reason)
        bind(head, forward_slot(head), _lazy_head)
        self._has_scans = any(patch.target.has_scan for _, patch in patches_in(self.twin))
        embedding = self.twin.get_input_embeddings().weight
        self.device: torch.device = embedding.device
        self.dtype: torch.dtype = autocast or embedding.dtype

    def __call__(
        self, tokens: Tensor, positions: Tensor | None, outputs: Tensor, attend: Attend, carry: Carry
    ) -> Logits:
        """The three are vectors of integers. `outputs` selects the rows of the logits.

        Without `positions`, the model numbers the tokens as it does by default.
        """
        ids = tokens.long()[None]
        # Boundaries make a layer choose Stretto's recurrences. Only `carry` has the true ones, so a
        # recurrence that
        # bypasses it mixes requests, which the probe then finds.
        inputs = (
            {"cu_seq_lens_q": torch.arange(2, device=self.device) * len(tokens)} if self._has_scans else {}
        )
        if positions is not None:
            # With a mask, transformers does not wait for the device to look for packed sequences.
            inputs |= {
                "position_ids": positions.long()[None],
                "attention_mask": torch.ones_like(ids, dtype=torch.bool),
            }
        kind = "cuda" if self.device.type == "meta" else self.device.type
        autocast = torch.autocast(kind, self._autocast, self._autocast is not None, cache_enabled=False)
        with torch.no_grad(), autocast, attending_with(attend), carrying_with(carry):
            logits = self.twin(input_ids=ids, use_cache=False, return_dict=True, **inputs).logits
            form, call = (logits._form, logits._value.call) if type(logits) is LazyLogits else (None, None)
            if form is None or call is None or form.factor is not None or form.hidden.shape[:-1] != ids.shape:
                raise UnsupportedError("it does more to its logits than to scale and cap them")
            weight, bias = call.parameters
            scale = form.scale * (form.cap or 1)
            return Logits(
                form.hidden[0].index_select(0, outputs),
                weight[: form.columns].to(form.hidden.dtype),
                None if bias is None else bias[: form.columns].detach(),
                1.0 if math.isclose(scale, 1, rel_tol=1e-9) else scale,
                form.cap,
            )


def _lazy_head(head: Any, hidden: Tensor) -> Tensor:
    operands = operands_of(head, hidden)
    return lazy_logits(HeadCall(Patch(HEAD, is_rehearsed=True), head, operands), operands.hidden)
