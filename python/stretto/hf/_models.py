"""How `patch` treats a transformers model, and what keeps the patch in force afterwards."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from stretto._patching.budget import Budget
from stretto._patching.fsdp import Sharded
from stretto._patching.install import patch_models, patches_in, reclaim_from_hub_kernels
from stretto._patching.integration import Integration, Targets
from stretto._patching.methods import bind, forward_slot, override
from stretto._patching.obstacles import Obstacle, has_own_forward
from stretto._patching.parts import Part
from stretto._patching.state import Options, Patch, patch_of, report
from stretto._patching.target import Target
from stretto._patching.wrappers import reaches
from stretto.hf import _attention, _backbone, _trl
from stretto.hf._attention_choice import replace_sdpa, restore_sdpa
from stretto.hf._causal_lm import HEAD
from stretto.hf._checkpoints.writing import take_over_saving
from stretto.hf._exact_backbone import prepare_backbones, restore_backbone
from stretto.hf._experts import INTERFACE, uses_interface
from stretto.hf._explaining import attention_of, quantized_parts, rehearsed_patches
from stretto.hf._lm_head import head_of
from stretto.hf._structure import is_stack, outermost_models, targets_in
from stretto.hf._trainers import reference_for
from stretto.hf._trl_distillation import take_over_distillation
from stretto.hf._watched_backbone import declares_recurrences, stop_watching, watch


def _is_under_trl(module: nn.Module, patch: Patch) -> bool:
    return patch.target == HEAD and patch.options.lazy_logits and _trl.has_trls_head(module)


def _reach_obstacle(module: nn.Module, patch: Patch) -> Obstacle | None:
    """Why calls of a patched module do not reach Stretto."""
    if _is_under_trl(module, patch):
        return _trl.version_obstacle()
    forward = patch.target.forward
    if patch.obstacle is None and forward is not None and not reaches(module, forward):
        return Obstacle(
            "its forward has been replaced since stretto.patch",
            "Turn off whatever replaces it, such as `use_liger_kernel`.",
        )
    return patch.obstacle


def _has_scans(module: nn.Module) -> bool:
    """Whether it is a backbone, some of whose layers have a recurrence."""
    stacks = filter(is_stack, module.children()) if isinstance(module, PreTrainedModel) else ()
    return any(patch.target.has_scan for stack in stacks for _, patch in patches_in(stack))


def _reclaim(model: nn.Module) -> list[tuple[nn.Module, Patch]]:
    patches = patches_in(model)
    for module, patch in patches:
        if patch.target.is_traced:
            reclaim_from_hub_kernels(module, patch)
    return patches


def train(self: nn.Module, mode: bool = True) -> nn.Module:
    """A trainer calls this once it has wrapped the model, and PEFT, which skips hooks, passes it on."""
    type(self).train(self, mode)
    patches = _reclaim(self)
    for module, patch in patches:
        if (obstacle := _reach_obstacle(module, patch)) is not None:
            patch.report(obstacle)
    take_over_distillation()
    reference = reference_for(self) if patches else None
    if reference is not None and not patches_in(reference):
        patch_models([reference], TRANSFORMERS, patches[0][1].options)
    return self


def set_use_kernels(self: Any, *args: Any, **kwargs: Any) -> None:
    type(self).set_use_kernels(self, *args, **kwargs)
    _reclaim(self)


def reset_kernels(self: Any) -> bool:
    were_used: bool = type(self).reset_kernels(self)
    _reclaim(self)
    return were_used


def _share_budget(model: nn.Module, budget_bytes: int, has_fused_loss: bool) -> None:
    patches = patches_in(model)
    layers = [each for _, each in patches if each.target.is_traced and each.target.has_layer_gemms]
    layers = [each for each in layers if not each.target.is_part]
    heads = [head_of(module) for module, patch in patches if patch.target == HEAD]
    vocabulary = max((getattr(each, "out_features", 0) for each in heads), default=0)
    budget = Budget(budget_bytes, len(layers), vocabulary, has_fused_loss)
    for index, patch in enumerate(layers):
        patch.budget = budget, index


def _warn_of_quantizers(model: nn.Module) -> None:
    for owner in outermost_models(model):
        settings = getattr(owner.config, "quantization_config", None)
        if getattr(settings, "quant_method", None) in ("fp8", "mxfp4", "compressed-tensors"):
            problem = "transformers has loaded this model's quantized weights into modules of its own"
            report(problem, "If they are FP8 or FP4, load it with stretto.from_pretrained.", strict=False)


class _Transformers(Integration):
    knows_layers = True

    def targets_in(self, model: nn.Module) -> Targets:
        return targets_in(model)

    def settles(self, module: nn.Module, patch: Patch) -> bool:
        if patch.target == HEAD and not patch.options.lazy_logits:
            patch.obstacle = Obstacle('it was patched with logits="eager"', None)
            return True
        if _is_under_trl(module, patch) and (obstacle := _trl.version_obstacle()) is not None:
            patch.report(obstacle)
        return _is_under_trl(module, patch)

    def finish_patch(self, model: nn.Module, options: Options) -> None:
        _attention.register()
        _warn_of_quantizers(model)
        take_over_distillation()
        for module in model.modules():
            patch = patch_of(module)
            if patch is not None and patch.target == HEAD and options.lazy_logits:
                override(module, _trl.get_output_embeddings)
            if options.replaces_sdpa and isinstance(module, PreTrainedModel):
                stacks = filter(is_stack, module.children())
                replace_sdpa(module, [layer for stack in stacks for layer in stack.children()])
            has_scans = patch is None and _has_scans(module)
            if has_scans and not has_own_forward(module, forward_slot(module)):
                bind(module, forward_slot(module), _backbone.forward)
            elif has_scans or (patch is None and declares_recurrences(module)):
                watch(module, has_scans, options.strict)
        if options.memory_budget is not None:
            _share_budget(model, options.memory_budget, options.lazy_logits)
        if options.is_exact:
            prepare_backbones(model)
        for owner in filter(patches_in, outermost_models(model)):
            for function in (train, set_use_kernels, reset_kernels):
                override(owner, function)

    def finish_unpatch(self, module: nn.Module) -> None:
        restore_sdpa(module)
        restore_backbone(module)
        stop_watching(module)
        take_over_saving(module)

    def patch_in_force(self, module: nn.Module) -> tuple[Patch, Target, Obstacle | None] | None:
        patch = patch_of(module)
        if uses_interface(module):
            # These experts were given Stretto by name, and need no patch.
            return patch or Patch(INTERFACE), INTERFACE, None
        if patch is None:
            return None
        target = _trl.as_trls(patch.target) if _is_under_trl(module, patch) else patch.target
        return patch, target, _reach_obstacle(module, patch)

    def rehearsed_patches(self, model: nn.Module, sharded: Sharded) -> dict[str, Patch]:
        return rehearsed_patches(model, sharded)

    def further_parts(self, model: nn.Module) -> list[Part]:
        return quantized_parts(model)

    def attention_of(self, model: nn.Module) -> str | None:
        return attention_of(model)


TRANSFORMERS = _Transformers()
