"""Everything under torch.compile(fullgraph=True) gives what it gives in eager mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves

import stretto
from tests.support.accuracy import randn, weight
from tests.support.epilogue_cases import CASES, arguments_for
from tests.support.models import (
    gemma2,
    gemma3,
    llama,
    loss_and_gradients,
    olmo2,
    qwen2,
    qwen3,
    tokens,
    with_lora,
)
from tests.support.slow import slow

BF16 = torch.bfloat16
SCALE = 2.0


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def results_and_gradients(function, arguments):
    results = tree_leaves(function(*arguments))
    leaves = [each for each in tree_leaves(arguments) if each.requires_grad]
    return results, torch.autograd.grad(results, leaves, [each.detach().sin() for each in results])


def assert_same(function, compiled, arguments):
    found, wanted = results_and_gradients(compiled, arguments), results_and_gradients(function, arguments)
    for a, b in zip(tree_leaves(found), tree_leaves(wanted), strict=True):
        # Inductor adds up a tensor's gradients in fp32, where eager mode rounds after each.
        assert a.shape == b.shape and a.dtype == b.dtype
        assert (a - b).norm() <= 2 * torch.finfo(b.dtype).eps * b.norm()


@pytest.mark.parametrize("name", CASES)
def test_the_whole_vocabulary_traces(name):
    def function(x, weights, *operands):
        return stretto.linear(x, weights, CASES[name], *operands)

    arguments = arguments_for(CASES[name], (2, 16), 128, 8, torch.float32, "cpu")
    assert_same(function, torch.compile(function, fullgraph=True, backend="aot_eager"), arguments)


def test_a_captured_tensor_on_the_left_of_an_operator():
    t = torch.rand(16) + 1

    def function(x, w):
        return stretto.linear(
            x, w, lambda z: (t - z) * (t / (z * z + 1)) + t * z + t**z + t.where(z > t, z) * (t > z)
        )

    arguments = [randn(5, 8, dtype=torch.float32, device="cpu"), weight(16, 8, torch.float32, "cpu")]
    assert_same(function, torch.compile(function, fullgraph=True, backend="aot_eager"), arguments)


def test_a_tensor_that_is_passed_twice_gets_both_gradients():
    def function(x, w):
        return stretto.mlp(x, (w, w), lambda gate, up, residual: gate.tanh() * up + residual, w, x)

    arguments = [randn(5, 8, dtype=torch.float32, device="cpu"), weight(8, 8, torch.float32, "cpu")]
    assert_same(function, torch.compile(function, fullgraph=True, backend="aot_eager"), arguments)


def test_an_unused_result_has_no_say_in_the_gradients():
    def function(x, w):
        return stretto.linear(x, w, lambda z: (z.tanh(), z.sqrt()))[0]

    arguments = [randn(5, 8, dtype=torch.float32, device="cpu"), weight(8, 8, torch.float32, "cpu")]
    assert_same(function, torch.compile(function, fullgraph=True, backend="aot_eager"), arguments)


@pytest.mark.parametrize("family", [llama, pytest.param(qwen3, marks=pytest.mark.slow)])
def test_a_whole_model(family):
    model, ids = stretto.patch(family()), tokens()
    wanted = loss_and_gradients(model, ids, use_cache=False)
    for logits, fullgraph in (("lazy", False), ("eager", True)):
        compiled = copy.deepcopy(stretto.patch(model, logits=logits))
        compiled.compile(fullgraph=fullgraph, backend="aot_eager")
        torch.testing.assert_close(
            loss_and_gradients(compiled, ids, use_cache=False), wanted, rtol=1e-4, atol=2e-5
        )


def test_inductor_with_changing_token_counts(device):
    bias = randn(72, dtype=BF16, device=device)

    def function(x, w, w_out, residual, gain, target):
        y = stretto.mlp(x * 2, (w, w), lambda gate, up: F.silu(bias + gate) * up, w_out)
        h, scaled, mean_square = stretto.linear(y, w, CASES["residual_norm"], residual, gain)
        return h, mean_square, stretto.linear_cross_entropy(scaled, w_out, target)

    compiled = torch.compile(function, fullgraph=True)
    for length in (128, 200, 77):
        place = {"dtype": BF16, "device": device}
        weights = [weight(72, 40, **place), weight(40, 72, **place)]
        target = torch.randint(40, (2, length), device=device)
        arguments = [
            randn(2, length, 40, **place),
            *weights,
            randn(2, length, 72, **place),
            randn(72, **place),
            target,
        ]
        with torch._dynamo.config.patch(error_on_recompile=length == 77):
            assert_same(function, compiled, arguments)


def test_every_node_prints_on_one_line():
    """On a GPU, Inductor prints nodes into comments of its code. A second line there is a syntax error."""
    printed = []

    def note(graph, inputs):
        printed.extend(node.format_node() for node in graph.graph.nodes if "stretto" in str(node.target))
        return make_boxed_func(graph)

    def function(x, w):
        return stretto.linear(x, w, lambda z: z.tanh() * z)

    backend = aot_autograd(fw_compiler=note, bw_compiler=note)
    arguments = [randn(5, 8, dtype=torch.float32, device="cpu"), weight(8, 8, torch.float32, "cpu")]
    assert_same(function, torch.compile(function, fullgraph=True, backend=backend), arguments)
    assert [len(each.splitlines()) for each in printed] == [1, 1]


def test_a_changed_global_or_closure_is_seen(monkeypatch):
    activation = torch.relu

    def epilogue(z, shift):
        return activation(z * SCALE + shift)

    compiled = torch.compile(
        lambda x, w, shift: stretto.linear(x, w, epilogue, shift), fullgraph=True, backend="aot_eager"
    )
    x, w = torch.randn(5, 8), torch.randn(6, 8)
    for scale, activation, shift in [
        (2.0, torch.relu, 0.5),
        (-3.0, torch.relu, 0.5),
        (-3.0, torch.tanh, 0.5),
        (-3.0, torch.tanh, 4.0),
    ]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        torch.testing.assert_close(compiled(x, w, shift), activation(x @ w.T * scale + shift))


def lora(*place):
    pytest.importorskip("peft")
    return with_lora(llama(*place)).get_base_model()


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        (llama, "inductor"),
        slow(qwen3, "inductor"),
        (lora, "aot_eager"),
        *[slow(family, "aot_eager") for family in (qwen2, gemma2, gemma3, olmo2)],
    ],
)
def test_patched_layers(device, operations, family, backend):
    model = stretto.patch(family(device, BF16))
    batches = [tokens(device, (2, length)) for length in (128, 200)]
    wanted = [loss_and_gradients(model, ids, use_cache=False) for ids in batches]
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend=backend)
    operations.clear()
    for ids, eager in zip(batches, wanted, strict=True):
        for name, found in loss_and_gradients(model, ids, use_cache=False).items():
            assert (found - eager[name]).norm() <= 0.01 * eager[name].norm(), name
    assert operations.count("after_attention_backward") == 2 * len(batches)
