"""RoPE on the last columns of each head joins its projection, and nothing else is taken for it."""

import copy

import pytest
import torch
from torch import nn

import stretto
from tests.support.models import assert_same_training, loss_and_gradients, small_model, tokens
from tests.support.own_models import assert_as_in_fp64, with_fp64_copy
from tests.support.planned_kernels import assert_clean_mainloops, compiled, gemm_names, meta
from tests.support.slow import slow

WIDTH, HEADS, REST, TAIL = 24, 3, 64, 32


def halves(z, cos, sin):
    a, b = z.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def pairs(z, cos, sin):
    a, b = z[..., ::2], z[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def separated_pairs(z, cos, sin):
    a, b = z[..., ::2], z[..., 1::2]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def after_the_rest(rope):
    return lambda rest, tail, cos, sin: [rest, rope(tail, cos, sin)]


FUSED = {rope.__name__: after_the_rest(rope) for rope in (halves, pairs, separated_pairs)}
OTHERS = {
    "backwards": lambda rest, tail, cos, sin: [rest, halves(tail.flip(-1), cos, sin)],
    "odd columns first": lambda rest, tail, cos, sin: [
        rest,
        halves(torch.cat([tail[..., 1::2], tail[..., ::2]], -1), cos, sin),
    ],
    "the rest is negated": lambda rest, tail, cos, sin: [-rest, halves(tail, cos, sin)],
    "the rest is reordered": lambda rest, tail, cos, sin: [*rest.chunk(2, -1)[::-1], halves(tail, cos, sin)],
    "a part of the rest": lambda rest, _, cos, sin: [rest, halves(rest[..., -TAIL:], cos, sin)],
    "moved to the front": lambda rest, tail, cos, sin: [halves(tail, cos, sin), rest],
}


class Queries(nn.Module):
    def __init__(self, name, bias=False, swaps=True):
        super().__init__()
        self.project = nn.Linear(WIDTH, HEADS * (REST + TAIL), bias)
        self.join, self.swaps = (FUSED | OTHERS)[name], swaps

    def forward(self, x, cos, sin):
        heads = self.project(x).view(*x.shape[:2], HEADS, -1)
        if self.swaps:
            heads = heads.transpose(1, 2)
        else:
            cos, sin = cos[:, None], sin[:, None]
        return [torch.cat(self.join(*heads.split([REST, TAIL], -1), cos, sin), -1)]


def inputs_of(length):
    angles = torch.randn(length, TAIL // 2)
    return torch.randn(2, length, WIDTH), angles.cos(), angles.sin()


def is_fused(model, device="cpu", lengths=(7,)):
    model, exact = with_fp64_copy(model.to(device))
    stretto.patch(model)
    for length in lengths:
        assert_as_in_fp64(model, exact, model, inputs_of(length))
    return "RoPE" in stretto.explain(model).parts[0].work


@pytest.mark.filterwarnings("ignore::stretto.FusionWarning")
@pytest.mark.parametrize("name", [*FUSED, *OTHERS])
def test_it_is_known_by_its_effect(device, name):
    assert is_fused(Queries(name), device) == (name in FUSED)


def test_heads_after_the_tokens_and_changing_lengths():
    assert is_fused(Queries("separated_pairs", swaps=False), lengths=(7, 9, 1, 64))


def test_a_bias_is_not_dropped():
    assert not is_fused(Queries("separated_pairs", bias=True))


@pytest.mark.slow
def test_under_the_back_end_of_torch_compile(operations):
    model, exact = with_fp64_copy(Queries("separated_pairs"))
    assert_as_in_fp64(model, exact, torch.compile(model, backend="stretto"), inputs_of(7))
    assert "linear" in operations


def deepseek(name, *place, **changes):
    sizes = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
    ranks = {"q_lora_rank": 48, "kv_lora_rank": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    return small_model(name, *place, **{**sizes, **ranks, "first_k_dense_replace": 2, **changes})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("DeepseekV3", {}),
        slow("DeepseekV3", {"rope_interleave": False, "q_lora_rank": None}),
        slow("DeepseekV2", {}),
    ],
)
def test_deepseek_trains_and_generates_as_unpatched(name, changes):
    unpatched, ids = deepseek(name, **changes), tokens(shape=(2, 11))
    patched = stretto.patch(copy.deepcopy(unpatched))
    assert_same_training(patched, unpatched, ids)
    assert "RoPE" in stretto.explain(patched).parts[0].work
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "pad_token_id": 0}
    found, wanted = (
        each.eval().generate(ids, **options, return_dict_in_generate=True).logits
        for each in (patched, unpatched)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float32)], ids=["bf16", "autocast"])
def test_deepseek_in_16_bits(device, dtype):
    unpatched, ids = deepseek("DeepseekV3", device, dtype), tokens(device)

    def around():
        return torch.autocast(device, torch.bfloat16, enabled=dtype == torch.float32)

    exact = loss_and_gradients(copy.deepcopy(unpatched).double(), ids)
    found = loss_and_gradients(stretto.patch(copy.deepcopy(unpatched), strict=True), ids, around)
    for name, eager in loss_and_gradients(unpatched, ids, around).items():
        if name != "loss":
            assert (found[name] - exact[name]).norm() <= 1.25 * (eager - exact[name]).norm(), name


@pytest.mark.parametrize("name", ["separated_pairs", slow("pairs")])
def test_it_is_one_tuned_gemm(name):
    model, table = stretto.patch(Queries(name).to("meta", torch.bfloat16)), meta(128, TAIL // 2, grad=False)
    kernels = compiled(stretto.kernels(model, meta(2, 128, WIDTH), table, table))
    assert len(gemm_names(kernels)) == 1 and kernels[0].kind == "gemm"
    assert_clean_mainloops(kernels)
