"""A patched layer runs as one fused graph. Failing that it runs as written, with fused children."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto._core.runtime import is_compiled
from stretto._patching import zero
from stretto._patching.capture import MISS, SWITCHED_OFF, CaptureError, LimitError, capture_of
from stretto._patching.capture_obstacles import (
    KEEPS_CHANGING,
    TRACED,
    kind_of_call,
    module_tree_obstacle,
    obstacle_from,
    tracing_obstacle,
)
from stretto._patching.compiled import call_under_compile
from stretto._patching.obstacles import Obstacle
from stretto._patching.outside import is_capturing
from stretto._patching.padding import tokens_in
from stretto._patching.state import Patch, install, patch_of, report
from stretto._patching.target import Target
from stretto._patching.tensor_parallel import agreed_twin

# Gives the arguments that a graph is to see, and the objects among them that its nodes may refer to.
Prepare = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], tuple[Any, Any, tuple[Any, ...]]]
# For one kind of call. Dynamo needs a few to find out which sizes vary.
_MAX_TRACES = 8
_REMEMBERED_INPUTS = 32
_DYNAMO_IS_OFF = Obstacle(SWITCHED_OFF, "Switch it on.")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def is_worth_capturing(module: nn.Module) -> bool:
    """One of PyTorch's own modules without children is a single operation already."""
    if module._modules:
        return any(True for _ in module.parameters()) and not hasattr(module, "base_layer")
    is_norm = bool(module._parameters) and all(
        each is None or (not is_lazy(each) and each.dim() == 1) for each in module._parameters.values()
    )
    return is_norm and not type(module).__module__.startswith("torch.nn.")


def parts_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            yield from parts_of(child)
        elif is_worth_capturing(child):
            yield child


def patch_parts(module: nn.Module, patch: Patch) -> None:
    for part in parts_of(module):
        if patch_of(part) is None:
            install(part, Patch(patch.target.for_parts(), patch.options, failures=patch.failures))
            if patch_of(part).obstacle is not None:  # type: ignore[union-attr]
                patch_parts(part, patch)


def _call_new_graph(patch: Patch, function: Any, module: nn.Module, kind: Any, *arguments: Any) -> Any:
    """Returns the result, or the obstacle."""
    if (obstacle := module_tree_obstacle(module)) is not None:
        return obstacle
    if patch.traces[kind] >= _MAX_TRACES:
        return obstacle_from(module, KEEPS_CHANGING)
    try:
        result = patch.capture.call(patch, function, module, *arguments, traces=True)
    except LimitError as error:
        return obstacle_from(module, str(error), is_limit=True)
    except CaptureError as error:
        return _DYNAMO_IS_OFF if str(error) == SWITCHED_OFF else obstacle_from(module, str(error))
    patch.traces[kind] += 1
    return result


def _address_of(args: Any) -> int | None:
    """Tells a call's input when a checkpoint gives it again."""
    return (
        args[0].data_ptr()
        if args and type(args[0]) is Tensor and not (args[0].is_nested or is_compiled(args[0]))
        else None
    )


def _obstacle_of_first_run(patch: Patch, args: Any) -> Obstacle | None:
    """A checkpoint's second run must save the same tensors as its first, even if a hook has gone since."""
    if torch._C._current_graph_task_id() != -1:
        return patch.obstacles_by_input.get(_address_of(args))
    patch.obstacles_by_input.pop(_address_of(args), None)
    return None


@torch.compiler.disable
def _call(
    module: nn.Module, patch: Patch, function: Any, args: Any, kwargs: Any, prepare: Prepare | None
) -> Any:
    kind = None
    result: Any = tracing_obstacle(args[0] if args else None)
    if result is None and patch.obstacles_by_input:
        result = _obstacle_of_first_run(patch, args)
    if result is None:
        if patch.capture is None:
            patch.capture = capture_of(module, patch.graph_options)
        arguments = (args, kwargs, ()) if prepare is None else prepare(module, args, kwargs)
        result = patch.capture.call(patch, function, module, *arguments)
    traced = module
    if (result is MISS or type(result) is Obstacle) and result is not TRACED and not patch.target.is_part:
        traced = agreed_twin(module, can_be_fused=result is MISS)
        if result is MISS and traced is not module:
            is_refused = isinstance(traced, Obstacle)
            result = traced if is_refused else patch.capture.call(patch, function, traced, *arguments)
    if result is MISS:
        kind = kind_of_call(traced, *arguments[:2])
        result = patch.failures.get(kind) or _call_new_graph(patch, function, traced, kind, *arguments)
    if type(result) is not Obstacle:
        patch.last_fallback = None
        return result

    patch.graph = None
    patch.note(result)
    if patch.is_rehearsed:
        patch.failures[kind] = result
        return args[0]  # The user's code may keep what it sees, so it must not see meta tensors.
    if torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
        latest = [*patch.obstacles_by_input.items(), (_address_of(args), result)][-_REMEMBERED_INPUTS:]
        patch.obstacles_by_input = dict(latest)
    if tokens_in([*args, *kwargs.values()]) is not None:
        patch.failures.may_mix_tokens = True
    patch_parts(module, patch)
    output = function(module, *args, **kwargs)
    # Only now is it clear that the arguments were not at fault.
    if kind is not None and result is not _DYNAMO_IS_OFF:
        patch.failures[kind] = result
    return output


@torch.compiler.disable
def _call_within_budget(
    module: nn.Module, patch: Any, function: Any, args: Any, kwargs: Any, prepare: Any
) -> Any:
    work = functools.partial(_call, module, patch, function, args, kwargs, prepare)
    budget, index = patch.budget
    x = next((each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)), torch.empty(0))
    return budget.run(index, x, work, functools.partial(report, strict=patch.options.strict))


def call(module: nn.Module, function: Any, args: Any, kwargs: Any, prepare: Prepare | None = None) -> Any:
    """`function(module, *args, **kwargs)`, fused."""
    patch = patch_of(module)
    if patch is None or is_capturing():
        return function(module, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        # Dynamo cannot resume inside `try`. So after a graph break it runs this function as plain Python.
        try:
            return call_under_compile(patch.compiled_options, function, module, args, kwargs)
        finally:
            del patch
    run = _call if patch.budget is None or patch.is_rehearsed else _call_within_budget
    if zero.has_hooks(module) and not (patch.target.is_part or patch.target.has_head):
        with zero.as_one_module(module):
            return run(module, patch, function, args, kwargs, prepare)
    return run(module, patch, function, args, kwargs, prepare)


def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return call(self, type(self).forward, args, kwargs)


WHOLE_MODEL = Target("the model", "layer", forward, has_layer_gemms=True, is_traced=True, has_head=True)
