"""How `patch` puts Stretto's attention in the place of `sdpa`, and which calls still go to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from stretto._core.arguments import autocast_dtype
from stretto._core.kernel_listing import architecture_of
from stretto._core.precision import FLOATING
from stretto._core.runtime import HOPPER
from stretto._patching.methods import forward_slot
from stretto._patching.obstacles import has_foreign_forward, has_own_forward

IMPLEMENTATION = "stretto"
_ATTRIBUTE = "_stretto_attention"


class Replacement:
    """Kept on a backbone whose attention was replaced by Stretto's."""

    def __init__(self, config: Any, replaced: str = "sdpa") -> None:
        self.config, self.replaced = config, replaced

    def undo(self) -> None:
        if self.config._attn_implementation == IMPLEMENTATION:
            self.config._attn_implementation = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self.config, self.replaced)


def _loaded(config: Any, replaced: str = "sdpa") -> Replacement:
    """The process that loads a pickled model may not know the implementation yet."""
    from stretto.hf._attention import register

    register()
    return Replacement(config, replaced)


@torch.compiler.assume_constant_result
def _supports_sdpa(kind: Any) -> bool:
    models: Any = MODEL_MAPPING.get(kind, ())
    return any(each._supports_sdpa for each in (models if isinstance(models, tuple) else [models]))


def _has_soft_cap(config: Any) -> bool:
    return getattr(config, "attn_logit_softcapping", None) is not None


def sdpa_is_equivalent(config: Any) -> bool:
    """Whether the model is known to need neither a soft cap nor sinks, which `sdpa` lacks."""
    return _supports_sdpa(type(config)) and not _has_soft_cap(config)


def _takes_any_attention(backbone: Any) -> bool:
    """A model that supports FlashAttention or FlexAttention has declared that it needs no dense mask."""
    declares = backbone._supports_flash_attn or backbone._supports_flex_attn
    return bool(
        declares and backbone._can_set_attn_implementation() and not has_foreign_forward(type(backbone))
    )


def _is_decoder(config: Any, layers: Sequence[nn.Module]) -> bool:
    """An encoder's padding would go to `sdpa` anyway."""
    is_causal = any(vars(each).get("is_causal") is True for layer in layers for each in layer.modules())
    return is_causal and not getattr(config, "is_encoder_decoder", False)


def _is_stock(layer: nn.Module) -> bool:
    """Only transformers' own code is sure to pass on a mask that is no tensor."""
    takers = [each for each in layer.modules() if "layer_idx" in vars(each) or each is layer]
    return not any(
        has_foreign_forward(type(each)) or has_own_forward(each, forward_slot(each)) for each in takers
    )


def replace_sdpa(backbone: Any, layers: Sequence[nn.Module]) -> None:
    config = backbone.config
    is_wanted = (
        config._attn_implementation == "sdpa" and not _has_soft_cap(config) and _is_decoder(config, layers)
    )
    if is_wanted and _takes_any_attention(backbone) and all(map(_is_stock, layers)):
        backbone.config._attn_implementation = IMPLEMENTATION
        backbone.__dict__[_ATTRIBUTE] = Replacement(backbone.config)


def demand_ours(backbone: Any, layers: Sequence[nn.Module]) -> None:
    """Replaces any of transformers' own implementations, in a model that can take another."""
    name = backbone.config._attn_implementation
    is_known = name in ("eager", "sdpa", "flex_attention") or "flash" in (name or "")
    if is_known and backbone.is_backend_compatible() and all(map(_is_stock, layers)):
        backbone.config._attn_implementation = IMPLEMENTATION
        backbone.__dict__[_ATTRIBUTE] = Replacement(backbone.config, name)


def restore_sdpa(module: nn.Module) -> None:
    if (replacement := module.__dict__.pop(_ATTRIBUTE, None)) is not None:
        replacement.undo()


@torch.compiler.assume_constant_result
def _sdpa_is_customised() -> bool:
    """Context parallelism replaces one of these functions, and second derivatives need the math back end."""
    backends = torch.backends.cuda
    return (
        F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention
        or ALL_ATTENTION_FUNCTIONS["sdpa"] is not sdpa_attention_forward
        or not (
            backends.flash_sdp_enabled()
            or backends.cudnn_sdp_enabled()
            or backends.mem_efficient_sdp_enabled()
        )
    )


def why_sdpa(query: Tensor, value: Tensor) -> str | None:
    """Why a call without a dense mask, a soft cap or sinks is better left to `sdpa`, if it is."""
    if _sdpa_is_customised():
        return "`sdpa` has been replaced, or limited to its math back end"
    if torch._C._are_functorch_transforms_active():
        return "it is called under torch.func"
    dtype = query.dtype if query.dtype not in FLOATING else autocast_dtype(query) or query.dtype
    if query.is_cpu:
        return None if dtype in FLOATING else f"the dtype is {dtype}"
    if not (query.is_cuda or query.is_meta) or architecture_of(query) != HOPPER:
        return "the device is not a Hopper GPU"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the dtype is {dtype}"
    (_, _, queries, head_size), value_size = query.shape, value.shape[3]
    if head_size % 8 or value_size % 8 or head_size > 256 or value_size > 256:
        return "the head size is not a multiple of 8 up to 256"
    return "there is one query" if queries == 1 else None
