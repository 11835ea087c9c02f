"""Frozen quantized weights as ordinary tensors that live for one call, and that autograd does not keep.

Every format is dequantized here. Where an operation saves such a tensor for its backward pass,
`saving_codes` saves the codes in its place, and the backward pass dequantizes them again.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.saving_hooks import saving_hooks
from stretto._packed import Packed
from stretto._quantized import Quantized

_SOURCE = "_stretto_dequantize"  # On the storage of a dequantized tensor, the function that makes it again.


def _of_bitsandbytes(
    format: str, parts: Sequence[Any], shape: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    codes, scales, outer_scales, table, offset = parts
    outer = None
    if outer_scales is not None:
        outer = QuantState(outer_scales, code=table, blocksize=block[1], dtype=torch.float32)
    state = QuantState(
        scales,
        torch.Size(shape),
        blocksize=block[0],
        quant_type=format,
        dtype=dtype,
        offset=offset,
        state2=outer,
    )
    values: Tensor = dequantize_4bit(codes.detach().view(-1, 1), state)
    return values


def _values(
    format: str, parts: Sequence[Any], shape: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Tensor:
    if format not in ("nf4", "fp4"):
        codes, scales, outer = parts
        return Quantized(Packed(format, codes, scales, outer, shape[-1], *block), dtype).dequantize()
    if parts[0].is_meta:
        return torch.empty(shape, dtype=dtype, device="meta")
    return _of_bitsandbytes(format, parts, shape, block, dtype)


def dequantized(
    format: str, parts: Sequence[Any], shape: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A weight's values, rounded once to `dtype`.

    Args:
        format: one of Stretto's, or "nf4" or "fp4" of bitsandbytes.
        parts: the codes, the scales and the outer scales. bitsandbytes has the last only with double
            quantization, and then also the table and the offset of its 8-bit scales.
        block: the rows and columns under a scale. For bitsandbytes, the values under a scale and the scales
            under an outer one.
    """
    source = functools.partial(_values, format, parts, shape, block, dtype)
    values = source()
    if type(values) is Tensor:
        setattr(values.untyped_storage(), _SOURCE, source)
    return values


def _source_of(tensor: Tensor) -> Callable[[], Tensor] | None:
    return getattr(tensor.untyped_storage(), _SOURCE, None) if type(tensor) is Tensor else None


def is_dequantized_weight(tensor: Tensor) -> bool:
    return _source_of(tensor) is not None


class _Dropped(NamedTuple):
    """A view of a dequantized weight."""

    source: Callable[[], Tensor]
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class _Kept(NamedTuple):
    """Any other tensor. Under a hook, autograd no longer checks that it stays as it was."""

    tensor: Tensor
    version: int


def _keep(tensor: Tensor) -> _Kept:
    return _Kept(tensor.detach(), tensor._version)


def _unchanged(kept: _Kept) -> Tensor:
    if kept.tensor._version != kept.version:
        raise RuntimeError(
            f"A tensor of shape {list(kept.tensor.shape)} that the backward pass needs has been modified by "
            "an inplace operation since the forward pass. Call backward before you change it."
        )
    return kept.tensor


@contextlib.contextmanager
def saving_codes() -> Iterator[None]:
    """Checkpointing and offloading still see all other tensors that are saved inside this."""
    pack_other, unpack_other = saving_hooks() or (_keep, _unchanged)

    def pack(tensor: Tensor) -> Any:
        if (source := _source_of(tensor)) is None:
            return pack_other(tensor)
        return _Dropped(source, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def unpack(saved: Any) -> Any:
        return saved.source().as_strided(*saved[1:]) if type(saved) is _Dropped else unpack_other(saved)

    vars(pack)["keeps_all"] = pack_other is _keep  # So a memory budget still applies.
    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
