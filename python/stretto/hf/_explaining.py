"""What `explain` needs to know of a transformers model."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from stretto._core.arguments import autocast_dtype
from stretto._core.kernel_listing import Kernel, architecture_of, kernels, recording
from stretto._patching.fsdp import Sharded, as_gathered
from stretto._patching.methods import bind_all
from stretto._patching.parts import TOKENS, Part, where_it_runs
from stretto._patching.rehearsal import in_mode, twin_on_meta
from stretto._patching.state import ATTRIBUTE, Failures, Patch, patch_of
from stretto._patching.tensor_parallel import local_twin
from stretto.hf._attention_choice import IMPLEMENTATION, sdpa_is_equivalent, why_sdpa
from stretto.hf._quantized_modules import QuantizedExperts, QuantizedLinear, QuantizedWeight


def _silence(twin: Any) -> None:
    """Outside its layers, which are only traced, a twin must run no hook and no wrapper."""
    patch = patch_of(twin)
    vars(twin).update(_forward_hooks={}, _forward_pre_hooks={}, _backward_hooks={}, _backward_pre_hooks={})
    for name in ("forward", "_compiled_call_impl", "gradient_checkpointing"):
        vars(twin).pop(name, None)
    if patch is not None and patch.target.is_traced and patch.target.forward is not None:
        bind_all(twin, {"forward": patch.target.forward})
        return
    for name, child in twin._modules.items():
        if child is not None:
            twin._modules[name] = child._modules.get("_fsdp_wrapped_module", child)
            _silence(twin._modules[name])


def rehearse_decoder(
    model: nn.Module, sharded: Sharded, shape: tuple[int, int], has_gradients: bool, training: bool | None
) -> tuple[dict[str, Patch], list[Kernel]]:
    """Calls the language model of a twin on the meta device. Returns its patches by name, and its kernels.

    The twin's modules keep their own modes if `training` is None.
    """
    first = next(model.parameters())
    twin, patches = twin_on_meta(local_twin(as_gathered(model, sharded))), {}
    failures = Failures()
    for name, module in twin.named_modules():
        module.training = module.training if training is None else training
        if (patch := patch_of(module)) is not None:
            patches[name] = vars(module)[ATTRIBUTE] = Patch(
                patch.target, patch.options, None, failures, is_rehearsed=True
            )
    _silence(twin)
    ids = torch.empty(shape, dtype=torch.int64, device="meta")
    # Given a 4-D mask, transformers reads no tensor's values. A model that still does is left unexplained.
    mask = torch.empty(shape[0], 1, shape[1], shape[1], dtype=torch.bool, device="meta")
    mode = has_gradients, autocast_dtype(first)
    with recording(architecture_of(first)) as launches, contextlib.suppress(Exception), in_mode(mode):
        owner = next(each for each in twin.modules() if isinstance(each, PreTrainedModel))
        owner.get_decoder()(input_ids=ids, attention_mask=mask, use_cache=False)
    return patches, launches


def rehearsed_patches(model: nn.Module, sharded: Sharded) -> dict[str, Patch]:
    return rehearse_decoder(model, sharded, (2, TOKENS), True, None)[0]


def _rehearse_quantized(dtype: torch.dtype, module: Any, tokens: int) -> torch.Tensor:
    twin = twin_on_meta(module)
    has_experts = isinstance(module, QuantizedExperts)
    weight = module.gate_up_proj if has_experts else module.weight
    x = torch.empty(tokens, weight.shape[-1], dtype=dtype, device="meta")
    routes = (x.new_empty(tokens, 1, dtype=torch.int64), x.new_empty(tokens, 1)) if has_experts else ()
    with torch.no_grad():
        return type(module).forward(twin, x, *routes)


def _decodes_into_scratch(module: nn.Module, rehearse: Callable[[Any, int], Any], architecture: int) -> bool:
    """Even for one token, where that costs more than the GEMM."""
    names = [kernel.name for kernel in kernels(rehearse, module, 1, architecture=architecture).forward]
    weights = sum(isinstance(each, QuantizedWeight) for each in module.children())
    return "stretto_dequantize" in names and sum("_gemv_" in name for name in names) < weights


def _quantized_part(name: str, layer: nn.Module) -> list[Part]:
    """One for a layer that has quantized weights."""
    modules = {
        path: each
        for path, each in layer.named_modules()
        if isinstance(each, QuantizedLinear | QuantizedExperts)
    }
    if not modules:
        return []
    weight = next(each for each in layer.modules() if isinstance(each, QuantizedWeight))
    activations = "" if weight.precision is None else f" and activations in {weight.precision}"
    # A cast of the model leaves quantized weights alone, so the norms tell its dtype.
    gain = next((each for each in layer.parameters() if each.dim() == 1), weight)
    rehearse = functools.partial(_rehearse_quantized, gain.dtype)
    codes = weight.value.codes
    where = where_it_runs(list(modules.values()), rehearse, codes)
    decoded = [
        path.rpartition(".")[2]
        for path, each in ({} if codes.is_cpu else modules).items()
        if _decodes_into_scratch(each, rehearse, architecture_of(codes))
    ]
    if decoded:
        which = "all weights" if len(decoded) == len(modules) else ", ".join(decoded)
        where += f"; every call decodes {which} into scratch memory"
    return [Part(name, "quantized GEMMs", True, f"with weights in {weight.format}{activations}, {where}")]


def attention_of(model: nn.Module) -> str | None:
    for module in model.modules():
        attributes = vars(module)
        config = attributes.get("config")
        size = attributes.get("qk_head_dim") or attributes.get("head_dim") or attributes.get("head_size")
        if size is None or getattr(config, "_attn_implementation", None) != IMPLEMENTATION:
            continue
        first = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
        query = torch.empty(0, 1, TOKENS, size, dtype=first.dtype, device=first.device)
        if (reason := why_sdpa(query, query)) is None:
            return "is Stretto's, on the " + ("CPU back end" if query.is_cpu else "GPU")
        slower = (
            "is PyTorch's"
            if sdpa_is_equivalent(config)
            else "is PyTorch's, or with a soft cap or sinks on the general path"
        )
        return f"{slower}, because {reason}"
    return None


def quantized_parts(model: nn.Module) -> list[Part]:
    layers = [each for each in model.named_modules() if isinstance(each[1], GradientCheckpointingLayer)]
    return [part for name, layer in layers for part in _quantized_part(name, layer)]
