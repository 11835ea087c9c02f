"""Linear attention, under the names that flash-linear-attention and mamba-ssm use. See docs/recurrent.md."""

from stretto._ops.recurrent.convolution import causal_conv1d
from stretto._ops.recurrent.delta_rule import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from stretto._ops.recurrent.gated_norm import gated_rms_norm
from stretto._ops.recurrent.mamba2 import mamba_chunk_scan_combined, selective_state_update
from stretto._ops.recurrent.mamba3 import (
    mamba3_mimo_combined,
    mamba3_mimo_step,
    mamba3_siso_combined,
    mamba3_siso_step,
)
from stretto._ops.recurrent.mamba3_block import Mamba3

__all__ = [
    "Mamba3",
    "causal_conv1d",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gated_rms_norm",
    "mamba3_mimo_combined",
    "mamba3_mimo_step",
    "mamba3_siso_combined",
    "mamba3_siso_step",
    "mamba_chunk_scan_combined",
    "selective_state_update",
]
