"""Keeps a fault that only a GPU has seen, such as a bad label, away from the weights.

The host queues an optimizer's step before the device has run the forward pass, and must not wait for it. A
step that can skip itself on the device is given a flag there, and any other is undone if that flag is set.
Either way, a later call into Stretto raises the fault.

Other data-parallel ranks learn of a fault from the NaN that it leaves in the gradients. That takes no further
collective, which would hang if some rank did not join it.
"""

import atexit
import collections
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stretto import _native
from stretto._core import runtime
from stretto._core.rollback import CannotUndoError, Rollback, clear_if, stored_values

_Stream = tuple[int, int]  # The numbers of a GPU and of one of its streams.


class _Block(NamedTuple):
    stream: _Stream
    size: int
    memory: _native.OnDemandMemory


class _Step(NamedTuple):
    """A step that is not yet known to be healthy."""

    rollback: Rollback
    blocks: list[_Block]  # Those that it holds until it is closed.
    events: list[torch.cuda.Event] | None  # They follow its flags. A step in a CUDA graph has none.


# The `found_inf` that each optimizer was lent, and GradScaler's own if it took the place of that.
_lent: weakref.WeakKeyDictionary[Optimizer, tuple[Tensor, Tensor | None]] = weakref.WeakKeyDictionary()
_steps: weakref.WeakKeyDictionary[Optimizer, collections.deque[_Step]] = weakref.WeakKeyDictionary()
# Freeing a block would wait for its GPU, and one that no fault has written takes up no room.
_free_blocks: list[_Block] = []
_blocks_of_graphs: list[_Block] = []


def check() -> None:
    """Waits for the GPUs that Stretto has used, then raises and clears any fault that a kernel found."""
    for device in tuple(runtime.devices_used):
        torch.cuda.synchronize(device)
    _native.raise_device_fault()


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def flag_on(device: int, elsewhere: Tensor | None) -> Tensor:
    """Returns a 0-d tensor that will be one if an earlier kernel finds a fault. A known fault is raised.

    `elsewhere` is a number on that GPU. If it is not zero, that counts as a fault of another rank.
    """
    flag: Tensor = runtime.allocate([((), torch.float32)], device)[0]
    runtime.launch("fault_flag", flag, {"flag": flag, "elsewhere": elsewhere})
    return flag


def _flag_for(gradients: Sequence[Tensor], *, trusts_gradients: bool) -> Tensor:
    elsewhere = None
    if not trusts_gradients and has_other_ranks():
        norm = torch.nn.utils.get_total_norm([stored_values(each) for each in gradients])
        elsewhere = norm.isnan().float()
    return flag_on(gradients[0].get_device(), elsewhere)


def _gradients_by_device(parameters: Sequence[Tensor]) -> dict[int, list[Tensor]]:
    by_device = collections.defaultdict(list)
    for parameter in parameters:
        gradient: Any = parameter.grad
        local = gradient.to_local() if hasattr(gradient, "device_mesh") else gradient
        by_device[local.get_device() if local.is_cuda else _native.CPU].append(local)
    return by_device


def is_on_one_gpu(parameters: Sequence[Tensor]) -> bool:
    return len({parameter.get_device() for parameter in parameters}) == 1 and parameters[0].is_cuda


def skip_flag(parameters: Sequence[Tensor], *, trusts_gradients: bool = False) -> Tensor | None:
    """Returns a 0-d tensor that will be one if a step of `parameters`, which have gradients, must do nothing.

    It is None if there can be no fault, or if they are not all on one GPU. Then the step is undone instead.
    """
    if not _native.may_have_device_fault() or not is_on_one_gpu(parameters):
        return None
    (gradients,) = _gradients_by_device(parameters).values()
    return _flag_for(gradients, trusts_gradients=trusts_gradients)


def _take_block(device: int, size: int) -> _Block:
    stream = device, torch.cuda.current_stream(device).cuda_stream
    for position, block in enumerate(_free_blocks):
        if block.stream == stream and block.size >= size:
            return _free_blocks.pop(position)
    size = 1 << size.bit_length()  # A state that keeps growing then leaves few blocks behind.
    block = _Block(stream, size, _native.OnDemandMemory(device, size))
    if block.memory.address == 0:
        raise CannotUndoError
    return block


def _give_back_blocks(step: _Step) -> None:
    (_blocks_of_graphs if step.events is None else _free_blocks).extend(step.blocks)
    step.blocks.clear()


def _forget_healthy_steps(steps: collections.deque[_Step]) -> None:
    while steps and all(event.query() for event in steps[0].events or ()):
        _native.raise_device_fault()
        _give_back_blocks(steps.popleft())


def _prepare_rollback(optimizer: Optimizer, parameters: list[Tensor], *, trusts_gradients: bool) -> None:
    _native.raise_device_fault()
    gradients = _gradients_by_device(parameters)
    gradients.pop(_native.CPU, None)
    if not gradients:
        return
    if optimizer not in _steps:
        _steps[optimizer] = collections.deque()
        optimizer.register_state_dict_pre_hook(_undo_on_host)
    is_captured = torch.cuda.is_current_stream_capturing()
    if not is_captured:
        _forget_healthy_steps(_steps[optimizer])
    flags = {device: _flag_for(own, trusts_gradients=trusts_gradients) for device, own in gradients.items()}
    for device, own in gradients.items():
        clear_if(flags[device], own)  # What an optimizer keeps outside its `state` then gets no NaN either.
    blocks: list[_Block] = []

    def spare_memory(device: int, size: int) -> int:
        blocks.append(_take_block(device, size))
        return blocks[-1].memory.address

    try:
        rollback = Rollback(optimizer, parameters, flags, spare_memory)
    except CannotUndoError:
        _free_blocks.extend(blocks)
        if not is_captured:
            check()
        return
    events = None if is_captured else [torch.cuda.current_stream(each).record_event() for each in flags]
    _steps[optimizer].append(_Step(rollback, blocks, events))


def _close_last_rollback(optimizer: Optimizer) -> None:
    """Several are open if a subclass's step calls that of its base, or a closure is called again."""
    for step in reversed(_steps.get(optimizer, ())):
        if step.rollback.is_open:
            step.rollback.close()
            _give_back_blocks(step)
            return


def _undo_on_host(optimizer: Optimizer) -> None:
    steps = _steps.get(optimizer)
    while steps and not steps[-1].rollback.is_open:
        rollback, _, events = steps.pop()
        if events is not None:
            for event in events:
                event.synchronize()
            rollback.undo_on_host()


def _undo_all() -> None:
    """Runs before a fault is raised, which may be in the middle of a step."""
    for optimizer, steps in list(_steps.items()):
        while steps:
            _close_last_rollback(optimizer)
            _undo_on_host(optimizer)
    for device in {block.stream[0] for block in _free_blocks}:
        torch.cuda.synchronize(device)
    _free_blocks.clear()


def _guard(optimizer: Any) -> None:
    if not _native.may_have_device_fault():
        return
    groups = optimizer.param_groups
    parameters = [each for group in groups for each in group["params"] if each.grad is not None]
    scalers = getattr(optimizer, "found_inf", None)  # GradScaler expects NaN, and skips such a step itself.
    is_fused = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and all(g["fused"] for g in groups)
    if not (is_fused or getattr(optimizer, "_reads_skip_flag", False)) or not is_on_one_gpu(parameters):
        _prepare_rollback(optimizer, parameters, trusts_gradients=scalers is not None)
    elif is_fused and (flag := skip_flag(parameters, trusts_gradients=scalers is not None)) is not None:
        optimizer.found_inf = flag if scalers is None else flag.maximum(scalers.to(flag.device))
        _lent[optimizer] = optimizer.found_inf, scalers


def _take_back(optimizer: Any) -> None:
    lent, scalers = _lent.pop(optimizer, (None, None))
    if lent is not None and getattr(optimizer, "found_inf", None) is lent:
        del optimizer.found_inf
        if scalers is not None:
            optimizer.found_inf = scalers


def _then_guard(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    def guarded() -> Any:
        loss = closure()
        with torch.no_grad():
            _guard(optimizer)
        return loss

    return guarded


@torch.compiler.disable
@torch.no_grad()
def _before_step(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    _take_back(optimizer)  # A step that raised has not given it back.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _then_guard(kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _then_guard(args[1], optimizer), *args[2:]), kwargs
    _guard(optimizer)
    return None


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _take_back(optimizer)
    _close_last_rollback(optimizer)


def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    _native.before_raising_device_fault(_undo_all)
    atexit.register(_native.raise_device_fault)  # The last step of a run has no next call.
