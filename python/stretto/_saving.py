"""`from_pretrained`, `save`, `load` and `load_into`. They import transformers only for a model."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stretto._core.precision import check_precision
from stretto._ops.quantize.files import Contents, FileName, read, write
from stretto._patch import Model, check_model
from stretto._quantized import Quantized


def save(tensors: Mapping[str, Tensor | Quantized] | nn.Module, path: FileName) -> None:
    """Writes quantized and plain tensors, or all of a model's, to one safetensors file with a checksum."""
    if isinstance(tensors, nn.Module):
        from stretto.hf._quantized_files import contents_of

        write(contents_of(tensors), path)
    elif isinstance(tensors, Mapping):
        write(Contents(dict(tensors), {}), path)
    else:
        raise TypeError(
            f"`tensors` is a {type(tensors).__name__}, but must be a model or a dict. Pass {{name: tensor}}."
        )


def _checked_device(device: Any) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'`device` is {device!r}, but must be a device, such as "cpu" or "cuda".') from error


def load(path: FileName, *, device: torch.device | str = "cpu") -> dict[str, Tensor | Quantized]:
    """Reads what `save` wrote. A file that is damaged, foreign or of a newer format raises ValueError."""
    device = _checked_device(device)
    return {name: each.to(device) for name, each in read(path).tensors.items()}


def load_into(model: Model, path: FileName, *, device: torch.device | str | None = None) -> Model:
    """Makes `model` the quantized model that `save` wrote, dtypes included. In place; returns `model`.

    Args:
        model: of the same configuration. Build it on the meta device, and its full weights never exist.
        path: the file.
        device: by default each tensor goes where the one that it replaces is, or from meta to the CPU.
    """
    check_model(model)
    device = None if device is None else _checked_device(device)
    from stretto.hf._quantized_files import fill_model

    fill_model(model, read(path), device)
    return model


def from_pretrained(
    name: FileName,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | str | None = "auto",
    precision: str | None = "auto",
    **options: Any,
) -> Any:
    """Loads a causal language model, whose quantized weights stay as the checkpoint has them.

    It reads FP8, MXFP8, NVFP4 and MXFP4; see docs/checkpoints.md. The result is as from `quantize_model`. A
    checkpoint that is not quantized loads as usual. Code that comes with a model is never run.

    Args:
        name: a folder or a hub name.
        device: where the whole model goes.
        dtype: that of the activations and the plain weights. By default it is the checkpoint's.
        precision: as for `quantize_model`. "auto" is "fp8" for FP8 weights in blocks of 128 x 128 on a GPU,
            and otherwise None.
        options: go to transformers' `from_pretrained`, such as `revision` or `attn_implementation`.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"`name` is a {type(name).__name__}, but must be a folder or a hub name.")
    check_precision(None if precision == "auto" else precision)
    from stretto.hf._checkpoints.reading import read_model

    return read_model(os.path.expanduser(name), dtype, _checked_device(device), precision, options)
