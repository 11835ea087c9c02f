"""One line of what `explain` reports."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from stretto._core.kernel_listing import architecture_of, kernels

TOKENS = 256  # Which path a GEMM takes does not depend on it.


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    work: str
    fused: bool
    detail: str  # Where it runs, or why it is not fused.


def on_gpu(general_path_reasons: Iterable[str]) -> str:
    if reasons := sorted({*general_path_reasons} - {""}):
        return "but on the general path (cuBLAS, then a separate kernel), because " + " and ".join(reasons)
    return "on the GPU"


def where_it_runs(
    modules: Sequence[nn.Module], rehearse: Callable[[Any, int], Any], first: torch.Tensor
) -> str:
    if first.is_cpu:
        return "on the CPU back end"
    with torch.enable_grad():
        calls = [kernels(rehearse, each, TOKENS, architecture=architecture_of(first)) for each in modules]
    return on_gpu(kernel.obstacle for call in calls for kernel in call.forward + call.backward)
