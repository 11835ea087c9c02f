"""Gives the engine the mask of each token that a grammar limits."""

from collections.abc import Callable, Generator, Iterable

from llguidance import LLMatcher

from stretto._server.vocabulary import Vocabulary

# It yields the mask for a token, and is sent the token that was drawn.
Masks = Generator[bytes, int, None]
_ANY = b""


class Constraint:
    """The argument of `Request.constrain`, for one choice. It runs in the engine's step."""

    def __init__(self, masks: Callable[[], Masks], vocabulary: Vocabulary) -> None:
        self._masks, self._vocabulary = masks(), vocabulary
        self._count, self._mask = -1, _ANY
        self.has_failed = False

    def __call__(self, count: int, last: int | None) -> bytes:
        if count != self._count:  # A step that is repeated asks again.
            try:
                self._mask = next(self._masks) if last is None else self._masks.send(last)
            except Exception:
                # An exception would fail the whole step, where an empty mask fails only this request.
                self._mask, self.has_failed = _nothing(self._vocabulary), True
            self._count = count
        return self._mask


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
