"""A causal language model's forward pass, with the head fused into the loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from stretto._arguments import autocast_dtype
from stretto._loss import linear_cross_entropy
from stretto.hf._families import Family
from stretto.hf._lazy_logits import lazy_logits
from stretto.hf._obstacles import class_obstacle, global_obstacle, module_obstacle
from stretto.hf._rehearsal import compile_ahead, stand_in
from stretto.hf._signatures import COMMON, by_name, parameters_of, unknown_parameter
from stretto.hf._state import Patch, patch_of
from stretto.hf._target import Target


def _loss_obstacle(family: Family, model: Any) -> str | None:
    if family.softcap_of(model) is not None:
        return "its logits have a softcap"
    if model.loss_function is not ForCausalLMLoss:
        return "the model has its own loss_function"
    return global_obstacle() or class_obstacle(model) or module_obstacle("lm_head", model.lm_head, nn.Linear)


def _rehearse(head: Any, x: Tensor, target: Tensor, reduction: str) -> Tensor:
    weight: Any = stand_in(head, "weight")
    return linear_cross_entropy(x, weight, target, bias=stand_in(head, "bias"), reduction=reduction)


def _rehearse_tokens(model: Any, tokens: int) -> Tensor:
    weight = model.lm_head.weight
    x = torch.empty(tokens, weight.shape[1], dtype=weight.dtype, device="meta", requires_grad=True)
    return _rehearse(model.lm_head, x, x.new_empty(tokens, dtype=torch.int64), "mean")


def _loss(
    patch: Patch, head: Any, hidden: Tensor, weight: Tensor, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    """As transformers' ForCausalLMLoss. `weight` is the head's, in the dtype of `hidden`."""
    ignore_index, items = options.get("ignore_index", -100), options.get("num_items_in_batch")
    target = options.get("shift_labels")
    if target is None:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    x, target = hidden.flatten(0, -2), target.to(hidden.device).flatten()
    reduction = "mean" if items is None else "sum"
    compile_ahead(patch, _rehearse, head, x, target, reduction)
    loss = linear_cross_entropy(
        x, weight, target, bias=head.bias, reduction=reduction, ignore_index=ignore_index
    )
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def _fused_forward(patch: Patch, model: Any, labels: Tensor, keep: int, options: dict[str, Any]) -> Any:
    return_dict = options.pop("return_dict", None)
    outputs = dict(model.model(**options, return_dict=True).items())
    hidden = outputs.pop("last_hidden_state")
    if keep != 0:
        hidden = hidden[:, -keep:]

    # Casting here lets the loss and the logits share one copy.
    head, dtype = model.lm_head, autocast_dtype(hidden)
    hidden, weight = (hidden, head.weight) if dtype is None else (hidden.to(dtype), head.weight.to(dtype))
    loss: Any = _loss(patch, head, hidden, weight, labels, options)
    output = CausalLMOutputWithPast(loss=loss, logits=lazy_logits(hidden, weight, head.bias), **outputs)
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def target_for(family: Family) -> Target:
    parameters = parameters_of(family.causal_lm.forward)
    too_new = unknown_parameter(
        parameters, (*COMMON, "input_ids", "inputs_embeds", "labels", "logits_to_keep")
    )

    def obstacle(model: Any) -> str | None:
        return too_new or _loss_obstacle(family, model)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = by_name(parameters, args, kwargs)
        labels, keep = options.pop("labels", None), options.pop("logits_to_keep", 0)
        patch = patch_of(self)
        if (
            labels is None
            or patch is None
            or patch.falls_back(
                obstacle(self) or (None if isinstance(keep, int) else "logits_to_keep is a tensor")
            )
        ):
            return type(self).forward(self, *args, **kwargs)
        return _fused_forward(patch, self, labels, keep, options)

    return Target(family.causal_lm, "head and loss", forward, obstacle, _rehearse_tokens)
