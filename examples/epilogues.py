"""Ten epilogues. Running this file checks each against plain PyTorch, gradients included."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import stretto
from stretto import fn

HEAD_SIZE = 64


def bias_gelu(z: Tensor, bias: Tensor) -> Tensor:
    """A per-column operand and an activation."""
    return F.gelu(z + bias)


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Two weights. Their products meet in registers."""
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


def residual_norm(z: Tensor, residual: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
    """Several results, one of them a reduction."""
    h = z + residual
    return h, h * gain, h.square().mean(-1)


def post_norm(z: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """A whole-row result that is used again, which takes one more kernel."""
    return F.layer_norm(z + residual, z.shape[-1:], gain, bias)


def adaptive_gate(z: Tensor, residual: Tensor, token_scale: Tensor, layer_scale: Tensor) -> Tensor:
    """A tile, a per-row operand and a learned number."""
    return residual + layer_scale * torch.sigmoid(token_scale) * z


def qk_norm_rope(z: Tensor, head_gain: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A norm for each head, then RoPE."""
    unit = z * torch.rsqrt(fn.head_mean(z * z, HEAD_SIZE) + 1e-6)
    return fn.rope(unit * fn.repeat_heads(head_gain, z), cos, sin)


def label_logprob(z: Tensor, label: Tensor) -> Tensor:
    """A soft cap, and one column of each row."""
    return (30 * torch.tanh(z / 30)).log_softmax(-1).gather(-1, label)


def contrastive(z: Tensor, layer_scale: Tensor) -> Tensor:
    """SigLIP's loss, where row i matches column i. No full result is ever written."""
    sign = torch.where(fn.row_index(z) == fn.column_index(z), 1.0, -1.0)
    return F.softplus(-sign * (z * layer_scale - 2)).sum(-1).mean()


def sparse_features(z: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """A sparse autoencoder's features, its L1 term, and how often each feature fires."""
    features = F.relu(z + bias).square()
    return features, features.sum(-1), torch.sigmoid(4 * (z + bias)).mean((0, 1))


_asinh = fn.custom("asinhf(x)", "rsqrtf(x * x + 1)", cpu=lambda x: torch.log(x + torch.sqrt(x * x + 1)))


def soft_compress(z: Tensor) -> Tensor:
    """An operation that is not built in."""
    return _asinh(z)


EPILOGUES: list[Callable[..., Any]] = [
    bias_gelu,
    clamped_swiglu,
    residual_norm,
    post_norm,
    adaptive_gate,
    qk_norm_rope,
    label_logprob,
    contrastive,
    sparse_features,
    soft_compress,
]


def largest_error(epilogue: Callable[..., Any], device: str) -> float:
    """Of any result or gradient in bf16, relative to the same function in fp64."""
    batch, length, width, depth = 2, 96, 256, 128
    shapes = {
        **dict.fromkeys(("z", "gate", "up"), (width, depth)),
        **dict.fromkeys(("bias", "gain"), (width,)),
        **dict.fromkeys(("cos", "sin"), (length, HEAD_SIZE)),
        "x": (batch, length, depth),
        "residual": (batch, length, width),
        "token_scale": (batch, length, 1),
        "layer_scale": (),
        "head_gain": (HEAD_SIZE,),
    }
    names = ["x", *inspect.signature(epilogue).parameters]
    count = sum(name in ("z", "gate", "up") for name in names)
    inputs = [
        torch.randint(width, (batch, length, 1), device=device)
        if name == "label"
        else (torch.randn(shapes[name], device=device) * (depth**-0.5 if name == "x" else 1)).bfloat16()
        for name in names
    ]

    def fused(x: Tensor, *rest: Tensor) -> Any:
        return stretto.linear(x, rest[:count], epilogue, *rest[count:])

    def plain(x: Tensor, *rest: Tensor) -> Any:
        return epilogue(*[x @ weight.T for weight in rest[:count]], *rest[count:])

    def results_and_gradients(function: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        given = [
            each.to(dtype).detach().requires_grad_() if each.is_floating_point() else each for each in inputs
        ]
        returned = function(*given)
        results = list(returned) if isinstance(returned, tuple) else [returned]
        upstream = [
            torch.arange(each.numel(), device=device).cos().bfloat16().view(each.shape).to(each)
            for each in results
        ]
        return results + list(
            torch.autograd.grad(results, [each for each in given if each.requires_grad], upstream)
        )

    pairs = zip(
        results_and_gradients(fused, torch.bfloat16), results_and_gradients(plain, torch.float64), strict=True
    )
    return max(((found - exact).norm() / exact.norm()).item() for found, exact in pairs)


def main() -> None:
    torch.manual_seed(0)
    for epilogue in EPILOGUES:
        error = largest_error(epilogue, "cuda" if torch.cuda.is_available() else "cpu")
        print(f"{epilogue.__name__:16} largest relative error {error:.1e}")


if __name__ == "__main__":
    main()
