"""Gives the engine the mask of each token that a grammar limits."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterable

from llguidance import LLMatcher

from stretto._server.vocabulary import Vocabulary

# It yields the mask for a token, and is sent the token that was drawn.
Masks = Generator[bytes, int, None]
_ANY = b""
SLOW_MASK_SECONDS = 0.25


class Constraints:
    """Makes the argument of `Request.constrain` for each choice of a request.

    Masks are computed in the engine's step, where a slow one holds every request up. So once one has failed
    or two have been slow, no other is computed for any of the choices. One slow mask may be the garbage
    collector's doing.
    """

    def __init__(self, masks: Callable[[], Masks], vocabulary: Vocabulary) -> None:
        self._masks, self._vocabulary = masks, vocabulary
        self._slow_masks, self.has_failed = 0, False

    def for_a_choice(self) -> Callable[[int, int | None], bytes]:
        masks = self._masks()
        # A step that is repeated asks again.
        return functools.lru_cache(1)(lambda _, last: self._next(masks, last))

    def _next(self, masks: Masks, last: int | None) -> bytes:
        """An exception would fail the whole step, where an empty mask fails only this request."""
        if not self.has_failed:
            start = time.thread_time()
            with contextlib.suppress(Exception):
                mask = next(masks) if last is None else masks.send(last)
                self._slow_masks += time.thread_time() - start > SLOW_MASK_SECONDS
                if self._slow_masks < 2:
                    return mask
        self.has_failed = True
        return _nothing(self._vocabulary)


def _nothing(vocabulary: Vocabulary) -> bytes:
    return bytes(-(-vocabulary.size // 32) * 4)


def _with(mask: bytes, tokens: Iterable[int]) -> bytes:
    changed = bytearray(mask)
    for token in tokens:
        changed[token // 8] |= 1 << token % 8
    return bytes(changed)


def _mask_of(matcher: LLMatcher, vocabulary: Vocabulary) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():  # Its mask would then allow the end token, and the answer would look complete.
        raise ValueError("The grammar cannot go on.")
    return mask[: len(_nothing(vocabulary))]


def whole_answer(
    grammar: LLMatcher,
    vocabulary: Vocabulary,
    thinking: tuple[int, int] | None = None,
    is_thinking: bool = False,
) -> Masks:
    """The answer follows the grammar. Free reasoning may come first, between the tokens of `thinking`."""
    matcher = grammar.deep_copy()
    if thinking is not None and not is_thinking:
        token = yield _with(_mask_of(matcher, vocabulary), thinking[:1])
        if not (is_thinking := token == thinking[0]):
            matcher.consume_token(token)
    if thinking is not None and is_thinking:
        all_but_the_end = bytes(255 - each for each in _with(_nothing(vocabulary), vocabulary.end_tokens))
        while (yield all_but_the_end) != thinking[1]:
            pass
    while True:
        matcher.consume_token((yield _mask_of(matcher, vocabulary)))


def marked_calls(
    grammar: LLMatcher,
    vocabulary: Vocabulary,
    marks: tuple[int, int],
    thinking: tuple[int, int] | None,
    is_thinking: bool,
) -> Masks:
    """The text is free, but a call between the tokens of `marks` follows the grammar, unless in reasoning."""
    while True:
        token = yield _ANY
        if thinking is not None and token in thinking:
            is_thinking = token == thinking[0]
        elif token == marks[0] and not is_thinking:
            matcher = grammar.deep_copy()
            while not matcher.is_accepting():
                matcher.consume_token((yield _mask_of(matcher, vocabulary)))
            yield _with(_nothing(vocabulary), marks[1:])
