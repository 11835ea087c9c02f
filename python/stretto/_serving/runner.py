"""A model as the native engine calls it: on a batch's tables, with its pages and its CUDA graphs."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._ops.attention.paged import paged_attention, write_pages
from stretto._patching.continuations import Scan
from stretto._serving.attention import Call
from stretto._serving.cache import Cache, Pages
from stretto._serving.forward import Forward, Logits

Sizes = tuple[int, ...]


class _Tables(NamedTuple):
    """The fields of Batch in include/stretto/serve.hpp."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    query_starts: Tensor
    lengths: Tensor
    states: Tensor
    page_table: Tensor
    outputs: Tensor


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tables: Tensor
    logits: Logits


class Runner:
    def __init__(self, forward: Forward, is_exact: bool) -> None:
        self.forward, self._is_exact = forward, is_exact
        self._cache = Cache()
        # None stands for a shape that has run once, which has compiled and loaded its kernels.
        self._graphs: dict[Sizes, _Graph | None] = {}
        self._pool: Any = None
        self._can_capture = True

    def use(self, memory: Cache) -> None:
        """Graphs hold the addresses of the pages."""
        if memory is not self._cache:
            self._cache, self._graphs, self._pool = memory, {}, None

    def __call__(self, tables: Tensor, sizes: Sizes, is_padded: bool) -> Logits:
        """`tables` is on the host."""
        device = self.forward.device
        wants_graph = is_padded and device.type == "cuda" and self._can_capture
        if wants_graph and sizes in self._graphs:
            with torch.cuda.device(device):
                if (graph := self._graphs[sizes] or self._capture(tables.to(device), sizes)) is not None:
                    graph.tables.copy_(tables, non_blocking=True)
                    graph.graph.replay()
                    return graph.logits
        logits = self._run(tables.to(device, non_blocking=True), sizes)
        if wants_graph:
            self._graphs[sizes] = None
        return logits

    def _capture(self, tables: Tensor, sizes: Sizes) -> _Graph | None:
        """The graphs share their memory, as each one's logits are read before the next runs."""
        graph, capturing = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        try:
            # A capture that fails does not restore the stream.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, self._pool, capturing, capture_error_mode="thread_local"),
            ):
                logits = self._run(tables, sizes)
        except (RuntimeError, ValueError) as error:
            self._can_capture = False
            warnings.warn(
                f"The engine's steps run without CUDA graphs, as a capture failed: {error}", stacklevel=1
            )
            return None
        self._pool = graph.pool()
        found = self._graphs[sizes] = _Graph(graph, tables, logits)
        return found

    def _run(self, joined: Tensor, sizes: Sizes) -> Logits:
        tables = _Tables(*joined.split_with_sizes(sizes))
        tables = tables._replace(page_table=tables.page_table.view(len(tables.lengths), -1))
        layers, states = iter(self._cache.layers), iter(self._cache.states)
        attend, carry = (
            functools.partial(self._attend, tables, layers),
            functools.partial(_carry, tables, states),
        )
        logits = self.forward(tables.tokens, tables.positions, tables.outputs, attend, carry)
        if next(layers, None) is not None or next(states, None) is not None:
            raise _changed()
        return logits

    def _attend(self, tables: _Tables, layers: Iterator[Pages], call: Call) -> Tensor:
        if (pages := next(layers, None)) is None:
            raise _changed()
        q, k, v = (each.to(self.forward.dtype) for each in (call.q, call.k, call.v))
        write_pages(k, v, pages.k, pages.v, tables.slots, pages.k_scales, pages.v_scales)
        return paged_attention(
            q,
            pages.k,
            pages.v,
            tables.page_table,
            tables.lengths,
            tables.query_starts,
            call.scale,
            call.window,
            call.softcap,
            call.sinks,
            pages.k_scales,
            pages.v_scales,
            self._is_exact,
        )


def _carry(tables: _Tables, states: Iterator[Tensor], shape: tuple[int, ...], scan: Scan) -> Tensor:
    if (kept := next(states, None)) is None or kept.shape[1:] != shape:
        raise _changed()
    places, is_new = tables.states.long(), tables.lengths == tables.query_starts.diff()
    out, final = scan(kept[places].masked_fill_(is_new.view(-1, *[1] * len(shape)), 0), tables.query_starts)
    kept[places] = final.float()
    return out


def _changed() -> RuntimeError:
    return RuntimeError("The model's layers have changed since its Engine was made. Make a new Engine.")
