"""DeepSpeed's ZeRO-3 gathers each module's own weights in hooks on that module. It is never imported here.

A fused layer calls none of its projections, and a fused loss runs after its head has returned. So their
weights become what DeepSpeed calls external parameters of a module further out, and their own hooks rest.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def _is_deepspeeds(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("deepspeed.")


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_id")


def has_hooks(module: nn.Module) -> bool:
    return "ds_id" in vars(module)


def is_linear_stock() -> bool:
    """`zero.Init` replaces `F.linear` for good, by a function that differs only in what it saves."""
    return F.linear is torch._C._nn.linear or _is_deepspeeds(F.linear)


def gather(module: nn.Module, owner: nn.Module | None = None) -> bool:
    """Has a module's weights gathered in both passes of `owner`, or of the module whose forward is running.

    Returns false if DeepSpeed is prefetching one, for which only its own hooks can wait. From the owner's
    next call on, they have waited.
    """
    parameters: list[Any] = list(filter(is_partitioned, module.parameters()))
    if parameters and owner is None:
        owner = sys.modules["deepspeed.runtime.zero.parameter_offload"].FWD_MODULE_STACK[-1]
    for each in parameters:
        sys.modules["deepspeed"].zero.register_external_parameter(owner, each)
        if each.ds_status.name == "NOT_AVAILABLE":
            each.all_gather()
    return all(each.ds_status.name == "AVAILABLE" for each in parameters)


@contextlib.contextmanager
def without_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Takes DeepSpeed's hooks off modules whose weights are gathered."""
    before = [(vars(each), name, vars(each)[name]) for each in modules for name in _HOOKS]
    for attributes, name, hooks in before:
        attributes[name] = type(hooks)(each for each in hooks.items() if not _is_deepspeeds(each[1]))
    try:
        yield
    finally:
        for attributes, name, hooks in before:
            attributes[name] = hooks


@contextlib.contextmanager
def as_one_module(layer: nn.Module) -> Iterator[None]:
    """Lets a layer be one graph, which can hold neither DeepSpeed's hooks nor its `F.linear`."""
    linear = F.linear
    with without_hooks(list(layer.modules())[1:] if gather(layer, layer) else ()):
        F.linear = torch._C._nn.linear if _is_deepspeeds(linear) else linear
        try:
            yield
        finally:
            F.linear = linear
