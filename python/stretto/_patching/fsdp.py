"""FSDP gathers a module's weights only while it is being called.

FSDP2 gives the module another class and two hooks. FSDP1 wraps it, and keeps its weights in one flat shard.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from stretto._patching.module_copies import copy_tree, shallow_copy
from stretto._patching.zero import is_partitioned

_USES_OWN_PARAMETERS = "_fsdp_use_orig_params"


def is_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return hasattr(type(module), "_get_fsdp_state")


def unsharded_class(module: nn.Module) -> type[nn.Module]:
    return type(module).__bases__[-1] if is_sharded(module) else type(module)


@contextlib.contextmanager
def letting_dynamo_in(root: nn.Module) -> Iterator[None]:
    """Dynamo refuses FSDP1 without `use_orig_params`, since a compiled graph would miss the weights' hooks.

    Our graphs run as plain Python, and take the views that FSDP1 makes for each call as ordinary inputs.
    """
    refused = [each for each in map(vars, root.modules()) if each.get(_USES_OWN_PARAMETERS) is False]
    for each in refused:
        each[_USES_OWN_PARAMETERS] = True
    try:
        yield
    finally:
        for each in refused:
            each[_USES_OWN_PARAMETERS] = False


class Gathered(NamedTuple):
    """What a sharded parameter is like while its module is being called."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    device: torch.device


# By the module that owns a parameter, and its name there.
Sharded = dict[nn.Module, dict[str, Gathered]]


def _of_fsdp2(module: Any) -> Iterator[tuple[nn.Module, str, Gathered]]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    for record in (each for group in groups for each in group.fsdp_params if not each.is_dtensor):
        info, shard = record._module_info, record.sharded_param
        dtype = record.mp_policy.param_dtype if shard.is_floating_point() else None
        whole = Gathered(shard.shape, dtype or shard.dtype, shard.requires_grad, record.device)
        owners, names = [info.module, *info.shared_modules], [info.param_name, *info.shared_param_names]
        yield from ((owner, name, whole) for owner, name in zip(owners, names, strict=True))


def _of_fsdp1(wrapper: Any) -> Iterator[tuple[nn.Module, str, Gathered]]:
    flat = wrapper._flat_param
    if flat is None:
        return
    dtype, found = wrapper.mixed_precision.param_dtype or flat.dtype, {}
    for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
        found[info.module, info.param_name] = Gathered(
            shape, dtype, flat.requires_grad, wrapper.compute_device
        )
    for tied in flat._shared_param_infos:
        found[tied.module, tied.param_name] = found[tied.prim_module, tied.prim_param_name]
    yield from ((owner, name, whole) for (owner, name), whole in found.items())


def sharded_parameters(model: nn.Module) -> Sharded:
    """Those that FSDP or DeepSpeed gathers into plain tensors."""
    found: Sharded = {}
    for module in model.modules():
        if is_sharded(module) or isinstance(module, FullyShardedDataParallel):
            for owner, name, whole in (_of_fsdp2 if is_sharded(module) else _of_fsdp1)(module):
                found.setdefault(owner, {})[name] = whole
        for name, each in module._parameters.items():
            if each is not None and is_partitioned(each):
                shape = torch.Size(each.ds_shape)  # type: ignore[attr-defined]
                found.setdefault(module, {})[name] = Gathered(
                    shape, each.dtype, each.requires_grad, each.device
                )
    return found


def as_gathered(module: nn.Module, sharded: Sharded) -> Any:
    """A twin with meta tensors for the weights that a call would gather. Gathering would need every rank."""

    def gather_on_meta(original: Any, copy: Any) -> None:
        if is_sharded(original):
            copy._get_fsdp_state = original._get_fsdp_state  # FSDP finds its state by the module's identity.
        copy._parameters = dict(original._parameters)
        for name, whole in sharded.get(original, {}).items():
            copy.__dict__.pop(name, None)  # FSDP1 keeps a view there.
            meta_copy = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
            copy._parameters[name] = meta_copy.requires_grad_(whole.requires_grad)

    return copy_tree(module, gather_on_meta)


def without_fsdp(module: nn.Module) -> Any:
    """A twin of a sharded module with its former class and only the user's hooks."""
    twin = shallow_copy(module, unsharded_class(module))
    for hooks in ("_forward_pre_hooks", "_forward_hooks"):
        twin.__dict__[hooks] = {
            key: hook
            for key, hook in getattr(module, hooks).items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")
        }
    return twin
