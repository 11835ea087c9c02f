"""A kind of module that can be fused."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from stretto.hf._obstacles import Obstacle


@dataclasses.dataclass(frozen=True)
class Target:
    stock_type: type[nn.Module]
    noun: str  # What a warning calls it.
    work: str
    # Takes the place of the stock forward on one instance.
    forward: Callable[..., Any]
    # Why a module cannot be fused as it is now, whatever it is called with.
    obstacle: Callable[[Any], Obstacle | None]
    # Runs a module's fused work on meta tensors, for this many tokens.
    rehearse: Callable[[Any, int], Any]
    # Whether the options `precision` and `recompute` apply to it.
    has_layer_gemms: bool = False

    def __post_init__(self) -> None:
        # Trainers and `generate` read the signature to decide what to pass.
        self.forward.__signature__ = inspect.signature(self.stock_type.forward)  # type: ignore[attr-defined]
