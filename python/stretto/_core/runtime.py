"""What every call into C++ needs from PyTorch: memory, the device and its stream, and the settings."""

import contextlib
import functools
import importlib.util
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from stretto import _native

Arguments = dict[str, Any]  # An operation's tensors and options by name.
Shape = tuple[int, ...]
# The shape and dtype of an output, and its strides unless it is contiguous.
Spec = tuple[Shape, torch.dtype] | tuple[Shape, torch.dtype, Shape]
HOPPER = _native.HOPPER
_TRACING_TENSORS = (FakeTensor, FunctionalTensor)
_MULTIPLY_IN_FIRST_DTYPE = frozenset(
    ["linear", "attention", "attention_backward", "after_attention", "after_attention_backward"]
)

# These are for the whole process, because autograd runs backward passes on threads of its own.
settings = _native.Settings()
settings.force_general_path = os.environ.get("STRETTO_GENERAL_PATH") == "1"
settings.attention_schedule = os.environ.get("STRETTO_ATTENTION_SCHEDULE", "")
devices_used: set[int] = set()

_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)  # PyTorch is removing that tracer.
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


class _DryRun(threading.local):
    """Where calls on meta tensors report their kernels. Their backward passes run on the caller's thread."""

    # The architecture to plan for, and the GPU whose saved tunings count.
    target: tuple[int, int | None] = HOPPER, None
    reports: list[_native.KernelReport] | None = None


dry_run = _DryRun()


class _Scratch(threading.local):
    """Where this thread's calls get their scratch memory, if not from PyTorch."""

    source: Callable[[int, int], Tensor] | None = None


scratch = _Scratch()


class _Exactness(threading.local):
    """Whether this thread's calls set `Diagnostics::is_exact`."""

    is_on = False


exactness = _Exactness()


def exactly(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` so that a GPU gives each row the same bits in a batch of any size."""
    was_on, exactness.is_on = exactness.is_on, True
    try:
        return function(*args)
    finally:
        exactness.is_on = was_on


def decoding_with(weights: Iterable[Tensor] = ()) -> _native.Decoding:
    """A promise that no kernel writes to these while a step's kernels run. The caller keeps them alive."""
    plain = [each for each in weights if type(each) is Tensor and each.is_cuda]
    return _native.Decoding(
        [(each.data_ptr(), each.data_ptr() + each.nbytes) for each in plain if each.is_contiguous()]
    )


@contextlib.contextmanager
def decoding(step: _native.Decoding) -> Iterator[None]:
    """Inside, this thread's calls with few rows take the kernels that are made for those."""
    before = _native.exchange_decoding(step)
    try:
        yield
    finally:
        _native.exchange_decoding(before)


def _add_pip_library_folders() -> None:
    folders = {"nvidia": ("cu13/lib", "cuda_nvrtc/lib", "cublas/lib"), "scipy_openblas32": ("lib",)}
    for package, subfolders in folders.items():
        spec = importlib.util.find_spec(package)
        for root in (spec.submodule_search_locations or ()) if spec else ():
            for subfolder in subfolders:
                _native.add_library_folder(str(Path(root, subfolder)))


_add_pip_library_folders()


# What Inductor's generated code allocates with. It skips the dispatcher, but only knows the current device.
# With `torch.empty` in its place, a warm `linear` costs the host 14 to 33% more.
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocate(specs: Sequence[Spec | None], device: torch.device | int) -> list[Any]:
    """Every output and all scratch memory comes from here. A number for `device` is that of a GPU."""
    if type(device) is int and _empty_on_current_gpu is not None and device == torch._C._cuda_getDevice():
        return [spec and _empty_on_current_gpu(*_with_strides(spec)) for spec in specs]
    return [spec and _empty(spec, device) for spec in specs]


def _empty(spec: Spec, device: torch.device | int) -> Tensor:
    if len(spec) == 2:
        return torch.empty(spec[0], dtype=spec[1], device=device)
    return torch.empty_strided(spec[0], spec[2], dtype=spec[1], device=device)


@functools.lru_cache(maxsize=1024)
def _with_strides(spec: Spec) -> tuple[Shape, Shape, torch.dtype]:
    shape = tuple(spec[0])
    dense = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return shape, dense if len(spec) == 2 else spec[2], spec[1]


def like(tensor: Tensor | None, wanted: bool = True) -> Spec | None:
    """The spec of a tensor's gradient, if there is to be one."""
    return (tensor.shape, tensor.dtype) if wanted and tensor is not None else None


def device_of(tensor: Tensor) -> torch.device | int:
    """In the form that is fastest for `allocate`."""
    return tensor.get_device() if tensor.is_cuda else tensor.device


def allocate_bytes(size: int, device: torch.device | int) -> Tensor:
    return allocate([((size,), torch.uint8)], device)[0]


def _scratch(size: int, device: int) -> Tensor:
    source = scratch.source
    return allocate([((size,), torch.uint8)], device)[0] if source is None else source(size, device)


def _start_using(device: int) -> None:
    from stretto._core.faults import watch_optimizers

    if not devices_used:
        watch_optimizers()
    devices_used.add(device)


def _refuse_tangents(arguments: Arguments) -> None:
    """Autograd sees no call that needs no gradient, so the result would silently have no tangent."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
    if any(forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise NotImplementedError(
            "Stretto has no forward-mode derivatives, but was given a dual tensor. Write that part of the "
            "model in plain PyTorch."
        )


def launch(operation: str, first: Tensor, arguments: Arguments) -> None:
    """Runs an operation of python/binding/ on the device of `first`. `arguments` includes its outputs."""
    if forward_ad._current_level >= 0:
        _refuse_tangents(arguments)
    if first.is_cuda:
        device = first.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device)
        if device not in devices_used:
            _start_using(device)
    else:
        device, stream = _native.META if first.is_meta else _native.CPU, 0
    # This is `torch.backends.cuda.matmul.fp32_precision`, whose cost would show in a small call.
    may_be_fp32 = first.dtype is torch.float32 or operation not in _MULTIPLY_IN_FIRST_DTYPE
    tf32 = may_be_fp32 and torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"
    reports = _native.run(
        operation, arguments, device, stream, _scratch, settings, tf32, exactness.is_on, dry_run.target
    )
    if reports and dry_run.reports is not None:
        dry_run.reports.extend(reports)


def launch_with(function: Callable[..., list[_native.KernelReport] | None], device: torch.device) -> None:
    """Like `launch`, for a native function that is no operation. It takes the last arguments of `run`."""
    index, stream = _native.META if device.type == "meta" else _native.CPU, 0
    if device.type == "cuda":
        index, stream = device.index, torch.cuda.current_stream(device).cuda_stream
        _start_using(index)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    reports = function(index, stream, _scratch, settings, tf32, exactness.is_on, dry_run.target)
    if reports and dry_run.reports is not None:
        dry_run.reports.extend(reports)


def is_compiled(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(tensor) in _TRACING_TENSORS


def is_traced(tensor: Tensor) -> bool:
    """Whether something is following PyTorch's operators, and would miss a call that went around them."""
    if is_compiled(tensor):
        # While Dynamo is at work, `is_compiling` also holds for a dry run that is no part of its trace.
        return torch.compiler.is_dynamo_compiling() or dry_run.reports is None or type(tensor) is not Tensor
    is_followed = (
        _dispatch_modes() > 0
        or _is_jit_tracing()
        or (_has_function_modes() and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH))
    )
    return is_followed and not (dry_run.reports is not None and tensor.is_meta)


def refuse_jit_trace() -> None:
    if not torch.compiler.is_compiling() and _is_jit_tracing():
        raise NotImplementedError(
            "torch.jit.trace cannot record Stretto's calls. Use torch.export or torch.compile."
        )
