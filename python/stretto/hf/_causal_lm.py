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
from stretto.hf._llama import CAUSAL_LM
from stretto.hf._obstacles import class_obstacle, global_obstacle, module_obstacle
from stretto.hf._signatures import COMMON, by_name, parameters_of, unknown_parameter
from stretto.hf._state import patch_of

_PARAMETERS = parameters_of(CAUSAL_LM.forward)
_TOO_NEW = unknown_parameter(_PARAMETERS, (*COMMON, "input_ids", "inputs_embeds", "labels", "logits_to_keep"))


def loss_obstacle(model: Any) -> str | None:
    if model.loss_function is not ForCausalLMLoss:
        return "the model has its own loss_function"
    return (
        _TOO_NEW
        or global_obstacle()
        or class_obstacle(model)
        or module_obstacle("lm_head", model.lm_head, nn.Linear)
    )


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


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the model's forward on one instance."""
    options = by_name(_PARAMETERS, args, kwargs)
    labels, keep = options.pop("labels", None), options.pop("logits_to_keep", 0)
    patch = patch_of(self)
    if (
        labels is None
        or patch is None
        or patch.falls_back(
            loss_obstacle(self) or (None if isinstance(keep, int) else "logits_to_keep is a tensor")
        )
    ):
        return type(self).forward(self, *args, **kwargs)

    return_dict = options.pop("return_dict", None)
    outputs = dict(self.model(**options, return_dict=True).items())
    hidden = outputs.pop("last_hidden_state")
    if keep != 0:
        hidden = hidden[:, -keep:]

    # Casting here lets the loss and the logits share one copy.
    head, dtype = self.lm_head, autocast_dtype(hidden)
    hidden, weight = (hidden, head.weight) if dtype is None else (hidden.to(dtype), head.weight.to(dtype))
    loss: Any = _loss(hidden, weight, head.bias, labels, options)
    output = CausalLMOutputWithPast(loss=loss, logits=lazy_logits(hidden, weight, head.bias), **outputs)
    return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()
