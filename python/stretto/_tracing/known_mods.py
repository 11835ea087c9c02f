"""Remembers the traces of mods, so that an eager call skips tracing one whose fingerprint has not changed."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.arguments import autocast_dtype
from stretto._core.runtime import is_traced
from stretto._tracing.fingerprint import ValueWatch, fingerprint
from stretto._tracing.mods import TracedMod, trace_mod


class _Known(NamedTuple):
    traced: TracedMod  # Without its tables, which must not be kept alive.
    tables: list[int]  # The position of each table among the tensors that the mod has captured.


# None marks a mod whose trace depends on more than its fingerprint.
_known: dict[Hashable, _Known | None] = {}
_MAX_KNOWN = 256


def known_or_traced(name: str, mod: Callable[..., Any], like: Tensor) -> TracedMod:
    """Gives what `trace_mod` would."""
    captured: list[Tensor] = []
    own = None if is_traced(like) else fingerprint(mod, captured)
    if own is None:
        return trace_mod(name, mod, like)
    modes = torch.is_grad_enabled(), torch.get_default_dtype(), autocast_dtype(like)
    key = name, own, like.device, modes
    if (known := _known.get(key)) is not None:
        return known.traced._replace(tables=[captured[position] for position in known.tables])
    if key in _known:
        return trace_mod(name, mod, like)

    watch = ValueWatch()
    traced = trace_mod(name, watch.watching(mod), like)
    positions = {id(each): position for position, each in enumerate(captured)}
    is_repeatable = not watch.has_seen_work and all(id(each) in positions for each in traced.tables)
    if len(_known) >= _MAX_KNOWN:
        _known.clear()
    _known[key] = (
        _Known(traced._replace(tables=[]), [positions[id(each)] for each in traced.tables])
        if is_repeatable
        else None
    )
    return traced
