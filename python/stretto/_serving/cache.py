"""The memory of the pages, and of the recurrent states."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stretto._core import runtime
from stretto._native import PAGE_TOKENS

FP8 = torch.float8_e4m3fn
# By default the cache leaves the rest of a GPU's free memory to activations and graphs.
SHARE_OF_FREE_GPU_MEMORY = 0.85
_SHARE_OF_HOST_MEMORY = 0.25
_SHARE_FOR_STATES = 0.2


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


class Layout(NamedTuple):
    """What a model keeps between steps, in the order in which its layers ask for it."""

    layers: list[LayerShape]
    states: list[tuple[int, ...]]  # The shapes of one request's.

    def page_bytes(self, dtype: torch.dtype) -> int:
        return PAGE_TOKENS * dtype.itemsize * sum(heads * (key + value) for heads, key, value in self.layers)

    def state_bytes(self) -> int:
        return torch.float32.itemsize * sum(map(math.prod, self.states))


class Cache(NamedTuple):
    layers: Sequence[Pages] = ()
    states: Sequence[Tensor] = ()
    size: tuple[int, int, torch.dtype] | None = None  # The arguments of `allocate`.


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def max_state_bytes(device: torch.device) -> int:
    total = (
        torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else _SHARE_OF_HOST_MEMORY * _host_bytes()
    )
    return int(_SHARE_FOR_STATES * total)


def _default_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(_SHARE_OF_HOST_MEMORY * _host_bytes())
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(SHARE_OF_FREE_GPU_MEMORY * (torch.cuda.mem_get_info(device)[0] + unused))


def default_page_bytes(layout: Layout, requests: int, device: torch.device) -> int:
    """What is left for pages beside the states of so many requests."""
    return max(_default_bytes(device) - requests * layout.state_bytes(), 0)


def allocate(layout: Layout, pages: int, requests: int, dtype: torch.dtype, device: torch.device) -> Cache:
    """The memory is not cleared, as only what has been written is read."""

    def pages_of(layer: LayerShape) -> Pages:
        rows = (pages, layer.key_heads, PAGE_TOKENS)
        scales = (rows, torch.float32) if dtype == FP8 else None
        specs = [((*rows, layer.key_size), dtype), ((*rows, layer.value_size), dtype), scales, scales]
        return Pages(*runtime.allocate(specs, device))

    states = runtime.allocate([((1 + requests, *each), torch.float32) for each in layout.states], device)
    return Cache([pages_of(each) for each in layout.layers], states, (pages, requests, dtype))
