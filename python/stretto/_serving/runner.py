"""A model as the native engine calls it: on a batch's tables, with its pages and its CUDA graphs."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core import runtime
from stretto._ops.attention.paged import paged_attention, write_pages
from stretto._patching.continuations import Scan
from stretto._serving.attention import Call
from stretto._serving.cache import Cache, Pages
from stretto._serving.forward import Forward, Logits

Sizes = tuple[int, ...]
# Batch::fill_tokens of include/stretto/serve.hpp, which takes the address of the tokens.
FillTokens = Callable[[int], None] | None
# A larger copy from pageable memory may wait for the step that is still running.
_INLINE_COPY_BYTES = 64 * 1024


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


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """The collector may free another engine's graphs or wait for its stream, which would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Runner:
    def __init__(self, forward: Forward, is_exact: bool) -> None:
        self.forward, self._is_exact = forward, is_exact
        self._cache = Cache()
        # While these are held, no other tensor can come to lie at their addresses.
        self._weights = [each.data for each in (*forward.twin.parameters(), *forward.twin.buffers())]
        self._decoding = runtime.decoding_with(self._weights)
        # None stands for a shape that has run once, which has compiled and loaded its kernels.
        self._graphs: dict[Sizes, _Graph | None] = {}
        self._pool: Any = None
        self._can_capture = True

    def use(self, memory: Cache) -> None:
        """Graphs hold the addresses of the pages."""
        if memory is not self._cache:
            self._cache, self._graphs, self._pool = memory, {}, None

    def __call__(
        self, tables: Tensor, sizes: Sizes, is_padded: bool, fill_tokens: FillTokens = None
    ) -> Logits:
        """`tables` is on the host."""
        device = self.forward.device
        wants_graph = is_padded and device.type == "cuda" and self._can_capture
        graph = self._graphs.get(sizes) if wants_graph else None
        if wants_graph and graph is None and sizes in self._graphs:
            with torch.cuda.device(device):
                graph = self._capture(tables.to(device), sizes)
        if device.type == "cuda" and tables.nbytes > _INLINE_COPY_BYTES:
            tables = tables.pin_memory()
        joined = torch.empty_like(tables, device=device) if graph is None else graph.tables
        joined.copy_(tables, non_blocking=True)
        if fill_tokens is not None:
            fill_tokens(joined.data_ptr())
        if graph is not None:
            graph.graph.replay()
            return graph.logits
        logits = self._run(joined, sizes)
        if wants_graph:
            self._graphs[sizes] = None
        return logits

    def _capture(self, tables: Tensor, sizes: Sizes) -> _Graph | None:
        """The graphs share their memory, as each one's logits are read before the next runs."""
        graph, capturing = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        try:
            # A capture that fails does not restore the stream.
            with (
                _without_collector(),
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
        tokens, positions = joined[: 2 * len(tables.tokens)].long().view(2, -1)  # One kernel casts both.
        with runtime.decoding(self._decoding):
            logits = self.forward(tokens, positions, tables.outputs, attend, carry)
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
