"""A kind of module that can be fused."""

import dataclasses
from collections.abc import Callable
from typing import Any

from stretto._patching.obstacles import Obstacle


def no_obstacle(_: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Target:
    """It is pickled with a model, so its functions must have names in their modules."""

    noun: str  # What a warning calls it.
    work: str
    # Takes the place of the stock forward on one instance, unless the module reaches Stretto in another way.
    forward: Callable[..., Any] | None
    # Why a module cannot be fused as it is now, whatever it is called with.
    obstacle: Callable[[Any], Obstacle | None] = no_obstacle
    # Runs a module's fused work on meta tensors, for this many tokens. A traced module needs none.
    rehearse: Callable[[Any, int], Any] | None = None
    # Whether the options `precision` and `recompute` apply to it.
    has_layer_gemms: bool = False
    is_traced: bool = False
    has_head: bool = False
    has_scan: bool = False  # It has a recurrence for which Stretto has a substitute.
    is_demanded: bool = False  # If so, a call that cannot be fused raises an error.
    is_part: bool = False  # Of a layer that runs as written.

    def for_parts(self) -> "Target":
        return dataclasses.replace(self, has_head=False, is_part=True)
