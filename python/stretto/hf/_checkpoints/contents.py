"""The tensors and settings by which other projects know a quantized model."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stretto._ops.quantize.layouts import in_blocks, split_rows, unstacked
from stretto._quantized import Quantized
from stretto.hf._checkpoints.names import FUSED, as_stored, expert_part
from stretto.hf._quantized_modules import QuantizedWeight

_E4M3 = torch.float8_e4m3fn
_GROUPS = {
    "nvfp4": ("nvfp4-pack-quantized", 4, "tensor_group", 16, "torch.float8_e4m3fn"),
    "mxfp8": ("mxfp8-quantized", 8, "group", 32, "torch.uint8"),
}


def _refusal(name: str, problem: str, remedy: str) -> ValueError:
    return ValueError(f"save_pretrained cannot write {name}, because {problem}. {remedy}")


def check_width(name: str, format: str, columns: int) -> None:
    if format in _GROUPS and columns % (size := _GROUPS[format][3]):
        problem = f"it has {columns} columns, and other readers of {format} need a multiple of {size}"
        raise _refusal(name, problem, 'Quantize to "fp8", or use stretto.save.')


def _fp8_block(weights: Mapping[str, Quantized]) -> tuple[int, int]:
    """One that divides every matrix. transformers and vLLM misread or refuse a block that is cut off."""
    rows = [each.shape[-2] // (2 if name.endswith("gate_up_proj") else 1) for name, each in weights.items()]
    columns = [each.shape[-1] for each in weights.values()]
    heights, widths = zip(*[each.block for each in weights.values()], strict=True)
    return math.gcd(*heights, *rows), math.gcd(*widths, *columns)


def _matrices(model: Any, name: str, weight: Quantized) -> Iterator[tuple[str, Quantized]]:
    """Under their names in the checkpoint. Experts are stored one by one."""
    outline = torch.empty(weight.shape, device="meta")
    stored = as_stored(model, {name: outline})
    if len(weight.shape) == 2 and len(stored) == 1 and next(iter(stored.values())) is outline:
        yield next(iter(stored)), weight
        return
    parts = {key: part for key in stored if (part := expert_part(key)) is not None}
    if len(weight.shape) != 3 or len(parts) != len(stored):
        problem = f"checkpoints of {model.config.model_type} hold it in a form that Stretto does not write"
        raise _refusal(name, problem, "Keep the checkpoint that it came from, which has the same values.")
    by_role = {"down": unstacked(weight)}
    if name.endswith("gate_up_proj"):
        by_role = {role: [] for role in ("gate", "up")}
        for both in unstacked(weight):
            for role, half in zip(by_role, split_rows(both, [both.shape[0] // 2] * 2), strict=True):
                by_role[role].append(half)
    for key, part in parts.items():
        yield key, by_role[part.role][part.expert]


def _check_global_scales(matrices: Mapping[str, Quantized]) -> None:
    seen: dict[tuple[str, str], tuple[str, float]] = {}
    for name, weight in matrices.items():
        parent, _, own = name.removesuffix(".weight").rpartition(".")
        if own in FUSED and weight.outer is not None:
            first, outer = seen.setdefault((parent, FUSED[own]), (name, weight.outer.item()))
            if weight.outer.item() != outer:
                problem = f"its global scale is not that of {first}, and vLLM would use one for both"
                raise _refusal(
                    name, problem, "Call stretto.quantize_model on the original, or use stretto.save."
                )


def _tensors_of(name: str, weight: Quantized) -> dict[str, Tensor]:
    if weight.outer is not None:
        return {
            f"{name}_packed": weight.codes,
            f"{name}_scale": weight.scales.view(_E4M3),
            f"{name}_global_scale": (1 / weight.outer.cpu()).reshape(1),
        }
    suffix = "_scale_inv" if weight.format == "fp8" else "_scale"
    return {name: weight.codes.view(_E4M3), name + suffix: weight.scales}


def _settings(weight: Quantized, ignored: list[str]) -> dict[str, Any]:
    if weight.format == "fp8":
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        # transformers reads the first list, and vLLM the second.
        lists = {"modules_to_not_convert": ignored, "ignored_layers": ignored}
        return {**settings, "weight_block_size": list(weight.block), **lists}
    format, bits, strategy, size, scales = _GROUPS[weight.format]
    weights = {"type": "float", "num_bits": bits, "strategy": strategy, "group_size": size}
    weights |= {"scale_dtype": scales, "symmetric": True, "dynamic": False}
    group = {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


def _plain_tensors(model: Any, holders: Mapping[str, QuantizedWeight]) -> tuple[dict[str, Tensor], list[str]]:
    """Under their names in the checkpoint, and the modules that a reader must not take for quantized."""
    plain = {
        name: each for name, each in model.state_dict().items() if name.rpartition(".")[0] not in holders
    }
    tables = {name for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    matrices = {
        name: each
        for name, each in plain.items()
        if each.dim() == 2 and name.endswith(".weight") and name.removesuffix(".weight") not in tables
    }
    ignored = sorted(
        {name.removesuffix(".weight") for name in (*matrices, *as_stored(model, dict(matrices)))}
    )
    for copied, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
        if copied in plain and source in plain and plain[copied].data_ptr() == plain[source].data_ptr():
            del plain[copied]
    return as_stored(model, plain), ignored


def contents_of(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and the `quantization_config`."""
    modules = list(model.named_modules(remove_duplicate=False))
    if adapted := [name for name, module in modules if "base_layer" in module._modules]:
        raise _refusal(
            adapted[0], "it has an adapter", "Call save_pretrained on the PEFT model, or unload it."
        )
    holders = {name: module for name, module in modules if isinstance(module, QuantizedWeight)}
    weights = {name: each.value for name, each in holders.items()}
    first, format = next((name, each.format) for name, each in weights.items())
    for name, weight in weights.items():
        if weight.format != format:
            problem = f"it is in {weight.format} while {first} is in {format}"
            raise _refusal(name, problem, "Keep the checkpoint that it came from, which has the same values.")
        if weight.codes.is_meta:
            raise _refusal(name, "it is on the meta device", "Load its values first.")
        if (weight.codes.bitwise_or(0x80) == 0xFF if weight.outer is None else weight.outer.isnan()).any():
            raise _refusal(name, "it holds NaN", "Quantize a model whose weights are finite.")
        check_width(name, format, weight.shape[-1])
    if format == "fp8":
        block = _fp8_block(weights)
        weights = {name: in_blocks(each, block) for name, each in weights.items()}
    # Experts are copied as they are split, for which a GPU may have no room.
    matrices = {
        key: matrix
        for name, each in weights.items()
        for key, matrix in _matrices(model, name, each.to("cpu") if len(each.shape) == 3 else each)
    }
    _check_global_scales(matrices)
    tensors, ignored = _plain_tensors(model, holders)
    for name, matrix in matrices.items():
        tensors |= _tensors_of(name, matrix)
    return tensors, _settings(weights[first], ignored)


def folded_expert_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The experts' NVFP4 scales in another form: in bf16, with global scales of 1.

    transformers ignores the global scale of an expert. vLLM needs it, as it keeps the other scales in E4M3.
    """
    folded = {}
    for name, global_scale in tensors.items():
        if name.endswith("_global_scale") and expert_part(weight := name.removesuffix("_global_scale")):
            folded[f"{weight}_scale"] = (tensors[f"{weight}_scale"].float() / global_scale).bfloat16()
            folded[name] = torch.ones(1, dtype=torch.float32, device="cpu")
    return folded
