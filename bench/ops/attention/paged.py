"""One decoding step of paged attention, against cuDNN on a contiguous cache."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

import stretto
from bench.harness.checks import require_close
from bench.harness.harness import Harness
from bench.harness.results import Row
from bench.harness.timing import benchmark

PAGE = 64


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    keys: int  # A multiple of the page.
    heads: int
    kv_heads: int
    head_size: int
    # A graph attends to this many caches in turn, which are so large together that none is left in L2.
    layers: int = 4


WORKLOADS = {
    "llama-1b-64x1024": Workload(64, 1024, 32, 8, 64),
    "llama-8b-64x4096": Workload(64, 4096, 32, 8, 128, layers=2),
    "llama-8b-1x32768": Workload(1, 32768, 32, 8, 128),
    "llama-8b-1x2048": Workload(1, 2048, 32, 8, 128, layers=64),
}


def _paged(cache: Tensor, table: Tensor, dtype: torch.dtype) -> dict[str, Any]:
    """The arguments that stand for `cache`, which is [keys or values, batch, heads, length, head size]."""
    pages = cache.new_empty((2, table.numel(), cache.shape[2], PAGE, cache.shape[4]), dtype=dtype)
    scales = cache.new_empty(pages.shape[:-1], dtype=torch.float32)
    pool = {"k_pages": pages[0], "v_pages": pages[1]}
    if dtype != cache.dtype:
        pool |= {"k_scales": scales[0], "v_scales": scales[1]}
    slots = table[..., None] * PAGE + torch.arange(PAGE, dtype=torch.int32, device=table.device)
    k, v = cache.transpose(2, 3).flatten(1, 2)
    stretto.write_pages(k, v, slots=slots.flatten(), **pool)
    return {**pool, "page_table": table, "lengths": table.new_full(table.shape[:1], cache.shape[3])}


def _in_turn(calls: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    return [each() for each in calls]


def measure(harness: Harness, shape: Workload) -> list[Row]:
    """The pages lie in random order. Times are for one layer."""
    q = harness.randn(shape.batch, shape.heads, shape.head_size)
    caches = harness.randn(shape.layers, 2, shape.batch, shape.kv_heads, shape.keys, shape.head_size)
    table = torch.randperm(shape.batch * shape.keys // PAGE, device=q.device).int().view(shape.batch, -1)

    def cudnn(cache: Tensor) -> Tensor:
        with sdpa_kernel(harness.attention[0]):
            return F.scaled_dot_product_attention(q[:, :, None], cache[0], cache[1], enable_gqa=True)[:, :, 0]

    works = {"cuDNN": functools.partial(_in_turn, [functools.partial(cudnn, each) for each in caches])}
    plain, fp8 = ([_paged(each, table, dtype) for each in caches] for dtype in (q.dtype, torch.float8_e4m3fn))
    for name, layers, exact in (("exact", plain, True), ("inexact", plain, False), ("fp8", fp8, False)):
        kernels = stretto.kernels(stretto.paged_attention, q, **layers[0], exact=exact).forward
        if reason := kernels[0].obstacle:
            raise AssertionError(f"paged attention would take the general path: {reason}")
        harness.compile_ahead(kernels)
        calls = [functools.partial(stretto.paged_attention, q, **each, exact=exact) for each in layers]
        works[name] = functools.partial(_in_turn, calls)
        require_close(name, works[name](), works["cuDNN"](), 0.08 if layers is fp8 else 0.01)

    times = benchmark(harness, {name: harness.replayed(work) for name, work in works.items()}, "cuDNN")
    return [
        {
            **{column: ms / shape.layers for column, ms in times.columns().items()},
            "speed over cuDNN": times.speed("exact", over="cuDNN"),
            "inexact speed over cuDNN": times.speed("inexact", over="cuDNN"),
            "TB/s": caches.nbytes / times.ms["exact"] / 1e9,
            "noise": times.noise,
        }
    ]
