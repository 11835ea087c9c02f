"""How attention, the cache and the experts run in a graph that skips padding."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stretto._graph.nodes import changes_mode, shape_of, value_of
from stretto._graph.token_axes import RULES, Layout, Visit, elementwise, require
from stretto._graph.unpadded import HEADS_FIRST, TOKENS_FIRST
from stretto._patching.outside import resolved
from stretto._patching.padding import Tokens
from stretto.hf._attention import attention_forward
from stretto.hf._attention_choice import IMPLEMENTATION, why_sdpa
from stretto.hf._cache import update_outside
from stretto.hf._experts import run_outside
from stretto.hf._outside_calls import attend_outside
from stretto.hf._quantized_modules import experts_outside

# `attention_forward` ignores the first, and the second has one value for each head.
_HARMLESS_TENSORS = ("position_ids", "s_aux")


def _attend(tokens: Tokens, module: str, query: Tensor, key: Tensor, value: Tensor, kwargs: Any) -> Any:
    return attention_forward(resolved(module), query, key, value, tokens.mask, **resolved(kwargs))


def _without_elements(heads: Node) -> Tensor:
    value = value_of(heads)
    return torch.empty(0, 0, 2, int(shape_of(heads)[3]), dtype=value.dtype, device=value.device)


def _attention(visit: Visit) -> Layout:
    """The call must be Stretto's, with the mask that the layer was given."""
    name, module, query, key, value, args, kwargs = visit.args
    options = dict(kwargs)
    masks = [*args, options.pop("attention_mask")] if "attention_mask" in options else args
    require(name == IMPLEMENTATION and len(masks) == 1 and type(mask := masks[0]) is str)
    tensors = [each for each, given in options.items() if isinstance(value_of(given), Tensor)]
    require({*tensors} <= {*_HARMLESS_TENSORS} and not visit.has_tokens(options))
    # Under another autocast, the call might go to `sdpa` after all.
    require(sum(changes_mode(each) for each in visit.node.graph.nodes if each < visit.node) % 2 == 0)
    like = _without_elements(query), _without_elements(value)
    visit.walk.conditions.append(
        lambda tokens: (
            getattr(resolved(mask), "tokens", None) is tokens
            and ALL_ATTENTION_FUNCTIONS[IMPLEMENTATION] is attention_forward
            and why_sdpa(*like) is None
        )
    )
    heads = [visit.fitted(each, HEADS_FIRST) for each in (query, key, value)]
    visit.call_instead(_attend, visit.walk.tokens, module, *heads, options)
    return [TOKENS_FIRST, None]


def _update(tokens: Tokens, cache: str, keys: Tensor, values: Tensor, args: Any, kwargs: Any) -> Any:
    padded = [tokens.repad(each, HEADS_FIRST) for each in (keys, values)]
    return [tokens.unpad(each, HEADS_FIRST) for each in update_outside(cache, True, *padded, args, kwargs)]


def _cache(visit: Visit) -> Layout:
    """The cache holds the whole batch, with zeros at its padding."""
    cache, is_empty, keys, values, args, kwargs = visit.args
    require(is_empty and not visit.has_tokens((args, kwargs)))
    require(visit.axes_of(keys) == visit.axes_of(values) == HEADS_FIRST)
    visit.call_instead(_update, visit.walk.tokens, cache, keys, values, args, kwargs)
    return [HEADS_FIRST, HEADS_FIRST]


def install() -> None:
    RULES.update({attend_outside: _attention, update_outside: _cache, run_outside: elementwise})
    RULES[experts_outside] = elementwise
