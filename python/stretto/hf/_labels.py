"""Tells the code that reads a padding mask whether the forward pass in progress needs that padding."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.utils.output_capturing import _active_collector

_IGNORED = -100


class _Given(threading.local):
    arguments: Mapping[str, Any] | None = None


_given = _Given()


@contextlib.contextmanager
def showing_labels(arguments: Mapping[str, Any]) -> Iterator[None]:
    before, _given.arguments = _given.arguments, arguments
    try:
        yield
    finally:
        _given.arguments = before


def returns_hidden_states() -> bool:
    wanted = any("hidden_states" in name for name in _active_collector.get() or ())
    return wanted or bool((_given.arguments or {}).get("output_hidden_states"))


def has_label_outside(positions: Tensor) -> bool:
    """Whether the model's own loss may read the logits of another position. `positions` is on the host."""
    arguments = _given.arguments or {}
    is_shifted = arguments.get("shift_labels") is not None
    labels = arguments.get("shift_labels" if is_shifted else "labels")
    if labels is None:
        return False
    if not isinstance(labels, Tensor) or labels.shape != positions.shape:
        return True
    has_label = labels.cpu() != arguments.get("ignore_index", _IGNORED)
    return bool((has_label & ~positions if is_shifted else has_label[:, 1:] & ~positions[:, :-1]).any())
