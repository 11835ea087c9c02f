"""Quantized and plain tensors in a safetensors file. docs/low-precision.md describes what is stored.

Every version of the format must stay readable. Only a call imports safetensors.
"""

import contextlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.precision import FLOATING, check_precision
from stretto._core.signals import signals_deferred
from stretto._ops.quantize.quantize import checked_block, specs_of_parts
from stretto._packed import Packed
from stretto._quantized import Quantized

FileName = str | os.PathLike[str]
VERSION = 1
_VERSION, _DESCRIPTION, _CHECKSUM = "stretto.version", "stretto.quantized", "stretto.crc32"
_MODEL, _MODEL_CHECKSUM = "stretto.model", "stretto.model.crc32"
_PARTS = ("codes", "scales", "outer")


class Contents(NamedTuple):
    tensors: dict[str, Tensor | Quantized]
    precisions: dict[str, str]  # For those of a model's weights whose GEMMs have one.
    configs: Mapping[str, Any] = {}  # A model's "config" and "generation_config", if it was saved with them.


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(
            "Saving and loading need safetensors. Run `pip install safetensors numpy`."
        ) from error
    return safetensors


def _checked_path(file: object) -> Path:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"`path` is a {type(file).__name__}, but must be a file's name, as a str or a Path.")
    return Path(file).expanduser()


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _checksum(description: str, stored: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(description.encode())
    for name in sorted(stored):
        tensor = stored[name]
        crc = zlib.crc32(f"{name} {_name_of(tensor.dtype)} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _stored_tensors(tensors: Mapping[str, Tensor | Quantized]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    storages: set[int] = set()
    for name, value in tensors.items():
        if not isinstance(name, str) or not isinstance(value, Tensor | Quantized):
            raise TypeError(
                f"`tensors` maps {name!r} to a {type(value).__name__}, but must map strings to tensors or to "
                "results of stretto.quantize."
            )
        if name == "__metadata__":
            raise ValueError(f"`tensors` has {name!r}, which safetensors keeps for itself. Rename it.")
        parts: dict[str, Any] = (
            {name: value} if isinstance(value, Tensor) else {f"{name}.{p}": getattr(value, p) for p in _PARTS}
        )
        for key, part in parts.items():
            if key in stored or (key != name and key in tensors):
                raise ValueError(
                    f"`tensors` has {key!r}, which also names a quantized tensor's part. Rename it."
                )
            if part is None:
                continue
            if part.is_meta:
                raise ValueError(f"{name!r} is on the meta device, so it has no values to save.")
            part = part.detach().cpu().contiguous()
            # safetensors refuses tensors that share memory.
            stored[key] = part.clone() if part.untyped_storage().data_ptr() in storages else part
            storages.add(part.untyped_storage().data_ptr())
    return stored


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(path: Path, write_to: Callable[[Path], None]) -> None:
    """Whatever stops it, even a power cut, `path` holds the whole of either the old file or the new one."""
    unfinished = path.with_name(f"{uuid.uuid4().hex}.unfinished")
    with signals_deferred(fatal_ones_too=True):
        try:
            # safetensors makes a file private whatever the umask, which would lock a team out of it.
            unfinished.touch()
            mode = (path if path.exists() else unfinished).stat().st_mode
            write_to(unfinished)
            sync(unfinished)
            unfinished.chmod(mode)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            sync(path.parent)


def write(contents: Contents, file: FileName) -> None:
    library, path = _safetensors(), _checked_path(file).resolve()
    if not path.parent.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"`path` is {path}, but must name a file in a folder that exists.")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(f"`path` is {path}, which is read-only. Choose another, or make it writable.")
    stored = _stored_tensors(contents.tensors)
    entries = {
        name: {"format": each.format, "shape": each.shape, "block": each.block, "dtype": _name_of(each.dtype)}
        | ({"precision": contents.precisions[name]} if name in contents.precisions else {})
        for name, each in contents.tensors.items()
        if isinstance(each, Quantized)
    }
    description = json.dumps(entries, separators=(",", ":"))
    metadata = {_VERSION: str(VERSION), _DESCRIPTION: description, _CHECKSUM: _checksum(description, stored)}
    if contents.configs:
        metadata[_MODEL] = json.dumps(contents.configs, separators=(",", ":"))
        metadata[_MODEL_CHECKSUM] = _checksum(metadata[_MODEL], {})
    try:
        _replace(path, lambda unfinished: library.torch.save_file(stored, unfinished, metadata))
    except library.SafetensorError as error:
        raise OSError(f"`path` is {path}, which could not be written: {error}") from error


def _damaged(path: Path, symptom: str) -> ValueError:
    return ValueError(f"{path} is damaged: {symptom}. Copy or save it again.")


def _check_version(path: Path, metadata: Mapping[str, str]) -> None:
    if not any(key in metadata for key in (_VERSION, _DESCRIPTION, _CHECKSUM)):
        raise ValueError(f"{path} was not written by stretto.save. Read it with safetensors itself.")
    version = metadata.get(_VERSION, "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(
            f"{path} has version {version} of the format, but this Stretto reads up to {VERSION}. Upgrade it."
        )
    if version != str(VERSION):
        raise _damaged(path, f"its format version is {version!r}")


def _take_quantized(name: str, entry: Mapping[str, Any], stored: dict[str, Tensor]) -> Quantized:
    """Kernels trust these shapes, so a file from another writer is held to them."""
    format, shape = entry["format"], entry["shape"]
    block = checked_block(format, entry["block"])
    if not shape or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"its shape is {shape}")
    parts: list[Any] = [stored.pop(f"{name}.{part}", None) for part in _PARTS]
    for label, part, spec in zip(_PARTS, parts, specs_of_parts(format, shape, block), strict=True):
        found = None if part is None else (tuple(part.shape), part.dtype)
        if found != spec:
            raise ValueError(f"`{label}` is {found}, but must be {spec}")
    dtype = {_name_of(each): each for each in FLOATING}[entry["dtype"]]
    return Quantized(Packed(format, parts[0], parts[1], parts[2], shape[-1], *block), dtype)


def read(file: FileName) -> Contents:
    """Everything is on the CPU."""
    library, path = _safetensors(), _checked_path(file)
    if not path.is_file():
        raise FileNotFoundError(f"`path` is {path}, but there is no such file.")
    try:
        with library.safe_open(path, "pt") as opened:
            metadata = opened.metadata() or {}
            _check_version(path, metadata)
            # The library maps the file, which may later change under tensors that are not copies.
            stored = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except library.SafetensorError as error:
        raise ValueError(
            f"{path} is cut short, damaged or not a safetensors file ({error}). Copy or save it again."
        ) from error
    description = metadata.get(_DESCRIPTION, "")
    if _checksum(description, stored) != metadata.get(_CHECKSUM):
        raise _damaged(path, "its contents do not match its checksum")

    configs = metadata.get(_MODEL, "{}")
    if _checksum(configs, {}) != metadata.get(_MODEL_CHECKSUM, _checksum("{}", {})):
        raise _damaged(path, "its model's configuration does not match its checksum")

    contents, name = Contents({}, {}, json.loads(configs)), _DESCRIPTION
    try:
        for name, entry in json.loads(description).items():
            contents.tensors[name] = _take_quantized(name, entry, stored)
            if (precision := entry.get("precision")) is not None:
                check_precision(precision)
                contents.precisions[name] = precision
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, f"{name!r} is not as the format has it ({error!r})") from error
    contents.tensors.update(stored)
    return contents
