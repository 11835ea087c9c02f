"""A layer with a recurrence or a convolution is one graph for all lengths, and calls that from outside."""

import copy
import functools
import sys
import types
import warnings

import pytest
import torch
import transformers
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

import stretto
from tests.support.models import assert_same_training, small_model, tokens

pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "num_hidden_layers": 4}
DELTA = {
    **SIZES,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    **{f"linear_{name}_head_dim": 8 for name in ("key", "value")},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}


def qwen3_5():
    return small_model("Qwen3_5", **DELTA)


def falcon_h1():
    """Each layer has both a recurrence and attention, which share one part of the cache."""
    return small_model("FalconH1", **SIZES, **MAMBA, mamba_d_ssm=64, time_step_limit=[0.0, 9.0])


def bamba():
    return small_model("Bamba", **SIZES, **MAMBA, attn_layer_indices=[2])


def lfm2():
    return small_model("Lfm2", **SIZES, layer_types=["conv", "conv", "full_attention", "conv"])


@pytest.fixture(
    params=[qwen3_5, *(pytest.param(each, marks=pytest.mark.slow) for each in (falcon_h1, bamba, lfm2))]
)
def family(request):
    return request.param


def patches_of(model):
    return [layer._stretto for layer in model.model.layers]


def assert_whole(model):
    assert [(each.last_fallback, each.graph is None) for each in patches_of(model)] == [(None, False)] * 4


def left_padding(length):
    return (torch.arange(length) >= torch.tensor([[0], [4]])).long()


def test_one_graph_serves_all_lengths_and_layers(pair, operations):
    for length in (9, 70, 11, 64, 131):
        assert_same_training(*pair, tokens(shape=(2, length)), use_cache=False)
        assert_whole(pair[0])
    assert sum(sum(each.traces.values()) for each in patches_of(pair[0])) <= 4
    assert "rms_norm_backward" in operations and "stock" not in str(stretto.explain(pair[0]))


def test_generate_with_a_cache_and_left_padding(pair):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": left_padding(9), "output_logits": True, "return_dict_in_generate": True}
    prompt = tokens(shape=(2, 9))
    found, wanted = (model.eval().generate(prompt, **options).logits for model in pair)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert_whole(pair[0])


def test_training_with_left_padding_and_the_default_cache(pair):
    ids, mask = tokens(shape=(2, 13)), left_padding(13)
    assert_same_training(
        *pair, ids, attention_mask=mask, labels=ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    )
    assert_whole(pair[0])


@pytest.mark.slow
def test_a_prompt_in_pieces_with_checkpoints_and_autocast(pair):
    ids, results = tokens(shape=(2, 20)), []
    for model in pair:
        cache = transformers.DynamicCache(config=model.config)
        with torch.inference_mode():
            results.append(
                [model(each, past_key_values=cache).logits + 0 for each in ids.split([7, 1, 9, 3], 1)]
            )
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    pair[0].gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_training(*pair, ids, use_cache=False)
    with torch.autocast("cpu"):
        found, wanted = (model(ids, labels=ids, use_cache=False).loss for model in pair)
    torch.testing.assert_close(found, wanted, rtol=0.01, atol=0)
    assert_whole(pair[0])


class Scan(torch.autograd.Function):
    """A running sum within each sequence. As a kernel does, it needs real memory."""

    @staticmethod
    def forward(ctx, x, boundaries):
        ctx.cuts = [] if boundaries is None else boundaries.tolist()[1:-1]
        return torch.cat(
            [torch.from_numpy(each.numpy().cumsum(1)) for each in x.detach().tensor_split(ctx.cuts, 1)], 1
        )

    @staticmethod
    def backward(ctx, dy):
        return torch.cat([each.flip(1).cumsum(1).flip(1) for each in dy.tensor_split(ctx.cuts, 1)], 1), None


@torch.compiler.disable
def kernel(q, k, v, g, beta, output_final_state=False, cu_seqlens=None):
    y = Scan.apply(v * (g.exp() * beta + (q * k).mean((2, 3))[..., None])[..., None], cu_seqlens)
    ends = [y[:, -1]] if cu_seqlens is None else [y[:, each - 1] for each in cu_seqlens.tolist()[1:]]
    return y, torch.cat(ends)[..., None].repeat(1, 1, 1, 8) if output_final_state else None


@pytest.fixture
def with_a_kernel(monkeypatch):
    """As if a package with a kernel for the recurrence had been installed."""
    # Stretto then knows no recurrence in the model, whose convolution is not told of packed sequences.
    warnings.filterwarnings("ignore", "Stretto does not keep packed sequences apart")
    monkeypatch.setitem(sys.modules, "fast_scans", types.SimpleNamespace(scan=kernel))
    choose = hub_kernels.use_kernel_func_from_hub_with_fallback("scan", "fast_scans")
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", choose(reference))
    unpatched = qwen3_5()
    return stretto.patch(copy.deepcopy(unpatched)), unpatched


def reference(q, k, v, g, beta, **options):
    return v * 2, None


def test_the_kernel_of_another_package_gets_the_boundaries_of_packed_sequences(with_a_kernel, operations):
    for lengths in ([5, 1, 6], [9, 4, 3, 8]):
        boundaries = torch.tensor([0, *lengths]).cumsum(0).int()
        packed = {"position_ids": torch.cat([torch.arange(each) for each in lengths])[None]}
        packed |= {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries}
        ids = tokens(shape=(1, sum(lengths)))
        assert_same_training(*with_a_kernel, ids, **packed, use_cache=False)
        assert_whole(with_a_kernel[0])
    assert operations.count("after_attention") == 8 and "stock" not in str(stretto.explain(with_a_kernel[0]))


@pytest.mark.slow
def test_a_kernel_with_a_final_state_for_each_packed_sequence(with_a_kernel):
    boundaries = torch.tensor([0, 5, 12]).int()
    assert_same_training(
        *with_a_kernel,
        tokens(shape=(1, 12)),
        cu_seq_lens_q=boundaries,
        attention_mask=torch.ones(1, 1, 12, 12).tril().bool(),
    )


@pytest.mark.parametrize("family", [qwen3_5])
def test_a_recurrence_that_is_wrapped_later(pair, monkeypatch):
    ids, stock = tokens(shape=(2, 9)), modeling_qwen3_5.torch_chunk_gated_delta_rule
    assert_same_training(*pair, ids, use_cache=False)
    halved = functools.partial(lambda *args, **kwargs: (stock(*args, **kwargs)[0].tanh(), None))
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", halved)
    assert_same_training(*pair, ids, use_cache=False)
    assert_whole(pair[0])
