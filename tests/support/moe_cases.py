"""A mixture of experts in plain PyTorch, and arguments for it."""

import torch
import torch.nn.functional as F

import stretto
from tests.support.accuracy import randn


def reference(
    x,
    ids,
    scores,
    w13,
    w2,
    b13=None,
    b2=None,
    norm_weight=None,
    activation=None,
    norm_eps=None,
    gate_layout="concatenated",
):
    """Computes one expert at a time, as transformers does, but sums each token's routes in fp32."""
    rows, ids = x.flatten(0, -2), ids.flatten(0, -2)
    by_route = rows.new_zeros(*ids.shape, x.shape[-1])
    for expert in range(len(w13)):
        token, route = torch.where(ids == expert)
        both = F.linear(rows[token], w13[expert], None if b13 is None else b13[expert])
        parts = {
            "concatenated": both.chunk(2, -1),
            "interleaved": (both[:, ::2], both[:, 1::2]),
            "none": [both],
        }[gate_layout]
        hidden = F.silu(parts[0]) * parts[1] if activation is None else activation(*parts)
        out = F.linear(hidden.to(both.dtype), w2[expert], None if b2 is None else b2[expert])
        if norm_eps is not None:
            gain = norm_weight if norm_weight is None or norm_weight.dim() == 1 else norm_weight[expert]
            out = F.rms_norm(out, out.shape[1:], gain, norm_eps)
        out = out * scores.flatten(0, -2)[token, route, None]
        by_route = by_route.index_put((token, route), out.to(by_route.dtype))
    return by_route.sum(1).view(x.shape)


def random_ids(tokens, experts, top_k, device):
    """Unevenly distributed expert ids, with duplicates, and with both of the ids that switch a route off."""
    ids = (torch.rand(tokens, top_k) ** 2 * (experts + 0.7)).long()
    return ids.masked_fill(torch.rand(tokens, top_k) < 0.05, -1).to(device)


def problem(device, dtype, tokens=150, width=72, inner=40, experts=4, top_k=2):
    def tensor(*shape, **options):
        return randn(*shape, dtype=dtype, device=device, **options)

    return [
        tensor(tokens, width),
        random_ids(tokens, experts, top_k, device),
        tensor(tokens, top_k, scale=0.2, shift=0.5),
        tensor(experts, 2 * inner, width, scale=width**-0.5),
        tensor(experts, width, inner, scale=inner**-0.5),
    ]


def vectors_for(w2):
    """b13, b2 and a gain for each expert."""
    experts, width, inner = w2.shape
    return [
        randn(experts, size, dtype=w2.dtype, device=w2.device, scale=0.3, shift=shift)
        for size, shift in ((2 * inner, 0), (width, 0), (width, 1))
    ]


def with_gradients(function, arguments, dy):
    y = function(*arguments)
    leaves = [each for each in arguments if isinstance(each, torch.Tensor) and each.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def assert_equal(found, wanted):
    assert len(found) == len(wanted)
    for position, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        assert torch.equal(ours, theirs), f"tensor {position} differs by {(ours - theirs).abs().max()}"


def ours(x, ids, scores, w13, w2, b13=None, b2=None, norm_weight=None, **options):
    return stretto.moe(x, ids, scores, w13, w2, b13=b13, b2=b2, norm_weight=norm_weight, **options)
