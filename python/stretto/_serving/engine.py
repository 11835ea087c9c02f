"""The public `Engine`. It imports transformers only when one is made."""

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from stretto import _native
from stretto._core.arguments import autocast_on
from stretto._serving import rollout
from stretto._serving.completions import Completion, Reader, joined
from stretto._serving.requests import Options, Prompt, as_prompts, encoded, requests_for

if TYPE_CHECKING:
    from stretto._serving.encoding.encoder import Encoder
    from stretto._serving.encoding.inputs import Text

ModelOrName = nn.Module | str | os.PathLike[str]


class Engine:
    """Generates from a causal language model of transformers, many requests at a time, or embeds or reranks.

    It runs on the model's own weights, and patches a stock model. Any thread may call it. The model's files
    or its class decide whether `kind` is "generate", "embed" or "rerank". For the last two, see
    docs/embeddings.md.

    Args:
        model_or_name: a model, which keeps its device and its mode, or a name or a folder to load one from.
        tokenizer: a tokenizer or its name. Only a model that is loaded by name brings its own.
        max_length: the most tokens of a prompt and its completion together. By default, the model's limit.
        cache_bytes: the most memory for keys and values. By default, 85% of what is free on the GPU.
        cache_dtype: "fp8" halves that memory, and is not exact.
        exact: makes each log-probability equal the patched training pass's bit for bit, whatever the batch.
            To that end it also changes how the model trains. `explain` names any case that is not exact.
        speculate: how many tokens to guess ahead. The results stay the same.
        group: `torch.distributed.group.WORLD`, to divide a model that is loaded by name among its ranks.
            Every rank then makes the same calls of `generate` and `score`, or all but rank 0 call `follow`.
        draft: a smaller model or its name, to make the guesses. Otherwise they come from repeats.
        frozen: a promise that the model will not change, which lets the engine keep its cache between calls
            and batch separate calls together. By default it holds only for a model that is loaded by name.
    """

    def __init__(
        self,
        model_or_name: ModelOrName,
        tokenizer: Any = None,
        max_length: int | None = None,
        cache_bytes: int | None = None,
        cache_dtype: torch.dtype | str | None = None,
        exact: bool = True,
        speculate: int = 0,
        group: Any = None,
        *,
        draft: ModelOrName | None = None,
        frozen: bool | None = None,
    ) -> None:
        from stretto._serving import loading
        from stretto._serving.encoding import encoder, kinds
        from stretto._serving.encoding.loading import load_tokenizer
        from stretto._serving.served import Choices, Served

        is_own = loading.is_name(model_or_name)
        frozen = is_own or group is not None if frozen is None else frozen
        if group is not None and not frozen:
            raise ValueError(
                "`frozen` is False, but with `group` the engine cannot follow changes. Leave it out."
            )
        for name, flag in (("exact", exact), ("frozen", frozen)):
            if not isinstance(flag, bool):
                raise TypeError(f"`{name}` is {flag!r}, but must be True or False.")
        recipe = (kinds.recipe_for_name if is_own else kinds.recipe_for_model)(model_or_name)
        self.kind: str = "generate" if recipe is None else recipe.kind
        if tokenizer is None and is_own:
            tokenizer = model_or_name if recipe is None else load_tokenizer(model_or_name, recipe)
        tokenizer = loading.load_tokenizer(tokenizer) if loading.is_name(tokenizer) else tokenizer
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A processor has one inside.
        if self.tokenizer is not None and not hasattr(self.tokenizer, "backend_tokenizer"):
            raise TypeError(
                f"`tokenizer` is a {type(tokenizer).__name__}, but must be one of transformers that is "
                "backed by the tokenizers library. Load it with AutoTokenizer."
            )
        if recipe is not None:
            of_generating = {
                "cache_bytes": cache_bytes,
                "cache_dtype": cache_dtype,
                "draft": draft,
                "group": group,
            }
            for name, value in {**of_generating, "speculate": speculate or None}.items():
                if value is not None:
                    raise ValueError(f"`{name}` is given, but this model {self.kind}s. Leave it out.")
            self._encoder = encoder.Encoder(model_or_name, recipe, self.tokenizer, max_length, frozen)
            return
        self._served = Served(
            model_or_name,
            draft,
            Choices(max_length, cache_bytes, cache_dtype, exact, speculate, frozen, group),
        )
        self._loop = self._served.loop
        self._end_tokens = loading.end_tokens_of(
            self._served.model, self.tokenizer, self._loop.settings.vocabulary
        )
        self._rollouts = itertools.count()

    def generate(
        self,
        prompts: Sequence[Prompt] | Prompt,
        max_tokens: int = 256,
        temperature: float = 1.0,
        n: int = 1,
        seed: int | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Returns `n` completions for each prompt, in one flat list. docs/serving.md lists the options.

        A prompt is a text, token ids or the messages of a chat. If any is refused, nothing is generated.
        """
        self._require("generate", "generate")
        options |= {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}

        def complete() -> list[Completion]:
            ids = [encoded(each, self.tokenizer) for each in as_prompts(prompts)[0]]
            return self._complete(ids, n, Options.of(options), self._autocast(), self.tokenizer)

        return self._served.together(complete)

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Completion]:
        """Yields one completion in parts, with the options of `generate`. Closing it cancels the request."""
        self._require("stream", "generate")
        chosen, ids = Options.of(options), encoded(prompt, self.tokenizer)
        requests = self._requests([ids], 1, chosen)
        parts = self._parts(requests, chosen, self._autocast(), self.tokenizer)

        def started() -> Iterator[Any]:
            with contextlib.closing(parts):
                yield from (each and each[1] for each in parts)

        # A request that is refused raises here. And closing a generator cleans up only once it has started.
        next(stream := started())
        return stream

    def score(
        self, token_ids: Sequence[Prompt] | Prompt, temperature: float = 1.0, adapter: str | None = None
    ) -> list[Any]:
        """The log-probability of each token given those before it, which for the first token is None.

        For a list of sequences it returns a list of those lists.
        """
        self._require("score", "generate")
        return self._served.together(lambda: self._score(token_ids, temperature, adapter))

    def _score(self, token_ids: Any, temperature: float, adapter: str | None) -> list[Any]:
        sequences, is_one = as_prompts(token_ids)
        options = Options(max_tokens=0, temperature=temperature, adapter=adapter)
        requests = self._requests([encoded(each, self.tokenizer) for each in sequences], 1, options)
        for request in requests:
            request.scores_prompt = True
        jobs = self._loop.submit(requests, self._served.variant(self._autocast(), adapter))
        try:
            for job in jobs:
                self._loop.run_until(job.has_ended)
                job.raise_failure()
        finally:
            self._loop.cancel(jobs)
        scores = [[None, *(logprob for _, logprob, _ in job.scored)] for job in jobs]
        return scores[0] if is_one else scores

    def rollout(self, prompts: Sequence[Any], trainer: Any) -> dict[str, Any]:
        """The `rollout_func` of TRL's GRPOTrainer. It samples as the trainer's arguments say."""
        self._require("rollout", "generate")
        self._served.check_is_trained_by(trainer)
        ids, options = rollout.prompt_ids(prompts, trainer), rollout.options_of(trainer, next(self._rollouts))
        completions = self._complete(
            ids, 1, options, rollout.autocast_of(trainer, self._served.model.device), None
        )
        return {
            "prompt_ids": ids,
            "completion_ids": [each.token_ids for each in completions],
            "logprobs": [each.logprobs for each in completions],
        }

    def embed(
        self,
        texts: "Sequence[Text] | Text",
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> torch.Tensor:
        """The vectors as [texts, width], in fp32 on the CPU. A text may also be given as its token ids.

        `prompt`, or the model's own that is called `prompt_name`, goes before each text in place of the
        default one. A text that is too long is refused, unless `truncate`.
        """
        self._require("embed", "embed")
        return self._encoder.encode(texts, None, prompt, prompt_name, truncate)

    def rerank(
        self,
        query: "Text",
        texts: "Sequence[Text] | Text",
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
    ) -> list[float]:
        """The sigmoid of each text's logit, in the order given. A prompt goes before the query."""
        self._require("rerank", "rerank")
        return self._encoder.encode(texts, query, prompt, prompt_name, truncate).tolist()

    @property
    def encoder(self) -> "Encoder":
        """It has `embed` and `rerank` as two steps, so that a server can count tokens and merge requests."""
        self._require("encoder", "embed", "rerank")
        return self._encoder

    def follow(self) -> None:
        """On a rank of `group` other than 0, takes part in all of rank 0's calls until that calls `close`."""
        self._require("follow", "generate")
        self._served.follow(until_closed=True)

    def close(self) -> None:
        """Lets the ranks that follow return. Without `group` it does nothing."""
        if self.kind == "generate" and self._served.team is not None:
            self._served.team.close()

    def explain(self) -> str:
        """How the model is served, and whether it is exact. Call it under your training's autocast."""
        return (self._served if self.kind == "generate" else self._encoder).describe()

    def statistics(self) -> dict[str, int]:
        """The pages and the requests at this moment, and totals of steps, tokens, preemptions and guesses."""
        return (self._loop if self.kind == "generate" else self._encoder).statistics()

    def _require(self, member: str, *kinds: str) -> None:
        if self.kind not in kinds:
            raise ValueError(
                f"`{member}` needs a model that {'s or '.join(kinds)}s, but this engine's model "
                f"{self.kind}s. Call `{self.kind}`, or make an Engine with another model."
            )

    def _autocast(self) -> torch.dtype | None:
        return autocast_on(self._served.model.device)

    def _requests(
        self, prompts: Sequence[list[int]], samples: int, options: Options
    ) -> list[_native.Request]:
        if self._served.team is not None and not self._served.team.is_leader:
            raise RuntimeError("Only rank 0 of `group` can stream. Call `follow` on the others.")
        if options.stop_strings and self.tokenizer is None:
            raise ValueError(
                "`stop` is given, but the engine has no tokenizer. Pass one, or use `stop_token_ids`."
            )
        return requests_for(prompts, samples, options, self._end_tokens)

    def _complete(
        self,
        prompts: Sequence[list[int]],
        samples: int,
        options: Options,
        autocast: torch.dtype | None,
        tokenizer: Any,
    ) -> list[Completion]:
        requests = self._requests(prompts, samples, options)
        parts: list[list[Completion]] = [[] for _ in requests]
        for index, part in filter(
            None, self._parts(requests, options, autocast, tokenizer, bool(options.stop_strings))
        ):
            parts[index].append(part)
        return [joined(each) for each in parts]

    def _parts(
        self,
        requests: Sequence[_native.Request],
        options: Options,
        autocast: torch.dtype | None,
        tokenizer: Any,
        is_eager: bool = True,
    ) -> Generator[tuple[int, Completion] | None, None, None]:
        """Yields None once the requests are queued, and then each part with the index of its request.

        Unless `is_eager`, each completion comes as one part.
        """
        jobs = self._loop.submit(requests, self._served.variant(autocast, options.adapter))
        try:
            stop = options.stop_strings
            readers = [
                Reader(job, tokenizer, each.prompt, stop) for job, each in zip(jobs, requests, strict=True)
            ]
            yield None
            for index, reader in enumerate(readers):
                while not reader.is_done:
                    self._loop.run_until(reader.has_news if is_eager else reader.job.has_ended)
                    # Requests start in order, so only the next few can have news.
                    for other in range(index, len(readers)) if is_eager else [index]:
                        if readers[other].has_news():
                            part = readers[other].read()
                            if readers[other].is_done:
                                self._loop.cancel([jobs[other]])
                            yield other, part
                        elif not jobs[other].generated:
                            break
        finally:
            self._loop.cancel(jobs)
