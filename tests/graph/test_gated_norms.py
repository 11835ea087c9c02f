"""The pass makes one operation of a gated RMS norm, and of nothing that only resembles one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from tests.support.own_models import assert_as_in_fp64, with_fp64_copy


def unit(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


def in_groups(x):
    return unit(x.view(2, 5, 3, 8)).view(2, 5, 24)


def shares_its_gate(x, z, gain):
    gate = F.silu(z)
    return gain * unit(x) * gate + gate


def changes_its_gate(x, z, gain):
    z = z + 1
    gate = F.silu(z, inplace=True)
    return gain * unit(x) * gate + z


GATED = {
    "silu after": lambda x, z, gain: gain * unit(x) * F.silu(z),
    "sigmoid after": lambda x, z, gain: z.sigmoid() * (unit(x) * gain),
    "silu before": lambda x, z, gain: gain * unit(x * F.silu(z)),
    "before groups": lambda x, z, gain: gain * in_groups(x * F.silu(z)),
    "a new module": lambda x, z, gain: gain * unit(x) * nn.SiLU()(z),
}
OTHERS = {
    "gelu": lambda x, z, gain: gain * unit(x) * F.gelu(z),
    "one plus the gain": lambda x, z, gain: (1 + gain) * unit(x) * F.silu(z),
    "one gate a row": lambda x, z, gain: gain * unit(x) * F.silu(z[..., :1]),
    "groups across rows": lambda x, z, gain: gain * unit((x * F.silu(z)).view(2, 6, 20)).view(2, 5, 24),
    "a shared gate": shares_its_gate,
    "a gate in place": changes_its_gate,
}


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.gain, self.gate = function, nn.Parameter(torch.randn(24)), nn.Linear(24, 24)

    def forward(self, x):
        return [self.function(x, self.gate(x), self.gain)]


@pytest.mark.parametrize("name", [*GATED, *OTHERS])
def test_a_gated_norm_is_known_by_what_it_computes(name, operations):
    model, exact = with_fp64_copy(Norm((GATED | OTHERS)[name]))
    assert_as_in_fp64(stretto.patch(model), exact, model, [torch.randn(2, 5, 24)])
    assert ("gated_norm_backward" in operations) == (name in GATED)


def test_a_gate_between_two_products_stays_their_epilogue(operations):
    up = nn.Linear(24, 24)
    model = Norm(lambda x, z, gain: gain * unit(up(x) * F.silu(z)))
    x = torch.randn(2, 5, 24)
    wanted = model(x)
    torch.testing.assert_close(stretto.patch(model)(x), wanted)
    assert "rms_norm" in operations and "gated_norm" not in operations
