"""Loops in a model of the user's own, and PyTorch's encoder, which computes something else in a trace."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto

STATES = []


def scan(x, decay):
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(states[-1] * decay + x[:, step])
    return torch.stack(states, 1)


def scan_in_place(x, decay):
    for step in range(1, x.shape[1]):
        x[:, step] += x[:, step - 1].detach() / 2
    return x * decay


def scan_that_pads(x, decay):
    x = F.pad(x, (0, 0, 0, -x.shape[1] % 16))
    return torch.cat([x[:, start : start + 16].cumsum(1) * decay for start in range(0, x.shape[1], 16)], 1)


def scan_that_logs(x, decay):
    for _ in range(1):
        STATES.append(x.shape[1])
    return scan(x, decay)


class Recurrent(nn.Module):
    def __init__(self, recurrence):
        super().__init__()
        self.recurrence, self.decay = recurrence, nn.Parameter(torch.rand(16))
        self.inward = nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        gated = self.inward(x) * 2
        return self.mlp(self.recurrence(gated, self.decay)[:, : x.shape[1]] + gated)


class Stepping(Recurrent):
    """Its loop calls a module, and so cannot be taken out."""

    def forward(self, x):
        return self.mlp(torch.stack([self.inward(x[:, step]) * self.decay for step in range(x.shape[1])], 1))


def assert_same(pair, length):
    x = torch.randn(2, length, 16)
    found, wanted = (
        [y := model(x), *torch.autograd.grad(y.square().sum(), [*model.parameters()])] for model in pair
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-3)


def pair_of(unpatched):
    return stretto.patch(copy.deepcopy(unpatched)), unpatched


@pytest.mark.parametrize("recurrence", [scan, scan_in_place])
def test_a_function_that_loops_is_called_from_the_graph(recurrence):
    pair = pair_of(Recurrent(recurrence))
    for length in (40, 5, 7, 50):
        assert_same(pair, length)
        assert "MLP" in pair[0]._stretto.graph.summary.work
    assert sum(pair[0]._stretto.traces.values()) <= 2


@pytest.mark.parametrize("model", [lambda: Recurrent(scan_that_pads), lambda: Stepping(None)])
def test_any_other_loop_over_the_length_runs_as_written(model):
    pair = pair_of(model())
    for length in (3, 5, 40):
        assert_same(pair, length)
    report = str(stretto.explain(pair[0]))
    assert "it has a loop over its input" in report and "mlp (MLP): fused" in report


def test_a_loop_that_keeps_something_sees_only_real_calls():
    STATES.clear()
    pair = pair_of(Recurrent(scan_that_logs))
    for length in (4, 6):
        assert_same(pair, length)
    assert STATES == [4, 4, 6, 6]


def scan_that_fills(x, decay, states):
    for step in range(x.shape[1]):
        states.append(x[:, step] * decay)
    return x * 2


def test_a_loop_that_fills_a_list_of_its_caller():
    def last_state(x, decay):
        states = [x[:, 0]]
        return scan_that_fills(x, decay, states) + states[-1].unsqueeze(1)

    assert_same(pair_of(Recurrent(last_state)), 4)


def test_another_function_with_the_same_code_is_noticed():
    def scaled(factor):
        return lambda x, decay: sum(x * decay * factor for _ in range(2))

    pair = pair_of(Recurrent(None))
    for factor in (1.0, 3.0):
        pair[0].recurrence = pair[1].recurrence = scaled(factor)
        assert_same(pair, 4)


def test_a_result_whose_shape_depends_on_the_length_in_a_way_that_no_probe_showed_raises():
    def odd(x, decay):
        return sum(x[:, :1] if x.shape[1] == 9 else x for _ in range(2)) * decay

    model = stretto.patch(Recurrent(odd))
    for length in (4, 6):
        model(torch.randn(2, length, 16))
    with pytest.raises(RuntimeError, match="odd returned other shapes"):
        model(torch.randn(2, 9, 16))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("checks_mask", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_pytorchs_encoder_gives_the_stock_values_at_padded_positions(checks_mask):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    pair = pair_of(nn.TransformerEncoder(layer, 2, mask_check=checks_mask).eval())
    x, is_padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [3]])
    for has_gradients in (True, False):
        with torch.set_grad_enabled(has_gradients):
            found, wanted = (model(x, src_key_padding_mask=is_padding) for model in pair)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert not found[is_padding].any()
    pair[0].train()(x, src_key_padding_mask=is_padding)
    assert "MLP" in pair[0]._stretto.graph.summary.work
