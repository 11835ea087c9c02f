"""Every use that the benchmarks make of the GPU. The tests replace it, to run them on the CPU."""

import dataclasses
import functools
import gc
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from bench.harness.occupier import occupying
from stretto._core.kernel_listing import Kernel, compile_all

Work = Callable[[], object]
Result = TypeVar("Result")


def _if_installed(module: str) -> Any:
    package = module.partition(".")[0]
    return None if importlib.util.find_spec(package) is None else importlib.import_module(module)


@dataclasses.dataclass(frozen=True)
class Harness:
    device: str = "cuda"
    rounds: int = 15
    window_ms: float = 150
    # The attention kernels, in order of preference: the later ones serve shapes that cuDNN refuses. This is
    # not a field, because a harness is sent to new processes and `SDPBackend` cannot be pickled.
    attention: ClassVar[Sequence[SDPBackend]] = (
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
    )

    def card(self) -> str:
        return torch.cuda.get_device_name()

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def weight(self, rows: int, columns: int) -> Tensor:
        """A random weight, scaled so that its products have unit variance."""
        return self.randn(rows, columns) * columns**-0.5

    def gain(self, width: int) -> Tensor:
        return 1 + 0.1 * self.randn(width)

    def milliseconds(self, work: Work, calls: int) -> float:
        """The total GPU time of `calls` calls of `work`."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    def sm_cycles_per_ms(self, work: Work) -> float:
        """Of all SMs together, at the clock rate to which a window of `work` brings the card."""
        cycles = 1_000_000
        torch.cuda._sleep(1)  # Its first call loads the kernel, which must not be timed.
        for _ in range(int(self.window_ms / self.milliseconds(work, 1)) + 1):
            work()
        spun = self.milliseconds(lambda: torch.cuda._sleep(cycles), 1)
        return torch.cuda.get_device_properties().multi_processor_count * cycles / spun

    def replayed(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """Captures `work` in a CUDA graph and returns its replay, so that the host's time does not count."""
        work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def keep_busy(self) -> None:
        """Queues about 5 ms of work, during which the host can queue more ahead of the GPU."""
        torch.mm(self._ballast, self._ballast)

    @functools.cached_property
    def _ballast(self) -> Tensor:
        return self.randn(12288, 12288)

    def holding_sms(self, count: int) -> AbstractContextManager[None]:
        """A context inside which a kernel on another stream occupies `count` SMs."""
        return occupying(count, torch.cuda.Stream())

    def allocated(self) -> int:
        return torch.cuda.memory_allocated()

    def peak_gib(self, work: Work) -> float:
        """The peak memory during one call, above what was allocated before it."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**30

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def compile(
        self, function: Callable[..., Any], mode: str | None = None, backend: str = "inductor"
    ) -> Callable[..., Any]:
        # Past Dynamo's limit on recompilations, a baseline would silently run eagerly.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        torch._dynamo.config.recompile_limit = 64
        return torch.compile(function, dynamic=False, mode=mode, backend=backend)

    def compile_ahead(self, kernels: Sequence[Kernel]) -> None:
        """Compiles the kernels in parallel. Otherwise their first launches would compile them one by one."""
        compile_all(kernels)

    def scaled_gemm(self, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Callable[[], Tensor]:
        """A function that computes `a @ b.T` with cuBLAS, from E4M3 codes with block scales, into bf16."""
        a, b = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn)
        return functools.partial(torch._scaled_mm, a, b.T, a_scales, b_scales.T, out_dtype=torch.bfloat16)

    def liger(self) -> Any:
        """`liger_kernel.transformers`, or None if it is not installed."""
        return _if_installed("liger_kernel.transformers")

    def recurrences(self, module: str) -> Any:
        """A module of flash-linear-attention or mamba-ssm, or None if its package is not installed."""
        return _if_installed(module)

    def sentence_transformers(self) -> Any:
        """That package, or None if it is not installed."""
        return _if_installed("sentence_transformers")

    def bitsandbytes(self) -> Any:
        """That package, or None if it is not installed."""
        return _if_installed("bitsandbytes")

    def torchao(self) -> Any:
        """`torchao.float8`, or None if it is not installed."""
        return _if_installed("torchao.float8")
