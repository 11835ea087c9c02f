"""Searched scales and calibration, against the same algorithm in fp64."""

import pytest
import torch

import stretto

GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
SCALES = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def nearest(values, grid):
    return grid[(values.abs()[..., None] - grid).abs().argmin(-1)] * values.sign()


def reference(weight, moments):
    """GPTQ as it is published, by the inverse's factor, with the columns taken from last to first."""
    stretch = 2688 / weight.abs().max()
    left, rows = (weight * stretch).flip(1), torch.arange(len(weight))
    upper = torch.linalg.cholesky(torch.linalg.inv(moments.flip(0, 1)), upper=True)
    for end in range((weight.shape[1] - 1) % 16 + 1, weight.shape[1] + 1, 16):
        block = range(max(end - 16, 0), end)
        # What the block's values would be if its own rounding changed nothing.
        own = upper[block][:, block]
        drift = torch.linalg.solve_triangular(
            own, left[:, block] - (weight * stretch).flip(1)[:, block], upper=True, left=False
        )
        start = (weight * stretch).flip(1)[:, block] + drift * own.diagonal()
        usual = (start.abs().amax(1, keepdim=True) / 6 - SCALES[1:]).abs().argmin(1) + 1
        scales = SCALES[(usual + torch.arange(-2, 6)[:, None]).clamp(1, 126)]
        tried, costs = left.repeat(8, 1, 1), torch.zeros_like(scales)
        for column in block:
            error = (tried[..., column] - nearest(tried[..., column] / scales, GRID) * scales) / upper[
                column, column
            ]
            tried -= error[..., None] * upper[column]
            costs += error**2
        left = tried[costs.argmin(0), rows]
    return left.flip(1) / stretch


def values_of(quantized):
    return quantized.dequantize(torch.float32).double().cpu()


def share_alike(found, wanted):
    """Of the rows. A tie that fp32 breaks the other way changes the rest of its row."""
    return torch.isclose(found, wanted, rtol=1e-5, atol=1e-9).all(-1).double().mean()


@pytest.mark.parametrize("shape", [(67, 208), (40, 37), (33, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_search_finds_the_best_scale(device, shape, dtype):
    weight = (torch.randn(2, *shape) * torch.rand(2, shape[0], 1)).to(dtype)
    found = values_of(stretto.quantize(weight.to(device), "nvfp4", search=True))
    usual, weight = values_of(stretto.quantize(weight, "nvfp4")), weight.double()
    wanted = torch.stack([reference(each, torch.eye(shape[1], dtype=torch.float64)) for each in weight])
    ours, theirs, plain = ((each - weight).square().sum(-1) for each in (found, wanted, usual))
    assert torch.isclose(ours, theirs, rtol=1e-4, atol=1e-12).double().mean() > 0.97
    assert (ours <= plain * (1 + 1e-5) + 1e-12).all() and ours.sum() < 0.85 * plain.sum()


@pytest.mark.parametrize("shape", [(67, 208), (40, 37)])
def test_calibration(device, shape):
    weight, mixing = (
        torch.randn(shape),
        torch.randn(shape[1], shape[1]) * 0.9 ** torch.arange(shape[1])[:, None],
    )
    x, unseen = torch.randn(2, 3, 400, shape[1]) @ mixing
    found = values_of(stretto.quantize(weight.to(device), "nvfp4", calibration=x.to(device)))
    moments = x.flatten(0, 1).double().T @ x.flatten(0, 1).double()
    moments += moments.diagonal().mean() * (0.01 + 0.1 * shape[1] / 1200) * torch.eye(shape[1])
    assert share_alike(found, reference(weight.double(), moments)) > 0.9
    searched = values_of(stretto.quantize(weight, "nvfp4", search=True))
    ours, plain = ((unseen.double() @ (each - weight).T).norm() for each in (found, searched))
    assert ours < 0.7 * plain


def test_a_stack_shares_its_calibration(device):
    weights, x = torch.randn(3, 35, 48, device=device).half(), torch.randn(64, 48, device=device)
    found = stretto.quantize(weights, "nvfp4", calibration=x).dequantize()
    assert torch.equal(found[2], stretto.quantize(weights[2], "nvfp4", calibration=x).dequantize())


def test_values_at_the_edges(device):
    weight, x = torch.randn(4, 32, device=device), torch.randn(9, 32, device=device)
    searched = stretto.quantize(weight, "nvfp4", search=True).dequantize()
    assert torch.equal(stretto.quantize(weight, "nvfp4", calibration=0 * x).dequantize(), searched)
    assert torch.equal(stretto.quantize(weight, "nvfp4", calibration=x[:0]).dequantize(), searched)
    for options in ({"search": True}, {"calibration": x}):
        assert not stretto.quantize(0 * weight, "nvfp4", **options).dequantize().any()
        assert stretto.quantize(weight[:0], "nvfp4", **options).shape == (0, 32)
        assert (
            stretto.quantize(weight / (weight != weight[0, 0]), "nvfp4", **options).dequantize().isnan().all()
        )
        for scale in (2.0**-100, 2.0**100):
            found = stretto.quantize(weight * scale, "nvfp4", **options).dequantize()
            assert torch.equal(found / scale, stretto.quantize(weight, "nvfp4", **options).dequantize())


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("fp8", {"search": True}, 'only for "nvfp4"'),
        ("nvfp4", {"search": "yes"}, "`search` is 'yes'"),
        ("nvfp4", {"calibration": torch.ones(4, 31)}, "`calibration` has shape"),
        ("nvfp4", {"calibration": "text"}, "`calibration`"),
        ("nvfp4", {"calibration": torch.full((4, 32), torch.nan)}, "`calibration` overflows or holds NaN"),
    ],
)
def test_refusals(format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stretto.quantize(torch.ones(2, 32), format, **options)


@pytest.mark.gpu
def test_the_widest_weight_of_an_8b_model():
    weight, x = torch.randn(4096, 14336, device="cuda").bfloat16(), torch.randn(32768, 512, device="cuda")
    x = (x @ torch.randn(512, 14336, device="cuda")).bfloat16()
    usual, searched, calibrated = (
        (
            x[:512].float() @ (stretto.quantize(weight, "nvfp4", **options).dequantize() - weight).float().T
        ).norm()
        for options in ({}, {"search": True}, {"calibration": x})
    )
    assert calibrated < 0.5 * searched < 0.45 * usual
