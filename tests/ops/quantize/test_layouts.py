"""Relabelling, joining and stacking quantized matrices keeps their values."""

import random

import pytest
import torch

import stretto
from stretto._ops.quantize import layouts
from tests.support.checkpoints import E2M1, spread


@pytest.mark.parametrize("seed", range(4))
def test_mxfp4_at_any_size_and_range(seed):
    draw, formats = random.Random(seed), set()
    for _ in range(25):
        shape, lowest = (2, draw.randint(1, 5), 2 * draw.randint(1, 50)), draw.choice([0, 5, 100, 220])
        nibbles = torch.randint(16, shape)
        scales = lowest + torch.randint(draw.choice([1, 18, 30]), (*shape[:2], -(-shape[2] // 32)))
        found = layouts.from_mxfp4(
            (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte(), scales.byte(), torch.float32
        )
        wanted = E2M1[nibbles] * spread(2.0 ** (scales.double() - 127), (1, 32), shape)
        assert torch.equal(found.dequantize().double(), wanted)
        formats.add(found.format)
    assert formats == {"nvfp4", "mxfp8"}


@pytest.mark.parametrize("seed", range(4))
def test_any_two_formats_join_and_stack(seed):
    draw = random.Random(seed)
    for _ in range(25):
        shape, parts = (draw.randint(1, 40), draw.randint(1, 70)), []
        for format in draw.choices(["fp8", "mxfp8", "nvfp4"], k=2):
            block = None if format == "nvfp4" else (draw.choice([1, 6, 16]), draw.choice([5, 16, 32]))
            parts.append(stretto.quantize(torch.randn(shape), format, block=block))
        values = [each.dequantize() for each in parts]
        torch.testing.assert_close(layouts.joined(*parts).dequantize(), torch.cat(values), rtol=3e-7, atol=0)
        for found, wanted in zip(layouts.unstacked(layouts.stacked(parts)), values, strict=True):
            torch.testing.assert_close(found.dequantize(), wanted, rtol=3e-7, atol=0)
