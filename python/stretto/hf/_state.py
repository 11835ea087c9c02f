"""What a patched module remembers."""

import dataclasses
from typing import Any

import torch
from torch import nn

ATTRIBUTE = "_stretto"
Mode = tuple[bool, torch.dtype | None]  # Whether gradients are enabled, and the dtype of autocast.


@dataclasses.dataclass
class Patch:
    # Why the module always runs stock, if it does.
    obstacle: str | None = None
    recomputes_mlp: bool = False
    precision: str | None = None
    # Why the last call ran stock, if it did.
    last_fallback: str | None = None
    rehearsed_modes: set[Mode] = dataclasses.field(default_factory=set)

    def falls_back(self, reason: str | None) -> bool:
        """Notes why this call cannot be fused, if it cannot, so that `explain` can tell."""
        if not torch.compiler.is_compiling():
            self.last_fallback = reason
        # With a lasting obstacle, our forward is still called if someone wrapped it before that arose.
        return reason is not None or self.obstacle is not None

    def __deepcopy__(self, memo: Any) -> "Patch":
        return Patch(self.obstacle, self.recomputes_mlp, self.precision)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle stores a bound method by name, so a pickled model comes back stock. It then needs no Stretto.
        return type(None), ()


def patch_of(module: nn.Module) -> Patch | None:
    found: Patch | None = getattr(module, ATTRIBUTE, None)
    return found


def precision_of(module: nn.Module) -> str | None:
    patch = patch_of(module)
    return None if patch is None else patch.precision
