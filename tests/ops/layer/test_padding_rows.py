"""`unpad` and `repad` move rows exactly, in both directions."""

import pytest
import torch

import stretto
from stretto._ops.layer.padding import repad, rows_from, unpad


@pytest.mark.parametrize(("width", "dtype"), [(256, torch.bfloat16), (13, torch.float32)])
@pytest.mark.parametrize(("count", "share"), [(1, 1), (5, 0), (333, 0.5)])
def test_against_indexing(device, width, dtype, count, share):
    is_token = torch.rand(count) < share
    rows, mask = rows_from(is_token, torch.device(device)), is_token.to(device)
    x, fill, upstream = torch.randn(3, count, width, dtype=dtype, device=device)
    x[~mask] = fill[mask] = torch.nan
    tokens = unpad(x.requires_grad_(), rows)
    assert torch.equal(tokens, x[mask])
    assert torch.equal(repad(tokens, rows), x.where(mask[:, None], 0))
    assert torch.equal(y := repad(tokens, rows, fill), x.where(mask[:, None], fill))
    at_tokens = upstream.where(mask[:, None], 0)
    assert torch.equal(torch.autograd.grad(y, x, upstream, retain_graph=True)[0], at_tokens)
    checked = repad(tokens, rows, fill, forbids_gradient=True)
    assert torch.equal(torch.autograd.grad(checked, x, at_tokens)[0], at_tokens)
    stretto.check()


def test_one_element_of_gradient_at_the_padding_is_a_fault(device):
    rows = rows_from(torch.arange(300) % 3 > 0, torch.device(device))
    x, upstream = (
        torch.randn(200, 256, device=device, requires_grad=True),
        torch.zeros(300, 256, device=device),
    )
    upstream[297, 255] = 1e-30
    with pytest.raises(ValueError, match="gradient at padding"):
        repad(x, rows, forbids_gradient=True).backward(upstream)
        assert x.grad.isnan().all()
        stretto.check()


def test_rows_that_do_not_add_up_are_refused():
    rows = rows_from(torch.arange(6) < 4, torch.device("cpu"))
    with pytest.raises(ValueError, match="list 4 and 1 rows, but must list all 6"):
        unpad(torch.ones(6, 8), rows._replace(skipped=rows.skipped[:1]))
    with pytest.raises(ValueError, match="a row for each of `tokens`"):
        repad(torch.ones(6, 8), rows)
