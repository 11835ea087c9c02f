"""Runs calibration text through a model, a layer at a time, to see what each weight multiplies."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import AutoTokenizer

from stretto._ops.quantize.moments import Moments
from stretto._patching.module_copies import copy_tree
from stretto._patching.state import ATTRIBUTE
from stretto.hf._structure import outermost_models

PASSAGE_TOKENS, MIN_TOKENS, MAX_TOKENS = 2048, 64, 2**18
_KINDS = "a text, a list of texts, or token ids as a tensor or a list of them"


def _owner_in(model: nn.Module) -> Any:
    if len(owners := outermost_models(model)) != 1:
        raise ValueError(f"`calibration` needs one transformers model, but `model` holds {len(owners)}.")
    return owners[0]


def _tokenizer_of(owner: Any) -> Any:
    problem = f"`calibration` is text, but the model's source {owner.name_or_path!r} has no tokenizer."
    try:
        tokenizer = AutoTokenizer.from_pretrained(owner.name_or_path, trust_remote_code=False)
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"{problem} Pass `tokenizer`.") from error
    if len(tokenizer) <= len(
        tokenizer.all_special_ids
    ):  # transformers makes one up if the files are missing.
        raise ValueError(f"{problem} Pass `tokenizer`.")
    return tokenizer


def _passages_of_text(text: str, tokenizer: Any, length: int) -> list[Tensor]:
    """Each starts as the tokenizer starts a text."""
    start = [each for each in tokenizer("").input_ids[:1] if each == tokenizer.bos_token_id]
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
    step = length - len(start)
    return [torch.tensor(start + ids[first : first + step]) for first in range(0, len(ids), step)]


def _passages_of_ids(given: Any, length: int) -> list[Tensor]:
    is_list = isinstance(given, list | tuple) and all(isinstance(each, int) for each in given)
    ids = torch.tensor(given, dtype=torch.int64) if is_list else given
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64) or ids.dim() == 0:
        found = f"{ids.dtype} {list(ids.shape)}" if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
        raise TypeError(f"`calibration` holds {found}, but must be {_KINDS}.")
    return [each for row in torch.atleast_2d(ids).flatten(0, -2) for each in row.split(length) if len(each)]


def passages_of(model: nn.Module, calibration: Any, tokenizer: Any) -> list[Tensor]:
    """Of more than MAX_TOKENS, they are an even sample."""
    owner, passages = _owner_in(model), []
    length = min(PASSAGE_TOKENS, owner.config.get_text_config().max_position_embeddings)
    is_one = isinstance(calibration, str | Tensor | dict) or not hasattr(calibration, "__len__")
    is_one = is_one or hasattr(calibration, "keys") or isinstance(next(iter(calibration), None), int)
    for each in [calibration] if is_one else calibration:
        if isinstance(each, str):
            tokenizer = _tokenizer_of(owner) if tokenizer is None else tokenizer
            passages += _passages_of_text(each, tokenizer, length)
        else:
            passages += _passages_of_ids(each, length)
    if (count := sum(map(len, passages))) < MIN_TOKENS:
        raise ValueError(
            f"`calibration` has {count} tokens, but needs at least {MIN_TOKENS}, and many thousands are "
            "better. Give the text itself, and not the name of a file."
        )
    vocabulary, ids = (
        owner.get_input_embeddings().num_embeddings,
        torch.cat([each.cpu() for each in passages]),
    )
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"`calibration` has the token {outside[0]}, but the model's are 0 to {vocabulary - 1}. Use its "
            "own tokenizer."
        )
    return passages[:: -(-count // MAX_TOKENS)]


def _as_stock(_: nn.Module, twin: Any) -> None:
    """The twin runs its class's code in evaluation mode, and takes hooks that the model never sees."""
    for name in ("forward", "_compiled_call_impl", ATTRIBUTE):
        vars(twin).pop(name, None)
    vars(twin).update(training=False, _forward_pre_hooks=OrderedDict(), _forward_hooks=OrderedDict())


class Inputs:
    """What one layer's modules were given, by their paths."""

    def __init__(self) -> None:
        self.moments: dict[str, Moments] = {}
        self._routed: list[tuple[Tensor, Tensor]] = []

    def watch(self, path: str, module: Any, device: torch.device) -> None:
        if isinstance(module, nn.Linear):
            moments = self.moments[path] = Moments(module.in_features, device)
            module.register_forward_pre_hook(lambda _, args: moments.add(args[0]) and None)
        else:
            module.register_forward_pre_hook(lambda _, args: self._routed.append(args[:2]))

    def of_experts(self, experts: Any) -> Iterator[dict[str, Moments]]:
        """For each expert, from the tokens that were routed to it."""
        x, ids = (torch.cat(each) for each in zip(*self._routed, strict=True))
        for expert, (w13, w2) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            first, second, w13 = Moments(w13.shape[1], x.device), Moments(w2.shape[1], x.device), w13.to(x)
            for rows in x[(ids == expert).any(-1)].split(PASSAGE_TOKENS):
                first.add(rows)
                second.add(experts._apply_gate(F.linear(rows, w13)))
            yield {"gate_up_proj": first, "down_proj": second}


class Calibration:
    """Holds the hidden states of all passages, which `through` takes from one layer to the next."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], passages: Sequence[Tensor]) -> None:
        self._hidden: list[Tensor] = []
        self._calls: dict[nn.Module, list[tuple[Any, Any]]] = {each: [] for each in layers}

        def recording(layer: nn.Module, twin: Any) -> None:
            def forward(hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                if layer is layers[0]:
                    self._hidden.append(hidden)
                self._calls[layer].append((args, kwargs))
                return hidden

            _as_stock(layer, twin)
            if layer in self._calls:
                vars(twin)["forward"] = forward

        decoder = copy_tree(_owner_in(model).get_decoder(), recording)
        with torch.no_grad():
            for ids in passages:
                decoder(input_ids=ids[None].to(decoder.get_input_embeddings().weight.device), use_cache=False)

    def through(self, layer: nn.Module, paths: Sequence[str], device: torch.device) -> Inputs:
        """Runs the next layer on `device`, with its original weights."""

        def on_device(original: nn.Module, twin: Any) -> None:
            _as_stock(original, twin)
            for kind in ("_parameters", "_buffers"):
                vars(twin)[kind] = moved(vars(original)[kind])

        def moved(tree: Any) -> Any:
            return tree_map_only(Tensor, lambda each: each.to(device), tree)

        twin, inputs = copy_tree(layer, on_device), Inputs()
        for path in paths:
            inputs.watch(path, twin.get_submodule(path), device)
        for index, call in enumerate(self._calls.pop(layer)):
            args, kwargs = moved(call)
            self._hidden[index] = twin(self._hidden[index].to(device), *args, **kwargs)
        return inputs
