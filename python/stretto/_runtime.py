"""The one way from PyTorch into the native library: Python allocates the outputs and C++ fills them."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from stretto import _native

Tensors = list[Tensor | None]

# These are for the whole process, because autograd runs backward passes on threads of its own.
settings = _native.Settings()
settings.force_general_path = os.environ.get("STRETTO_GENERAL_PATH") == "1"
dry_runs: list[list[_native.KernelReport]] = []
_devices_used: set[int] = set()


def _add_pip_library_folders() -> None:
    folders = {"nvidia": ("cu13/lib", "cuda_nvrtc/lib", "cublas/lib"), "scipy_openblas32": ("lib",)}
    for package, subfolders in folders.items():
        spec = importlib.util.find_spec(package)
        for root in (spec.submodule_search_locations or ()) if spec else ():
            for subfolder in subfolders:
                _native.add_library_folder(str(Path(root, subfolder)))


_add_pip_library_folders()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | int) -> Tensor:
    """Every output and all scratch memory comes from here."""
    return torch.empty(shape, dtype=dtype, device=device)


def empty_if(wanted: bool, like: Tensor | None) -> Tensor | None:
    """Room for the gradient of `like`, if there is to be one."""
    return empty(like.shape, like.dtype, like.device) if wanted and like is not None else None


def _scratch(size: int, device: int) -> Tensor:
    return empty((size,), torch.uint8, device)


def _run(operation: str, program: str, flags: str, inputs: Tensors, outputs: Tensors, numbers: list[float]) -> None:
    first = inputs[0]
    assert first is not None
    if first.is_cuda:
        device = first.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device)
        _devices_used.add(device)
    else:
        device, stream = (_native.META if first.is_meta else _native.CPU), 0
    reports = _native.call(operation, program, flags, inputs, outputs, numbers, device, stream, _scratch, settings)
    if reports and dry_runs:
        dry_runs[-1].extend(reports)


@torch.library.custom_op("stretto::run", mutates_args=("outputs",))
def _run_as_operator(
    operation: str,
    program: str,
    flags: str,
    inputs: list[Tensor | None],
    outputs: list[Tensor],
    present: list[bool],
    numbers: list[float],
) -> None:
    remaining = iter(outputs)
    _run(operation, program, flags, inputs, [next(remaining) if there else None for there in present], numbers)


def run(
    operation: str,
    inputs: Tensors,
    outputs: Tensors,
    numbers: list[float],
    program: str = "",
    flags: str = "",
) -> None:
    """Runs an operation of python/binding/operations.cpp. Eager calls skip the dispatcher, which is slow."""
    if torch.compiler.is_compiling():
        given = [output for output in outputs if output is not None]
        present = [output is not None for output in outputs]
        torch.ops.stretto.run(operation, program, flags, inputs, given, present, numbers)
    else:
        _run(operation, program, flags, inputs, outputs, numbers)


def refuse_double_backward(name: str) -> None:
    """Call first in a backward pass. Without it, second derivatives would silently lack our terms."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"stretto.{name} has no double backward, but its gradient was taken with create_graph=True. "
            "Write that part of the model in plain PyTorch."
        )


def check() -> None:
    """Waits for the GPUs that Stretto has used, then raises and clears any fault that a kernel found."""
    for device in tuple(_devices_used):
        torch.cuda.synchronize(device)
    _native.raise_device_fault()


@contextlib.contextmanager
def general_path() -> Iterator[None]:
    """Inside, and on all threads, each GEMM runs in a library and its epilogue as a separate kernel."""
    before = settings.force_general_path
    settings.force_general_path = True
    try:
        yield
    finally:
        settings.force_general_path = before
