"""Turns a caller's texts or token ids into checked `Tokens`. It changes no state, so any thread may do so."""

import copy
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from tokenizers import normalizers
from torch import Tensor

from stretto._serving.encoding.recipe import Recipe
from stretto._serving.encoding.rows import Integers, Tokens
from stretto._serving.encoding.template import shares, template_of

Text = str | Sequence[int] | Tensor


class Asked(NamedTuple):
    """What all texts of one call share."""

    prompt: str
    is_prompt_given: bool  # By the caller, and not as the model's default.
    query: Integers | None
    skipped: int
    truncates: bool


def as_texts(texts: Any) -> list[Any]:
    """One text, or one list of ids, counts as a list of one."""
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, Tensor):
        texts = texts.detach().cpu().numpy()
    is_scalar = getattr(texts, "ndim", None) == 0
    if isinstance(texts, bytes | Mapping | Set) or not isinstance(texts, Iterable) or is_scalar:
        raise TypeError(
            f"`texts` is a {type(texts).__name__}, but must be a list of texts or of lists of token ids, "
            "without padding."
        )
    found = list(texts)
    return [found] if found and all(isinstance(each, numbers.Integral) for each in found) else found


def _private_backend(tokenizer: Any, lowers_case: bool) -> Any:
    """transformers sets the padding and the truncation of its own in every call, so that cannot be shared."""
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    if lowers_case:
        own: Any = backend.normalizer
        is_sequence = isinstance(own, normalizers.Sequence)
        steps = [] if own is None else list(own) if is_sequence else [own]
        if not any(isinstance(each, normalizers.Lowercase) for each in steps):
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return backend


class Inputs:
    def __init__(self, tokenizer: Any, recipe: Recipe, vocabulary: int, max_length: int) -> None:
        self._recipe, self._vocabulary, self._max_length = recipe, vocabulary, max_length
        self._tokenizer, self.types = tokenizer, 1
        if tokenizer is None:
            if recipe.kind == "rerank":
                raise ValueError(
                    "A reranker joins each pair as its tokenizer says. Pass `tokenizer` to Engine."
                )
            return
        self._backend = _private_backend(tokenizer, recipe.lowers_case)
        self._template = template_of(self._backend, parts := 2 if recipe.kind == "rerank" else 1)
        self._special = frozenset(tokenizer.all_special_ids)
        self._cuts_start = tokenizer.truncation_side == "left"
        self._may_overflow = max(self._backend.get_vocab().values()) >= vocabulary
        if "token_type_ids" in tokenizer.model_input_names:
            self.types = 1 + int(self._template.types([np.zeros(1, np.int64)] * parts).max())
        if max_length < self._template.added + parts:
            raise ValueError(
                f"`max_length` is {max_length}, which leaves no room beside {self._template.added} special "
                "tokens. Raise it."
            )

    def asked(self, query: Any, prompt: Any, prompt_name: Any, truncate: Any) -> Asked:
        if not isinstance(truncate, bool):
            raise TypeError(f"`truncate` is {truncate!r}, but must be True or False.")
        chosen, pooling = self._prompt(prompt, prompt_name), self._recipe.pooling
        is_given = bool(chosen) and (prompt, prompt_name) != (None, None)
        skipped = 0
        if chosen and self._tokenizer is not None and pooling is not None and not pooling.includes_prompt:
            ids = self._backend.encode(chosen).ids
            skipped = len(ids) - (bool(ids) and ids[-1] in self._special)
        if self._recipe.kind == "embed":
            if query is not None:
                raise ValueError("`query` is given, but this model embeds each text alone. Leave it out.")
            return Asked(chosen, is_given, None, skipped, truncate)
        if isinstance(query, str):
            return Asked("", False, self._encoded([chosen + query], ["`query`"])[0], skipped, truncate)
        if is_given:
            raise ValueError("A prompt is given, but `query` is token ids. Put the prompt's ids before them.")
        return Asked("", False, self._ids(query, "`query`"), 0, truncate)

    def tokenize(self, texts: Sequence[Any], asked: Asked, first: int = 0) -> list[Tokens]:
        """Errors count the texts from `first`."""
        names = [f"`texts[{first + index}]`" for index in range(len(texts))]
        written = [index for index, each in enumerate(texts) if isinstance(each, str)]
        encoded = iter(
            self._encoded([asked.prompt + texts[each] for each in written], [names[each] for each in written])
        )
        found = []
        for text, name in zip(texts, names, strict=True):
            if isinstance(text, str) or asked.query is not None:
                ids = next(encoded) if isinstance(text, str) else self._ids(text, name)
                found.append(self._joined([ids] if asked.query is None else [asked.query, ids], asked, name))
            elif asked.is_prompt_given:
                raise ValueError(f"A prompt is given, but {name} is token ids. Put the prompt's ids in them.")
            else:
                found.append(self._whole(self._ids(text, name), asked, name))
            if len(found[-1]) <= found[-1].skipped:
                raise ValueError(f"{name} has no tokens of its own, so it has no vector. Leave it out.")
        return found

    def _prompt(self, prompt: Any, name: Any) -> str:
        if prompt is not None and name is not None:
            raise ValueError(f"`prompt` is {prompt!r} and `prompt_name` is {name!r}. Give only one of them.")
        if name is not None:
            if name not in (known := list(self._recipe.prompts)):
                raise ValueError(
                    f"`prompt_name` is {name!r}, but the model's prompts are {known}. Name one of them, or "
                    "give the text as `prompt`."
                )
            return self._recipe.prompts[name]
        if not isinstance(prompt, str | None):
            raise TypeError(f"`prompt` is {reprlib.repr(prompt)}, but must be a text.")
        if prompt:
            _check_unicode(prompt, "`prompt`")
        return self._recipe.default_prompt if prompt is None else prompt

    def _encoded(self, texts: list[str], names: list[str]) -> list[Integers]:
        """They get no special tokens. The tokenizer uses every core, and releases the GIL meanwhile."""
        if not texts:
            return []
        if self._tokenizer is None:
            raise ValueError(
                f"{names[0]} is text, but the engine has no tokenizer. Pass `tokenizer` to Engine, or give "
                "token ids."
            )
        if self._tokenizer.chat_template is not None and not self._recipe.is_from_files:
            raise ValueError(
                f"{names[0]} is text, but the tokenizer has a chat template, and the model has no "
                "sentence-transformers files to say whether that applies. Give token ids, or set the "
                "tokenizer's `chat_template` to None."
            )
        for text, name in zip(texts, names, strict=True):
            _check_unicode(text, name)
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        found = [np.array(each.ids, np.int64) for each in encodings]
        for ids, name in zip(found, names, strict=True) if self._may_overflow else ():
            self._check_range(ids, name, "Pass the model's own tokenizer.")
        return found

    def _ids(self, given: Any, name: str) -> Integers:
        try:
            ids = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
        except (ValueError, TypeError, RuntimeError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise TypeError(f"{name} is {reprlib.repr(given)}, but must be a text or a list of token ids.")
        self._check_range(ids, name, "Use the model's own tokenizer.")
        return ids.astype(np.int64)

    def _check_range(self, ids: Integers, name: str, remedy: str) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self._vocabulary)]):
            raise ValueError(
                f"{name} has the token id {outside[0]}, but the model's are 0 to {self._vocabulary - 1}. "
                f"{remedy}"
            )

    def _check_length(self, length: int, asked: Asked, name: str) -> None:
        if length > self._max_length and not asked.truncates:
            counted = " with the query" if asked.query is not None else ""
            raise ValueError(
                f"{name} has {length} tokens{counted}, but the limit is {self._max_length}. Shorten or split "
                "it, or pass `truncate=True`."
            )

    def _joined(self, parts: list[Integers], asked: Asked, name: str) -> Tokens:
        lengths, room = [len(each) for each in parts], self._max_length - self._template.added
        if sum(lengths) > room:
            self._check_length(sum(lengths) + self._template.added, asked, name)
            parts = [
                part[len(part) - kept :] if self._cuts_start else part[:kept]
                for part, kept in zip(parts, shares(lengths, room), strict=True)
            ]
        types = self._template.types(parts) if self.types > 1 else None
        return Tokens(self._template.ids(parts), types, asked.skipped)

    def _whole(self, ids: Integers, asked: Asked, name: str) -> Tokens:
        """These ids are all that the model gets. If they have the usual special tokens, a cut keeps those."""
        self._check_length(len(ids), asked, name)
        if self._tokenizer is None:
            return Tokens(ids[: self._max_length])
        if len(ids) > self._max_length or self.types > 1:
            start, end = self._template.gaps
            inner = ids[len(start) : len(ids) - len(end)]
            if np.array_equal(self._template.ids([inner]), ids):
                return self._joined([inner], asked._replace(skipped=0), name)
        return Tokens(ids[-self._max_length :] if self._cuts_start else ids[: self._max_length])


def _check_unicode(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has the lone surrogate {text[error.start]!a}, which is no character. Decode its source "
            "again."
        ) from None
