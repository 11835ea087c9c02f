"""Llama4's experts, which all multiply every token, run only on the tokens that chose them."""

import copy

import pytest
import torch
from torch import nn
from transformers import Llama4TextConfig
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

import stretto
from tests.support.models import assert_same_training, small_model, tokens

SIZES = {"hidden_size": 32, "intermediate_size": 24, "num_local_experts": 4}


def llama4(**changes):
    model = small_model("Llama4", **SIZES, intermediate_size_mlp=48, head_dim=64, **changes)
    for layer in model.model.layers:
        nn.init.normal_(layer.feed_forward.router.weight)
    return model


def block(**changes):
    model = Llama4TextMoe(Llama4TextConfig(**{**SIZES, "num_experts_per_tok": 2, **changes}))
    for each in model.parameters():
        nn.init.normal_(each, std=0.2)
    return model


def test_llama4_has_fused_experts_and_rope(operations):
    unpatched = llama4()
    patched = stretto.patch(copy.deepcopy(unpatched))
    for length in (9, 14):
        assert_same_training(patched, unpatched, tokens(shape=(2, length)), use_cache=False)
    assert operations.count("moe_backward") == 4
    assert all({"RoPE", "experts"} <= {*each._stretto.graph.summary.work} for each in patched.model.layers)


def test_llama4_takes_the_tuned_path_in_bf16():
    report = str(stretto.explain(stretto.patch(llama4().to("meta", torch.bfloat16))))
    assert "experts" in report and "general path" not in report


def patch_as_a_layer(model, **options):
    stretto.patch(nn.ModuleDict({"layers": nn.ModuleList([model])}), **options)
    return model


def assert_same_block(unpatched, prepare):
    model, x = prepare(copy.deepcopy(unpatched)), torch.randn(2, 7, 32, requires_grad=True)
    found, wanted = (
        [*(out := each(x)), *torch.autograd.grad(out[0].square().sum(), [x, *each.parameters()])]
        for each in (model, unpatched)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("activation", "recompute"), [("silu", "mlp"), ("gelu_pytorch_tanh", None)])
def test_several_experts_for_each_token(operations, activation, recompute):
    assert_same_block(
        block(hidden_act=activation), lambda model: patch_as_a_layer(model, recompute=recompute)
    )
    assert operations.count("moe_backward") == 1 and operations.count("moe") == (2 if recompute else 1)


@pytest.mark.slow
def test_the_back_end(operations):
    assert_same_block(block(), lambda model: torch.compile(model, backend="stretto", fullgraph=True))
    assert "moe_backward" in operations


CHANGES = {
    "scores that are not zero": ("router", lambda out: (out[0] + 0.1, out[1])),
    "scores that are changed in place": ("router", lambda out: (out[0].clone().clamp_(min=0.1), out[1])),
    "another fill": (
        "router",
        lambda out: (torch.zeros_like(out[1]).scatter(1, *out[1].topk(2)[::-1]).sigmoid(), out[1]),
    ),
    "a bias": ("experts", lambda out: out + 1),
    "a gate that is shifted": ("experts.act_fn", lambda out: out + 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_may_need_all_experts_is_honoured(operations, change):
    unpatched, (path, function) = block(), CHANGES[change]
    unpatched.get_submodule(path).register_forward_hook(lambda _, args, out: function(out))
    assert_same_block(unpatched, patch_as_a_layer)
    assert operations and "moe" not in operations
