"""The pass finds what a user's own code computes, however that is spelled, and changes no result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stretto
from stretto._graph import calls
from tests.support.own_models import (
    GATES,
    NORMS,
    OTHER_GATES,
    OTHER_NORMS,
    OTHER_ROPES,
    ROPES,
    Layer,
    Spelling,
    WithHead,
    assert_as_in_fp64,
    inputs_of,
    with_fp64_copy,
)


def work_of(spelling, device="cpu", lengths=(7,)):
    model, exact = with_fp64_copy(WithHead(spelling).to(device))
    stretto.patch(model)
    for length in lengths:
        assert_as_in_fp64(model, exact, model, inputs_of(length))
    (part,) = stretto.explain(model).parts
    return part.work.split(", ")


@pytest.mark.parametrize("norm", NORMS)
def test_every_rms_norm_joins_its_projections(operations, norm):
    work_of(Spelling(norm, has_head_norms=True))
    assert operations[:2] == ["before_attention", "after_attention"] and "rms_norm" not in operations


@pytest.mark.parametrize("norm", OTHER_NORMS)
def test_no_other_norm_is_taken_for_one(norm):
    assert "norms" not in work_of(Spelling(norm, has_head_norms=True))


@pytest.mark.parametrize("rope", [*ROPES, *OTHER_ROPES])
def test_rope_is_known_by_its_effect(device, rope):
    assert ("RoPE" in work_of(Spelling(rope=rope, swaps_first=len(rope) % 2), device)) == (rope in ROPES)


@pytest.mark.parametrize("gate", [*GATES, *OTHER_GATES])
def test_every_gate_of_a_merged_weight(device, gate):
    work = work_of(Spelling(gate=gate, is_merged=True, has_biases=True), device)
    assert ("residuals" in work) == (gate in GATES) and ("gated MLP" in work) == (gate != "unknown")


def test_new_lengths_stay_fused_and_soon_need_no_trace(operations):
    model, exact = with_fp64_copy(WithHead(Spelling(multiplier=0.5, has_biases=True)))
    stretto.patch(model)
    for length in (5, 6, 9, 33):
        assert_as_in_fp64(model, exact, model, inputs_of(length))
    assert operations.count("before_attention") == 4 and sum(model._stretto.traces.values()) <= 2


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(each, marks=pytest.mark.slow) for each in range(10, 200))]
)
def test_random_spellings(seed):
    work_of(Spelling.drawn(seed), lengths=(7, 4) if seed % 3 == 0 else (7,))


class Stacked(nn.Module):
    """It views one projection as [..., 3, heads, size], as ModernBERT does."""

    def __init__(self, axis):
        super().__init__()
        self.merged, self.axis = nn.Linear(16, 3 * 48), axis

    def forward(self, x):
        q, k, v = (
            each.transpose(1, 2) for each in self.merged(x).view(*x.shape[:2], 3, -1, 16).unbind(self.axis)
        )
        cos, sin = x[0].detach().cos(), x[0].detach().sin()
        q, k = (each * cos + torch.cat([-each[..., 8:], each[..., :8]], -1) * sin for each in (q, k))
        return [q @ k.mT @ v]


@pytest.mark.parametrize("axis", [-3, 2, -2])
def test_a_projection_that_is_unbound_into_heads(device, operations, axis):
    model, exact = with_fp64_copy(Stacked(axis).to(device))
    stretto.patch(model)
    for length in (5, 7):
        assert_as_in_fp64(model, exact, model, [torch.randn(2, length, 16)])
    assert operations.count("before_attention") == (0 if axis == -2 else 2)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first, self.second, self.head = nn.Linear(16, 24), nn.Linear(24, 16), nn.Linear(16, 40)

    def forward(self, x):
        return [self.function(self, x)]


def changes_its_input_between(self, x):
    x = x * 2
    product = self.first.weight.detach() @ self.second.weight.detach()
    hidden = F.linear(x, product[:16, :16].T @ self.second.weight[:, :16].detach())
    x.add_(1)
    return self.head(hidden.tanh() + x)


def changes_a_result_in_place(self, x):
    y = self.second(self.first(x).relu())
    y[:, 0] = 0
    return self.head(y)


def leaves_no_grad_between(self, x):
    with torch.no_grad():
        hidden = self.first(x)
    return self.head(self.second(hidden * self.first.bias))


def enters_no_grad_between(self, x):
    hidden = self.first(x)
    with torch.no_grad():
        gate = hidden.sigmoid()
    return self.head(self.second(hidden * gate))


def adds_a_later_value_of_its_own(self, x):
    hidden = self.first(x).tanh()
    return self.head(self.second(hidden + hidden.flip(-1)))


def multiplies_with_operators(self, x):
    return self.head(F.gelu(x @ self.first.weight.T) @ self.first.weight)


OFFSET = torch.linspace(0, 1, 16)


def reads_a_global_and_views_other_strides(self, x):
    swapped = (x - OFFSET).transpose(0, 1)
    return self.head((swapped + F.linear(swapped, self.first.weight[:16])).transpose(0, 1).view(-1, 16))


def broadcasts_one_column_onto_the_stream(self, x):
    stream = x + F.linear(x, self.head.weight[:16])
    gate, up = self.first(stream).chunk(2, -1)
    return self.head(stream + F.linear(F.silu(gate) * up, self.second.weight[:1, :12]))


HAZARDS = [
    reads_a_global_and_views_other_strides,
    broadcasts_one_column_onto_the_stream,
    changes_its_input_between,
    changes_a_result_in_place,
    leaves_no_grad_between,
    enters_no_grad_between,
    adds_a_later_value_of_its_own,
    multiplies_with_operators,
]


@pytest.mark.parametrize("function", HAZARDS)
def test_nothing_moves_across_a_change_of_a_tensor_or_a_mode(function):
    model, exact = with_fp64_copy(Calls(function))
    assert_as_in_fp64(model, exact, stretto.patch(model), [torch.randn(2, 5, 16)])


LABELS = torch.tensor([3, -100, 39, 0, 7, 7, 1, -100, 2, 5])
LOSSES = {
    "plain": ({}, True),
    "smoothed and summed": ({"label_smoothing": 0.1, "reduction": "sum"}, True),
    "for each token": ({"reduction": "none"}, True),
    "with weights": ({"weight": torch.rand(40)}, False),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_the_loss_of_a_head(operations, kind):
    options, is_fused = LOSSES[kind]

    def loss(self, x):
        own = {name: each.to(x) if torch.is_tensor(each) else each for name, each in options.items()}
        return F.cross_entropy(self.head(x).view(-1, 40), LABELS, **own)

    model, exact = with_fp64_copy(Calls(loss))
    assert_as_in_fp64(model, exact, stretto.patch(model), [torch.randn(2, 5, 16)])
    assert ("cross_entropy" in operations) == is_fused


def test_a_precision_spares_the_router_and_the_head(monkeypatch):
    def routed(self, x):
        scores = self.first(x).softmax(-1).topk(16)[0]
        return self.head(F.linear(x * scores, self.second.weight[:, :16]))

    widths, linear = [], calls.gemm.linear

    def noted(x, weights, *others, precision, **options):
        widths.append((len(weights[0]), precision))
        return linear(x, weights, *others, precision=precision, **options)

    monkeypatch.setattr(calls.gemm, "linear", noted)
    stretto.patch(Calls(routed), precision="fp8")(torch.randn(5, 16))
    assert widths == [(16, "fp8")]


def test_explain_before_the_first_call_and_after_unpatch():
    model = stretto.patch(Calls(multiplies_with_operators))
    assert "it has not been called yet" in str(stretto.explain(model))
    model(torch.randn(5, 16))
    assert "Calls (MLP): fused" in str(stretto.explain(model))
    assert "forward" not in vars(stretto.unpatch(model))


def test_an_error_leaves_no_mode_on():
    def fails(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            picked = self.head.weight[x[0].long()]
        return self.second(self.first(picked).relu())

    with pytest.raises(IndexError):
        stretto.patch(Calls(fails))(torch.full((2, 16), 99.0))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_under_autocast_a_head_that_is_seen_keeps_its_dtype():
    model, inputs = WithHead(Spelling(also_returns="k")), inputs_of(7)
    with torch.autocast("cpu"):
        wanted = [each.dtype for each in model(*inputs)]
        assert [each.dtype for each in stretto.patch(model)(*inputs)] == wanted


def test_a_block_without_a_head_is_all_in_the_precision(operations):
    stretto.patch(Layer(Spelling()), precision="fp8")(*inputs_of(7))
    assert operations == ["before_attention:fp8", "after_attention:fp8"]


def test_lazy_weights_are_fused_once_they_exist(operations):
    model = stretto.patch(nn.Sequential(nn.LazyLinear(16), nn.GELU(), nn.LazyLinear(8)))
    x = torch.randn(4, 8)
    torch.testing.assert_close(model(x), model(x))
    assert operations == ["linear"]


@pytest.mark.parametrize("activation", [nn.GELU, nn.Softplus, nn.SiLU])
def test_a_warm_call_does_not_trace_its_epilogue_again(monkeypatch, operations, activation):
    model, x = stretto.patch(nn.Sequential(nn.Linear(8, 16), activation())), torch.randn(3, 8)
    wanted = model(x)
    monkeypatch.setattr("stretto._ops.linear.linear.trace_epilogue", None)
    assert torch.equal(model(x), wanted) and operations == ["linear"] * 2
