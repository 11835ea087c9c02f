"""A `device_map` wraps each module's forward to move its inputs. Inside a layer they are in place already."""

from typing import Any

from torch import nn

from stretto._patching.methods import Method, bind
from stretto._patching.outside import is_capturing

_THEIRS = "_stretto_device_forward"


def _only_moves(hook: Any) -> bool:
    if type(hook).__name__ == "SequentialHook":
        return all(_only_moves(each) for each in hook.hooks)
    return type(hook).__name__ == "AlignDevicesHook" and not (
        hook.offload or hook.no_grad or hook.io_same_device
    )


def device_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """An input on another device makes the trace fail, so that the layer runs as written, with the hooks."""
    forward = self._old_forward if is_capturing() and _only_moves(self._hf_hook) else vars(self)[_THEIRS]
    return forward(*args, **kwargs)


def bypass_device_hook(module: nn.Module) -> None:
    forward = vars(module).get("forward")
    is_accelerates = getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"
    if is_accelerates and "_hf_hook" in vars(module):
        vars(module)[_THEIRS] = forward
        bind(module, "forward", device_forward)


def restore_device_hook(module: nn.Module) -> None:
    theirs, forward = vars(module).pop(_THEIRS, None), vars(module).get("forward")
    if type(forward) is Method and forward.function is device_forward:
        vars(module)["forward"] = theirs
