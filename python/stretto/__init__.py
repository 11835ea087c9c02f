"""Stretto runs transformers as one tuned Hopper GEMM plus fused epilogues."""

from stretto import fn, optim, recurrent
from stretto._core.faults import check
from stretto._core.kernel_listing import kernels
from stretto._core.switches import autotune, general_path
from stretto._fusion_errors import FusionError, FusionWarning
from stretto._ops.attention.attention import attention
from stretto._ops.attention.merge import merge_attention
from stretto._ops.attention.paged import paged_attention, write_pages
from stretto._ops.layer.after_attention import after_attention
from stretto._ops.layer.before_attention import before_attention
from stretto._ops.linear.linear import linear, mlp
from stretto._ops.loss.cross_entropy import linear_cross_entropy
from stretto._ops.loss.distillation import linear_distillation_loss
from stretto._ops.loss.token_logprobs import token_logprobs
from stretto._ops.moe.context import MoEContext
from stretto._ops.moe.moe import moe
from stretto._ops.moe.plan import plan_moe
from stretto._ops.muon.polar import polar
from stretto._ops.quantize.quantize import quantize
from stretto._patch import explain, patch, register_attention, register_experts, unpatch
from stretto._quantize_model import quantize_model
from stretto._quantized import Quantized
from stretto._saving import from_pretrained, load, load_into, save
from stretto._serving.completions import Completion
from stretto._serving.engine import Engine
from stretto._tracing.errors import EpilogueError

__all__ = [
    "Completion",
    "Engine",
    "EpilogueError",
    "FusionError",
    "FusionWarning",
    "MoEContext",
    "Quantized",
    "after_attention",
    "attention",
    "autotune",
    "before_attention",
    "check",
    "explain",
    "fn",
    "from_pretrained",
    "general_path",
    "kernels",
    "linear",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "load",
    "load_into",
    "merge_attention",
    "mlp",
    "moe",
    "optim",
    "paged_attention",
    "patch",
    "plan_moe",
    "polar",
    "quantize",
    "quantize_model",
    "recurrent",
    "register_attention",
    "register_experts",
    "save",
    "token_logprobs",
    "unpatch",
    "write_pages",
]
