"""Epilogues that together use the whole vocabulary. A parameter's name says what operand to pass."""

import inspect
import math

import torch
import torch.nn.functional as F

from stretto import fn
from tests.support.accuracy import randn, weight

HEAD = 64


def residual_norm(z, tile, column):
    h = z + tile
    return h, h * column, h.square().mean(-1)


def normalised(z, tile, column):
    h = z + tile
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * column


def qk_norm_rope(z, head_gain, head_table, head_table2):
    unit = z * torch.rsqrt(fn.head_mean(z * z, HEAD) + 1e-6)
    return fn.rope(unit * fn.repeat_heads(1 + head_gain, z), head_table, head_table2)


def in_place(z, column):
    alias = z
    z += column
    z *= 2
    return F.silu(alias, inplace=True)


def more_in_place(z, tile):
    kept = z.clone().copy_(tile).addcmul_(z, tile).lerp_(z, 0.25)
    return F.elu_(z * 2) + kept + z.clone().fill_(2) + z.clone().zero_().exp2_()


def batch_norm(z, column):
    rows = tuple(range(z.ndim - 1))
    centred = z - z.mean(rows)
    return centred * torch.rsqrt(centred.square().mean(rows, keepdim=True) + 1e-5) * column


def leading(z):
    return tuple(range(z.dim() - 1))


CASES = {
    "bias": lambda z, column: z + column,
    "bias_gelu": lambda z, column: F.gelu(z + column),
    "gelu_tanh": lambda z, row: F.gelu(z * row, approximate="tanh"),
    "swiglu": lambda z, z2: F.silu(z) * z2,
    "three_products": lambda z, z2, z3: torch.sigmoid(z) * z2 + z3,
    "residual_norm": residual_norm,
    "normalised": normalised,
    "in_place": in_place,
    "batch_norm": batch_norm,
    "arithmetic": lambda z, number, tile: (
        (1 - z) / (2 + tile.abs()) * number - 3 / (z * z + 1) + (-z).add(tile, alpha=2)
    ),
    "powers": lambda z, number: (
        (z.abs() + 1) ** 1.7 + 2**z + z**3 + (z * z + 1) ** -0.5 + (z.abs() + 0.5) ** number
    ),
    "logs": lambda z: (
        torch.log(z * z + 1) + z.abs().log1p() + torch.expm1(z / 4) + (z * z + 1).sqrt() + (z / 2).exp()
    ),
    "waves": lambda z, row: (
        torch.sin(3 * z) * row + z.cos() + torch.erf(z) + z.tanh() + (z * z + 2).reciprocal()
    ),
    "softplus": lambda z: F.softplus(z) + F.softplus(20 * z, beta=2, threshold=15) / 20,
    "activations": lambda z: (
        F.elu(z, 0.7),
        F.logsigmoid(8 * z),
        F.mish(3 * z),
        z.exp2(),
        (z * z + 1).log2(),
    ),
    "of_three": lambda z, tile, column: (
        torch.lerp(z, tile, 0.3) + z.lerp(tile, column),
        torch.addcmul(tile, z, column, value=0.5)
        + z.addcdiv(tile, column.abs() + 1) * torch.full_like(z, 1.5),
    ),
    "more_in_place": more_in_place,
    "norms": lambda z, tile: (
        F.normalize(z, dim=-1) + F.normalize(tile, p=1, dim=-1),
        z.norm(dim=-1),
        torch.norm(z),
        torch.linalg.vector_norm(tile, math.inf, -1, keepdim=True),
        torch.linalg.norm(z, dim=leading(z)),
    ),
    "spreads": lambda z: (
        z / z.std(-1, keepdim=True),
        z.var(-1, correction=0),
        torch.std(z, leading(z), False),
    ),
    "corners": lambda z: F.relu(z) * z + F.leaky_relu(z, 0.2) * z,
    "masks": lambda z, mask, tile: torch.where(
        (tile > 0) & mask.logical_not() | (tile < -1), z, 0.5 * z
    ).masked_fill(tile >= 2, 0),
    "clamped_operands": lambda z, tile, column: (
        z * (tile.clamp(-0.5, 0.75) + torch.maximum(tile, column) + tile.minimum(-column))
    ),
    "casts": lambda z, column: (z.float() * column).to(z.dtype) + z.detach() * z.type_as(column),
    "periodic": lambda z, periodic, periodic_row: z * periodic + periodic_row,
    "broadcast_over_sequence": lambda z, per_batch: z * per_batch,
    "row_reductions": lambda z, tile: (
        z.sum(-1),
        (z * tile).mean(-1, keepdim=True),
        z.logsumexp(-1),
        (z * z).sum(-1).sqrt(),
    ),
    "column_reductions": lambda z, row: (
        z.sum(leading(z)),
        (z * row).mean(leading(z), keepdim=True),
        z.logsumexp(leading(z)),
    ),
    "total": lambda z, tile: ((z - tile).square().mean(), z.tanh().sum(leading(z)).square().sum()),
    "extremes": lambda z, tile: (
        (z * 0 + tile).amax(-1),
        (z * 0 + tile).amin(leading(z)),
        z * (z * 0 + tile).amax(-1, True),
    ),
    "softmax": lambda z, column: torch.softmax(z + column, -1),
    "log_softmax": lambda z: F.log_softmax(2 * z, dim=-1),
    "rms_norm": lambda z, column: F.rms_norm(z, z.shape[-1:], column, 1e-5),
    "layer_norm": lambda z, column, column2: F.layer_norm(z, (z.size(-1),), column, column2),
    "cross_entropy": lambda z, index: z.logsumexp(-1) - z.gather(-1, index).squeeze(-1),
    "squeezed": lambda z: z - z.mean(-1).tanh()[..., None] + z.mean(-1).unsqueeze(-1),
    "beside_the_product": lambda z, tile, column: (z + 1, tile * column, column.exp(), tile.sum(-1)),
    "spellings": lambda z: (
        z.to(z.device, z.dtype) * z.mean(axis=-1, keepdims=True) + torch.ones_like(z, dtype=z.dtype) / len(z)
    ),
    "positions": lambda z: torch.where(fn.column_index(z) <= fn.row_index(z), z, 0),
    "rope": lambda z, head_table, head_table2: fn.rope(z, head_table, head_table2),
    "interleaved_rope": lambda z, head_table, head_table2: fn.rope(
        z, head_table, head_table2, interleaved=True
    ),
    "qk_norm_rope": qk_norm_rope,
    "head_extremes": lambda z, tile: (
        z * (fn.head_amax(z * 0 + tile, HEAD) - fn.head_amin(z * 0 + tile, HEAD)) + fn.head_sum(z, HEAD)
    ),
}


def arguments_for(epilogue, lead, n, k, dtype, device, head=HEAD):
    """x, the weights and the operands that the epilogue's parameter names ask for."""
    place = {"dtype": dtype, "device": device}
    makers = {
        "number": lambda: randn(**place, scale=0.1, shift=1),
        "row": lambda: randn(*lead, 1, **place),
        "column": lambda: randn(n, **place),
        "tile": lambda: randn(*lead, n, **place),
        "periodic": lambda: randn(1, *lead[1:], n, **place),
        "periodic_row": lambda: randn(*lead[1:], 1, **place),
        "per_batch": lambda: randn(lead[0], *[1] * (len(lead) - 1), n, **place),
        "mask": lambda: (torch.rand(*lead, n) < 0.5).to(device),
        "index": lambda: torch.randint(max(n, 1), (*lead, 1)).to(device),
        "head_gain": lambda: randn(head, **place, scale=0.1),
        "head_table": lambda: randn(*lead[1:], head, **place, grad=False),
    }
    names = [name.rstrip("23") for name in inspect.signature(epilogue).parameters]
    weights = [weight(n, k, dtype, device) for name in names if name == "z"]
    return [randn(*lead, k, **place), weights, *[makers[name]() for name in names if name != "z"]]


def eager_linear(epilogue):
    return lambda x, weights, *operands: epilogue(*[x @ each.T for each in weights], *operands)
