"""Shows what a call runs on a Hopper GPU, without needing one."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from stretto import _native
from stretto._core import runtime
from stretto._core.arguments import on_meta
from stretto._core.parallel_compile import compile_in_background, compile_sources
from stretto._core.runtime import HOPPER

_architectures: dict[int, int] = {}  # By the index of the GPU.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One launch. Reading `registers`, `spill_bytes` or `compiler_log` compiles it, into the usual cache."""

    kind: str  # "gemm" for the fused Hopper GEMM, "map" for a program without one, "library" for cuBLAS.
    name: str
    configuration: str
    source: str = dataclasses.field(repr=False)
    obstacle: str  # Why a GEMM with an epilogue went to cuBLAS, if it did.
    architecture: int

    @property
    def compiler_log(self) -> str:
        return _native.compile(self.source, self.architecture) if self.source else ""

    def _reported(self, pattern: str) -> int:
        return max((int(found) for found in re.findall(pattern, self.compiler_log)), default=0)

    @property
    def registers(self) -> int:
        """For each thread at launch. A GEMM's consumer threads then raise theirs to 224 or more."""
        return self._reported(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._reported(r"(\d+) bytes spill stores")

    def __str__(self) -> str:
        if self.kind == "library":
            return f"{self.name}: {self.configuration}" + (
                f" (general path: {self.obstacle})" if self.obstacle else ""
            )
        return (
            f"{self.name}: {self.configuration}; {self.registers} registers, {self.spill_bytes} bytes spilled"
        )


@dataclasses.dataclass(frozen=True)
class Kernels:
    """A call's launches in order. Printing it compiles them."""

    forward: list[Kernel]
    backward: list[Kernel]

    def __str__(self) -> str:
        compile_all(self.forward + self.backward)
        passes = {"forward": self.forward, "backward": self.backward}
        return "\n".join(
            f"{title}\n" + "\n".join(f"  {each}" for each in found)
            for title, found in passes.items()
            if found
        )


def _sources(found: Iterable[Kernel]) -> list[tuple[str, int]]:
    return [(kernel.source, kernel.architecture) for kernel in found if kernel.source]


def compile_all(found: Sequence[Kernel]) -> None:
    # Map kernels compile the fastest, so they start last.
    compile_sources(_sources(sorted(found, key=lambda kernel: kernel.kind == "map")))


def start_compiling(found: Sequence[Kernel]) -> None:
    """Returns at once. They are compiled in the order of their launches."""
    compile_in_background(_sources(found))


def architecture_of(tensor: Tensor) -> int:
    """Meta tensors stand in for those of a Hopper GPU."""
    return _architecture_of_gpu(tensor.device.index) if tensor.is_cuda else HOPPER


@torch.compiler.assume_constant_result
def _architecture_of_gpu(index: int) -> int:
    if index not in _architectures:
        major, minor = torch.cuda.get_device_capability(index)
        _architectures[index] = 10 * major + minor
    return _architectures[index]


@contextlib.contextmanager
def recording(architecture: int = HOPPER) -> Iterator[list[Kernel]]:
    """Once it ends, the list holds the kernels of the calls on meta tensors that this thread made inside."""
    found: list[Kernel] = []
    reports: list[_native.KernelReport] = []
    dry_run = runtime.dry_run
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    before = dry_run.target, dry_run.reports
    dry_run.target, dry_run.reports = (architecture, gpu), reports
    try:
        yield found
    finally:
        dry_run.target, dry_run.reports = before
        found += [
            Kernel(each.kind, each.name, each.configuration, each.source, each.fallback_reason, architecture)
            for each in reports
        ]


def kernels(function: Callable[..., Any], *args: Any, architecture: int = HOPPER, **kwargs: Any) -> Kernels:
    """What `function(*args, **kwargs)` and its backward pass would launch on a GPU. Nothing is computed.

    `function` is one of Stretto's, or any function that calls them. Tensors may be on any device, `meta`
    included. `architecture` is the GPU's compute capability times ten.
    """
    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    with recording(architecture) as forward:
        returned = function(*args, **kwargs)
    results = [each for each in tree_leaves(returned) if isinstance(each, Tensor) and each.requires_grad]
    if not all(result.is_meta for result in results):
        raise ValueError("`function` computed on real tensors. Pass its tensors to `kernels` as arguments.")
    with recording(architecture) as backward:
        torch.autograd.backward(
            results, [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in results]
        )
    return Kernels(forward, backward)
