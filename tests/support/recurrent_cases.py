"""Inputs for `stretto.recurrent`, and its comparison with the definitions in recurrences.py."""

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import recurrences

FP32 = torch.float32
# The axis of tokens of each tensor that has one.
DELTA_AXES = dict.fromkeys(("q", "k", "v", "g", "beta"), 1)
MAMBA2_AXES = dict.fromkeys(("x", "dt", "B", "C", "z"), 1)
MAMBA3_AXES = dict.fromkeys(("Q", "K", "V", "Z", "Angles"), 1) | dict.fromkeys(("ADT", "DT", "Trap"), 2)


def normal(device, dtype, *shape, times=1.0):
    return (torch.randn(shape, device=device) * times).to(dtype).requires_grad_()


def delta_inputs(device, dtype, batch=2, tokens=70, by_channel=False, groups=2, heads=4, size=12, width=20):
    q, k = (
        F.normalize(torch.randn(batch, tokens, groups, size, device=device), dim=-1).to(dtype)
        for _ in range(2)
    )
    g = -F.softplus(torch.randn(batch, tokens, heads, *[size] * by_channel, device=device)) / 4
    beta = torch.rand(batch, tokens, heads, device=device).to(dtype)
    tensors = {"q": q, "k": k, "v": normal(device, dtype, batch, tokens, heads, width), "g": g, "beta": beta}
    return {name: each.requires_grad_() for name, each in tensors.items()}


def mamba2_inputs(device, dtype, batch=2, tokens=70, groups=2, heads=4, size=12, width=10):
    x, z = (normal(device, dtype, batch, tokens, heads, width) for _ in range(2))
    B, C = (normal(device, dtype, batch, tokens, groups, size, times=0.5) for _ in range(2))
    A = (-torch.rand(heads, device=device)).requires_grad_()
    vectors = {"D": normal(device, FP32, heads), "dt_bias": normal(device, FP32, heads)}
    return {
        "x": x,
        "dt": normal(device, dtype, batch, tokens, heads),
        "A": A,
        "B": B,
        "C": C,
        "z": z,
        **vectors,
    }


def mamba3_inputs(device, dtype, rank=None, batch=2, tokens=40, groups=2, heads=4, size=12, width=10):
    """Without a `rank` they are for the SISO form."""
    ranks = [] if rank is None else [rank]
    steps = torch.rand(2, batch, heads, tokens, device=device) / 2
    return {
        **{name: normal(device, dtype, batch, tokens, *ranks, groups, size, times=0.5) for name in "QK"},
        **{name: normal(device, dtype, batch, tokens, heads, width) for name in "VZ"},
        "ADT": (-steps[0]).requires_grad_(),
        "DT": steps[1].clone().requires_grad_(),
        "Trap": normal(device, dtype, batch, heads, tokens),
        **{f"{name}_bias": normal(device, FP32, heads, *ranks, size, times=0.3) for name in "QK"},
        **{f"MIMO_{name}": normal(device, FP32, heads, rank, width) for name in ("V", "Z", "Out") if rank},
        "Angles": normal(device, dtype, batch, tokens, heads, size // 3),
        "D": normal(device, FP32, heads),
    }


def mamba3_states(device, dtype, sequences, rank=None, heads=4, size=12, width=10):
    shapes = (
        (heads, size // 3),
        (heads, width, size),
        (*([rank] if rank else []), heads, size),
        (heads, width),
    )
    angle, *rest = (torch.rand(sequences, *shape, device=device) for shape in shapes)
    return [each.requires_grad_() for each in (angle, *rest[:2], rest[2].to(dtype))]


def each_alone(definition, boundaries, token_axes, state_name):
    """Makes a definition take packed sequences.

    `token_axes` has the axis of tokens of each tensor that has one.
    """

    def packed(**arguments):
        def run(number, tokens):
            own = {
                name: each.narrow(token_axes[name], tokens.start, tokens.stop - tokens.start)
                if name in token_axes
                else each
                for name, each in arguments.items()
            }
            own[state_name] = tree_map_only(
                torch.Tensor, lambda each: each[number : number + 1], own.get(state_name)
            )
            return definition(**own)

        out, states = recurrences.packed(run, boundaries)
        return out, [torch.cat(each) for each in zip(*map(tree_leaves, states), strict=True)]

    return packed


def assert_near(name, found, exact, dtype, slack=1.0):
    """Allows one rounding to `dtype` and the errors of sums in fp32, by norm and by worst element."""
    assert found.shape == exact.shape, f"{name} has shape {found.shape}, not {exact.shape}"
    if exact.numel() == 0:
        return
    error, eps = found.detach().double() - exact.detach(), (torch.finfo(dtype).eps + 2e-5) * slack
    assert error.norm() <= 0.6 * eps * exact.norm(), (
        f"{name} errs by {error.norm() / exact.norm():.3g} in norm"
    )
    assert error.abs().max() <= eps * exact.abs().max(), f"{name} errs by {error.abs().max():.3g}"


def in_16_bits(name, found, exact, _dtype, slack=1.0):
    """Allows a few roundings to bf16 on the way, whatever the result's dtype."""
    assert_near(name, found, exact, torch.bfloat16, 2 * slack)


def compare(ours, definition, tensors, slack=1.0, near=assert_near):
    """Compares all results of the two functions of `tensors`, and all gradients. Returns our results."""
    wide = tree_map_only(
        torch.Tensor, lambda each: each.detach().double().requires_grad_(each.requires_grad), tensors
    )
    found, exact = (
        [each for each in tree_leaves(f(**given)) if each is not None]
        for f, given in ((ours, tensors), (definition, wide))
    )
    upstream = [torch.randn_like(each) for each in found]

    def gradients(results, given):
        leaves = [each for each in tree_leaves(given) if each.requires_grad]
        loss = sum(
            (each * weight.to(each.dtype)).sum() for each, weight in zip(results, upstream, strict=True)
        )
        return torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True)

    names = [name for name, each in tensors.items() for leaf in tree_leaves(each) if leaf.requires_grad]
    pairs = [
        *zip(range(len(found)), found, exact, strict=True),
        *zip(names, gradients(found, tensors), gradients(exact, wide), strict=True),
    ]
    for name, each, wanted in pairs:
        near(name, each, wanted, each.dtype, slack)
    return found
