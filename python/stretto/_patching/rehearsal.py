"""Compiles all the kernels of a module's first call side by side, while that call goes on.

The call is rehearsed on meta tensors that are like the real ones in all that selects a kernel.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stretto._core.arguments import autocast_dtype, on_meta
from stretto._core.kernel_listing import architecture_of, kernels, start_compiling
from stretto._core.runtime import exactly, exactness, is_compiled, settings
from stretto._patching.module_copies import copy_tree
from stretto._patching.state import Mode, Patch, report

# All the layers of a model make the same call. Each has the reasons why its GEMMs take the general path.
_rehearsed_calls: dict[tuple[Any, ...], list[str]] = {}
_TUNED_PATH = (
    "The tuned GEMM needs an H100 or H200, bf16 or fp16 weights or autocast, and widths that are multiples "
    "of 8."
)


def stand_in(owner: nn.Module, name: str) -> Tensor | None:
    """As `getattr`, for a parameter's twin on the meta device."""
    parameter = getattr(owner, name)
    return None if parameter is None else on_meta(parameter)


def twin_on_meta(module: nn.Module) -> Any:
    """Of the whole module, for one whose code may read any of its tensors."""

    def move_to_meta(original: nn.Module, copy: Any) -> None:
        for kind in ("_parameters", "_buffers"):
            tensors = getattr(original, kind).items()
            copy.__dict__[kind] = {name: each if each is None else on_meta(each) for name, each in tensors}

    return copy_tree(module, move_to_meta)


def compile_ahead(patch: Patch, rehearse: Callable[..., Any], module: nn.Module, *inputs: Any) -> None:
    """Prepares for the call that `rehearse(module, *inputs)` imitates. The first input is a tensor."""
    first = inputs[0]
    if is_compiled(first) or not needs_kernels(first):
        return
    mode = (torch.is_grad_enabled(), autocast_dtype(first))
    if mode in patch.rehearsed_modes:
        return
    architecture, is_forced = architecture_of(first), settings.force_general_path
    traits = map(_traits, (*inputs, *module.parameters()))
    call = (rehearse, mode, architecture, is_forced, exactness.is_on, *traits)
    if call not in _rehearsed_calls:
        _rehearsed_calls[call] = rehearse_apart(mode, architecture, True, rehearse, module, *inputs)
    report_general_path(patch, _rehearsed_calls[call])
    patch.rehearsed_modes.add(mode)


def report_general_path(patch: Patch, reasons: list[str]) -> None:
    """One reason is enough, and a strict model must raise it again at its next call."""
    if reasons and not settings.force_general_path and not patch.is_rehearsed:
        problem = f"Stretto runs GEMMs of {patch.target.noun} on the slower general path"
        report(f"{problem}, because {reasons[0]}", _TUNED_PATH, patch.options.strict)


def needs_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _traits(value: Any) -> Any:
    return (value.shape, value.dtype, value.requires_grad) if isinstance(value, Tensor) else value


@contextlib.contextmanager
def in_mode(mode: Mode) -> Iterator[None]:
    """torch.autocast would turn itself off where there is no GPU."""
    has_gradients, autocast = mode
    was_enabled, dtype_before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", autocast is not None)
    torch.set_autocast_dtype("cuda", autocast or dtype_before)
    try:
        with torch.set_grad_enabled(has_gradients):
            yield
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)
        torch.set_autocast_dtype("cuda", dtype_before)


class AutocastOnMeta(TorchFunctionMode):
    """Applies autocast to the products of meta tensors, which PyTorch does not do.

    This matters for a router, because the dtype of its scores decides which kernels the experts need.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (
            F.linear,
            torch.matmul,
            Tensor.matmul,
            torch.bmm,
            torch.addmm,
        ) and torch.is_autocast_enabled("cuda"):
            args = [each if each is None else each.to(torch.get_autocast_dtype("cuda")) for each in args]
        return function(*args, **kwargs or {})


def rehearse_apart(
    mode: Mode, architecture: int, compiles: bool, rehearse: Callable[..., Any], *arguments: Any
) -> list[str]:
    """Returns the reasons why GEMMs take the general path."""

    def work() -> list[str]:
        obstacles = []
        # The real call compiles whatever is missing, and raises any error in terms of the real tensors.
        with in_mode(mode), contextlib.suppress(Exception):
            found = kernels(rehearse, *arguments, architecture=architecture)
            launches = [each for each in found.forward + found.backward if "_recurrent_" not in each.name]
            obstacles = [each.obstacle for each in launches if each.obstacle]
            if compiles:
                start_compiling(found.forward + found.backward)
        return obstacles

    # A new thread has none of the caller's saved-tensor hooks, dispatch modes or stream capture.
    with ThreadPoolExecutor(1) as helper:
        reasons: list[str] = (
            helper.submit(exactly, work) if exactness.is_on else helper.submit(work)
        ).result()
    return reasons
