"""A decoder layer in plain PyTorch, with each part spelled in any of the ways that people write it."""

import copy
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, HEAD_SIZE, INNER = 32, 2, 16, 48


def _inverse_root(x):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)


NORMS = {
    "rsqrt": lambda x, gain: gain * (x * _inverse_root(x)),
    "offset": lambda x, gain: x * _inverse_root(x) * (1.0 + gain),
    "sqrt": lambda x, gain: x / torch.sqrt(torch.mean(x * x, dim=-1, keepdim=True) + 1e-5) * gain,
    "power": lambda x, gain: torch.mul((x.square().mean([-1], True) + 1e-5) ** -0.5 * x, gain),
    "functional": lambda x, gain: F.rms_norm(x, gain.shape, gain, 1e-5),
    "computed gain": lambda x, gain: x * _inverse_root(x) * gain.exp(),
}
# These look like RMS norms over the last axis, but are not.
OTHER_NORMS = {
    "layer": lambda x, gain: F.layer_norm(x, gain.shape, gain),
    "over tokens": lambda x, gain: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-5) * gain,
    "sum": lambda x, gain: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-5) * gain,
    "detached": lambda x, gain: x * _inverse_root(x).detach() * gain,
    "eps outside": lambda x, gain: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 0.1) * gain,
    "of another": lambda x, gain: x * _inverse_root(x + 1) * gain,
}


def _halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def _half_tables(x, cos, sin):
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def _strided(x, cos, sin):
    rotated = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos.repeat_interleave(2, -1) + rotated * sin.repeat_interleave(2, -1)


def _partial(x, cos, sin):
    return torch.cat([_half_tables(x[..., :8], cos[..., :4], sin[..., :4]), x[..., 8:]], -1)


def _complex(x, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)


ROPES = {
    "halves": _halves,
    "half tables": _half_tables,
    "pairs": _pairs,
    "strided": _strided,
    "partial": _partial,
    "complex": _complex,
    "nothing passes": lambda x, cos, sin: torch.cat([_halves(x[..., :16], cos, sin), x[..., 16:]], -1),
}
# The kernel has none of these.
OTHER_ROPES = {
    "none": lambda x, cos, sin: x,
    "reordered": lambda x, cos, sin: _half_tables(torch.cat([x[..., ::2], x[..., 1::2]], -1), cos, sin),
    "of the last columns": lambda x, cos, sin: _partial(x.roll(8, -1), cos, sin),
    "twice": lambda x, cos, sin: _half_tables(x, cos, sin) + x,
}
GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "geglu": lambda gate, up: up * F.gelu(gate, approximate="tanh"),
    "in place": lambda gate, up: F.silu(gate).mul_(up),
    "swapped": lambda gate, up: gate * F.silu(up),
}
OTHER_GATES = {
    "exact geglu": lambda gate, up: F.gelu(gate) * up,
    "clamped": lambda gate, up: gate.clamp(max=0.5) * torch.sigmoid(1.7 * gate) * (up.clamp(-1, 1) + 1),
    "unknown": lambda gate, up: gate.cumsum(-1).tanh() * up,
    "alpha": lambda gate, up: torch.add(gate.relu().square(), up, alpha=2),
}


class Spelling(NamedTuple):
    norm: str = "rsqrt"
    rope: str = "halves"
    gate: str = "swiglu"
    is_merged: bool = False
    has_biases: bool = False
    has_head_norms: bool = False
    swaps_first: bool = False  # Whether RoPE sees the heads before the tokens.
    multiplier: float | None = None
    also_returns: str | None = None  # A value from the middle of the layer.

    @staticmethod
    def drawn(seed):
        draw = random.Random(seed)
        names = [draw.choice([*usual, *usual, *other]) for usual, other in _CHOICES]
        extra = draw.choice([None, None, "normed", "k", "stream", "activation"])
        return Spelling(
            *names, *[draw.random() < 0.5 for _ in range(4)], draw.choice([None, None, 0.7]), extra
        )


_CHOICES = (NORMS, OTHER_NORMS), (ROPES, OTHER_ROPES), (GATES, OTHER_GATES)


class Layer(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling = spelling

        def linears(sizes):
            sizes = [sum(sizes)] if spelling.is_merged else sizes
            return nn.ModuleList(nn.Linear(WIDTH, each, spelling.has_biases) for each in sizes)

        self.qkv, self.gate_up = linears([HEADS * HEAD_SIZE, HEAD_SIZE, HEAD_SIZE]), linears([INNER, INNER])
        self.out, self.down = (
            nn.Linear(each, WIDTH, spelling.has_biases) for each in (HEADS * HEAD_SIZE, INNER)
        )
        self.gains = nn.ParameterList(
            1 + torch.randn(each) / 4 for each in (WIDTH, WIDTH, HEAD_SIZE, HEAD_SIZE)
        )

    def _projected(self, linears, x, sizes):
        return linears[0](x).split(sizes, -1) if self.spelling.is_merged else [each(x) for each in linears]

    def _rotated(self, heads, gain, cos, sin):
        spelling, rope = self.spelling, (ROPES | OTHER_ROPES)[self.spelling.rope]
        heads = (NORMS | OTHER_NORMS)[spelling.norm](heads, gain) if spelling.has_head_norms else heads
        if spelling.swaps_first:
            return rope(heads.transpose(1, 2), cos, sin)
        return rope(heads, cos[:, None], sin[:, None]).transpose(1, 2)

    def _added(self, stream, term):
        return stream + (term if self.spelling.multiplier is None else term * self.spelling.multiplier)

    def forward(self, x, cos, sin):
        norm, seen = (NORMS | OTHER_NORMS)[self.spelling.norm], {}
        seen["normed"] = norm(x, self.gains[0])
        projections = self._projected(self.qkv, seen["normed"], [HEADS * HEAD_SIZE, HEAD_SIZE, HEAD_SIZE])
        q, k, v = (each.view(*x.shape[:2], -1, HEAD_SIZE) for each in projections)
        q, seen["k"] = self._rotated(q, self.gains[2], cos, sin), self._rotated(k, self.gains[3], cos, sin)
        attended = F.scaled_dot_product_attention(
            q, seen["k"], v.transpose(1, 2), is_causal=True, enable_gqa=True
        )
        seen["stream"] = self._added(x, self.out(attended.transpose(1, 2).flatten(2)))
        gate_and_up = self._projected(self.gate_up, norm(seen["stream"], self.gains[1]), INNER)
        seen["activation"] = (GATES | OTHER_GATES)[self.spelling.gate](*gate_and_up)
        y = self._added(seen["stream"], self.down(seen["activation"]))
        return [y, seen[self.spelling.also_returns]] if self.spelling.also_returns else [y]


class WithHead(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.layer, self.head = Layer(spelling), nn.Linear(WIDTH, 8)

    def forward(self, *inputs):
        y, *others = self.layer(*inputs)
        return [self.head(y), *others]


def inputs_of(length):
    angles = torch.randn(length, HEAD_SIZE // 2)
    return torch.randn(2, length, WIDTH), angles.cos(), angles.sin()


def results_and_gradients(model, call, inputs):
    like = next(model.parameters())
    x, *tables = (each.to(like).detach() for each in inputs)
    results = call(x.requires_grad_(), *tables)
    total = sum((each * torch.arange(each.numel()).sin().view(each.shape).to(each)).sum() for each in results)
    return [*results, *torch.autograd.grad(total, [x, *model.parameters()], materialize_grads=True)]


def assert_as_in_fp64(model, exact, call, inputs):
    found, wanted = results_and_gradients(model, call, inputs), results_and_gradients(exact, exact, inputs)
    for index, (ours, right) in enumerate(zip(found, wanted, strict=True)):
        error = ours.double() - right
        assert error.abs().max() <= 1e-4 * right.abs().max() + 1e-5, index
        assert error.norm() <= 3e-5 * right.norm() + 3e-5, index


def with_fp64_copy(model):
    return model, copy.deepcopy(model).double()
