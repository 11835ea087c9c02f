"""Puts our forward functions on a model's instances, and takes them off. No class is changed."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from stretto._patching.capture_obstacles import module_tree_obstacle
from stretto._patching.device_hooks import bypass_device_hook, restore_device_hook
from stretto._patching.fsdp import as_gathered, sharded_parameters
from stretto._patching.hub_kernels import restore_hub_forward, set_hub_forward_aside, with_kernel_functions
from stretto._patching.integration import Integration
from stretto._patching.layers import patch_parts
from stretto._patching.methods import unbind_all
from stretto._patching.obstacles import Obstacle
from stretto._patching.recurrences import has_loop
from stretto._patching.state import (
    ATTRIBUTE,
    Failures,
    Options,
    Patch,
    forward_obstacle,
    install_forward,
    patch_of,
    report,
)
from stretto._patching.target import Target
from stretto._patching.tensor_parallel import local_twin


def known_obstacle(module: Any, target: Target) -> Obstacle | None:
    """Why the module would not be fused whole, as far as that shows without a call."""
    return module_tree_obstacle(local_twin(module)) if target.is_traced else target.obstacle(module)


def _plan(model: nn.Module, integration: Integration, options: Options) -> list[tuple[nn.Module, Patch]]:
    """Reports what is known not to be fused, and changes nothing."""
    found = integration.targets_in(model)
    if not found:
        problem = f"stretto.patch found nothing to fuse in {type(model).__name__}, which runs stock"
        report(problem, "Patch a model that has linear layers inside it.", options.strict)
    failures = Failures()
    planned = [
        (module, Patch(target, options, forward_obstacle(module, target), failures))
        for _, module, target in found
    ]
    sharded = sharded_parameters(model) if options.strict else {}
    for module, patch in planned:
        if integration.settles(module, patch):
            continue
        # A hook or an adapter may be gone by the first call, so only a strict model reports those now.
        obstacle = patch.obstacle
        if obstacle is None and options.strict:
            obstacle = known_obstacle(as_gathered(module, sharded), patch.target)
        if obstacle is not None:
            patch.report(obstacle)
    return planned


def reclaim_from_hub_kernels(module: nn.Module, patch: Patch) -> None:
    """Recurrences keep theirs."""
    if patch.target.is_traced:
        for each in module.modules():
            if not has_loop(each):
                for each_part in with_kernel_functions(each):
                    set_hub_forward_aside(each_part)
    if patch.obstacle is None:
        install_forward(module, patch)


def patch_models(models: Sequence[nn.Module], integration: Integration, options: Options) -> None:
    """If it raises, no model has changed."""
    for model, planned in [(model, _plan(model, integration, options)) for model in models]:
        unpatch_model(model, integration)
        for module, patch in planned:
            vars(module)[ATTRIBUTE] = patch
            reclaim_from_hub_kernels(module, patch)
            for each in list(module.modules())[1:] if patch.target.is_traced else ():
                bypass_device_hook(each)
            if patch.obstacle is not None and patch.target.is_traced:
                patch_parts(module, patch)
        integration.finish_patch(model, options)


def patches_in(model: nn.Module) -> list[tuple[nn.Module, Patch]]:
    return [(module, patch) for module in model.modules() if (patch := patch_of(module)) is not None]


def unpatch_model(model: nn.Module, integration: Integration) -> None:
    """If someone has wrapped our forward, it stays in their chain, and without its Patch it runs stock."""
    for module in model.modules():
        vars(module).pop(ATTRIBUTE, None)
        restore_device_hook(module)
        unbind_all(module)
        for each in with_kernel_functions(module):
            restore_hub_forward(each)
        integration.finish_unpatch(module)
