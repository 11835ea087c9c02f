"""Takes one quantized weight from the tensors in which a checkpoint holds it.

Writer               Codes             Scales               Global scale
fine-grained FP8     X.weight          X.weight_scale_inv
compressed-tensors   X.weight_packed   X.weight_scale       X.weight_global_scale, which divides
ModelOpt             X.weight          X.weight_scale       X.weight_scale_2, which multiplies
GPT-OSS              X_blocks          X_scales
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretto._ops.quantize.layouts import assembled, from_e8m0, from_mxfp4, in_blocks
from stretto._ops.quantize.quantize import checked_block
from stretto._quantized import Quantized
from stretto.hf._checkpoints.files import Checkpoint

_E4M3, _E8M0 = torch.float8_e4m3fn, (torch.uint8, torch.float8_e8m0fnu)
_WIDE = (torch.float32, torch.bfloat16, torch.float16)
_CODES, _SCALES = ("_packed", "_blocks", ""), ("_scale_inv", "_scale", "_scales")


def quantized_weights(checkpoint: Checkpoint) -> list[str]:
    """The names that they would have if they were not quantized."""
    found = []
    for name in checkpoint.names():
        dtype = checkpoint.dtype_of(name)
        has_scales = any(name + suffix in checkpoint for suffix in _SCALES)
        if name.endswith(".weight_packed") or (name.endswith("_blocks") and dtype == "U8"):
            found.append(name.rpartition("_")[0])
        elif name.endswith((".weight", "_proj")) and (has_scales or dtype[:2] in ("F8", "U8", "I8", "F4")):
            found.append(name)
    return found


def _require(checkpoint: Checkpoint, name: str, tensor: Tensor, shapes: Sequence[Sequence[int]]) -> None:
    if list(tensor.shape) not in map(list, shapes):
        wanted = " or ".join(dict.fromkeys(str(list(each)) for each in shapes))
        raise checkpoint.damaged(name, f"has shape {list(tensor.shape)}, where its codes call for {wanted}")


def _check_scales(checkpoint: Checkpoint, name: str, scales: Tensor) -> None:
    if scales.dtype in _WIDE:
        is_bad = ~(scales.isfinite() & (scales >= 0))
    else:
        is_bad = scales.view(torch.uint8) >= (0x7F if scales.dtype == _E4M3 else 0xFF)
    if is_bad.any():
        raise checkpoint.damaged(name, "has a scale that is negative, infinite or NaN")


def _eight_bits(
    checkpoint: Checkpoint, codes: Tensor, name: str, scales: Tensor, dtype: torch.dtype
) -> Quantized:
    *stack, rows, columns = codes.shape
    blocks = [(each[0] or rows, each[1] or columns) for each in checkpoint.scheme.blocks]
    if not blocks or scales.dtype == _E4M3:
        raise checkpoint.unread(name, f" as {scales.dtype}")
    grids = [(*stack, -(-rows // block[0]), -(-columns // block[1])) for block in blocks]
    # Writers differ in whether they keep a last axis that has only one scale.
    scales = scales.reshape(*scales.shape, *[1] * (codes.dim() - scales.dim()))
    _require(checkpoint, name, scales, grids)
    block = blocks[grids.index(tuple(scales.shape))]
    if scales.dtype in _E8M0 and block == checked_block("mxfp8", None):
        return assembled("mxfp8", codes, scales.view(torch.uint8), None, block, dtype)
    scales = from_e8m0(scales.view(torch.uint8)) if scales.dtype in _E8M0 else scales.float()
    weight = assembled("fp8", codes, scales, None, block, dtype)
    # The FP8 tensor cores take only the usual blocks.
    return in_blocks(weight, checked_block("fp8", None)) if block == (rows, columns) else weight


def _outer_scale(checkpoint: Checkpoint, weight: str, is_inverse: bool, stack: Sequence[int]) -> Tensor:
    name = f"{weight}_global_scale" if is_inverse else f"{weight}_scale_2"
    stored = checkpoint.take(name)
    _require(checkpoint, name, stored, [stack, (*stack, 1)])
    outer = (1 / stored.float() if is_inverse else stored.float()).reshape(tuple(stack))
    if not (stored.float().isfinite() & outer.isfinite() & (outer >= 0)).all():
        raise checkpoint.damaged(name, f"is {stored.tolist()}, but must be a positive number")
    return outer


def take_weight(checkpoint: Checkpoint, weight: str, dtype: torch.dtype) -> Quantized:
    """[..., outputs, inputs], with the checkpoint's values. `dtype` is that of the model."""
    codes_name = next(weight + suffix for suffix in _CODES if weight + suffix in checkpoint)
    codes = checkpoint.take(codes_name)
    if codes.dtype not in (_E4M3, torch.uint8) or codes.dim() < 2 or not codes.numel():
        raise checkpoint.unread(codes_name, f" as {codes.dtype} {list(codes.shape)}")
    is_blocks = codes_name.endswith("_blocks")
    usual = "_scales" if is_blocks else "_scale_inv" if checkpoint.scheme.name.endswith("fp8") else "_scale"
    name = weight + next((suffix for suffix in _SCALES if weight + suffix in checkpoint), usual)
    scales = checkpoint.take(name)
    if scales.dtype not in (_E4M3, *_E8M0, *(_WIDE if codes.dtype == _E4M3 else ())):
        raise checkpoint.unread(name, f" as {scales.dtype}")
    _check_scales(checkpoint, name, scales)

    if codes.dtype == _E4M3:
        codes = codes.view(torch.uint8)
        if (codes | 0x80).max() == 0xFF:
            raise checkpoint.damaged(codes_name, "holds NaN")
        return _eight_bits(checkpoint, codes, name, scales, dtype)
    codes = codes.flatten(-2) if is_blocks else codes
    *rows, pairs = codes.shape
    is_nvfp4 = scales.dtype == _E4M3
    _require(checkpoint, name, scales, [(*rows, -(-pairs // (8 if is_nvfp4 else 16)))])
    if not is_nvfp4:
        return from_mxfp4(codes, scales.view(torch.uint8), dtype)
    outer = _outer_scale(checkpoint, weight, codes_name.endswith("_packed"), rows[:-1])
    return assembled("nvfp4", codes, scales.view(torch.uint8), outer, checked_block("nvfp4", None), dtype)
