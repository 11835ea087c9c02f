"""Turns a completion's tokens into text as they arrive."""

from collections.abc import Sequence
from typing import Any

# Some tokenizers drop the space before the first word, unless they have seen the end of the prompt.
_CONTEXT_TOKENS = 4


class Text:
    """It holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str], skips_special: bool = True
    ) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer, self._stop = tokenizer.backend_tokenizer, stop
        self._stream = DecodeStream(skip_special_tokens=skips_special)
        pieces = [self._stream.step(self._tokenizer, token) for token in prompt[-_CONTEXT_TOKENS:]]
        if pieces[-1] is None:
            self._stream = DecodeStream(skip_special_tokens=skips_special)
        self._undecoded: list[int] = []
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> tuple[str, int]:
        """Returns the text that is now certain, and how many of the tokens came before the end."""
        pieces = []
        for count, token in enumerate(tokens, 1):
            self._undecoded.append(token)
            if (piece := self._stream.step(self._tokenizer, token)) is not None:
                self._undecoded.clear()
                pieces.append(self._release(piece))
            if self.has_stopped:
                return "".join(pieces), count
        if is_last:
            pieces += [self._release(self._tokenizer.decode(self._undecoded)), self._held]
        return "".join(pieces), len(tokens)

    def _release(self, piece: str) -> str:
        if not self._stop:
            return piece
        text = self._held + piece
        if starts := [start for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(starts)]
        end = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stop)
        )
        self._held = text[end:]
        return text[:end]
