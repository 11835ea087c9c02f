"""Epilogues that divide a merged product, take products of unequal widths, or view them by heads."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Function

import stretto
from stretto import fn
from tests.support.accuracy import compare, randn, weight
from tests.support.moe_cases import problem
from tests.support.planned_kernels import meta

BF16 = torch.bfloat16
LEAD, K, HEADS, HEAD = (2, 19), 40, 4, 32
N = HEADS * HEAD


class Clipped(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


def swiglu(z, bias):
    gate, up = (z + bias).chunk(2, -1)
    return F.silu(gate) * up


def qkv(z, cos, sin, gain):
    q, k, v = z.split([64, 32, 32], dim=-1)
    return fn.rope(q, cos, sin), fn.rope(F.rms_norm(k, (32,), gain, 1e-5), cos, sin), v


def latent(z, gain):
    compressed, positional = torch.split(z, 88, -1)
    return F.layer_norm(compressed, (88,), gain), positional, positional.square().mean(-1)


def by_heads(z):
    return z.view(*z.shape[:-1], -1, HEAD)


def head_norm(z, gain, table):
    heads = F.rms_norm(z.unflatten(-1, (HEADS, HEAD)), (HEAD,), 1 + gain, 1e-5)
    return (heads * table.unsqueeze(-2)).flatten(-2)


# Each has the shapes of its operands.
EPILOGUES = {
    "merged swiglu": (swiglu, [(N,)]),
    "glu": (lambda z, row, tile: F.glu(z * row) + tile, [(*LEAD, 1), (*LEAD, N // 2)]),
    "interleaved": (lambda z, tile: (z + tile)[..., ::2].tanh() * (z * tile)[:, :, 1::2], [(*LEAD, N)]),
    "qkv": (qkv, [(LEAD[1], HEAD), (LEAD[1], HEAD), (HEAD,)]),
    "a width that does not divide": (latent, [(88,)]),
    "uneven chunks": (lambda z: z.tanh().chunk(3, dim=2), []),
    "overlapping": (lambda z: (z, z[..., 8:72] * z.narrow(-1, 40, 64), z[..., 64:][..., 16:24].sum()), []),
    "positions": (
        lambda z: ((z * fn.column_index(z))[..., 3::4], z[..., 64:] * fn.column_index(z[..., 64:])),
        [],
    ),
    "a part of a repeat": (lambda z, gain: (z * fn.repeat_heads(gain, z))[..., 48:64], [(HEAD,)]),
    "chunks of operands": (
        lambda z, a, b: z * a.chunk(2)[1] + fn.repeat_heads(b[:HEAD], z),
        [(2 * N,), (N,)],
    ),
    "a function of a part": (lambda z: Clipped.apply(z[..., :64]).tanh() * z[..., 64:], []),
    "head norm": (head_norm, [(HEAD,), (LEAD[1], HEAD)]),
    "temperatures": (lambda z, t: F.normalize(by_heads(z), dim=-1) * t.exp(), [(HEADS, 1)]),
    "a gate for each head": (
        lambda z, g: (by_heads(z) * g.sigmoid()[..., None]).reshape(z.shape),
        [(*LEAD, HEADS)],
    ),
    "repeat_interleave": (lambda z, t: z * t.tanh().repeat_interleave(HEAD, -1), [(HEADS,)]),
    "results for each head": (
        lambda z, tile, t: (by_heads(z * tile).sum(-1) * t, by_heads(z).logsumexp(-1, keepdim=True), z),
        [(*LEAD, N), (HEADS,)],
    ),
    "by hand": (
        lambda z: (by_heads(z) - by_heads(z).mean(-1).unsqueeze(-1)).float().softmax(-1).to(z.dtype),
        [],
    ),
    "heads of a part": (lambda z: by_heads(z.chunk(2, -1)[1]).std(-1), []),
}


def arguments_for(shapes, device, dtype):
    place = {"dtype": dtype, "device": device}
    return [randn(*LEAD, K, **place), weight(N, K, **place), *(randn(*each, **place) for each in shapes)]


def both(epilogue):
    return (
        lambda x, w, *operands: stretto.linear(x, w, epilogue, *operands),
        lambda x, w, *operands: epilogue(x @ w.T, *operands),
    )


@pytest.mark.parametrize("name", EPILOGUES)
def test_it_is_as_on_tensors(device, name):
    (epilogue, shapes), dtype = EPILOGUES[name], torch.float32 if device == "cpu" else BF16
    compare(*both(epilogue), arguments_for(shapes, device, dtype), dtype)


@pytest.mark.parametrize(
    "name", ["merged swiglu", "qkv", "a width that does not divide", "temperatures", "results for each head"]
)
def test_it_is_as_on_tensors_when_compiled(name):
    epilogue, shapes = EPILOGUES[name]
    ours, eager = both(epilogue)
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with torch._functorch.config.patch(donated_buffer=False):
        compare(compiled, eager, arguments_for(shapes, "cpu", torch.float32), torch.float32)


def test_results_with_several_values_for_each_row_keep_their_dtype():
    def dtypes(x, w):
        found = stretto.linear(
            x, w, lambda z: (z[..., :8], by_heads(z), by_heads(z).sum(-1), z[..., :1], z.sum(-1))
        )
        return x + 1, [each.dtype for each in found]

    torch.compiler.reset()
    for function in (dtypes, torch.compile(dtypes, backend="eager", fullgraph=True)):
        assert function(*arguments_for([], "cpu", BF16))[1] == [BF16] * 3 + [torch.float32] * 2


def test_products_of_unequal_widths(device):
    def epilogue(gate, q, k, v, row):
        return gate.sigmoid() * row, q.tanh() * row, k * v, v

    x, row = (randn(*LEAD, size, dtype=BF16, device=device) for size in (K, 1))
    weights = [weight(rows, K, BF16, device) for rows in (1, 96, 40, 40)]
    compare(
        lambda x, weights, row: (stretto.linear(x, weights, epilogue, row), stretto.linear(x, weights)),
        lambda x, weights, row: (epilogue(*(x @ w.T for w in weights), row), [x @ w.T for w in weights]),
        [x, weights, row],
        BF16,
    )


def test_a_merged_weight_in_mlp(device):
    compare(
        lambda x, w, bias, w_out: stretto.mlp(x, w, swiglu, w_out, bias),
        lambda x, w, bias, w_out: swiglu(x @ w.T, bias) @ w_out.T,
        [*arguments_for([(N,)], device, BF16), weight(K, N // 2, BF16, device)],
        BF16,
    )


def test_a_merged_weight_takes_the_kernels_of_two_weights():
    def sources(*arguments):
        found = stretto.kernels(stretto.mlp, meta(512, 256), *arguments, meta(256, 384))
        return [kernel.source for kernel in found.forward + found.backward]

    two = sources((meta(384, 256), meta(384, 256)), lambda gate, up: gate * up.sigmoid())
    assert sources(meta(768, 256), F.glu) == two


def changes_a_part(z):
    first, _ = z.chunk(2, -1)
    first += 1
    return z


def changes_what_is_viewed(z):
    heads = by_heads(z)
    z += 1
    return heads


def used_at_two_widths(z, row):
    shared = Clipped.apply(row)
    return z[..., :8] * shared, z[..., 8:] * shared


REFUSED = [
    (lambda z, _: z.chunk(2), "only along the product's columns"),
    (lambda z, _: z.split([64, 32], -1), r"cannot divide a width of 128 into \[64, 32\]"),
    (lambda z, _: z[..., 0], "use `gather`"),
    (lambda z, _: z[..., 5:5], "empty"),
    (lambda z, _: z[..., :1] * z, "width 1 cannot be broadcast to the width 128"),
    (lambda z, _: z.softmax(-1).chunk(2, -1), "`softmax` needs whole rows of 128.*Divide the product first"),
    (lambda z, _: z[..., :64] * z.sum(-1, keepdim=True), "`sum` needs whole rows of 128"),
    (lambda z, _: fn.head_sum(z, HEAD)[..., 16:48], "`sum` needs whole heads"),
    (lambda z, _: (z[..., :64] > 0).sum(-1), "Cast them to float"),
    (lambda z, _: z * fn.repeat_heads(z[..., :HEAD], z), "not those of a product"),
    (lambda z, _: by_heads(z) * z[..., :HEADS, None], "not those of a product"),
    (lambda z, _: Clipped.apply(z).chunk(2, -1), "apply the function to each part"),
    (used_at_two_widths, "must work on values of one width"),
    (lambda z, _: Clipped.apply(by_heads(z)), "cannot work on a view by heads"),
    (lambda z, _: changes_a_part(z), "in place"),
    (lambda z, _: changes_what_is_viewed(z), "in place"),
    (lambda z, _: by_heads(z).sum(-2), "takes dim=-1"),
    (lambda z, _: by_heads(z).sum(-1).softmax(-1), "needs whole rows of 4"),
    (lambda z, _: by_heads(z).chunk(2, -1), r"after `flatten\(-2\)`"),
    (lambda z, row: by_heads(z) * (row + 1), "last two dimensions are not heads"),
    (lambda z, _: z.view(LEAD[1], LEAD[0], N), "`view` cannot run"),
    (lambda z, _: (z[..., :8], z.detach()[..., :16] * 0 + torch.ones(24)), "width 16 cannot be broadcast"),
]


@pytest.mark.parametrize(("epilogue", "message"), REFUSED)
def test_what_cannot_be_right_is_refused(epilogue, message):
    x, w, row = arguments_for([(*LEAD, 1)], "cpu", torch.float32)
    with pytest.raises(stretto.EpilogueError, match=message):
        stretto.linear(x, w, epilogue, row)


def test_quantized_weights_and_experts_cannot_be_divided():
    with pytest.raises(stretto.EpilogueError, match="Quantize each part"):
        stretto.linear(torch.ones(4, 64, dtype=BF16), stretto.quantize(torch.ones(64, 64), "nvfp4"), F.glu)
    with pytest.raises(stretto.EpilogueError, match="Only an epilogue of `linear` or `mlp`"):
        stretto.moe(*problem("cpu", BF16), activation=lambda gate, up: F.glu(gate))
