"""The forward of a backbone with recurrences, where that of `_backbone.py` cannot serve.

Either someone has wrapped the backbone's own, or Stretto has no substitute for its recurrences.
"""

import inspect
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedModel

from stretto._patching.methods import Method, bind, forward_slot
from stretto._patching.obstacles import has_own_forward
from stretto._patching.packing import PACKING, warn_of_mixing
from stretto._patching.wrappers import reaches
from stretto.hf import _backbone
from stretto.hf._structure import is_stack

_WATCH = "_stretto_watch"
_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}


class _Watch(NamedTuple):
    wrapper: Any  # The instance's own forward, if it had one.
    why_mixed: str | None  # Why packed sequences would not stay apart.
    strict: bool


def look_for_packing(backbone: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """If the backbone is watched and gets packed sequences, this adds them to `kwargs` or else warns."""
    watch = getattr(backbone, _WATCH, None)
    if watch is not None and (packing := _backbone.packing_in_call(backbone, args, kwargs)) is not None:
        if watch.why_mixed is None:
            kwargs[PACKING] = tuple(packing)
        else:
            warn_of_mixing(watch.why_mixed, watch.strict)


def wrapper_inside(module: Any) -> Any:
    """The wrapper that our forward calls, if there is one."""
    watch = getattr(module, _WATCH, None)
    return None if watch is None else watch.wrapper


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    look_for_packing(self, args, kwargs)
    wrapper = wrapper_inside(self)
    return type(self).forward(self, *args, **kwargs) if wrapper is None else wrapper(*args, **kwargs)


def only_watches(module: nn.Module) -> bool:
    """Whether another forward may replace its own, provided that it calls `look_for_packing`."""
    found = vars(module).get(forward_slot(module))
    return type(found) is Method and found.function is forward and wrapper_inside(module) is None


def declares_recurrences(module: nn.Module) -> bool:
    """Whether it is a backbone whose class or configuration says that its layers carry states."""
    if not isinstance(module, PreTrainedModel) or not any(map(is_stack, module.children())):
        return False
    kinds = getattr(module.config, "layer_types", None) or ()
    return bool(getattr(module, "_is_stateful", False) or _RECURRENT_LAYERS.intersection(kinds))


def _takes_any_keyword(wrapper: Any) -> bool:
    try:
        parameters = inspect.signature(wrapper, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def watch(module: nn.Module, has_scans: bool, strict: bool) -> None:
    if _WATCH in vars(module) or reaches(module, _backbone.forward):
        return  # An earlier patch's forward is still inside someone's wrapper.
    slot = forward_slot(module)
    wrapper = vars(module)[slot] if has_own_forward(module, slot) else None
    why_mixed = None
    if not has_scans:
        why_mixed = (
            f"it has no substitute for that of {type(module).__name__}, or that was replaced before `patch`"
        )
    elif not _takes_any_keyword(wrapper):
        why_mixed = f"the forward of {type(module).__name__} has a wrapper that takes no further keywords"
    vars(module)[_WATCH] = _Watch(wrapper, why_mixed, strict)
    bind(module, slot, forward)


def stop_watching(module: nn.Module) -> None:
    """Our methods must be off the module. If someone has wrapped our forward, it stays as it is."""
    if _WATCH in vars(module) and not has_own_forward(module, slot := forward_slot(module)):
        wrapper = vars(module).pop(_WATCH).wrapper
        if wrapper is not None:
            vars(module)[slot] = wrapper
