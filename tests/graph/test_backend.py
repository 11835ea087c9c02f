"""`torch.compile(model, backend="stretto")`."""

import subprocess
import sys

import pytest
import torch

from examples import nanogpt
from tests.support.own_models import Spelling, WithHead, assert_as_in_fp64, inputs_of, with_fp64_copy


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_example_learns_as_it_does_without_a_compiler(device, operations):
    found = nanogpt.train(nanogpt.TINY, device, "stretto", steps=8)
    assert operations.count("cross_entropy") == 8 and operations.count("linear") == 16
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
