"""The part of an Engine that embeds or reranks."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stretto._serving.attention import UnsupportedError
from stretto._serving.encoding import loading
from stretto._serving.encoding.forward import Forward
from stretto._serving.encoding.inputs import Inputs, Text, as_texts
from stretto._serving.encoding.kinds import model_in
from stretto._serving.encoding.probe import structure_of
from stretto._serving.encoding.recipe import Recipe
from stretto._serving.encoding.rows import Row, Tokens, row_tokens
from stretto._serving.loading import is_name
from stretto._serving.probe import length_limit
from stretto._serving.requests import integer

# A chunk is tokenized while the one before it runs. Sizes count characters or ids, and double from the first.
_FIRST_CHUNK, _LARGEST_CHUNK = 1 << 17, 1 << 21
_LAYOUTS = {
    "packed": "packed without padding",
    "padded": "sorted by length and padded",
    "by length": "batched only with those of the same length",
}


def _chunks(texts: Sequence[Any]) -> list[slice]:
    found, first, size, limit = [], 0, 0, _FIRST_CHUNK
    for index, text in enumerate(texts):
        if size >= limit:
            found.append(slice(first, index))
            first, size, limit = index, 0, min(2 * limit, _LARGEST_CHUNK)
        size += 1 + (len(text) if isinstance(text, str | list | tuple) else sum(getattr(text, "shape", ())))
    return [*found, slice(first, len(texts))]


class Encoder:
    """`tokenize` checks texts without running them, and `run` takes what any number of such calls returned.

    Any thread may call either.

    Attributes:
        kind: "embed" or "rerank".
        width: the number of values in a vector, which is 1 for a reranker.
        max_length: the most tokens of a text, or of a query and a text together.
        prompts: the model's own, by name.
        row_tokens: the most tokens in a batch, unless one text alone has more.
    """

    def __init__(
        self, given: Any, recipe: Recipe, tokenizer: Any, max_length: int | None, frozen: bool
    ) -> None:
        self.model = loading.load_model(given, recipe) if is_name(given) else model_in(given)
        loading.check_model(self.model, recipe)
        self.kind, self.prompts = recipe.kind, dict(recipe.prompts)
        self._recipe, self._classifies, self._frozen = recipe, recipe.pooling is None, frozen
        try:
            with torch.no_grad(), torch.autocast(self.model.device.type, enabled=False):
                self.structure = structure_of(self.model, self._classifies)
        except UnsupportedError as error:
            raise ValueError(
                f"Engine cannot serve {type(self.model).__name__}, because {error}. Use the model's own "
                "forward pass."
            ) from error.__cause__
        self.row_tokens = row_tokens(self.model.device, self.structure.token_width)
        self.max_length = self._max_length(max_length, tokenizer)
        self._inputs = Inputs(tokenizer, recipe, self.structure.vocabulary, self.max_length)
        if 0 < (types := getattr(self.model.config, "type_vocab_size", 0)) < self._inputs.types:
            raise ValueError(
                f"`tokenizer` gives {self._inputs.types} token types, but the model has {types}. Pass the "
                "model's own tokenizer."
            )
        self.width = self._width()
        loading.patch_for_inference(self.model)
        self._lock = threading.Lock()
        self._forward: Forward | None = None
        self._totals = {"texts": 0, "tokens": 0, "steps": 0}

    def tokenize(
        self,
        texts: Sequence[Text] | Text,
        query: Text | None = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> list[Tokens]:
        """Raises ValueError or TypeError for any input that `run` cannot take. A reranker needs `query`."""
        return self._inputs.tokenize(
            as_texts(texts), self._inputs.asked(query, prompt, prompt_name, truncate)
        )

    def run(self, tokens: Sequence[Tokens]) -> Tensor:
        """The vectors as [texts, width], or the scores as [texts], in fp32 on the CPU."""
        if not all(isinstance(each, Tokens) for each in tokens):
            raise TypeError("`tokens` must be a list of what `tokenize` returns. Call that first.")
        order = sorted(range(len(tokens)), key=lambda index: -len(tokens[index]))
        ordered = [tokens[index] for index in order]
        with torch.inference_mode(False), torch.no_grad():
            results = torch.empty(len(tokens), self.width, dtype=torch.float32, device="cpu")
            if tokens:
                results[order] = torch.cat(list(self._batches(ordered))).cpu()
            return results if self.kind == "embed" else results[:, 0].sigmoid()

    def encode(
        self, texts: Any, query: Any, prompt: str | None, prompt_name: str | None, truncate: bool
    ) -> Tensor:
        """Like `run` on what `tokenize` returns, but another thread tokenizes ahead."""
        listed, asked = as_texts(texts), self._inputs.asked(query, prompt, prompt_name, truncate)
        first, *others = _chunks(listed)
        tokens, parts = self._inputs.tokenize(listed[first], asked), []
        with ThreadPoolExecutor(1, "stretto-tokenizer") as pool:
            for chunk in others:
                ahead = pool.submit(self._inputs.tokenize, listed[chunk], asked, chunk.start)
                parts.append(self.run(tokens))
                tokens = ahead.result()
        results = torch.cat([*parts, self.run(tokens)])
        if len(faulty := (~results.isfinite()).nonzero()):
            raise FloatingPointError(
                f"The result for `texts[{faulty[0, 0]}]` is not finite. Check the model's weights, or run it "
                "in bf16 or fp32."
            )
        return results

    def statistics(self) -> dict[str, int]:
        return dict(self._totals)

    def describe(self) -> str:
        recipe, reason = self._recipe, self.structure.why_not_packed
        steps = (
            ["its classifier"]
            if recipe.pooling is None
            else [f"{' and '.join(recipe.pooling.modes)} pooling"]
        )
        steps += [type(each).__name__ for each in recipe.steps]
        source = "its sentence-transformers files" if recipe.is_from_files else "default, as it has no files"
        lines = [
            f"{type(self.model).__name__} on {self.model.device} {self.kind}s, up to {self.max_length} "
            "tokens a text",
            f"Batches: up to {self.row_tokens} tokens, {_LAYOUTS[self.structure.layout]}"
            + ("" if reason is None else f", because {reason}"),
            f"Result: {', '.join(steps)}, "
            + (f"to {self.width} values" if self.kind == "embed" else "then a sigmoid")
            + f", by {source}",
        ]
        if any(self.prompts.values()):
            lines.append(f"Prompts: {', '.join(self.prompts)}. The default is {recipe.default_prompt!r}")
        return "\n".join(lines)

    def _max_length(self, chosen: int | None, tokenizer: Any) -> int:
        limit, why = length_limit(self.model.config.get_text_config())
        if self.structure.positions is not None and (first := self.structure.positions.first):
            limit, why = limit - first, f"{why} less the {first} that it skips"
        if chosen is None:
            return min(limit, self._recipe.max_length or int(getattr(tokenizer, "model_max_length", limit)))
        if not 1 <= integer("max_length", chosen) <= limit:
            raise ValueError(f"`max_length` is {chosen}, but must be from 1 to {limit}, {why}.")
        return int(chosen)

    def _width(self) -> int:
        pooling, width = self._recipe.pooling, self.structure.token_width
        if pooling is None:
            return 1
        if pooling.token_width not in (None, width) and self._recipe.steps.state_dict():
            raise ValueError(
                f"The model's pooling is for {pooling.token_width} values a token, but "
                f"{type(self.model).__name__} gives {width}. Save it again with its own files."
            )
        empty = torch.empty(0, width * len(pooling.modes), dtype=torch.float32, device="cpu")
        return self._recipe.steps(empty)[:, : self._recipe.kept_width].shape[1]

    def _current_forward(self) -> Forward:
        """Unless the model is frozen it is a new one, because nothing reports every change of a module."""
        with self._lock:
            if self._forward is not None:
                return self._forward
            forward = Forward(self.model, self._classifies, self.structure.layout, self.structure.positions)
            self._recipe.steps.to(forward.device)
            self._forward = forward if self._frozen else None
            return forward

    def _batches(self, tokens: Sequence[Tokens]) -> Iterator[Tensor]:
        """Nothing here waits for a GPU. Other threads get their turn between two batches."""
        forward, recipe = self._current_forward(), self._recipe
        for texts in forward.batches([len(each) for each in tokens], self.row_tokens):
            row = Row(tokens[texts])
            with self._lock:
                found, starts = forward(row)
                for name, count in (("texts", len(starts)), ("tokens", len(row.ids)), ("steps", 1)):
                    self._totals[name] += count
            if recipe.pooling is not None:
                with torch.autocast(forward.device.type, enabled=False):
                    found = recipe.steps(recipe.pooling(found, starts, row))[:, : recipe.kept_width]
            yield found
