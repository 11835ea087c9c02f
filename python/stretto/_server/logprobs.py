"""Lists log-probabilities in the two forms that OpenAI has."""

import codecs
from collections.abc import Iterator
from typing import Any

from stretto._server.tickets import Part
from stretto._server.vocabulary import Vocabulary

_LOWEST = -9999.0  # JSON has no infinity.
# A token, its log-probability, and those of the likeliest tokens. A prompt's first token has no values.
Row = tuple[int, float | None, dict[int, float]]


def rows_of(part: Part) -> Iterator[Row]:
    tops = part.top_logprobs or [{}] * len(part.token_ids)
    return zip(part.token_ids, part.logprobs, tops, strict=True)


def of_chat(part: Part, vocabulary: Vocabulary) -> dict[str, Any]:
    def entry(token: int, logprob: Any) -> dict[str, Any]:
        name, spelling = vocabulary.name_of(token), list(vocabulary.bytes_of(token))
        return {"token": name, "logprob": max(logprob, _LOWEST), "bytes": spelling}

    content = [
        {**entry(token, logprob), "top_logprobs": [entry(*each) for each in top.items()]}
        for token, logprob, top in rows_of(part)
    ]
    return {"content": content, "refusal": None}


class Columns:
    """The lists of one text completion. It counts characters from one part to the next."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._offset = vocabulary, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lists = self._empty()

    def add(self, rows: Iterator[Row] | list[Row], echoed: str = "") -> None:
        """A special token takes no room in the text, unless an echoed prompt spells it."""
        name_of = self._vocabulary.name_of
        for token, logprob, top in rows:
            # Two tokens may have one name, and then the likelier comes last and stays.
            ranked = (
                [] if logprob is None else sorted({**top, token: logprob}.items(), key=lambda each: each[1])
            )
            named = {name_of(each): max(value, _LOWEST) for each, value in ranked}
            self._lists["tokens"].append(name := name_of(token))
            self._lists["token_logprobs"].append(None if logprob is None else max(logprob, _LOWEST))
            self._lists["top_logprobs"].append(dict(reversed(named.items())) or None)
            self._lists["text_offset"].append(self._offset)
            if token not in self._vocabulary.special or echoed.startswith(name, self._offset):
                self._offset += len(self._decoder.decode(self._vocabulary.bytes_of(token)))
        if echoed:
            self._offset = len(echoed)

    def take(self) -> dict[str, list[Any]]:
        lists, self._lists = self._lists, self._empty()
        return lists

    @staticmethod
    def _empty() -> dict[str, list[Any]]:
        return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
