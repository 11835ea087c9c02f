"""Tells the user when a call has left packed sequences to code that may not keep them apart."""

from typing import Any

from torch import nn

from stretto._patching.choices import BOUNDARIES, Choice, has_scan
from stretto._patching.packing import PACKING, warn_of_mixing
from stretto._patching.state import Patch, patch_of
from stretto._patching.substitutes import SUBSTITUTES


def _last_choices(module: nn.Module) -> list[Choice]:
    """Those of its graph, or if it ran as written, those of its parts."""
    patch = patch_of(module)
    if patch is not None and patch.graph is not None:
        return list(patch.graph.choices)
    return [choice for child in module.children() for choice in _last_choices(child)]


def _why_mixed(module: nn.Module, patch: Patch) -> str | None:
    made = _last_choices(module)
    if mixing := [each for each in made if each.mixes_sequences]:
        return mixing[0].describe()
    roles = {SUBSTITUTES[each.kernel].role for each in made if each.is_packed}
    # A step alone has one token in each row, which leaves nothing to keep apart.
    if roles >= {"convolution", "scan"} or roles == {"step"} or "mixer" in roles:
        return None
    if patch.graph is None and not made:
        return f"it runs as written, because {patch.last_fallback}"
    return "it or its convolution has been replaced, or is not told of them"


def report_mixing(module: nn.Module, kwargs: dict[str, Any]) -> None:
    """For the call of a layer, or of a part of one, that has just ended."""
    if (
        all(kwargs.get(name) is None for name in (PACKING, *BOUNDARIES))
        or (patch := patch_of(module)) is None
    ):
        return
    if patch.target.is_part and not any(has_scan(type(each)) for each in module.modules()):
        return
    if (reason := _why_mixed(module, patch)) is not None:
        warn_of_mixing(reason, patch.options.strict)
