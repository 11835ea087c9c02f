"""What a call of `stretto.linear` costs the host: the first, with and without a disk cache, and later."""

import concurrent.futures
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import stretto


def bias_gelu(z: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(z + bias)


def residual_norm(z: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
    h = z + residual
    return h, h * gain, h.square().mean(-1)


def _call(name: str, trains: bool = False) -> Callable[[], Any]:
    """So small that the GPU is done before the host has queued the next one."""

    def tensor(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=trains)

    x, weight = tensor(128, 64), tensor(384, 64)
    rest = (bias_gelu, tensor(384)) if name == "bias_gelu" else (residual_norm, tensor(128, 384), tensor(384))
    return lambda: stretto.linear(x, weight, *rest)


def _first_call_seconds(name: str, cache: str) -> float:
    os.environ["STRETTO_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own.
    call = _call(name)
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _in_new_process(name: str, cache: str) -> float:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_first_call_seconds, name, cache).result()


def _warm_microseconds(call: Callable[[], Any], calls: int = 200) -> float:
    rounds = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        rounds.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(rounds)


def measure(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        first, from_disk = _in_new_process(name, cache), _in_new_process(name, cache)
    return {
        "workload": name,
        "first call s": first,
        "from disk ms": from_disk * 1e3,
        "warm µs": _warm_microseconds(_call(name)),
        "warm with gradients µs": _warm_microseconds(_call(name, trains=True)),
    }


WORKLOADS = ("bias_gelu", "residual_norm")
