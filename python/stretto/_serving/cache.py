"""The memory of the pages."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stretto._core import runtime
from stretto._native import PAGE_TOKENS

FP8 = torch.float8_e4m3fn
# By default the cache leaves the rest of a GPU's free memory to activations and graphs.
_SHARE_OF_FREE_GPU_MEMORY = 0.85
_SHARE_OF_HOST_MEMORY = 0.25


class LayerShape(NamedTuple):
    key_heads: int
    key_size: int
    value_size: int


class Pages(NamedTuple):
    """One layer's, as `paged_attention` takes them."""

    k: Tensor
    v: Tensor
    k_scales: Tensor | None
    v_scales: Tensor | None


def page_bytes(layers: Sequence[LayerShape], dtype: torch.dtype) -> int:
    return PAGE_TOKENS * dtype.itemsize * sum(heads * (key + value) for heads, key, value in layers)


def default_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(_SHARE_OF_HOST_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_SHARE_OF_FREE_GPU_MEMORY * (torch.cuda.mem_get_info(device)[0] + unused))


def allocate(
    layers: Sequence[LayerShape], pages: int, dtype: torch.dtype, device: torch.device
) -> list[Pages]:
    """The memory is not cleared, as attention reads only what has been written."""

    def pages_of(layer: LayerShape) -> Pages:
        rows = (pages, layer.key_heads, PAGE_TOKENS)
        scales = (rows, torch.float32) if dtype == FP8 else None
        specs = [((*rows, layer.key_size), dtype), ((*rows, layer.value_size), dtype), scales, scales]
        return Pages(*runtime.allocate(specs, device))

    return [pages_of(each) for each in layers]
