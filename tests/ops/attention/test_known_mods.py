"""A mod is traced again exactly when something that it reads may have changed."""

import gc
import weakref

import pytest
import torch

import stretto
from examples.attention_variants import VARIANTS, Variant, causal, in_plain_pytorch
from stretto._tracing import known_mods

INPUTS = torch.randn(3, 1, 2, 16, 8, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.fixture
def traces(monkeypatch):
    names, trace_mod = [], known_mods.trace_mod
    monkeypatch.setattr(known_mods, "_known", {})
    monkeypatch.setattr(
        known_mods, "trace_mod", lambda name, *others: names.append(name) or trace_mod(name, *others)
    )
    return names


def assert_right(variant):
    found = stretto.attention(*INPUTS, score_mod=variant.score_mod, mask_mod=variant.mask_mod)
    exact = in_plain_pytorch(*INPUTS, variant)
    torch.testing.assert_close(found, exact.float())
    if variant.parameters:
        torch.testing.assert_close(
            *[torch.autograd.grad(each.square().sum(), variant.parameters) for each in (found, exact)]
        )


@pytest.mark.parametrize("make", VARIANTS)
def test_new_closures_over_new_tensors_are_traced_once(traces, make):
    for _ in range(3):
        assert_right(make(2, 16, "cpu"))
    assert sorted(traces) == sorted(set(traces))


def test_changed_numbers_and_tensors_take_effect(traces):
    def score_mod(score, b, h, i, j):
        return score * factor + first[i] * second[j]

    tensors = torch.randn(3, 16).unbind()
    for factor, first, second in [  # noqa: B007
        (1.0, tensors[0], tensors[0]),
        (1.0, tensors[1], tensors[2]),
        (1.0, tensors[2], tensors[1]),
        (2.0, tensors[2], tensors[1]),
        (2.0, tensors[2], tensors[1].bfloat16()),
    ]:
        assert_right(Variant(causal, score_mod))
    assert traces.count("score_mod") == 4


@pytest.mark.parametrize("kind", ["arithmetic", "number", "fixed index", "narrow integers", "list"])
def test_what_is_computed_outside_the_kernel_is_computed_again(traces, kind):
    table, narrow, listed = torch.randn(16), torch.arange(16, dtype=torch.int8), [1.0]
    score_mod = {
        "arithmetic": lambda s, b, h, i, j: s + table.exp()[j],
        "number": lambda s, b, h, i, j: s * float(table.sum()),
        "fixed index": lambda s, b, h, i, j: s * table[3],
        "narrow integers": lambda s, b, h, i, j: s + narrow[j],
        "list": lambda s, b, h, i, j: s * listed[0],
    }[kind]
    for _ in range(3):
        assert_right(Variant(causal, score_mod))
        table.data.mul_(0.5)
        narrow.copy_(narrow.roll(1))
        listed[0] += 1


def test_a_trace_without_gradients_does_not_serve_training(traces):
    bias = torch.randn(16, requires_grad=True)
    variant = Variant(causal, lambda s, b, h, i, j: s + bias[j], (bias,))
    with torch.no_grad():
        stretto.attention(*INPUTS, score_mod=variant.score_mod)
    assert_right(variant)


def test_a_known_mod_keeps_no_tensor_alive(traces):
    def attend(table):
        stretto.attention(*INPUTS, score_mod=lambda s, b, h, i, j: s + table[j])
        return weakref.ref(table)

    reference = attend(torch.randn(16))
    gc.collect()
    assert reference() is None
    assert any(known_mods._known.values())
