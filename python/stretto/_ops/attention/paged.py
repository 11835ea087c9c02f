"""`stretto.paged_attention` and `stretto.write_pages`: attention over a cache of pages, for inference."""

from typing import Any, Literal, NoReturn, overload

import torch
from torch import Tensor

from stretto import _native
from stretto._core.arguments import as_number, autocast_dtype, check_tensor
from stretto._core.autograd import apply, is_any_trained
from stretto._core.operation import InPlaceOperation, Operation, Specs
from stretto._core.precision import FLOATING
from stretto._core.runtime import Arguments
from stretto._ops.attention.attention import Window, sides_of


def _specs(arguments: Arguments) -> Specs:
    q = arguments["q"]
    rows = tuple(q.shape)[:2]
    return {"out": ((*rows, arguments["v_pages"].shape[3]), q.dtype), "lse": (rows, torch.float32)}


class _Forward(Operation):
    def _describe(self, arguments: Arguments) -> Any:
        _native.output_specs(self.name, arguments)
        return super()._describe(arguments)


_ATTEND = _Forward("paged_attention", specs=_specs)
_WRITE = InPlaceOperation("write_pages")


class _WithoutBackward(torch.autograd.Function):
    """Keeps the results in the graph, so that a backward pass raises rather than skips the attention."""

    @staticmethod
    def forward(ctx: Any, options: Arguments, names: list[str], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        outputs = _ATTEND({**options, **dict(zip(names, tensors, strict=True))})
        return outputs["out"], outputs["lse"]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise NotImplementedError(
            "stretto.paged_attention has no backward pass. Train with stretto.attention, which gives the "
            "same results, or detach its output."
        )


@overload
def paged_attention(*args: Any, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def paged_attention(*args: Any, return_lse: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
def paged_attention(  # type: ignore[misc]
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    exact: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention over a cache of pages. A request's queries are its last positions.

    The tables stay on the device and the host plans nothing, so a call replays in a CUDA graph. There is no
    backward pass. See docs/paged-attention.md.

    Args:
        q: [tokens, H, D], with any strides.
        k_pages: [pages, G, 64, D], with any strides, in the dtype of `q` or in float8_e4m3fn. Each of the G
            heads serves H / G query heads. Whatever no query sees may hold NaN.
        v_pages: [pages, G, 64, E]. For MLA, it is a view of the first channels of `k_pages`.
        page_table: int32 [requests, W]. Position p of request r lies in page `page_table[r, p // 64]`.
        lengths: int32 [requests], the keys of each request, including those of its queries. Zero gives zeros.
        query_starts: int32 [requests + 1] running sums, such as [0, 5, 6]. Rows of `q` after the last give
            zeros. Without it, each request has one query.
        scale: by default 1 / sqrt(D).
        window: (left, right), as in `stretto.attention`. A query at position p sees keys p - left to p.
        softcap: replaces each scaled score z by `softcap * tanh(z / softcap)`.
        sinks: [H] logits, each of which is one more term in its head's denominators.
        k_scales: float32 [pages, G, 64], for float8_e4m3fn pages, as `write_pages` fills it.
        v_scales: the same for the values. For MLA, pass `k_scales` again.
        exact: each row has the bits that `stretto.attention` gives it on the whole sequence. Without this, a
            GPU may divide a request's keys among its multiprocessors.
        return_lse: also returns each row's log-sum-exp, [tokens, H] in float32.

    Returns:
        The output, [tokens, H, E], or with `return_lse` the pair of it and the log-sum-exp.
    """
    check_tensor("q", q)
    check_tensor("k_pages", k_pages, q)
    if (dtype := autocast_dtype(q)) is not None and q.dtype in FLOATING:
        q = q.to(k_pages.dtype if k_pages.dtype in FLOATING else dtype)
    left, right = sides_of(window)
    if right is not None and right < 0:
        raise ValueError(f"`window` holds {right}, but no side may be negative. For no limit, pass None.")
    tensors: Arguments = {
        "q": q,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": page_table,
        "lengths": lengths,
        "query_starts": query_starts,
        "sinks": sinks,
        "k_scales": k_scales,
        "v_scales": v_scales,
    }
    options = {
        "scale": None if scale is None else as_number("scale", scale),
        "softcap": None if softcap is None else as_number("softcap", softcap),
        "window_left": left,
        "exact": bool(exact),
    }
    if is_any_trained(tensors):
        out, lse = apply(_WithoutBackward, options, list(tensors), *tensors.values())
    else:
        outputs = _ATTEND({**options, **tensors})
        out, lse = outputs["out"], outputs["lse"]
    return (out, lse) if return_lse else out


def write_pages(
    k: Tensor,
    v: Tensor | None,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> None:
    """Stores keys and values in their pages, in place. No gradient flows through the cache.

    Args:
        k: [tokens, G, D], with any strides. It is rounded to the dtype of the pages.
        v: [tokens, G, E]. For MLA, whose values are a part of its keys, pass None for this and `v_pages`.
        k_pages: [pages, G, 64, D], with any strides.
        v_pages: [pages, G, 64, E].
        slots: int32 [tokens], each 64 times the page plus the place in it. A token with a negative slot is
            skipped, and no two others may have the same.
        k_scales: float32 [pages, G, 64], for float8_e4m3fn pages. It gets a scale for each token and head.
        v_scales: the same for the values.
    """
    check_tensor("k", k)
    cache = {"k_pages": k_pages, "v_pages": v_pages, "k_scales": k_scales, "v_scales": v_scales}
    if is_any_trained(cache):
        raise ValueError(
            "A tensor of the cache requires a gradient, but stretto.write_pages has no backward pass. Detach "
            "the pages and their scales."
        )
    _WRITE({"k": k, "v": v, "slots": slots, **cache})
