"""`torch.compile(model, backend="stretto")`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from examples import nanogpt
from stretto._graph.attention import attend
from stretto._graph.fuse import fuse
from stretto._graph.options import Options
from tests.support.own_models import Spelling, WithHead, assert_as_in_fp64, inputs_of, with_fp64_copy


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_example_learns_as_it_does_without_a_compiler(device, operations):
    found = nanogpt.train(nanogpt.TINY, device, "stretto", steps=8)
    assert operations.count("cross_entropy") == 8 and operations.count("linear") == 8
    assert found == pytest.approx(nanogpt.train(nanogpt.TINY, device, "eager", steps=8), rel=0.01)
    assert found[-1] < found[0] - 0.3


@pytest.mark.slow
def test_both_halves_with_any_length_and_a_mode(operations):
    model, exact = with_fp64_copy(WithHead(Spelling(is_merged=True, has_head_norms=True)))
    compiled = torch.compile(model, backend="stretto", fullgraph=True, mode="max-autotune-no-cudagraphs")
    for length in (7, 12, 20):
        assert_as_in_fp64(model, exact, compiled, inputs_of(length))
    assert operations.count("before_attention") == operations.count("after_attention_backward") == 3


def test_a_bad_precision_is_named():
    compiled = torch.compile(WithHead(Spelling()), backend="stretto", options={"precision": "fp4"})
    with pytest.raises(Exception, match="`precision` is 'fp4'"):
        compiled(*inputs_of(7))


def test_a_model_of_ones_own_needs_no_transformers():
    script = """
import sys, torch, stretto
model = stretto.patch(torch.nn.Sequential(*[torch.nn.Linear(8, 8), torch.nn.GELU()] * 3))
model(torch.randn(4, 8))
assert "fused" in str(stretto.explain(model)) and "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("options", "size", "dtype", "is_taken"),
    [
        ({"is_causal": True}, 64, torch.bfloat16, True),
        ({"scale": 0.3}, 128, torch.float16, True),
        ({"dropout_p": 0.1}, 64, torch.bfloat16, False),
        ({"attn_mask": torch.ones(9, 9, dtype=torch.bool, device="meta")}, 64, torch.bfloat16, False),
        ({}, 20, torch.bfloat16, False),
        ({}, 64, torch.float32, False),
    ],
)
def test_attention_is_taken_only_for_the_tuned_kernel(options, size, dtype, is_taken):
    targets = []

    def fusing(module, inputs):
        fuse(module, lambda _: Options(is_for_inductor=True, takes_attention=True))
        targets.extend(each.target for each in module.graph.nodes)
        return module

    x = torch.empty(2, 2, 9, size, dtype=dtype, device="meta", requires_grad=True)
    torch.compile(lambda x: 2 * F.scaled_dot_product_attention(x, x, x, **options), backend=fusing)(x)
    assert (attend in targets) == is_taken


@pytest.mark.hopper
@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.3}])
def test_taken_attention_gives_the_same_results(operations, options):
    def attended(query, key, value):
        heads = [each.transpose(1, 2) for each in (query, key, value)]
        return F.scaled_dot_product_attention(*heads, enable_gqa=True, **options).transpose(1, 2) * 2

    shapes = (2, 70, 4, 64), (2, 150, 2, 64), (2, 150, 2, 64)
    inputs = [torch.randn(each, device="cuda").bfloat16().requires_grad_() for each in shapes]
    outs = torch.compile(attended, backend="stretto")(*inputs), attended(*[each.double() for each in inputs])
    upstream = torch.randn_like(outs[0])
    found, exact = ([out, *torch.autograd.grad(out, inputs, upstream.to(out.dtype))] for out in outs)
    assert operations == ["attention", "attention_backward"]
    for ours, right in zip(found, exact, strict=True):
        error = ours.double() - right
        assert error.norm() < 0.01 * right.norm() and error.abs().max() < 0.03 * right.abs().max()
