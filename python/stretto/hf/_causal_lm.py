"""A causal language model's forward pass, with the head fused into the loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from stretto._arguments import autocast_dtype
from stretto._loss import linear_cross_entropy
from stretto.hf._lazy_logits import lazy_logits
from stretto.hf._obstacles import class_obstacle, global_obstacle, module_obstacle
from stretto.hf._state import patch_of


def loss_obstacle(model: Any) -> str | None:
    if model.loss_function is not ForCausalLMLoss:
        return "the model has its own loss_function"
    return global_obstacle() or class_obstacle(model) or module_obstacle("lm_head", model.lm_head, nn.Linear)


def rehearse(model: Any, tokens: int, get: Any) -> Tensor:
    """The loss on meta tensors. `get(module, name)` gives a parameter's stand-in."""
    weight = get(model.lm_head, "weight")
    x = torch.empty(tokens, weight.shape[1], dtype=weight.dtype, device="meta", requires_grad=True)
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    return linear_cross_entropy(x, weight, target, bias=get(model.lm_head, "bias"))


def _loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    """As transformers' ForCausalLMLoss."""
    ignore_index, items = options.get("ignore_index", -100), options.get("num_items_in_batch")
    target = options.get("shift_labels")
    if target is None:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    loss = linear_cross_entropy(
        hidden.flatten(0, -2),
        weight,
        target.to(hidden.device).flatten(),
        bias=bias,
        reduction="mean" if items is None else "sum",
        ignore_index=ignore_index,
    )
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def forward(
    self: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    labels: Tensor | None = None,
    use_cache: bool | None = None,
    logits_to_keep: int | Tensor = 0,
    **kwargs: Any,
) -> Any:
    """Takes the place of the model's forward on one instance. Trainers read this signature."""
    inputs = {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "position_ids": position_ids,
        "past_key_values": past_key_values,
        "inputs_embeds": inputs_embeds,
        "use_cache": use_cache,
    }
    patch = patch_of(self)
    if labels is None or patch is None or patch.falls_back(loss_obstacle(self)):
        return type(self).forward(self, **inputs, labels=labels, logits_to_keep=logits_to_keep, **kwargs)

    return_dict = kwargs.pop("return_dict", None)
    outputs = self.model(**inputs, **kwargs, return_dict=True)
    hidden = outputs.last_hidden_state
    if not isinstance(logits_to_keep, int):
        hidden = hidden[:, logits_to_keep]
    elif logits_to_keep != 0:
        hidden = hidden[:, -logits_to_keep:]

    # Casting here lets the loss and the logits share one copy.
    head, dtype = self.lm_head, autocast_dtype(hidden)
    hidden, weight = (hidden, head.weight) if dtype is None else (hidden.to(dtype), head.weight.to(dtype))
    output = CausalLMOutputWithPast(
        loss=_loss(hidden, weight, head.bias, labels, kwargs),  # type: ignore[arg-type]
        logits=lazy_logits(hidden, weight, head.bias),
        past_key_values=outputs.past_key_values,  # type: ignore[call-arg]
        hidden_states=outputs.hidden_states,
        attentions=outputs.attentions,
    )
    return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
