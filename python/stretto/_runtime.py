"""The one way from PyTorch into the native library: Python allocates the outputs and C++ fills them."""

import ast
import contextlib
import functools
import importlib.util
import math
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from stretto import _native
from stretto._packed import flattened, rebuilt

Tensors = list[Tensor | None]
Spec = tuple[tuple[int, ...], torch.dtype]  # The shape and dtype of an output.
HOPPER = _native.HOPPER
_TRACING_TENSORS = (FakeTensor, FunctionalTensor)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.bool)

# These are for the whole process, because autograd runs backward passes on threads of its own.
settings = _native.Settings()
settings.force_general_path = os.environ.get("STRETTO_GENERAL_PATH") == "1"
_devices_used: set[int] = set()


class _DryRun(threading.local):
    """For calls on meta tensors, whose backward passes autograd runs on the caller's thread."""

    # The architecture to plan for, and the GPU whose saved tunings count.
    target: tuple[int, int | None] = HOPPER, None
    reports: list[_native.KernelReport] | None = None


dry_run = _DryRun()


def _add_pip_library_folders() -> None:
    folders = {"nvidia": ("cu13/lib", "cuda_nvrtc/lib", "cublas/lib"), "scipy_openblas32": ("lib",)}
    for package, subfolders in folders.items():
        spec = importlib.util.find_spec(package)
        for root in (spec.submodule_search_locations or ()) if spec else ():
            for subfolder in subfolders:
                _native.add_library_folder(str(Path(root, subfolder)))


_add_pip_library_folders()


# What Inductor's generated code allocates with. It skips the dispatcher, but only knows the current device.
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocate(specs: Sequence[Spec | None], device: torch.device | int) -> list[Any]:
    """Every output and all scratch memory comes from here. A number for `device` is that of a GPU."""
    if type(device) is int and _empty_on_current_gpu is not None and device == torch._C._cuda_getDevice():
        return [spec and _empty_on_current_gpu(*_row_major(spec)) for spec in specs]
    return [spec and torch.empty(spec[0], dtype=spec[1], device=device) for spec in specs]


@functools.lru_cache(maxsize=1024)
def _row_major(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    shape, dtype = spec
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(shape), strides, dtype


def like(tensor: Tensor | None, wanted: bool = True) -> Spec | None:
    """The spec of a tensor's gradient, if there is to be one."""
    return (tensor.shape, tensor.dtype) if wanted and tensor is not None else None


def _scratch(size: int, device: int) -> Tensor:
    return allocate([((size,), torch.uint8)], device)[0]


def _first_tensor(inputs: list[Any]) -> Tensor:
    first = inputs[0]
    return first[1] if isinstance(first, tuple) else first  # A quantized matrix has its codes there.


def _as_stored(tensor: Tensor) -> Tensor:
    """PyTorch may only note that a tensor is negated or zero, as it does in some of its own gradients."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def _refuse_tangents(inputs: list[Any]) -> None:
    """Autograd sees no call that needs no gradient, so the result would silently have no tangent."""
    if any(isinstance(each, Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in inputs):
        raise NotImplementedError(
            "Stretto has no forward-mode derivatives, but was given a dual tensor. Write that part of the "
            "model in plain PyTorch."
        )


def fill(
    operation: str,
    inputs: list[Any],
    outputs: list[Any] | None,
    numbers: list[float],
    program: str,
    flags: str,
    specs: Sequence[Spec | None] = (),
) -> list[Any]:
    """Runs an operation into `outputs`, or if that is None into new tensors as `specs` describe them."""
    if forward_ad._current_level >= 0:
        _refuse_tangents(inputs)
    inputs = [_as_stored(each) if isinstance(each, Tensor) else each for each in inputs]
    first = _first_tensor(inputs)
    place: torch.device | int
    device = place = first.get_device()
    if first.is_cuda:
        stream = torch._C._cuda_getCurrentRawStream(device)
        _devices_used.add(device)
    else:
        device, place, stream = (_native.META if first.is_meta else _native.CPU), first.device, 0
    if outputs is None:
        outputs = allocate(specs, place)
    elif any(isinstance(each, Tensor) and each.is_neg() for each in outputs):
        raise ValueError("A tensor to be updated in place is a negated view. Pass its `resolve_neg()`.")
    # This is `torch.backends.cuda.matmul.fp32_precision`, at a sixth of the cost.
    tf32, target = torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32", dry_run.target
    reports = _native.call(
        operation, program, flags, inputs, outputs, numbers, device, stream, _scratch, settings, tf32, target
    )
    if reports and dry_run.reports is not None:
        dry_run.reports.extend(reports)
    return outputs


def ask(check: str, program: str, numbers: Sequence[float] = (), is_cpu: bool = False) -> None:
    """Runs an operation of python/binding/checks.hpp, which touches no device."""
    device = _native.CPU if is_cpu else _native.META
    _native.call(check, program, "", [], [], numbers, device, 0, _scratch, settings, False, (HOPPER, None))


def _unpack_specs(ranks: list[int], sizes: list[int], dtypes: list[int]) -> list[Spec | None]:
    remaining = iter(sizes)
    return [
        None if rank < 0 else (tuple(next(remaining) for _ in range(rank)), _DTYPES[dtype])
        for rank, dtype in zip(ranks, dtypes, strict=True)
    ]


_unquoted = functools.lru_cache(maxsize=1024)(ast.literal_eval)


# How torch.compile sees every operation. It allocates its own outputs, so nothing is mutated.
@torch.library.custom_op("stretto::run", mutates_args=())
def _operator(
    operation: str,
    tensors: list[Tensor | None],
    layouts: list[int],
    ranks: list[int],
    sizes: list[int],
    dtypes: list[int],
    numbers: list[float],
    quoted_program: str,
    flags: str,
) -> list[Tensor]:
    inputs, program = rebuilt(tensors, layouts), _unquoted(quoted_program)
    outputs = fill(operation, inputs, None, numbers, program, flags, _unpack_specs(ranks, sizes, dtypes))
    return [output for output in outputs if output is not None]


@_operator.register_fake
def _(
    operation: str,
    tensors: list[Any],
    layouts: list[int],
    ranks: list[int],
    sizes: list[int],
    dtypes: list[int],
    numbers: list[float],
    quoted_program: str,
    flags: str,
) -> list[Tensor]:
    program = _unquoted(quoted_program)
    if "\ncustom " in program:
        ask("check_program", program)  # Inductor is about to copy the user's expression into its own code.
    return [
        output
        for output in allocate(_unpack_specs(ranks, sizes, dtypes), tensors[0].device)
        if output is not None
    ]


def is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(tensor) in _TRACING_TENSORS


def run(
    operation: str,
    inputs: list[Any],
    specs: Sequence[Spec | None],
    numbers: list[float],
    program: str = "",
    flags: str = "",
) -> list[Any]:
    """Runs an operation of python/binding/operations.cpp, and returns a tensor or None for each spec."""
    if not is_traced(_first_tensor(inputs)):
        # The dispatcher would cost more than all the rest of the call.
        return fill(operation, inputs, None, numbers, program, flags, specs)
    ranks = [-1 if spec is None else len(spec[0]) for spec in specs]
    sizes = [size for spec in specs if spec is not None for size in spec[0]]
    dtypes = [0 if spec is None else _DTYPES.index(spec[1]) for spec in specs]
    # On a GPU, Inductor copies the arguments into comments of its code, which a line break would end.
    quoted = repr(program)
    tensors, layouts = flattened(inputs)
    given = iter(
        torch.ops.stretto.run(operation, tensors, layouts, ranks, sizes, dtypes, numbers, quoted, flags)
    )
    return [None if spec is None else next(given) for spec in specs]


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, made safe for a tensor that is passed twice, as x is when it is also the residual.

    Under torch.compile, PyTorch 2.11 silently drops one of its gradients and later releases refuse it.
    """
    if torch.compiler.is_compiling():
        arguments = tuple([each.view_as(each) if isinstance(each, Tensor) else each for each in arguments])
    return function.apply(*arguments)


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
def _turned_on(setting: str) -> Iterator[None]:
    before = getattr(settings, setting)
    setattr(settings, setting, True)
    try:
        yield
    finally:
        setattr(settings, setting, before)


@contextlib.contextmanager
def general_path() -> Iterator[None]:
    """Inside, and on all threads, each GEMM runs in a library and its epilogue as a separate kernel."""
    with _turned_on("force_general_path"):
        yield


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Inside, and on all threads, each fused GEMM of a new shape is timed with every tile, for some seconds.

    The fastest is saved in the kernel cache, and from then on used for that shape by this process and by
    those that start later. Results are right inside too, so a real training step will do.
    """
    with _turned_on("tunes"):
        yield
