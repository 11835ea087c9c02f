"""On the CPU, a row of a product has the same bits whatever is multiplied along with it."""

import random

import pytest
import torch

import stretto

FP32 = torch.float32
# These lie on both sides of the sizes of the kernel's vectors, tiles, panels and blocks of K.
ROWS = [1, 2, 3, 4, 5, 13, 79, 257, 300]
COLUMNS = [1, 3, 4, 7, 33, 72]
DEPTHS = [1, 7, 8, 9, 64, 100, 1023, 1024, 1025, 2100]


def operands(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, columns, k = draw.choice(ROWS), draw.choice(COLUMNS), DEPTHS[seed % len(DEPTHS)]
    dtype = [FP32, torch.bfloat16, torch.float16][seed % 3]
    return draw, torch.randn(rows, k).to(dtype), torch.randn(columns, k).to(dtype)


def product(x, weight):
    """In fp32, so that no rounding hides another order of summation."""
    return stretto.linear(x, weight, out_dtype=FP32)


@pytest.mark.parametrize("seed", range(30))
def test_a_row_keeps_its_bits_in_any_batch_and_layout(seed):
    draw, x, weight = operands(seed)
    whole = product(x, weight)
    size = x.double().abs() @ weight.double().abs().T
    assert ((whole - x.double() @ weight.double().T).abs() <= 4 * torch.finfo(FP32).eps * size).all()

    for _ in range(3):
        rows = draw.choices(range(len(x)), k=draw.choice(ROWS))
        assert torch.equal(product(x[rows], weight), whole[rows])
    row, among_nan = draw.randrange(len(x)), torch.full_like(x, torch.nan)
    among_nan[row] = x[row]
    assert torch.equal(product(among_nan, weight)[row], whole[row])
    assert torch.equal(product(x, weight.flip(0)), whole.flip(1))
    assert torch.equal(product(x, weight.T.contiguous().T), whole)
    assert torch.equal(product(x.T.contiguous().T, weight), whole)


@pytest.mark.parametrize("seed", range(10))
def test_every_path_sums_in_the_same_order(seed):
    _, x, weight = operands(seed)
    whole = product(x, weight)
    assert torch.equal(stretto.linear(x, weight, torch.neg, out_dtype=FP32), -whole)
    with stretto.general_path():
        assert torch.equal(stretto.linear(x, weight, torch.neg, out_dtype=FP32), -whole)
    assert torch.equal(product(x.requires_grad_(), weight.requires_grad_()), whole)
