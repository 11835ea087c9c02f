"""Checking a public function's tensors, and bringing them into the form that the native library takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core.limits import check_sides
from stretto._core.precision import FLOATING
from stretto._packed import Packed
from stretto._quantized import Quantized

_WEIGHT_SHAPE = "output width by input width, as in nn.Linear"


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    # In a dry run, meta tensors take the place of CUDA ones.
    kind = "cpu" if x.is_cpu else "cuda"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast_on(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def check_tensor(name: str, value: object, like: Tensor | None = None) -> None:
    """`like` is the call's first tensor, whose device the others must share."""
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a tensor, but is {type(value).__name__}.")
    if like is None:
        if not (value.is_cuda or value.is_cpu or value.is_meta):
            raise ValueError(
                f"`{name}` is on {value.device}, but Stretto runs on CUDA and the CPU. Move it there."
            )
    elif value.device != like.device:
        raise _on_two_devices(name, value, like)


def _on_two_devices(name: str, value: Tensor, like: Tensor) -> ValueError:
    return ValueError(
        f"`{name}` is on {value.device} and the input on {like.device}. Move them to one device."
    )


def packed_weight(name: str, weight: Quantized, like: Tensor) -> Packed:
    """Checks only the device, because a quantized weight takes the dtype of what it multiplies."""
    packed = weight._packed
    if packed.codes.device != like.device:
        raise _on_two_devices(name, packed.codes, like)
    return packed


def check_floating(name: str, value: Tensor, like: Tensor | None = None, *, is_stack: bool = True) -> None:
    check_tensor(name, value, like)
    if value.dtype not in FLOATING:
        raise TypeError(f"`{name}` is {value.dtype}, but must be bfloat16, float16 or float32. Cast it.")
    check_sides(name, value, is_stack=is_stack)


def check_input(name: str, value: Tensor, like: Tensor | None = None) -> None:
    check_floating(name, value, like, is_stack=False)
    if value.dim() == 0:
        raise ValueError(f"`{name}` has no dimensions, but must be [..., width].")


def check_shape(name: str, value: Tensor | Packed, shape: Sequence[int | None], meaning: str) -> None:
    """None in `shape` admits any size."""
    if len(value.shape) != len(shape) or any(
        want is not None and want != got for want, got in zip(shape, value.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"`{name}` has shape {list(value.shape)}, but must be [{wanted}]: {meaning}.")


def check_weight(
    name: str, weight: Tensor, like: Tensor, dtype: torch.dtype, k: int | None, rows: int | None = None
) -> None:
    """Checks an [N, K] weight that is multiplied in `dtype`, to which only autocast may convert it."""
    check_floating(name, weight, like)
    if (
        weight.dim() != 2
        or (k is not None and weight.shape[1] != k)
        or (rows is not None and weight.shape[0] != rows)
    ):
        check_shape(name, weight, (rows, k), _WEIGHT_SHAPE)
    if weight.dtype != dtype and autocast_dtype(like) is None:
        raise TypeError(
            f"`{name}` is {weight.dtype}, but what it multiplies is {dtype}. Cast one, or use autocast."
        )


def gemm_weight(
    name: str,
    weight: Tensor | Quantized,
    like: Tensor,
    dtype: torch.dtype,
    k: int | None,
    rows: int | None = None,
) -> Tensor | Packed:
    if isinstance(weight, Quantized):
        packed = packed_weight(name, weight, like)
        check_shape(name, packed, (rows, k), _WEIGHT_SHAPE)
        return packed
    check_weight(name, weight, like, dtype, k, rows)
    return weight if weight.dtype == dtype else weight.to(dtype)


def as_number(name: str, value: Any) -> float:
    """Converts an option for which no kernel finds a gradient, and refuses a tensor that requires one."""
    if isinstance(value, Tensor) and needs_gradient(value):
        raise ValueError(
            f"`{name}` requires a gradient, which Stretto does not compute. Pass a number, or detach it."
        )
    return float(value)


def as_integer(value: Any) -> Any:
    """Converts a NumPy scalar, a 0-d tensor or a float if it is a whole number. C++ refuses anything else.

    torch.compile would otherwise pass a NumPy scalar to the operator as a tensor.
    """
    if isinstance(value, int) or not hasattr(value, "__float__"):
        return value
    return int(value) if float(value) % 1 == 0 else value


def as_matrix(tensor: Tensor) -> Tensor:
    """Reshapes [..., N] to [M, N]. The size is spelled out because -1 is ambiguous for an empty tensor."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def as_result(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a new tensor that nothing else holds, without making it a view.

    FSDP2 gathers weights in a hook on a module's output, which a view loses when it is changed in place.
    """
    result: Tensor = torch.ops.aten._unsafe_view.default(matrix, shape)
    return result


def with_even_rows(tensor: Tensor) -> Tensor:
    """Flattens the leading dimensions only if C++ cannot, which it can when all rows are evenly spaced."""
    return tensor if tensor.dim() <= 2 or tensor.is_contiguous() else as_matrix(tensor)


def broadcast_rows(tensor: Tensor, lead: tuple[int, ...]) -> tuple[Tensor, bool] | None:
    """Fits a [..., W] tensor to the rows of [*lead, N], or returns None if it does not broadcast.

    If its rows simply repeat down those rows, this returns it unchanged and True. Otherwise it is expanded.
    """
    own = tuple(tensor.shape[:-1])
    if own == lead:
        return tensor, False
    if len(own) > len(lead):
        return None
    own = (1,) * (len(lead) - len(own)) + own
    if any(size not in (1, full) for size, full in zip(own, lead, strict=True)):
        return None
    start = 0
    while start < len(own) and own[start] == 1:
        start += 1
    if own[start:] == lead[start:]:
        return tensor, own != lead
    return tensor.expand(*lead, tensor.shape[-1]), False


def needs_gradient(*tensors: Tensor | Packed | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def shape_only(tensor: Tensor) -> Tensor:
    """Stands in for a tensor of which a backward pass needs only the shape and dtype."""
    return tensor.new_empty(()).expand(tensor.shape)


def on_meta(tensor: Tensor) -> Tensor:
    """A new leaf without memory, of the same shape, strides and alignment."""
    storage = torch.empty(
        tensor.untyped_storage().nbytes() // tensor.element_size(), dtype=tensor.dtype, device="meta"
    )
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
        tensor.requires_grad
    )
