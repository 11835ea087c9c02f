"""What a checkpoint's configuration says about its quantized weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# The rows and columns that share a scale. None stands for all of them.
Block = tuple[int | None, int | None]
_WHOLE, _ROW, _MX = (None, None), (1, None), (1, 32)
_MODELOPT = ("NVFP4", "W4A16_NVFP4", "MXFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "MIXED_PRECISION")


class Scheme(NamedTuple):
    """Each weight's format follows from its own tensors, so one checkpoint may mix several."""

    name: str
    blocks: tuple[Block, ...] = ()  # Those that its 8-bit weights may have.
    is_read: bool = True


def _block(rows: Any, columns: Any) -> Block:
    if not all(type(side) is int and side > 0 for side in (rows, columns)):
        raise ValueError(f"a block is {rows!r} x {columns!r}")
    return rows, columns


def _block_of_group(weights: Mapping[str, Any]) -> Block:
    if weights.get("block_structure"):
        return _block(*weights["block_structure"])
    if (weights.get("group_size") or -1) != -1:
        return _block(1, weights["group_size"])
    return _WHOLE if weights.get("strategy") == "tensor" else _ROW


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    name = f"compressed-tensors {settings.get('format')}"
    # These rotate the activations, and some of them leave no tensor in the files.
    if settings.get("transform_config"):
        return Scheme(f"{name} with transforms", is_read=False)
    groups = [
        group["weights"] for group in (settings.get("config_groups") or {}).values() if group["weights"]
    ]
    is_read = all(each["type"] == "float" and each["num_bits"] in (4, 8) for each in groups)
    return Scheme(name, tuple(map(_block_of_group, groups)), is_read)


def scheme_of(settings: Mapping[str, Any]) -> Scheme | None:
    """`settings` is a `quantization_config`, or the contents of ModelOpt's hf_quant_config.json.

    None if they leave the weights alone, as ModelOpt does when it quantizes only the cache.
    """
    method = settings.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method in ("fp8", "mxfp8"):
        block = settings.get("weight_block_size", (128, 128) if method == "fp8" else _MX)
        per_tensor = (_WHOLE,) if not settings.get("weight_block_size") else ()
        return Scheme(method, (*((_block(*block),) if block else ()), *per_tensor))
    if method == "mxfp4":
        return Scheme(method)
    algorithm = (settings.get("quantization") or settings).get("quant_algo")
    if algorithm is not None and (method is None or method.startswith("modelopt")):
        return Scheme(f"ModelOpt {algorithm}", (_WHOLE, _ROW, _MX), algorithm in _MODELOPT)
    return None if "quantization" in settings and method is None else Scheme(str(method), is_read=False)
