"""TRL's trainers put a head of their own in front of a model's forward. This runs it on `token_logprobs`.

Their wrapper answers calls with `fused_lm_head=True` itself and passes the others on, and accelerate's
autocast may lie around it. So an outermost adapter turns that flag into a request, which travels through them
all to our forward. TRL itself is never imported or changed.
"""

import dataclasses
import functools
import inspect
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto._token_logprobs import token_logprobs
from stretto.hf._balancing import ROUTER_LOGITS, balancing_loss
from stretto.hf._lm_head import Operands, through_head
from stretto.hf._rehearsal import compile_ahead
from stretto.hf._state import Patch, patch_of
from stretto.hf._target import Target
from stretto.hf._wrappers import captured_by, wrappers_of

REQUEST = "_stretto_request"
_IGNORED = -100
_HEAD = "add_fused_lm_head.<locals>._fused_forward"
_FIELDS = ("log_probs", "entropy", "is_top1", "mean_logits")
# Any other setting or keyword comes from a TRL that may compute something else.
_SETTINGS = {"temperature", "final_logit_softcapping", "logit_scale", "cast_lm_head_to_fp32", "outputs"}
_PLUMBING = {"original_forward", "text_config", "backbone_attr"}
_KEYWORDS = ("fused_lm_head", "labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")
_UNSUPPORTED_KEYWORDS = ("support_ids", "score_ids")


@dataclasses.dataclass(frozen=True)
class _Head:
    """What TRL's wrapper was set up to compute."""

    temperature: float
    softcap: float | None
    fields: tuple[str, ...]
    output_type: type


def _is_trls(function: Any) -> bool:
    return inspect.isfunction(function) and function.__globals__["__name__"].startswith("trl.")


def _is_adapter(function: Any) -> bool:
    return inspect.isfunction(function) and function.__globals__ is globals()


def _outermost_head(model: Any, target: Target) -> tuple[Any, bool]:
    """TRL's wrapper or None, and whether an adapter is in front of it."""
    is_adapted = False
    for function in wrappers_of(model, target.forward) or ():
        if _is_trls(function):
            return function, is_adapted
        is_adapted = is_adapted or _is_adapter(function)
    return None, False


def _head_obstacle(function: Any) -> str | None:
    settings = captured_by(function)
    if (
        function.__code__.co_qualname != _HEAD
        or set(settings) - _PLUMBING != _SETTINGS
        or not set(function.__kwdefaults__) <= {*_KEYWORDS, *_UNSUPPORTED_KEYWORDS, ROUTER_LOGITS}
    ):
        return "this version of TRL has put a loss in its place that Stretto does not know"
    if settings["cast_lm_head_to_fp32"]:
        return "TRL was asked to cast the head to fp32"
    if settings["logit_scale"] != 1:
        return "TRL scales the logits"
    for field in settings["outputs"]:
        if field not in _FIELDS or (field == "mean_logits" and settings["final_logit_softcapping"]):
            return f"TRL asks for {field}"
    return None


def trl_obstacle(model: Any, target: Target) -> str | None:
    """Why TRL's own head would run in place of ours."""
    function, is_adapted = _outermost_head(model, target)
    if function is None or is_adapted:
        return None
    return _head_obstacle(function) or "TRL's head runs until the next model.train() or model.eval()"


def adapt_to_trl(model: Any, target: Target) -> None:
    """Does nothing unless TRL has put a head on the model that we can stand in for."""
    function, is_adapted = _outermost_head(model, target)
    if function is None or is_adapted or _head_obstacle(function) or not inspect.ismethod(model.forward):
        return
    settings = captured_by(function)
    inner: Any = model.forward
    head = _Head(
        float(settings["temperature"]),
        settings["final_logit_softcapping"],
        tuple(settings["outputs"]),
        function.__globals__["FusedCausalLMOutput"],
    )

    @functools.wraps(inner.__func__)
    def adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not inner.__self__:
            # In a deep copy, TRL's wrapper passes calls on to the original model.
            return inner.__func__(self, *args, **kwargs)
        patch = patch_of(self)
        if kwargs.get("fused_lm_head") and patch is not None:
            has_routers = hasattr(self.config, ROUTER_LOGITS)
            refused = _UNSUPPORTED_KEYWORDS if has_routers else (*_UNSUPPORTED_KEYWORDS, ROUTER_LOGITS)
            unsupported = [name for name in refused if kwargs.get(name) is not None]
            if not patch.falls_back(f"TRL passed {unsupported[0]}" if unsupported else target.obstacle(self)):
                given = {name: kwargs.pop(name, None) for name in _KEYWORDS}
                if has_routers:
                    given[ROUTER_LOGITS] = kwargs.pop(ROUTER_LOGITS, self.config.output_router_logits)
                kwargs[REQUEST] = functools.partial(_answer, patch, head, given)
        return inner(*args, **kwargs)

    model.forward = types.MethodType(adapter, model)


def _scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, head: _Head) -> list[Tensor]:
    found = token_logprobs(
        hidden, weight, labels, bias=bias, temperature=head.temperature, softcap=head.softcap
    )
    return [found.logprob, found.entropy, found.argmax == labels]


def _rehearse(_: Any, *inputs: Any) -> Tensor:
    return _scores(*inputs)[0]


@torch.no_grad()
def _mean_logits(operands: Operands, labels: Tensor, temperature: float) -> Tensor:
    hidden, weight, bias = operands
    mean = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1)
    return (mean if bias is None else mean + bias.float().mean()) * (labels != _IGNORED) / temperature


def _answer(patch: Patch, head: _Head, given: dict[str, Any], model: Any, options: dict[str, Any]) -> Any:
    if ROUTER_LOGITS in given:
        options[ROUTER_LOGITS] = given[ROUTER_LOGITS]
    outputs = model.model(**{**options, "use_cache": False, "return_dict": True})
    hidden = outputs.last_hidden_state
    is_shifted = given["shift_labels"] is not None
    # Ignoring the last token costs nothing, whereas cutting it off would copy the hidden states.
    labels = given["shift_labels"] if is_shifted else F.pad(given["labels"][:, 1:], (0, 1), value=_IGNORED)
    labels = labels.to(hidden.device)

    def score(operands: Operands) -> list[Tensor]:
        compile_ahead(patch, _rehearse, model.lm_head, *operands, labels, head)
        means = [_mean_logits(operands, labels, head.temperature)] if "mean_logits" in head.fields else []
        return [*_scores(*operands, labels, head), *means]

    found = dict(zip(_FIELDS, through_head(model, hidden, score), strict=False))
    fields = {name: found[name] for name in ("log_probs", *head.fields)} | {"label_mask": labels != _IGNORED}
    # Copies, because FSDP2 warns of a view among a module's outputs.
    fields = {name: (each if is_shifted else each[:, :-1]).clone() for name, each in fields.items()}
    items = given["num_items_in_batch"]
    count = fields["label_mask"].sum().clamp(min=1) if items is None else items
    loss = -fields["log_probs"].sum() / count
    if given.get(ROUTER_LOGITS):
        weight = given["router_aux_loss_coef"]
        fields["aux_loss"] = balancing_loss(model, outputs.router_logits, options.get("attention_mask")).to(
            loss
        )
        loss = loss + (model.config.router_aux_loss_coef if weight is None else weight) * fields["aux_loss"]
    return head.output_type(loss=loss, **fields)
