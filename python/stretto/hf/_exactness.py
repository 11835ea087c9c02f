"""Makes a token's result in a patched model depend only on the earlier tokens of its own sequence."""

import dataclasses
import dis
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stretto._core.arguments import autocast_dtype
from stretto._core.kernel_listing import Kernel, architecture_of, kernels, recording
from stretto._ops.loss.token_logprobs import token_logprobs
from stretto._patching.fsdp import Sharded, as_gathered, sharded_parameters
from stretto._patching.install import known_obstacle, patches_in
from stretto._patching.parts import TOKENS
from stretto._patching.quantized import is_quantized
from stretto._patching.rehearsal import in_mode
from stretto._patching.state import Patch, patch_of
from stretto._patching.target import Target
from stretto._patching.wrappers import reaches
from stretto.hf import _exact_backbone
from stretto.hf._attention_choice import IMPLEMENTATION, why_sdpa
from stretto.hf._causal_lm import HEAD
from stretto.hf._exact_backbone import backbones_in, prepare_backbones, takes_positions
from stretto.hf._explaining import rehearse_decoder
from stretto.hf._lm_head import head_of
from stretto.hf._models import TRANSFORMERS
from stretto.hf._quantized_modules import QuantizedExperts

# The name of a part of the model, and the rest of a sentence about it.
_Finding = tuple[str, str]
_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention"}


def make_exact(model: nn.Module) -> None:
    """Changes every later pass of a patched model, until it is unpatched or patched again.

    Stretto takes over the products that it had left to PyTorch, and the attention. A padded batch without
    `position_ids` gets them from its mask. `why_not_exact` names whatever remains.
    """
    if not (patches := patches_in(model)):
        raise ValueError(f"{type(model).__name__} is not patched. Call stretto.patch first.")
    for _, patch in patches:
        if not patch.options.is_exact:
            patch.change_options(dataclasses.replace(patch.options, is_exact=True))
    prepare_backbones(model)


def _on_general_path(name: str, launches: list[Kernel]) -> Iterator[_Finding]:
    """Of the library's calls for one product, only the last has the reason."""
    calls = [each for each in launches if each.kind == "library"]
    reasons = [f", because {each.obstacle}" for each in calls if each.obstacle]
    for reason in reasons or [""] * len(calls):
        yield name, f"has a product in cuBLAS, which picks its order of summation by shape{reason}"


def _of_graphs(name: str, patch: Patch, twins: list[Patch | None], first: Tensor) -> Iterator[_Finding]:
    """If the model cannot run on meta tensors, its last real call has to do."""
    known = [each for each in twins if each and (each.graph or each.last_fallback)] or [patch]
    for each in (*known, patch):
        if each.last_fallback is not None:
            yield name, f"runs stock, because {each.last_fallback}"
            return
    found = [each.graph.invariance for each in known if each.graph is not None]
    if not found:
        yield name, "cannot be checked until the model has been called"
    for each in found:
        yield from ((name, f"has {work}") for work in (each.on_cpu if first.is_cpu else each.on_gpu))
    if len({each.fusions for each in found}) > 1:
        yield name, "is fused in one way for training and in another for a single token"


def _of_head(name: str, head: Any, first: Tensor) -> Iterator[_Finding]:
    if any(getattr(head, "lora_A", ())):
        yield name, "has a LoRA adapter, which PyTorch multiplies"
    if any(map(is_quantized, head.modules())):
        yield name, "has a quantized weight"
    elif not first.is_cpu:
        weight = torch.empty(head.weight.shape, dtype=autocast_dtype(first) or first.dtype, device="meta")
        targets = torch.empty(TOKENS, dtype=torch.int64, device="meta")
        with recording(architecture_of(first)) as launches:
            token_logprobs(weight.new_empty(TOKENS, weight.shape[1]), weight, targets)
        yield from _on_general_path(name, launches)


def _of_target(
    name: str, module: Any, target: Target, sharded: Sharded, twins: list[Patch | None], first: Tensor
) -> Iterator[_Finding]:
    if any(map(is_quantized, module.modules())) and target != HEAD:
        yield name, "has quantized weights, whose kernels for a few tokens round unlike those of training"
        return
    if target.has_scan:
        yield name, "has a recurrence, whose chunks in training round unlike its single steps"
        return
    if target != HEAD and any(isinstance(each, QuantizedExperts) for each in module.modules()):
        yield name, "has quantized experts, whose kernel for a few tokens rounds unlike that of training"
        return
    if (in_force := TRANSFORMERS.patch_in_force(module)) is None:
        yield name, "is not patched"
        return
    patch, reached, obstacle = in_force
    gathered = as_gathered(module, sharded)
    if (obstacle := obstacle or known_obstacle(gathered, reached)) is not None:
        yield name, f"runs stock, because {obstacle.reason}"
    elif target == HEAD:
        yield from _of_head(name, head_of(module), first)
    elif target.rehearse is None:
        yield from _of_graphs(name, patch, twins, first)
    elif not first.is_cpu:
        with in_mode((False, autocast_dtype(first))):
            found = kernels(target.rehearse, gathered, TOKENS, architecture=architecture_of(first))
        yield from _on_general_path(name, found.forward)


def _of_attention(name: str, backbone: Any, first: Tensor) -> Iterator[_Finding]:
    config = backbone.config
    if config._attn_implementation != IMPLEMENTATION:
        yield name, f'has the attention implementation "{config._attn_implementation}" in place of Stretto\'s'
        return
    for kind in sorted({*(getattr(config, "layer_types", None) or ())} - _PLAIN_LAYER_TYPES):
        yield name, f'has layers of the type "{kind}", which is neither full nor sliding attention'
    for attributes in map(vars, backbone.modules()):
        if (size := attributes.get("qk_head_dim") or attributes.get("head_dim")) is not None:
            query = torch.empty(0, 1, TOKENS, size, dtype=first.dtype, device=first.device)
            if (reason := why_sdpa(query, query)) is not None:
                yield name, f"cannot use Stretto's tuned attention, because {reason}"


def _multiplies_in_tf32(module: nn.Module) -> bool:
    steps = dis.get_instructions(inspect.unwrap(type(module).forward))
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and any(each.argrepr == "@" for each in steps)


def _outside_layers(name: str, module: nn.Module, is_cpu: bool) -> Iterator[_Finding]:
    """No graph shows the backbone's own code, so this goes by the modules that it has."""
    for attribute, child in module.named_children():
        path = f"{name}.{attribute}".lstrip(".")
        if patch_of(child) is not None:
            continue
        rope_types = vars(child).get("rope_type") or ""
        for kind in rope_types.values() if isinstance(rope_types, dict) else [rope_types]:
            if "dynamic" in kind or kind == "longrope":
                yield path, f'has "{kind}" RoPE, whose frequencies depend on the longest sequence in a batch'
        if rope_types and not is_cpu and _multiplies_in_tf32(child):
            yield path, "finds its angles in cuBLAS, which uses TF32 only for some shapes. Turn TF32 off"
        if isinstance(child, nn.Dropout) and child.p > 0:
            yield path, "has dropout, which is random"
        has_weights = any(each is not None for each in child._parameters.values())
        is_known = isinstance(child, nn.Embedding) or (is_cpu and type(child) in (nn.LayerNorm, nn.RMSNorm))
        if has_weights and not is_known:
            yield path, "lies outside the layers, so it is left to PyTorch"
        yield from _outside_layers(path, child, is_cpu)


def _of_backbone(name: str, backbone: Any, first: Tensor) -> Iterator[_Finding]:
    yield from _of_attention(name, backbone, first)
    yield from _outside_layers(name, backbone, first.is_cpu)
    has_scan = any(patch.target.has_scan for _, patch in patches_in(backbone))
    if takes_positions(backbone) and not has_scan and not reaches(backbone, _exact_backbone.forward):
        yield name, "has a replaced forward, so a padded batch does not get its positions from its mask"


def _findings(model: nn.Module) -> Iterator[_Finding]:
    sharded, backbones = sharded_parameters(model), backbones_in(model)
    first = next(each for each in as_gathered(model, sharded).parameters() if each.is_floating_point())
    training, of_training = rehearse_decoder(model, sharded, (2, TOKENS), has_gradients=True, training=True)
    decoding, of_decoding = rehearse_decoder(model, sharded, (1, 1), has_gradients=False, training=False)
    inside = {each for backbone in backbones for each in backbone.modules()}
    for name, module, target in TRANSFORMERS.targets_in(model):
        if module in inside or target == HEAD:
            twins = [training.get(name), decoding.get(name)]
            yield from _of_target(name, module, target, sharded, twins, first)
    if not backbones:
        yield "", "has no patched layers of a transformers language model"
    for name, module in model.named_modules():
        if module in backbones:
            yield from _of_backbone(name, module, first)
        if "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None:
            yield name, "runs under torch.compile, whose kernels round in their own way"
    if not first.is_cpu:
        yield from _on_general_path("", of_training + of_decoding)


def why_not_exact(model: nn.Module) -> list[str]:
    """A sentence for each thing that may make a token's bits depend on its batch or on the kind of pass.

    Call it under the autocast that you train with. A model on the meta device is judged as on Hopper.
    """
    patches = patches_in(model)
    if not patches or not all(patch.options.is_exact for _, patch in patches):
        return ["The model has not been made exact." if patches else "The model is not patched."]
    parts: dict[str, dict[str, None]] = {}
    for name, finding in _findings(model):
        parts.setdefault(finding, {})[f"`{name}`" if name else "The model"] = None
    return [
        f"{name}{f' (and {len(others)} more)' if others else ''} {finding}."
        for finding, (name, *others) in parts.items()
    ]
