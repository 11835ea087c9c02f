"""A causal language model's forward pass, with the head fused into the loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutputWithPast

from stretto._loss import linear_cross_entropy
from stretto.hf._families import Family
from stretto.hf._lazy_logits import lazy_logits
from stretto.hf._lm_head import Operands, head_obstacle, stand_in_operands, through_head
from stretto.hf._obstacles import function_obstacle
from stretto.hf._rehearsal import compile_ahead
from stretto.hf._signatures import COMMON, by_name, parameters_of, unknown_parameter
from stretto.hf._state import Patch, patch_of
from stretto.hf._target import Target
from stretto.hf._trl import REQUEST


def _cross_entropy(
    _: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    softcap: float | None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    return linear_cross_entropy(
        hidden, weight, target, bias=bias, reduction=reduction, ignore_index=ignore_index, softcap=softcap
    )


def _loss(
    patch: Patch, model: Any, head: Operands, softcap: float | None, labels: Tensor, options: dict[str, Any]
) -> Tensor:
    """As transformers' ForCausalLMLoss."""
    ignore_index, items = options.get("ignore_index", -100), options.get("num_items_in_batch")
    target = options.get("shift_labels")
    if target is None:
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    x, target = head.hidden.flatten(0, -2), target.to(head.hidden.device).flatten()
    inputs = (x, head.weight, head.bias, target, softcap, "mean" if items is None else "sum", ignore_index)
    compile_ahead(patch, _cross_entropy, model.lm_head, *inputs)
    loss = _cross_entropy(model.lm_head, *inputs)
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def _fused_forward(
    patch: Patch, model: Any, softcap: float | None, labels: Tensor, options: dict[str, Any]
) -> Any:
    return_dict, keep = options.pop("return_dict", None), options.pop("logits_to_keep", 0)
    outputs = dict(model.model(**options, return_dict=True).items())
    hidden = outputs.pop("last_hidden_state")
    if not isinstance(keep, int):
        hidden = hidden[:, keep]
    elif keep != 0:
        hidden = hidden[:, -keep:]

    def loss_and_logits(head: Operands) -> list[Tensor]:
        return [_loss(patch, model, head, softcap, labels, options), lazy_logits(*head, softcap)]

    results: list[Any] = through_head(model, hidden, loss_and_logits)
    output = CausalLMOutputWithPast(loss=results[0], logits=results[1], **outputs)
    return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def target_for(family: Family) -> Target:
    parameters = parameters_of(family.causal_lm.forward)
    too_new = unknown_parameter(
        parameters, (*COMMON, "input_ids", "inputs_embeds", "labels", "logits_to_keep")
    )

    def obstacle(model: Any) -> str | None:
        if model.loss_function is not loss_utils.ForCausalLMLoss:
            return "the model has its own loss_function"
        replaced = function_obstacle(loss_utils, "ForCausalLMLoss", "fixed_cross_entropy")
        return too_new or replaced or head_obstacle(model)

    def rehearse_tokens(model: Any, tokens: int) -> Tensor:
        target = torch.empty(tokens, dtype=torch.int64, device="meta")
        return _cross_entropy(model, *stand_in_operands(model, tokens), target, family.softcap_of(model))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = by_name(parameters, args, kwargs)
        if REQUEST in options:
            return options.pop(REQUEST)(self, options)
        labels, patch = options.pop("labels", None), patch_of(self)
        if labels is None and patch is not None and self.training and torch.is_grad_enabled():
            patch.falls_back("it was given no labels, as with label smoothing or a trainer's own loss")
        if labels is None or patch is None or patch.falls_back(obstacle(self)):
            return type(self).forward(self, *args, **kwargs)
        return _fused_forward(patch, self, family.softcap_of(self), labels, options)

    return Target(family.causal_lm, "head and loss", forward, obstacle, rehearse_tokens)
