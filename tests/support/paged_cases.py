"""Requests in a shuffled pool of pages that is otherwise full of NaN, and their attention in fp64."""

import itertools
import math

import torch

import stretto
from tests.support.attention_cases import assert_close, reference

PAGE = 64
FP8 = torch.float8_e4m3fn
UNUSED = 2**30  # Fills the entries of a page table that must not be read.


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def dequantized(codes, scales, dtype):
    return (codes.float() * scales[..., None]).to(dtype)


class Batch:
    """`requests` has a pair of a length and a number of queries for each. PyTorch alone fills the pages.

    With `is_latent` the values are the keys' first channels. Pages before a `window` are given back.
    """

    def __init__(
        self,
        device,
        dtype,
        requests,
        heads=4,
        kv_heads=2,
        size=64,
        value_size=None,
        padding=0,
        is_fp8=False,
        is_latent=False,
        heads_inside=False,
        window=None,
    ):
        self.requests, self.window, self.dtype = requests, window, dtype
        value_size = value_size or size
        counts = [-(-length // PAGE) for length, _ in requests]
        free = iter(torch.randperm(sum(counts) + 2).tolist())
        table = [
            [next(free) for _ in range(count)] + [UNUSED] * (max(counts) + 1 - count) for count in counts
        ]

        def pool(columns):
            shape = (sum(counts) + 2, *((PAGE, kv_heads) if heads_inside else (kv_heads, PAGE)), columns)
            pages = torch.full(shape, math.nan, dtype=FP8 if is_fp8 else dtype)
            pages = pages.transpose(1, 2) if heads_inside else pages
            scales = torch.full(pages.shape[:3], math.nan)
            live = []
            for row, (length, queries) in zip(table, requests, strict=True):
                rows = torch.randn(length, kv_heads, columns)
                scale = torch.rand(length, kv_heads) / 100 + 0.02
                rows = (rows / scale[..., None]).to(FP8) if is_fp8 else rows.to(dtype)
                seen = torch.arange(self.first_seen(length, queries), length)
                place = torch.tensor(row)[seen // PAGE], slice(None), seen % PAGE
                pages.view(torch.uint8)[place], scales[place] = rows.view(torch.uint8)[seen], scale[seen]
                live.append((dequantized(rows, scale, dtype) if is_fp8 else rows).to(device))
            return pages.to(device), scales.to(device) if is_fp8 else None, live

        self.k_pages, self.k_scales, self.keys = pool(size)
        if is_latent:
            self.v_pages, self.v_scales = self.k_pages[..., :value_size], self.k_scales
            self.values = [each[..., :value_size] for each in self.keys]
        else:
            self.v_pages, self.v_scales, self.values = pool(value_size)
        for row, request in zip(table, requests, strict=True):
            given_back = self.first_seen(*request) // PAGE
            row[:given_back] = [-1] * given_back
        self.starts = list(itertools.accumulate((queries for _, queries in requests), initial=0))
        self.q = torch.randn(self.starts[-1] + padding, heads, size).to(device, dtype)
        self.page_table, self.lengths = ints(table, device), ints([each for each, _ in requests], device)
        is_decoding = padding == 0 and all(queries == 1 for _, queries in requests)
        self.query_starts = None if is_decoding else ints(self.starts, device)

    def first_seen(self, length, queries):
        return 0 if self.window is None else max(length - queries - self.window[0], 0)

    def arguments(self):
        names = "q k_pages v_pages page_table lengths query_starts k_scales v_scales window"
        return {name: getattr(self, name) for name in names.split()}

    def attend(self, **options):
        return stretto.paged_attention(**{**self.arguments(), **options}, return_lse=True)

    def by_request(self, attention):
        """Joins what `attention(query, key, value)` gives for each request, and for the padding."""
        spans = itertools.pairwise([*self.starts, len(self.q)])
        keys, values = [*self.keys, self.keys[0][:0]], [*self.values, self.values[0][:0]]
        results = [
            attention(*(each.transpose(0, 1)[None] for each in (self.q[first:end], key, value)))
            for (first, end), key, value in zip(spans, keys, values, strict=True)
        ]
        return [torch.cat([each[0].transpose(0, 1) for each in part]) for part in zip(*results, strict=True)]

    def check(self, sinks=None, exact=True, **options):
        """Compares with fp64, and where it is promised with the bits of `stretto.attention`."""
        out, lse = self.attend(sinks=sinks, exact=exact, **options)
        stretto.check()
        has_equal_bits = self.has_bits_of_training(exact, **options)
        options |= {"is_causal": True, "q_offset": "end", "window": self.window}
        wide_sinks = None if sinks is None else sinks.double()
        expected = self.by_request(
            lambda *tensors: reference(*(each.double() for each in tensors), sinks=wide_sinks, **options)
        )
        assert_close("out", out, expected[0], self.dtype)
        # The log-sum-exp is not rounded, but the tuned kernels' tanh has 11 bits.
        assert_close("lse", lse, expected[1], self.dtype if "softcap" in options else torch.float32)
        if has_equal_bits:
            trained = self.by_request(
                lambda *tensors: stretto.attention(
                    *tensors, sinks=sinks, enable_gqa=True, return_lse=True, **options
                )
            )
            assert torch.equal(out, trained[0]) and torch.equal(lse, trained[1])

    def kernels(self, **options):
        return stretto.kernels(stretto.paged_attention, **{**self.arguments(), **options})

    def has_bits_of_training(self, exact, **options):
        """A GPU promises them only where both calls take a tuned kernel."""
        if self.q.is_cpu:
            return True
        is_tuned = self.q.shape[2] <= 256 and not any(
            each.obstacle for each in self.kernels(**options).forward
        )
        return exact and is_tuned and torch.cuda.get_device_capability() == (9, 0)
