"""Lets a memory budget decide, for one call of a layer, that its MLPs keep no gate and up."""

import contextlib
import threading
from collections.abc import Iterator

from torch import Tensor

from stretto._core.arguments import autocast_dtype
from stretto._core.saving_hooks import saving_hooks


class Layer(threading.local):
    def __init__(self) -> None:
        self.recomputes = False
        self.mlp_bytes = 0  # What its MLPs have kept so far, or would have.


layer = Layer()


@contextlib.contextmanager
def deciding(recomputes: bool) -> Iterator[Layer]:
    layer.recomputes, layer.mlp_bytes = recomputes, 0
    try:
        yield layer
    finally:
        layer.recomputes = False


def is_dropped(x: Tensor, columns: int) -> bool:
    """Whether to recompute products of `x` that have this many columns for each of its rows."""
    if type(x) is not Tensor:
        return False  # It is being traced, and its sizes may be symbols.
    if (hooks := saving_hooks()) is not None and not getattr(hooks[0], "keeps_all", False):
        return False  # The second run of a checkpoint inside the layer would not know of the decision.
    layer.mlp_bytes += x.numel() // max(x.shape[-1], 1) * columns * (autocast_dtype(x) or x.dtype).itemsize
    return layer.recomputes
