"""Keys and values from a latent are written by their products, and nothing that only looks so is changed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from tests.support.own_models import assert_as_in_fp64, with_fp64_copy


def joined(heads, own, shared):
    return torch.cat((own, shared.expand(-1, 2, -1, -1)), dim=-1)


def copied(heads, own, shared, between=lambda keys, own: None):
    keys = heads.new_empty(*heads.shape[:-1], 24)
    keys[..., :16].copy_(own)
    between(keys, own)
    keys[..., 16:].copy_(shared.expand(-1, 2, -1, -1))
    return keys


def copied_without_gradients(heads, own, shared):
    keys = heads.new_empty(*heads.shape[:-1], 24)
    keys[..., :16].copy_(own)
    with torch.no_grad():
        keys[..., 16:].copy_(shared.expand(-1, 2, -1, -1))
    return keys + 0 * shared.sum()


SPELLINGS = {"cat": joined, "copies": copied}
OTHERS = {
    "shared first": lambda heads, own, shared: torch.cat((shared.expand(-1, 2, -1, -1), own), dim=-1),
    "shared by tokens": lambda heads, own, shared: torch.cat(
        (own, shared[:, :, :1].expand(*own.shape[:-1], -1)), -1
    ),
    "changed in between": lambda *parts: copied(*parts, between=lambda keys, own: keys[..., :16].mul_(2)),
    "changed afterwards": lambda *parts: joined(*parts).mul_(2),
    "copied without gradients": copied_without_gradients,
}


class Latent(nn.Module):
    def __init__(self, keys_of):
        super().__init__()
        self.keys_of, self.norm = keys_of, nn.RMSNorm(16)
        self.query, self.down, self.up = nn.Linear(16, 48), nn.Linear(16, 24), nn.Linear(16, 48, bias=False)

    def forward(self, x):
        latent, shared = self.down(x).split([16, 8], -1)
        query = self.query(x).unflatten(-1, (2, 24)).transpose(1, 2)
        heads = self.up(self.norm(latent)).unflatten(-1, (2, 24)).transpose(1, 2)
        own, values = heads.split([16, 8], dim=-1)
        keys = self.keys_of(heads, own, shared.unsqueeze(1))
        return (F.scaled_dot_product_attention(query, keys, values, is_causal=True),)


@pytest.mark.parametrize("spelling", [*SPELLINGS, *OTHERS])
def test_results_and_gradients(spelling):
    model, exact = with_fp64_copy(Latent((SPELLINGS | OTHERS)[spelling]))
    stretto.patch(model)
    for length in (5, 9) if spelling in SPELLINGS else (5,):
        assert_as_in_fp64(model, exact, model, [torch.randn(2, length, 16)])
        (part,) = stretto.explain(model).parts
        assert ("projections" in part.work) == (spelling in SPELLINGS)
