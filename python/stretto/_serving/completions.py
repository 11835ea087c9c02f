"""What a request has produced, as tokens and as text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from stretto._serving.text import Text

# A token, its log-probability, and the same for each alternative.
Drawn = tuple[int, float, list[tuple[int, float]]]
_INVALID = "the model's logits held NaN or infinity, or `logit_bias` forbade every token"


@dataclasses.dataclass
class Completion:
    """The result of `Engine.generate`, or a part of one from `Engine.stream`."""

    token_ids: list[int]  # They include a stop token, and the tokens of a stop string.
    logprobs: list[float]  # They include the temperature, but no filter, bias or penalty.
    text: (
        str | None
    )  # It has no special tokens and ends before a stop string. Without a tokenizer it is None.
    finish_reason: str | None  # "stop" or "length". In a stream, only the last part has one.
    # For each token, the log-probabilities of the `top_logprobs` likeliest tokens, by their ids.
    top_logprobs: list[dict[int, float]]


class Job:
    """A request in the native engine. The thread that steps adds to it, while any other may read it."""

    def __init__(self, number: int) -> None:
        self.id = number
        self.scored: list[Drawn] = []
        self.generated: list[Drawn] = []
        self.finish: str | None = None  # It is set last.
        self._failure: str | None = None

    def add(self, scored: list[Drawn], generated: list[Drawn], finish: str | None) -> None:
        self.scored += scored
        self.generated += generated
        if finish == "invalid":
            self.fail(_INVALID)
        else:
            self.finish = finish

    def has_ended(self) -> bool:
        return self.finish is not None

    def fail(self, reason: str) -> None:
        self._failure, self.finish = reason, "failed"

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise RuntimeError(f"A request failed after {len(self.generated)} tokens: {self._failure}.")


class Reader:
    """Reads a job part by part, and ends it at a stop string."""

    def __init__(
        self, job: Job, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str], skips_special: bool = True
    ) -> None:
        self.job, self.is_done = job, False
        self._text = None if tokenizer is None else Text(tokenizer, prompt, stop, skips_special)
        self._count = 0

    def has_news(self) -> bool:
        return not self.is_done and (self.job.finish is not None or len(self.job.generated) > self._count)

    def read(self) -> Completion:
        """All that is new. After a part with a `finish_reason`, the caller cancels the job."""
        finish = self.job.finish
        new, text = self.job.generated[self._count :], None
        if self._text is not None:
            text, taken = self._text.add([token for token, _, _ in new], is_last=finish is not None)
            if self._text.has_stopped:
                new, finish = new[:taken], "stop"
        if finish == "failed":
            self.job.raise_failure()
        self._count += len(new)
        self.is_done = finish is not None
        return Completion(
            [token for token, _, _ in new],
            [logprob for _, logprob, _ in new],
            text,
            finish,
            [dict(others) for _, _, others in new if others],
        )


def joined(parts: Sequence[Completion]) -> Completion:
    return Completion(
        [token for part in parts for token in part.token_ids],
        [logprob for part in parts for logprob in part.logprobs],
        None if parts[0].text is None else "".join(part.text or "" for part in parts),
        parts[-1].finish_reason,
        [others for part in parts for others in part.top_logprobs],
    )
