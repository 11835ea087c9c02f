"""The bytes of each token, for grammars and for lists of log-probabilities."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf


class _Decoded:
    """Describes a tokenizer that llguidance cannot read, by what each token adds to a text."""

    def __init__(self, tokenizer: Any, size: int, end_token: int) -> None:
        self._backend = backend = tokenizer.backend_tokenizer
        self.eos_token_id, self.bos_token_id = end_token, None
        self.special_token_ids = [i for i, each in backend.get_added_tokens_decoder().items() if each.special]
        before = [each for each in range(size) if each not in self.special_token_ids][:1]
        start = len(backend.decode(before))
        texts = backend.decode_batch([[*before, each] for each in range(size)], skip_special_tokens=False)
        self.tokens = [each[start:].encode() for each in texts]

    def __call__(self, text: str) -> list[int]:
        """llguidance finds that it takes no bytes, and then never assumes how a text is divided."""
        return self._backend.encode(text, add_special_tokens=False).ids


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self.size, self.end_tokens = tokenizer, size, list(end_tokens)
        added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.added = {each.content: token for token, each in added.items() if token < size}
        self.special = {token for token, each in added.items() if each.special}
        self._lock = threading.Lock()

    def load(self) -> llguidance.LLTokenizer:
        """The first call takes up to a second."""
        with self._lock:
            return self._tokens

    @functools.cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        size, ends = max(self.size, len(self._tokenizer)), self.end_tokens or [0]
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, size, ends)
        except ValueError:
            wrapper = llguidance.TokenizerWrapper(_Decoded(self._tokenizer, size, ends[0]))
            return llguidance.LLTokenizer(wrapper, eos_token=ends)

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def name_of(self, token: int) -> str:
        """A token that is only part of a character is spelled out, as OpenAI does."""
        found = self.bytes_of(token)
        try:
            return found.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{each:02x}" for each in found)
