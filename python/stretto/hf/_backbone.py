"""The forward of a backbone with recurrences, which tells its layers where packed sequences begin.

Only the backbone sees all that decides this, and its layers pass unknown keywords on to their recurrences.
"""

import inspect
import threading
from typing import Any

import torch

from stretto._patching.packing import PACKING, Packing
from stretto.hf._cache import mark_static
from stretto.hf._packing import packing_of

_TELL_OF_PACKING = ("cu_seq_lens_q", "seq_idx", "position_ids")


class _Handed(threading.local):
    def __init__(self) -> None:
        self.keywords: dict[str, Any] | None = None


_handed = _Handed()


def would_lose_packing(model: Any, kwargs: dict[str, Any]) -> bool:
    """In transformers 5.17, Mamba-2's head does not pass its further keywords on to its backbone."""
    is_mamba2 = type(model).__module__ == "transformers.models.mamba2.modeling_mamba2"
    return is_mamba2 and any(name in kwargs for name in _TELL_OF_PACKING) and _handed.keywords is None


def handing_down(function: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a head's forward, while its backbone can see the keywords that tell of packing."""
    _handed.keywords = {name: kwargs[name] for name in _TELL_OF_PACKING if name in kwargs}
    try:
        return function(model, *args, **kwargs)
    finally:
        _handed.keywords = None


@torch.compiler.assume_constant_result
def _parameters_of(kind: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(kind.forward).parameters)[1:]


def packing_in_call(backbone: Any, args: Any, kwargs: dict[str, Any]) -> Packing | None:
    named = dict(zip(_parameters_of(type(backbone)), args, strict=False)) if args else {}
    return packing_of(backbone, {**(_handed.keywords or {}), **named, **kwargs})


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    if (packing := packing_in_call(self, args, kwargs)) is not None:
        kwargs[PACKING] = tuple(packing)
    result = type(self).forward(self, *args, **kwargs)
    if not torch.compiler.is_compiling():
        for each in result.values() if isinstance(result, dict) else result:
            mark_static(each)
    return result
