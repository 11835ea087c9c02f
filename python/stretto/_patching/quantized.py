"""Shows a quantized linear module to a trace as a dequantized weight and an ordinary product.

That covers Stretto's own modules and the 4-bit ones of bitsandbytes, which is never imported here.
"""

import math
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto._core.arguments import autocast_dtype
from stretto._graph.calls import dequantize
from stretto._graph.dequantizing import with_own_kernels
from stretto._patching.compiled import is_in_patched_layer
from stretto._patching.methods import forward_slot
from stretto._patching.obstacles import Obstacle, has_forward_as_written, has_own_forward, parameter_obstacle
from stretto._patching.outside import current, is_capturing, is_describing, referring, refuse, resolved

# Up to this many rows, a product takes less time than writing its dequantized weight.
_FEW_ROWS = 128
_REPACKED = "bitsandbytes has repacked its weights for inference on the CPU"
_FOUR_BIT = {("bitsandbytes.nn.modules", name) for name in ("Linear4bit", "LinearNF4", "LinearFP4")}


def is_four_bit(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _FOUR_BIT


def is_quantized(module: nn.Module) -> bool:
    return hasattr(type(module), "runs_on_stretto") or is_four_bit(module)


def _has_few_rows(x: Tensor) -> bool:
    return not x.is_nested and math.prod(x.shape[:-1]) <= _FEW_ROWS


def is_decoding(root: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a layer's call has few tokens, and nothing to do with training."""
    x = args[0] if args else kwargs.get("hidden_states")
    if not isinstance(x, Tensor) or not _has_few_rows(x):
        return False
    if torch.is_grad_enabled():
        return not (x.requires_grad or any(each.requires_grad for each in root.parameters()))
    # A reentrant checkpoint's first run and a trainer's reference pass must round as training does.
    return bool(kwargs.get("use_cache")) or not (root.training or x.requires_grad)


@torch.compiler.assume_constant_result
def _is_compiling_a_patched_layer() -> bool:
    return is_in_patched_layer()


def is_dequantized_for(module: nn.Module, x: Tensor) -> bool:
    """Whether Dynamo is tracing this call for a graph in which Stretto is to fuse the product."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    # On the CPU, bitsandbytes' own kernel would repack the weights, after which they give no gradients.
    has_kernel = not (x.is_cpu and is_four_bit(module))
    if is_capturing():
        return not (has_kernel and current.is_decoding)
    if not _is_compiling_a_patched_layer():
        return False
    return not has_kernel or module.training or torch.is_grad_enabled() or not _has_few_rows(x)


@torch.compiler.allow_in_graph
@with_own_kernels
def _call_outside(module: str, x: Tensor, width: int) -> Tensor:
    if is_describing(x):
        return x.new_empty(*x.shape[:-1], width, dtype=autocast_dtype(x) or x.dtype)
    found = resolved(module)
    result: Tensor = type(found).forward(found, x)
    return result.to(autocast_dtype(x) or x.dtype)


def on_own_kernels(module: nn.Module, x: Tensor, width: int) -> Tensor:
    """Has a captured graph call the module's forward, whose result is `width` wide and has no gradient."""
    result: Tensor = _call_outside(referring(module), x, width)
    return result


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `nn.Linear`, but in the dtype of the weight. Without autocast the result has the dtype of x."""
    result = F.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype))
    return result if autocast_dtype(x) else result.to(x.dtype)


def _state_of(module: Any) -> Any:
    """FSDP and a twin on the meta device replace the weight, so bitsandbytes keeps this on the module too."""
    state = getattr(module.weight, "quant_state", None)
    return module.quant_state if state is None else state


def four_bit_weight(module: Any, codes: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes` is the module's weight, or stands for it."""
    state = _state_of(module)
    if state.nested:
        outer, outer_block = (state.state2.absmax, state.state2.code, state.offset), state.state2.blocksize
    else:
        outer, outer_block = (None, None, None), 0
    parts, shape = (codes, state.absmax, *outer), (module.out_features, module.in_features)
    return dequantize(state.quant_type, parts, shape, (state.blocksize, outer_block), dtype)


def four_bit_obstacle(name: str, module: Any) -> Obstacle | None:
    """Why the module's weight cannot be dequantized in place of calling its forward."""
    if type(module.weight).__name__ == "DTensor":
        return parameter_obstacle(f"{name}.weight", module.weight)
    state = _state_of(module)
    if state is None:
        return Obstacle(f"{name} has not been quantized yet", "Move it to its device first.")
    if getattr(state, "packing_format_for_cpu", False):
        return Obstacle(_REPACKED, "Load the model again, and patch it before its first call.")
    if tuple(state.shape) != (module.out_features, module.in_features):
        return Obstacle(f"{name}'s quantized weight has another shape than the module", "Quantize it again.")
    if not has_forward_as_written(type(module)) or has_own_forward(module, forward_slot(module)):
        return Obstacle(f"{name} has a replaced forward", "Restore its forward.")
    return None


def quantized_obstacle(name: str, module: Any) -> Obstacle | None:
    """Why a module, if it is quantized or adapts one that is, keeps its layer from being one graph."""
    if is_four_bit(module):
        return four_bit_obstacle(name, module)
    if is_quantized(module) and module.weight.precision is not None:
        return Obstacle(f"{name} rounds its activations, for which it has its own kernels", None)
    # DoRA reads the weight itself, through bitsandbytes.
    if vars(module).get("lora_variant") and is_four_bit(module.get_base_layer()):
        return Obstacle(f"{name} has a variant of LoRA on a 4-bit weight", "Use plain LoRA.")
    return None


def is_four_bit_forward(code: CodeType) -> bool:
    is_named = code.co_qualname == "Linear4bit.forward"
    return is_named and code.co_filename.endswith("bitsandbytes/nn/modules.py")


def four_bit_forward(self: Any, x: Tensor) -> Any:
    """Dynamo traces this in place of bitsandbytes' own."""
    if not is_dequantized_for(self, x):
        return on_own_kernels(self, x, self.out_features) if is_capturing() else type(self).forward(self, x)
    state = _state_of(self)
    if state is None or getattr(state, "packing_format_for_cpu", False):
        refuse(_REPACKED)
    dtype = autocast_dtype(x) or self.compute_dtype or x.dtype
    return product(x, four_bit_weight(self, self.weight, dtype), self.bias)
