"""Tells the user when a call has left packed sequences to code that may not keep them apart."""

import weakref
from typing import Any

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator

from stretto._patching.choices import BOUNDARIES, Choice, has_scan
from stretto._patching.outside import current
from stretto._patching.packing import PACKING, warn_of_mixing
from stretto._patching.state import Patch, patch_of
from stretto._patching.substitutes import SUBSTITUTES

_REPLACED = "it or its convolution has been replaced, or is not told of them"


def _last_choices(module: nn.Module) -> list[Choice]:
    """Those of its graph, or if it ran as written, those of its parts."""
    patch = patch_of(module)
    if patch is not None and patch.graph is not None:
        return list(patch.graph.choices)
    return [choice for child in module.children() for choice in _last_choices(child)]


def _covers_a_mixer(made: list[Choice]) -> bool:
    roles = {SUBSTITUTES[each.kernel].role for each in made if each.is_packed}
    # A step alone has one token in each row, which leaves nothing to keep apart.
    return roles >= {"convolution", "scan"} or roles == {"step"} or "mixer" in roles


def _why_mixed(module: nn.Module, patch: Patch) -> str | None:
    made = _last_choices(module)
    if mixing := [each for each in made if each.mixes_sequences]:
        return mixing[0].describe()
    if _covers_a_mixer(made):
        return None
    if patch.graph is None and not made:
        return f"it runs as written, because {patch.last_fallback}"
    return _REPLACED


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


# torch.compile runs these two while it traces, before and after a layer that gets packed sequences.
@torch.compiler.assume_constant_result
def begin_compiled_layer() -> None:
    current.compiled_choices.clear()
    current.compiled_trace = weakref.ref(InstructionTranslator.current_tx().output)


@torch.compiler.assume_constant_result
def _trace_covers_a_mixer() -> bool | None:
    """None if the graph has broken inside the layer, which then runs as it would without torch.compile."""
    is_whole = current.compiled_trace() is InstructionTranslator.current_tx().output
    return _covers_a_mixer(current.compiled_choices) if is_whole else None


_report_outside_graphs = torch.compiler.disable(report_mixing)


def report_compiled_mixing(module: nn.Module, kwargs: dict[str, Any], strict: bool) -> None:
    is_covered = _trace_covers_a_mixer()
    if is_covered is None:
        _report_outside_graphs(module, kwargs)
    elif not is_covered:
        warn_of_mixing(_REPLACED, strict)
