"""Runs the head of TRL's trainers on `token_logprobs`.

That head calls neither the model's forward nor its `lm_head`. It asks the model for `get_output_embeddings()`
and gives the weight to `trl.kernels.ChunkedLogProbFunction.apply`, with every setting as an argument. We
replace that `apply` for the whole process, but take only the calls that follow a patched model's answer.
"""

import dataclasses
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from stretto._core.arguments import autocast_dtype
from stretto._ops.loss.token_logprobs import token_logprobs
from stretto._patching import zero
from stretto._patching.obstacles import Obstacle, parameter_obstacle
from stretto._patching.rehearsal import compile_ahead, stand_in
from stretto._patching.state import Patch, patch_of
from stretto._patching.target import Target
from stretto._patching.wrappers import forward_chain
from stretto.hf._lm_head import head_of
from stretto.hf._trl_sft import expects_plain_sum, summed_scores

_REQUIRED = {"hidden", "weight", "bias", "targets", "temperature", "chunk_size", "outputs"}
# Any other argument must have its default, including those that a newer TRL adds.
_KNOWN = {*_REQUIRED, "final_logit_softcapping", "logit_scale", "vocab_size"}
_OUTPUTS = ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")
_TURN_IT_OFF = "Turn off the trainer's option that needs it."
_UNKNOWN_VERSION = Obstacle(
    "this version of TRL has a head that Stretto does not know",
    "Install TRL 1.20 or later, or else a newer Stretto.",
)


class _LastAsked(threading.local):
    """The patched model that this thread last asked for its head."""

    model: "weakref.ref[nn.Module] | None" = None


_last_asked = _LastAsked()


def unknown_argument(
    signature: inspect.Signature, given: dict[str, Any], known: Collection[str]
) -> Obstacle | None:
    """Any argument that is not `known` must have its default."""
    for name, parameter in signature.parameters.items():
        value = given[name]
        if name not in known and (isinstance(value, Tensor) or value != parameter.default):
            return Obstacle(f"TRL passed {name}", _TURN_IT_OFF)
    return None


def _scores(
    _: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    softcap: float | None,
    is_summed: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's log-probability and entropy, and whether its label is the likeliest."""
    # Under autocast the weight stays as it is, so that an fp32 one gets a gradient that was never rounded.
    weight = weight if autocast_dtype(hidden) else weight.to(hidden.dtype)
    if is_summed:
        metrics = summed_scores(hidden, weight, bias, targets, softcap)
        return metrics.logprob, metrics.entropy, metrics.correct
    scores = token_logprobs(hidden, weight, targets, bias=bias, temperature=temperature, softcap=softcap)
    return scores.logprob, scores.entropy, scores.argmax == targets


def _rehearse(*inputs: Any) -> Tensor:
    return _scores(*inputs)[0]


@torch.no_grad()
def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    mean = (hidden * weight.mean(0, dtype=torch.float32)).sum(-1)
    return mean if bias is None else mean + bias.float().mean()


class _Apply:
    """Takes the place of the `apply` of TRL's function."""

    def __init__(self, function: Any) -> None:
        self._theirs = function.apply
        _, *parameters = inspect.signature(function.forward).parameters.values()
        self._signature = inspect.Signature(parameters)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = None if _last_asked.model is None else _last_asked.model()
        _last_asked.model = None
        if model is None or (patch := patch_of(model)) is None:
            return self._theirs(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given, weight = bound.arguments, head_of(model).weight
        # FSDP2's weight is gathered into a copy. Any other that differs is another model's.
        if weight is not given["weight"] and not isinstance(weight, DTensor):
            return self._theirs(*args, **kwargs)
        patch.note(obstacle := self._obstacle(given))
        if obstacle is not None:
            return self._theirs(*args, **kwargs)
        zero.gather(head_of(model))  # TRL has gathered it, but only for the forward pass.
        return self._fused(patch, model, given)

    def _obstacle(self, given: dict[str, Any]) -> Obstacle | None:
        if (obstacle := unknown_argument(self._signature, given, _KNOWN)) is not None:
            return obstacle
        for name in given["outputs"]:
            if name not in (*_OUTPUTS, "log_probs"):
                return Obstacle(f"TRL asks for {name}", _TURN_IT_OFF)
        if given.get("logit_scale", 1) <= 0:
            return Obstacle("TRL's logit_scale is not positive", "Correct the model's config.")
        return parameter_obstacle("lm_head.weight", given["weight"])

    def _fused(self, patch: Patch, model: Any, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = (given[name] for name in ("hidden", "weight", "bias", "targets"))
        if (size := given.get("vocab_size")) is not None:
            weight, bias = weight[:size], None if bias is None else bias[:size]
        # A factor before the cap is the same as a smaller cap and a lower temperature.
        scale, cap = given.get("logit_scale", 1), given.get("final_logit_softcapping")
        temperature, softcap = given["temperature"] / scale, None if cap is None else cap / scale
        is_summed = temperature == 1 and expects_plain_sum(hidden, weight)
        inputs = (hidden, weight, bias, targets, temperature, softcap, is_summed)
        compile_ahead(patch, _rehearse, head_of(model), *inputs)
        logprob, entropy, is_top1 = _scores(head_of(model), *inputs)

        found = {"entropy": entropy, "is_top1": is_top1}
        if "mean_logits" in given["outputs"] and softcap is None:
            found["mean_logits"] = _mean_logits(hidden, weight, bias) / temperature
        wanted = [name for name in given["outputs"] if name in _OUTPUTS]
        # The rest have no gradient, and TRL finds them in a pass of its own. If it took the whole call, a
        # policy that needs them would round its log-probabilities differently from its reference model.
        missing = tuple(name for name in wanted if name not in found)
        places, count = self._layout
        with torch.no_grad():
            results = list(self._call_theirs(given | {"outputs": missing})) if missing else [None] * count
        results[0] = logprob
        for name in found.keys() & wanted:
            results[places[name]] = found[name]
        return tuple(results)

    def _call_theirs(self, given: dict[str, Any]) -> Any:
        bound = self._signature.bind(**given)
        bound.apply_defaults()
        return self._theirs(*bound.args)

    @functools.cached_property
    def _layout(self) -> tuple[dict[str, int], int]:
        """Each optional output's place among TRL's results, and their number, from calls on one token."""
        one = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        given = {"hidden": one, "weight": one.repeat(2, 1), "bias": None, "targets": one[0].long()}
        places = {}
        for name in _OUTPUTS:
            results = self._call_theirs(given | {"temperature": 1.0, "chunk_size": 2, "outputs": (name,)})
            (places[name],) = [place for place, each in enumerate(results) if place and each is not None]
        return places, len(results)


def _trls_function() -> Any:
    """None unless TRL has been imported, and its function has the arguments that we need."""
    function = getattr(sys.modules.get("trl.kernels"), "ChunkedLogProbFunction", None)
    if function is None or isinstance(function.apply, _Apply):
        return function
    return function if inspect.signature(function.forward).parameters.keys() >= _REQUIRED else None


@torch.compiler.disable
def _expect_trls_call(model: nn.Module) -> None:
    if (function := _trls_function()) is not None:
        if not isinstance(function.apply, _Apply):
            function.apply = _Apply(function)
        _last_asked.model = weakref.ref(model)


def get_output_embeddings(self: Any) -> Any:
    """Takes the place of a patched model's method."""
    _expect_trls_call(self)
    return type(self).get_output_embeddings(self)


def has_trls_head(model: nn.Module) -> bool:
    return any(
        inspect.isfunction(each) and each.__globals__["__name__"].startswith("trl.")
        for each in forward_chain(model)
    )


def version_obstacle() -> Obstacle | None:
    return _UNKNOWN_VERSION if _trls_function() is None else None


def _head_obstacle(model: Any) -> Obstacle | None:
    """TRL reads the head's weight and never calls it, so hooks and wrappers do not matter."""
    weight = head_of(model).weight
    return None if isinstance(weight, DTensor) else parameter_obstacle("lm_head.weight", weight)


def _rehearse_tokens(model: Any, tokens: int) -> Tensor:
    weight = torch.empty(head_of(model).weight.shape, dtype=head_of(model).weight.dtype, device="meta")
    hidden = weight.new_empty(tokens, weight.shape[1], requires_grad=True)
    targets = torch.empty(tokens, dtype=torch.int64, device="meta")
    return _rehearse(model, hidden, weight, stand_in(head_of(model), "bias"), targets, 1.0, None)


def as_trls(target: Target) -> Target:
    """A model's head as it is reported on while TRL's runs in front of its forward."""
    return dataclasses.replace(target, obstacle=_head_obstacle, rehearse=_rehearse_tokens)
