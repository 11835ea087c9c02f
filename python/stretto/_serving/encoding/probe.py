"""Finds out by running a model how its texts may share a batch, with each text alone as the reference.

One packed row is right only if tokens meet nowhere but in attention, and if `position_ids` alone say where a
token is. So NaN in one text must reach no other, and a text must give the same result wherever it lies.
Failing that, padding is right if neither its presence nor its content matters. Texts of one length can always
go together.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from stretto._serving.attention import UnsupportedError
from stretto._serving.encoding.forward import Forward, Layout, Positions
from stretto._serving.encoding.rows import Row, Tokens
from stretto.hf._attention_masks import Intervals

_LENGTH = 12
# The share of a token's norm by which two orders of summing may differ, in fp32 and in 16 bits.
_TOLERANCES = (1e-3, 0.06)
Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Structure:
    layout: Layout
    why_not_packed: str | None
    positions: Positions | None  # None if `position_ids` are not known to place its tokens.
    vocabulary: int
    token_width: int


def _tried(function: Callable[[], Result], what: str) -> Result:
    try:
        return function()
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        first_line = str(error).partition("\n")[0]
        if Intervals.__name__ in first_line:
            raise UnsupportedError("it computes with its attention's mask itself") from error
        raise UnsupportedError(f"{what} ({first_line})") from error


class _Probe:
    def __init__(self, model: Any, classifies: bool) -> None:
        self._model, self._classifies = model, classifies
        self._own = Forward(model, False, "by length", None)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self._tolerance = _TOLERANCES[model.dtype.itemsize < 4]
        ids = np.random.default_rng(0).integers(self.vocabulary // 4, self.vocabulary, 2 * _LENGTH + 1)
        self._text, self._other = Tokens(ids[:_LENGTH]), Tokens(ids[_LENGTH:])
        self.alone = self._own(Row([self._text]))[0]

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        errors = (found.float() - expected.float()).norm(dim=1)
        return bool((errors <= self._tolerance * expected.float().norm(dim=1)).all())

    def positions(self) -> Positions | None:
        """The same shapes run the same kernels, so the right rule gives the model's own bits."""
        padding = self._own.padding if 0 <= self._own.padding < self.vocabulary else 0
        row = Row([Tokens(np.insert(self._text.ids[1:], _LENGTH // 2, padding))])
        expected = self._own(row)[0]

        def gives_the_same(positions: Any) -> bool:
            return torch.equal(self._own.rectangle(row, positions)[0], expected)

        try:
            if _tried(lambda: gives_the_same(np.zeros(_LENGTH, np.int64)), "it takes no positions"):
                return None
        except UnsupportedError:
            return None
        return next(
            (each for each in (Positions(), Positions(padding)) if gives_the_same(each.of(row))), None
        )

    def check_packing(self, positions: Positions | None) -> None:
        if positions is None:
            raise UnsupportedError("it does not take its positions from `position_ids`")
        forward = Forward(self._model, False, "packed", positions)
        row = Row([self._other, self._text, self._other, self._text])
        is_other = torch.from_numpy(np.repeat([True, False] * 2, row.lengths)).to(forward.device)
        embedding = forward.twin.get_input_embeddings()
        embedding._forward_hooks = {
            **embedding._forward_hooks,
            -1: lambda _, __, embedded: embedded.masked_fill(is_other[:, None], torch.nan),
        }
        states = forward(row)[0][~is_other]
        if states.isnan().any():
            raise UnsupportedError(
                "its tokens also meet outside transformers' attention interface, as in a convolution or in "
                "attention of its own"
            )
        if not self._agree(states, self.alone.repeat(2, 1)):
            raise UnsupportedError("a packed text gives another result than it does alone")
        if self._classifies:
            self._check_head(positions)

    def _check_head(self, positions: Positions) -> None:
        """A logit may lie near zero, so its error is compared with one."""
        texts, whole = [self._other, self._text], Forward(self._model, True, "by length", None)
        expected = torch.cat([whole(Row([each]))[0] for each in texts])
        found = Forward(self._model, True, "packed", positions)(Row(texts))[0]
        if not torch.allclose(found, expected, self._tolerance, self._tolerance):
            raise UnsupportedError("its classifier needs more than the last hidden states")

    def check_padding(self) -> None:
        forward, row = (
            Forward(self._model, False, "padded", None),
            Row([Tokens(np.tile(self._text.ids, 2)), self._text]),
        )
        found = []
        for forward.padding in (self._own.padding, int(self._other.ids[0])):
            states, starts = forward(row)
            found.append(states[starts[1] : starts[1] + _LENGTH])
        if not (torch.equal(*found) and self._agree(found[0], self.alone)):
            raise UnsupportedError("padding changes its results")
        if self._classifies:
            whole = Forward(self._model, True, "padded", None)
            if len(list(whole.batches(row.lengths.tolist(), 4 * _LENGTH))) > 1:
                return
            padded, alone = whole(row)[0][1:], whole(Row([self._text]))[0]
            if not torch.allclose(padded, alone, self._tolerance, self._tolerance):
                raise UnsupportedError("padding changes its scores")


def structure_of(model: Any, classifies: bool) -> Structure:
    """Raises UnsupportedError with the reason if the model cannot be served in any layout."""
    probe = _tried(lambda: _Probe(model, classifies), "its forward pass does not run on token ids alone")
    if not probe.alone.isfinite().all():
        raise UnsupportedError("its hidden states are not finite")
    positions, sizes = probe.positions(), (probe.vocabulary, probe.alone.shape[1])
    try:
        _tried(lambda: probe.check_packing(positions), "its forward pass does not run on packed tokens")
        return Structure("packed", None, positions, *sizes)
    except UnsupportedError as error:
        reason = str(error)
    try:
        _tried(probe.check_padding, "it does not run on padded texts")
        return Structure("padded", reason, positions, *sizes)
    except UnsupportedError as error:
        return Structure("by length", f"{reason}, and {error}", positions, *sizes)
