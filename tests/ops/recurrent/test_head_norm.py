"""The tuned kernel for the gated norm of one head, against the definition in fp64."""

import functools

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto import recurrent
from tests.support import recurrences
from tests.support.recurrent_cases import compare, normal

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def inputs(device, dtype, rows, width):
    """The gate is a slice of a projection."""
    z = normal(device, dtype, rows, 2 * width, times=4)[:, width:].detach().requires_grad_()
    return {"x": normal(device, dtype, rows, width), "z": z, "weight": normal(device, FP32, width)}


@pytest.mark.parametrize(("width", "is_tuned"), [(128, True), (192, True), (132, False), (512, False)])
def test_the_width_of_a_head_takes_it(width, is_tuned):
    listed = stretto.kernels(recurrent.gated_rms_norm, **inputs("cpu", BF16, 3, width))
    assert [each[0].kind == "recurrent" for each in (listed.forward, listed.backward)] == [is_tuned] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "activation", "eps"),
    [(BF16, 30011, 128, "silu", 1e-6), (FP16, 77, 192, "sigmoid", 0.1), (BF16, 1, 40, "silu", 0)],
)
def test_both_passes(device, dtype, rows, width, activation, eps):
    ours = functools.partial(recurrent.gated_rms_norm, eps=eps, activation=activation)
    definition = functools.partial(recurrences.gated_norm, eps=eps, activation=getattr(F, activation))
    compare(ours, definition, inputs(device, dtype, rows, width))
