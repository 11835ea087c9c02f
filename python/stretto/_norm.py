"""RMS norm on its own, for the one after a model's last layer."""

from typing import Any

import torch
from torch import Tensor

from stretto import _runtime
from stretto._arguments import as_matrix, check_input, check_vector


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    check_input("x", x)
    check_vector("gain", gain, x.shape[-1], x, "the width of x")
    return _RmsNorm.apply(as_matrix(x), gain, eps).view(x.shape)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        output = _runtime.empty(x.shape, torch.promote_types(x.dtype, gain.dtype), x.device)
        _runtime.run("rms_norm", [x, gain], [output], [eps])
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        _runtime.refuse_double_backward("patch")
        saved = ctx.saved_tensors
        gradients = [_runtime.empty_if(ctx.needs_input_grad[i], saved[i]) for i in range(2)]
        _runtime.run("rms_norm_backward", [*saved, d_output], gradients, [ctx.eps])
        return (*gradients, None)
