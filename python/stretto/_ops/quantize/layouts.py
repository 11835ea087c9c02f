"""Splits, joins and relabels quantized matrices. No value is rounded again."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stretto._packed import Packed
from stretto._quantized import Quantized

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E8M0_BIAS = 127
_E4M3_POWERS = range(-9, 9)  # The powers of two that it holds.


def assembled(
    format: str,
    codes: Tensor,
    scales: Tensor,
    outer: Tensor | None,
    block: tuple[int, int],
    dtype: torch.dtype,
    columns: int | None = None,
) -> Quantized:
    """By default every byte of the codes is full."""
    columns = codes.shape[-1] * (2 if format == "nvfp4" else 1) if columns is None else columns
    return Quantized(Packed(format, codes.contiguous(), scales.contiguous(), outer, columns, *block), dtype)


def like(weight: Quantized, codes: Tensor, scales: Tensor, outer: Tensor | None) -> Quantized:
    return assembled(weight.format, codes, scales, outer, weight.block, weight.dtype, weight.shape[-1])


def from_e8m0(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def _as_e4m3(pairs: Tensor) -> Tensor:
    """A byte of E4M3 for each code of E2M1."""
    sizes = torch.tensor(_E2M1, device=pairs.device)
    codes = torch.cat([sizes, -sizes]).to(torch.float8_e4m3fn).view(torch.uint8)
    both = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], -1).view(torch.int16)[:, 0]
    # One matrix at a time, as the indices are four times as large as the codes.
    matrices = [both[each.int()] for each in pairs.reshape(-1, *pairs.shape[-2:])]
    return torch.stack(matrices).reshape(pairs.shape).view(torch.uint8)


def from_mxfp4(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Quantized:
    """MXFP4 has the codes of NVFP4, and an E8M0 for each 32 of them.

    If the scales within each matrix span at most 18 powers of two, E4M3 and the outer scale hold them.
    Otherwise the codes are widened to MXFP8.
    """
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 16)).view(torch.int64)
    is_live = (padded & 0x7777777777777777).unflatten(-1, (-1, 2)).any(-1)
    exponents = torch.where(is_live, scales, 0).short()
    shift = (exponents.amax((-2, -1), keepdim=True) - _E4M3_POWERS[-1]).clamp(min=1)
    powers = torch.where(is_live, exponents - shift, 0)
    if powers.min() < _E4M3_POWERS[0]:
        return assembled("mxfp8", _as_e4m3(codes), scales, None, (1, 32), dtype)
    in_e4m3 = from_e8m0((powers + _E8M0_BIAS).byte()).to(torch.float8_e4m3fn).view(torch.uint8)
    halves = in_e4m3.repeat_interleave(2, -1)[..., : -(-codes.shape[-1] // 8)]
    return assembled("nvfp4", codes, halves, from_e8m0(shift[..., 0, 0].byte()), (1, 16), dtype)


def in_blocks(weight: Quantized, block: tuple[int, int]) -> Quantized:
    """In "fp8", which holds every format's values. No block may cross one of the weight's own."""
    codes, scales = weight.codes, weight.scales
    if weight.outer is not None:
        codes = _as_e4m3(codes)[..., : weight.shape[-1]]
        scales = scales.view(torch.float8_e4m3fn).float() * weight.outer[..., None, None]
    elif weight.format == "mxfp8":
        scales = from_e8m0(scales)
    for axis, side, own in zip((-2, -1), block, weight.block, strict=True):
        scales = scales.index_select(
            axis, torch.arange(0, weight.shape[axis], side, device=weight.device) // own
        )
    return assembled("fp8", codes, scales, None, block, weight.dtype)


def _in_common_blocks(parts: Sequence[Quantized], rows: int = 0) -> list[Quantized]:
    """The blocks' height also divides `rows`."""
    heights, widths = zip(*[each.block for each in parts], strict=True)
    return [in_blocks(each, (math.gcd(rows, *heights), math.gcd(*widths))) for each in parts]


def _are_alike(parts: Sequence[Quantized]) -> bool:
    return len({(each.format, each.block) for each in parts}) == 1


def stacked(parts: Sequence[Quantized]) -> Quantized:
    """Matrices of one shape, as a stack."""
    parts = parts if _are_alike(parts) else _in_common_blocks(parts)
    outers = [each.outer for each in parts if each.outer is not None]
    codes, scales = torch.stack([each.codes for each in parts]), torch.stack([each.scales for each in parts])
    return like(parts[0], codes, scales, torch.stack(outers) if outers else None)


def joined(top: Quantized, bottom: Quantized) -> Quantized:
    """The rows of both. Where they cannot share blocks or an outer scale, the result is in "fp8"."""
    same_outer = top.outer is None or bottom.outer is None or torch.equal(top.outer, bottom.outer)
    if not (_are_alike([top, bottom]) and same_outer and top.shape[-2] % top.block[0] == 0):
        top, bottom = _in_common_blocks([top, bottom], top.shape[-2])
    codes, scales = torch.cat([top.codes, bottom.codes], -2), torch.cat([top.scales, bottom.scales], -2)
    return like(top, codes, scales, top.outer)


def split_rows(weight: Quantized, sizes: Sequence[int]) -> list[Quantized]:
    """Copies. Each size must be a multiple of the blocks' height."""
    scales = weight.scales.split([size // weight.block[0] for size in sizes], -2)
    return [
        like(weight, each.clone(), own.clone(), None if weight.outer is None else weight.outer.clone())
        for each, own in zip(weight.codes.split(list(sizes), -2), scales, strict=True)
    ]


def unstacked(weight: Quantized) -> list[Quantized]:
    """Views of a stack's matrices."""
    outers = [None] * len(weight.codes) if weight.outer is None else list(weight.outer)
    return [like(weight, *parts) for parts in zip(weight.codes, weight.scales, outers, strict=True)]
