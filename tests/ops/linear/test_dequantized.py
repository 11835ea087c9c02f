"""Dequantized weights have the format's values, and autograd keeps no view of them."""

import random

import pytest
import torch

import stretto
from stretto._ops.linear.dequantized import dequantized, saving_codes
from tests.support.qlora import four_bit_values, watching_dequantized

VIEWS = [lambda w: w, lambda w: w.T, lambda w: w[1:], lambda w: w[:, 1::2].detach(), lambda w: w[2:, 1:].T]


def random_weight(draws, format):
    """The arguments of `dequantized` but for the dtype, and the values that they stand for."""
    values = torch.randn(draws.randint(3, 300), 2 * draws.randint(2, 150))
    if format not in ("nf4", "fp4"):
        weight = stretto.quantize(values, format)
        return (
            format,
            (weight.codes, weight.scales, weight.outer),
            values.shape,
            weight.block,
        ), weight.dequantize()
    bnb = pytest.importorskip("bitsandbytes")
    block, is_double = draws.choice([64, 128]), draws.random() < 0.5
    weight = bnb.nn.Params4bit(values, blocksize=block, compress_statistics=is_double, quant_type=format).to(
        "cpu"
    )
    state = weight.quant_state
    outer = (state.state2.absmax, state.state2.code, state.offset) if is_double else (None, None, None)
    return (format, (weight, state.absmax, *outer), values.shape, (block, 256)), four_bit_values(weight)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp8", "nf4", "fp4"])
def test_any_view_is_made_again_for_the_backward_pass(format):
    draws = random.Random(0)
    for view in VIEWS * 2:
        arguments, values = random_weight(draws, format)
        x = torch.ones(view(values).shape, requires_grad=True)
        with watching_dequantized() as watch:
            with saving_codes():
                total = (x * view(dequantized(*arguments, torch.float32))).sum()
            assert watch.alive == 0
            total.backward()
        assert len(watch.storages) == 2
        torch.testing.assert_close(x.grad, view(values).float(), rtol=1e-4, atol=1e-5)
