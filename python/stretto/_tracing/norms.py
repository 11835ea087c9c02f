"""Norms, variances and the normalisations that use them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from stretto._tracing import reductions
from stretto._tracing.elementwise import AUTOCAST_FP32, FLOAT, SAME, cast, record, result_dtype
from stretto._tracing.errors import unsupported
from stretto._tracing.reductions import Dims

# Only some releases of PyTorch run `rms_norm` in fp32 under CUDA autocast.
_RMS_NORM_RULE = (
    AUTOCAST_FP32
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")
    else FLOAT
)


def _normalise(
    name: str, rule: int, input: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Any:
    if tuple(shape) != tuple(input.shape[-1:]):
        raise unsupported(
            f"`{name}` over {list(shape)} of shape {list(input.shape)} cannot run in an epilogue.",
            "Normalise over the last dimension alone.",
        )
    result = reductions.along(name, rule, input, -1, eps)
    if weight is not None:
        result = record("mul", (result, weight), dtype=result.dtype)
    return result if bias is None else record("add", (result, bias), dtype=result.dtype)


def rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    # PyTorch's default is the epsilon of the dtype that it computes in.
    return _normalise(
        "rms_norm", _RMS_NORM_RULE, input, normalized_shape, weight, None, 2.0**-23 if eps is None else eps
    )


def layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return _normalise("layer_norm", AUTOCAST_FP32, input, normalized_shape, weight, bias, eps)


def _check_floating(name: str, input: Any) -> None:
    if not input.dtype.is_floating_point:
        raise unsupported(f"`{name}` was given a {input.dtype} value.", "Cast it to float.")


def _norm(input: Any, order: Any, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Any:
    _check_floating("norm", input)
    if isinstance(order, torch.Tensor) or order not in (1, 2, math.inf):
        raise unsupported(
            f"An epilogue takes the norms of order 1, 2 and infinity, but not {order!r}.",
            "Write it with `abs`, `pow` and `sum`.",
        )
    value = input if dtype is None else cast(input, dtype)
    if order != 2 or not reductions.reduces_anything(value, dim):
        value = record("abs", (value,), dtype=result_dtype(value.trace, AUTOCAST_FP32, value.dtype))
    return reductions.reduce({1: "sum", 2: "norm"}.get(order, "amax"), AUTOCAST_FP32, value, dim, keepdim)


def norm(
    input: Any, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Any:
    is_default = p is None or (isinstance(p, str) and p == "fro")
    return _norm(input, 2 if is_default else p, dim, keepdim, dtype)


def vector_norm(
    x: Any, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    return _norm(x, ord, dim, keepdim, dtype)


def linalg_norm(
    input: Any, ord: Any = None, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    if ord is not None and not isinstance(dim, int):
        raise unsupported(
            "`linalg.norm` with `ord` may be a matrix norm here.", "Pass dim=-1, or use `linalg.vector_norm`."
        )
    return _norm(input, 2 if ord is None else ord, dim, keepdim, dtype)


def normalize(input: Any, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Any:
    _check_floating("normalize", input)
    if p == 2:
        return reductions.along("normalize", AUTOCAST_FP32, input, dim, eps)
    return input / norm(input, p, dim, keepdim=True).clamp_min(eps)


def spread(name: str) -> Any:
    """`var` or `std`. `name` is that of the function in C++."""

    def apply(
        input: Any,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        _check_floating(name, input)
        dims, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        return reductions.reduce(
            name, SAME, input, dims, keepdim, float(unbiased if correction is None else correction)
        )

    return apply
