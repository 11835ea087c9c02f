"""Turns a completion's tokens into text as they arrive."""

from collections.abc import Sequence
from typing import Any

# Some tokenizers drop the space before the first word, unless they have seen the end of the prompt. One of
# these sizes starts between two characters.
_CONTEXT_SIZES = (4, 5, 6, 7)


class Text:
    """It holds back half a character, and whatever may turn out to begin a stop string."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int], stop: Sequence[str], skips_special: bool = True
    ) -> None:
        self._tokenizer, self._stop, self._skips_special = tokenizer.backend_tokenizer, stop, skips_special
        for size in _CONTEXT_SIZES:
            self._restart()
            if [self._step(token) for token in prompt[-size:]][-1] is not None:
                break
        else:
            self._restart()
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> tuple[str, int]:
        """Returns the text that is now certain, and how many of the tokens came before the end."""
        pieces = []
        for count, token in enumerate(tokens, 1):
            if (piece := self._step(token)) is not None:
                pieces.append(self._release(piece))
            if self.has_stopped:
                return "".join(pieces), count
        if is_last:
            pieces += [
                self._release(self._tokenizer.decode(self._undecoded, self._skips_special)),
                self._held,
            ]
        return "".join(pieces), len(tokens)

    def _restart(self) -> None:
        from tokenizers.decoders import DecodeStream

        self._stream = DecodeStream(skip_special_tokens=self._skips_special)
        self._undecoded: list[int] = []

    def _step(self, token: int) -> str | None:
        """One bad byte makes some tokenizers take back the bytes before it, on which their stream raises."""
        self._undecoded.append(token)
        try:
            piece: str | None = self._stream.step(self._tokenizer, token)
        except Exception:  # The library raises no narrower kind.
            piece = self._tokenizer.decode(self._undecoded, self._skips_special)
            self._restart()
            self._stream.step(self._tokenizer, token)
        if piece is not None:
            self._undecoded.clear()
        return piece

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
