"""Dropout in an epilogue: its distribution, its gradients, and PyTorch's generator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stretto
from tests.support.accuracy import compare, randn, weight
from tests.support.graphs import captured
from tests.support.planned_kernels import compiled, meta

BF16 = torch.bfloat16


def kept(device, epilogue, rows=512, columns=384):
    """What an epilogue makes of a product that is all ones."""
    x, w = (torch.ones(each, 8, dtype=BF16, device=device) for each in (rows, columns))
    return stretto.linear(x, w / 8, epilogue, out_dtype=torch.float32)


def test_elements_are_dropped_independently(device):
    first, second = kept(device, lambda z: (F.dropout(z, 0.25), F.dropout(z, 0.25)))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    # These have a mean of zero and a variance of one, as have their products if they are independent.
    a, b = ((each.double() - 1) * 3**0.5 for each in (first, second))
    corners = a[1:, 1:] * a[1:, :-1] * a[:-1, 1:] * a[:-1, :-1]
    for values in (a, a * b, a[1:] * a[:-1], a[:, 1:] * a[:, :-1], a[:384] * a[:384].T.roll(1, 0), corners):
        assert values.mean().abs() < 5 / values.numel() ** 0.5
    for dim in (0, 1):
        assert 0.75 < a.sum(dim).var() / a.shape[dim] < 1.25


def test_it_follows_the_generator_and_the_mode(device):
    module, results = nn.Dropout(0.5), []
    for _ in range(2):
        torch.manual_seed(1)
        results += [kept(device, module, 8), kept(device, module, 8)]
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[3])
    assert not torch.equal(results[0], results[1])
    assert kept(device, module.eval(), 8).eq(1).all() and kept(device, nn.Dropout(0.0), 8).eq(1).all()
    assert kept(device, module.train(), 8).eq(0).any() and kept(device, nn.Dropout(1.0), 8).eq(0).all()


@pytest.mark.parametrize("way", ["linear", "mlp", "parts", "checkpoint", "compiled", "general"])
def test_the_backward_pass_has_the_same_mask(device, way):
    def epilogue(z):
        dropped = F.dropout(z.tanh(), 0.5)
        return F.glu(dropped) if way == "parts" else dropped

    def fused(x, w, w_out):
        return stretto.mlp(x, w, epilogue, w_out) if way == "mlp" else stretto.linear(x, w, epilogue)

    torch.compiler.reset()
    fused = torch.compile(fused, backend="aot_eager", fullgraph=True) if way == "compiled" else fused

    def ours(*arguments):
        torch.manual_seed(1)
        if way == "general":
            with stretto.general_path():
                return fused(*arguments)
        return (
            checkpoint(fused, *arguments, use_reentrant=False) if way == "checkpoint" else fused(*arguments)
        )

    def eager(x, w, w_out):
        dropped = (x @ w.T).tanh() * mask.to(x.dtype)
        return dropped @ w_out.T if way == "mlp" else F.glu(dropped) if way == "parts" else dropped

    arguments = [
        randn(150, 72, dtype=BF16, device=device),
        weight(144, 72, BF16, device),
        weight(72, 144, BF16, device),
    ]
    torch.manual_seed(1)
    mask = kept(device, nn.Dropout(0.5), 150, 144)
    with torch._functorch.config.patch(donated_buffer=False):
        compare(ours, eager, arguments, BF16)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_has_a_new_mask():
    graph, result = captured(lambda: kept("cuda", nn.Dropout(0.5)))
    graph.replay()
    first = result.clone()
    graph.replay()
    assert 0.45 < (first != result).float().mean() < 0.55


def test_it_stays_in_the_gemm():
    def epilogue(z, residual):
        return F.dropout(z, 0.1) + residual

    found = stretto.kernels(stretto.linear, meta(4096, 1024), meta(1024, 1024), epilogue, meta(4096, 1024))
    assert [kernel.kind for kernel in found.forward] == ["gemm"]
    assert max(kernel.spill_bytes for kernel in compiled(found)) <= 64
