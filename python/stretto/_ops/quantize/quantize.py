"""`stretto.quantize`, and the shapes of what each format stores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core.arguments import check_floating, check_shape
from stretto._core.operation import Operation, Specs
from stretto._core.precision import FORMATS
from stretto._core.runtime import Arguments, Spec
from stretto._ops.quantize.moments import Moments
from stretto._packed import Packed
from stretto._quantized import Quantized

_USUAL_BLOCKS = {"fp8": (128, 128), "mxfp8": (1, 32), "nvfp4": (1, 16)}
_LARGEST_BLOCK_SIDE = 2**30


def quantize(
    tensor: Tensor,
    format: str,
    *,
    block: int | Sequence[int] | None = None,
    search: bool = False,
    calibration: Tensor | None = None,
) -> Quantized:
    """Rounds a matrix to a low-precision format; see docs/low-precision.md. No gradient flows through it.

    Args:
        tensor: [..., N, K]. Each matrix of a stack is quantized on its own, and a vector is one row.
        format: "fp8", "mxfp8" or "nvfp4".
        block: the rows and columns that share a scale, or the columns alone for blocks of one row. By default
            (128, 128) in "fp8" and 32 in "mxfp8". In "nvfp4" it is always 16.
        search: in "nvfp4", gives each block the best of several scales.
        calibration: [..., K], inputs that the matrix will multiply. It implies `search`, and rounds so that
            those products change little.
    """
    check_floating("tensor", tensor)
    if tensor.dim() == 0:
        raise ValueError(
            f"`tensor` has shape {list(tensor.shape)}, but must be [..., rows, columns]. Reshape it."
        )
    sides = checked_block(format, block)
    if not isinstance(search, bool):
        raise TypeError(f"`search` is {search!r}, but must be True or False.")
    if not search and calibration is None:
        return _quantized(tensor, format, sides)
    if format != "nvfp4":
        raise ValueError(f'`format` is {format!r}, but `search` and `calibration` are only for "nvfp4".')
    if calibration is None:
        return searched(tensor, None)
    check_floating("calibration", calibration, tensor)
    check_shape(
        "calibration", calibration, (*calibration.shape[:-1], tensor.shape[-1]), "rows as wide as `tensor`"
    )
    return searched(tensor, Moments(tensor.shape[-1], tensor.device).add(calibration).factor("`calibration`"))


def searched(tensor: Tensor, factor: Tensor | None) -> Quantized:
    return _quantized(tensor, "nvfp4", _USUAL_BLOCKS["nvfp4"], search=True, factor=factor)


def _quantized(tensor: Tensor, format: str, block: tuple[int, int], **options: Any) -> Quantized:
    options |= {"format": format, "block_rows": block[0], "block_columns": block[1]}
    parts = _QUANTIZE({"tensor": tensor.detach().contiguous(), **options})
    packed = Packed(format, parts["codes"], parts["scales"], parts["outer"], tensor.shape[-1], *block)
    return Quantized(packed, tensor.dtype)


def checked_block(format: object, block: Any) -> tuple[int, int]:
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(f'`format` is {format!r}, but must be "fp8", "mxfp8" or "nvfp4".')
    if block is None:
        return _USUAL_BLOCKS[format]
    sides = tuple(block) if isinstance(block, tuple | list) else (1, block)
    if len(sides) != 2 or not all(type(side) is int and 0 < side <= _LARGEST_BLOCK_SIDE for side in sides):
        raise ValueError(
            f"`block` is {block!r}, but must be an integer from 1 to {_LARGEST_BLOCK_SIDE}, or two of them."
        )
    if format == "nvfp4" and sides != _USUAL_BLOCKS[format]:
        raise ValueError(
            f'`block` is {block!r}, but "nvfp4" only has blocks of 16 along a row. Leave it out.'
        )
    return sides[0], sides[1]


def specs_of_parts(format: str, shape: Sequence[int], block: tuple[int, int]) -> list[Spec | None]:
    """The codes, the scales and the outer scales as files store them. C++ checks these at each call."""
    *rows, columns = shape
    stack = rows[:-1]
    blocks = (*stack, *[-(-size // block[0]) for size in rows[-1:]], -(-columns // block[1]))
    if format == "nvfp4":
        codes = (*rows, -(-columns // 2))
        return [(codes, torch.uint8), (blocks, torch.uint8), (tuple(stack), torch.float32)]
    return [(tuple(shape), torch.uint8), (blocks, torch.float32 if format == "fp8" else torch.uint8), None]


def _specs(call: Arguments) -> Specs:
    parts = specs_of_parts(call["format"], call["tensor"].shape, (call["block_rows"], call["block_columns"]))
    return dict(zip(("codes", "scales", "outer"), parts, strict=True))


_QUANTIZE = Operation("quantize", specs=_specs)
