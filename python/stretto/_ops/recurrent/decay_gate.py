"""The gate that gives a delta rule its decays."""

from collections.abc import Collection

import torch
from torch import Tensor

from stretto._core.arguments import as_matrix, as_number, as_result
from stretto._core.autograd import Differentiable, call
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments
from stretto._ops.recurrent.arguments import check

_FORWARD = Operation("decay_gate")


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    return (_FORWARD(arguments)["log_decay"],), {}


_GATE = Differentiable("recurrent", _forward, BackwardOperation("decay_gate_backward"), ["d_log_decay"])


def log_decay(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None) -> Tensor:
    """`g` is [B, T, H, 1 or K], and the result is like it in float32."""
    heads, channels = g.shape[2:]
    A_log = g.new_zeros(heads, dtype=torch.float32) if A_log is None else A_log.flatten()
    bias = g.new_zeros(heads * channels, dtype=torch.float32) if dt_bias is None else dt_bias.flatten()
    check("dt_bias", bias, g, [heads * channels], "one for each head and each of its decays")
    check("A_log", A_log, g, [heads], "one for each value head")
    rate = A_log.float().exp().unsqueeze(1).expand(heads, channels).flatten()
    options = {"lower_bound": None if lower_bound is None else as_number("lower_bound", lower_bound)}
    (result,) = call(_GATE, {"x": as_matrix(g.flatten(2)), "rate": rate, "bias": bias}, options)
    return as_result(result, g.shape)
