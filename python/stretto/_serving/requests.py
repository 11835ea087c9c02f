"""Turns a caller's prompts and options into native requests. It checks types, and C++ checks values."""

import collections
import dataclasses
import itertools
import numbers
import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from stretto import _native

# A text, token ids, or the messages of a chat.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | torch.Tensor
MAX_SAMPLES = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Engine.generate` and `Engine.stream`, which docs/serving.md describes."""

    max_tokens: int = 256
    temperature: float = 1.0
    seed: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    top_logprobs: int = 0
    adapter: str | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """None stands for a keyword's default."""
        known = [each.name for each in dataclasses.fields(cls)]
        for name in keywords.keys() - known:
            raise TypeError(f"`{name}` is not an option of the engine. Those are {', '.join(known)}.")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    @property
    def stop_strings(self) -> list[str]:
        found = (
            [self.stop]
            if isinstance(self.stop, str) or not isinstance(self.stop, Iterable)
            else list(self.stop)
        )
        if not all(isinstance(each, str) and each for each in found):
            raise ValueError(
                f"`stop` is {reprlib.repr(self.stop)}, but must be texts that are not empty. For tokens, use "
                "`stop_token_ids`."
            )
        return found


def integer(name: str, value: Any, bits: int = 64) -> int:
    """`name` may also be a phrase."""
    label = name if " " in name else f"`{name}`"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{label} is {reprlib.repr(value)}, but must be an integer.")
    if abs(found := operator.index(value)) >= 1 << (bits - 1):
        raise ValueError(f"{label} is {found}, which is far out of range.")
    return found


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` is {reprlib.repr(value)}, but must be a number.")
    return float(value)


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def token_ids(name: str, values: Any) -> list[int]:
    values = _as_list(values)
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"`{name}` is {reprlib.repr(values)}, but must be a list of token ids.")
    found = list(values)
    if _native.are_int32(found):  # Checking long prompts' ids here would take as long as several steps.
        return found
    return [integer(f"A token id in `{name}`", each, 32) for each in found]


def as_prompts(prompts: Any) -> tuple[list[Any], bool]:
    """Returns a list of prompts, and whether it was given just one in place of a list."""
    prompts = _as_list(prompts)
    if isinstance(prompts, str):
        return [prompts], True
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise TypeError(
            f"`prompts` is a {type(prompts).__name__}, but must be a list of texts, of chats or of lists of "
            "token ids, without padding."
        )
    found = list(prompts)
    is_one = bool(found) and isinstance(found[0], numbers.Number | Mapping)
    return [found] if is_one else found, is_one


def encoded(prompt: Any, tokenizer: Any, **template_options: Any) -> list[int]:
    is_chat = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)
    if not (is_chat or isinstance(prompt, str)):
        return token_ids("prompt", prompt)
    if tokenizer is None:
        raise ValueError(
            "A prompt is text, but the engine has no tokenizer. Pass `tokenizer` to Engine, or give token "
            "ids."
        )
    if is_chat:
        found = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=True, **template_options
        )
    else:
        # A text that came from a chat template has its BOS token already.
        has_bos = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        found = tokenizer(prompt, add_special_tokens=not has_bos)
    return list(found["input_ids"])


def requests_for(
    prompts: Sequence[list[int]], samples: int, options: Options, end_tokens: Sequence[int]
) -> list[_native.Request]:
    """A prompt's samples come together. Their numbers go on counting if the prompt comes again."""
    if not 1 <= integer("n", samples) <= MAX_SAMPLES:
        raise ValueError(f"`n` is {samples}, but must be from 1 to {MAX_SAMPLES}.")
    common = _common_request(options, end_tokens)
    copies: dict[tuple[int, ...], Iterator[int]] = collections.defaultdict(itertools.count)
    found = []
    for prompt in prompts:
        common.prompt = prompt
        for sample in itertools.islice(copies[tuple(prompt)], samples):
            common.sample = sample
            found.append(_native.Request(common))
    return found


def _common_request(options: Options, end_tokens: Sequence[int]) -> _native.Request:
    request = _native.Request()
    for name in ("temperature", "top_p", "min_p"):
        setattr(request.distribution, name, number(name, getattr(options, name)))
    for name in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        setattr(request, name, number(name, getattr(options, name)))
    request.distribution.top_k = integer("top_k", options.top_k)
    request.max_tokens = integer("max_tokens", options.max_tokens)
    request.top_logprobs = integer("top_logprobs", options.top_logprobs)
    if options.seed is not None:
        request.seed = integer("seed", options.seed, 65) % 2**64
    elif request.distribution.temperature != 0 and request.max_tokens > 0:
        request.seed = int(torch.randint(2**62, (), device="cpu"))
    own = token_ids("stop_token_ids", options.stop_token_ids)
    request.stop_token_ids = own if options.ignore_eos else [*own, *end_tokens]
    if not isinstance(biases := options.logit_bias or {}, Mapping):
        raise TypeError(f"`logit_bias` is {reprlib.repr(biases)}, but must map token ids to numbers.")
    request.logit_bias = {
        integer("A token id in `logit_bias`", token, 32): number("logit_bias", bias)
        for token, bias in biases.items()
    }
    return request
