"""Streams, threads, CUDA graphs and very large tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accuracy import randn, weight
from epilogue_cases import CASES
from models import gemma3, llama, olmo2, qwen3, with_lora
from test_layer import after_arguments, before_arguments, fused_after, fused_before
from test_loss import problem
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import stretto
from stretto import _native

BF16 = torch.bfloat16
pytestmark = pytest.mark.hopper


def training_step(length=75):
    before, after = (
        before_arguments("cuda", BF16, length=length),
        after_arguments("cuda", BF16, tokens=length),
    )
    x, w, target, _ = problem("cuda", BF16, tokens=(length,))
    leaves = [each for each in tree_leaves([before, after, x, w]) if each is not None and each.requires_grad]

    def step():
        results = [*fused_before(*before), fused_after(*after), stretto.linear_cross_entropy(x, w, target)]
        return [*(each.detach() for each in results), *torch.autograd.grad(results, leaves, results)]

    return step, leaves


def test_a_warm_step_does_not_wait_and_replays_in_a_graph():
    step, leaves = training_step()
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    # A capture fails on any wait for the device, and misses any kernel on another stream.
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    with torch.no_grad():
        for leaf in leaves:
            leaf.mul_(0.5)
        leaves[-2][::5] *= 200  # These tokens overflow the first shift, so the replay has to redo them.
    graph.replay()
    assert all(map(torch.equal, captured, step()))


@pytest.mark.parametrize(
    ("family", "has_lora"), [(llama, False), (llama, True), (qwen3, False), (gemma3, False), (olmo2, False)]
)
def test_a_patched_layer_replays_in_a_graph(operations, family, has_lora):
    model = stretto.patch(family("cuda", BF16))
    if has_lora:
        pytest.importorskip("peft")
        with_lora(model)
    layer, x = model.model.layers[0], randn(2, 75, 256, dtype=BF16, device="cuda")
    angles = torch.rand(1, 75, 32, device="cuda").repeat(1, 1, 2) * 100
    tables = (angles.cos().to(BF16), angles.sin().to(BF16))
    leaves = [x, *(each for each in layer.parameters() if each.requires_grad)]

    def step():
        with sdpa_kernel(SDPBackend.MATH):  # The others need not repeat bit for bit.
            y = layer(x, position_embeddings=tables)
        return [y.detach(), *torch.autograd.grad(y, leaves, y)]

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        captured = step()
    assert operations.count("after_attention_backward") == 2
    with torch.no_grad():
        for leaf in leaves:
            leaf.mul_(0.5)
    graph.replay()
    assert all(map(torch.equal, captured, step()))


def test_threads_on_their_own_streams():
    step, _ = training_step()
    expected = step()
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(all(map(torch.equal, step(), expected)) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_new_token_counts_compile_nothing():
    training_step(1001)[0]()
    counts = _native.compile_counts()
    for length in (1000, 1024, 2777, 4097, 8999):
        training_step(length)[0]()
    assert _native.compile_counts() == counts


@pytest.mark.parametrize("name", ["residual_norm", "normalised"])
def test_past_two_to_the_31_elements(name):
    rows, columns = 16800, 128256
    x, w = (
        randn(rows, 64, dtype=BF16, device="cuda", grad=False),
        weight(columns, 64, BF16, "cuda", grad=False),
    )
    tile, gain = (
        torch.randn(rows, columns, dtype=BF16, device="cuda"),
        torch.randn(columns, dtype=BF16, device="cuda"),
    )
    whole = tree_leaves(stretto.linear(x, w, CASES[name], tile, gain))
    last = tree_leaves(stretto.linear(x[-50:], w, CASES[name], tile[-50:], gain))
    assert all(torch.equal(a[-50:], b) for a, b in zip(whole, last, strict=True))
    assert last[0].isfinite().all()
