"""Stretto runs transformers as one tuned Hopper GEMM plus fused epilogues."""

from stretto import _operators, fn, optim  # noqa: F401
from stretto._after_attention import after_attention
from stretto._before_attention import before_attention
from stretto._experts.context import MoEContext
from stretto._experts.moe import moe
from stretto._experts.plan import plan_moe
from stretto._faults import check
from stretto._fusion_errors import FusionError, FusionWarning
from stretto._inspect import kernels
from stretto._linear import linear, mlp
from stretto._loss import linear_cross_entropy
from stretto._patch import explain, patch, register_experts, unpatch
from stretto._polar import polar
from stretto._quantize import quantize
from stretto._quantize_model import quantize_model
from stretto._quantized import Quantized
from stretto._saving import load, load_into, save
from stretto._switches import autotune, general_path
from stretto._token_logprobs import token_logprobs
from stretto._tracing.errors import EpilogueError

__all__ = [
    "EpilogueError",
    "FusionError",
    "FusionWarning",
    "MoEContext",
    "Quantized",
    "after_attention",
    "autotune",
    "before_attention",
    "check",
    "explain",
    "fn",
    "general_path",
    "kernels",
    "linear",
    "linear_cross_entropy",
    "load",
    "load_into",
    "mlp",
    "moe",
    "optim",
    "patch",
    "plan_moe",
    "polar",
    "quantize",
    "quantize_model",
    "register_experts",
    "save",
    "token_logprobs",
    "unpatch",
]
