"""A patched model of every family does all that an unpatched one does."""

import copy

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, Gemma3Config

import stretto
from tests.support.models import (
    FAMILIES,
    assert_same_training,
    gemma3,
    llama,
    loss_and_gradients,
    olmo2,
    qwen3,
    tokens,
)
from tests.support.slow import slow_but

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


# The layers of the other families are like those of one of these.
@pytest.fixture(params=slow_but([llama, qwen3, gemma3, olmo2], FAMILIES))
def family(request):
    return request.param


def assert_layers_were_fused(operations, calls=1):
    assert operations.count("before_attention") == operations.count("after_attention") == 2 * calls


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_masks_positions_and_ignored_labels(pair, operations):
    ids = tokens()
    mask = torch.arange(67) >= torch.tensor([[0], [5], [40]])
    positions = (mask.cumsum(1) - 1).clamp(min=0) + torch.tensor([[0], [8191], [40000]])
    labels = ids.masked_fill(~mask.roll(1, 1) | ~mask, -100)
    assert_same_training(*pair, ids, attention_mask=mask, position_ids=positions, labels=labels)
    assert_layers_were_fused(operations)


def test_packed_sequences_do_not_see_each_other(pair, operations):
    ids, lengths = tokens(shape=(1, 67)), [30, 1, 36]
    options = {"position_ids": torch.cat([torch.arange(each) for each in lengths])[None], "use_cache": False}
    assert_same_training(*pair, ids, **options)
    assert_layers_were_fused(operations)
    alone = torch.cat([pair[0](each).logits for each in ids.split(lengths, 1)], 1)
    torch.testing.assert_close(pair[0](ids, **options).logits, alone, **CLOSE)


def test_embeddings_in_and_hidden_states_out(pair, operations):
    ids, embeddings, results = tokens(), torch.randn(3, 67, 256, requires_grad=True), []
    for model in pair:
        output = model(inputs_embeds=embeddings, labels=ids, output_hidden_states=True)
        loss = output.loss + output.hidden_states[1].square().mean()
        results.append((output.hidden_states, torch.autograd.grad(loss, embeddings)))
    torch.testing.assert_close(*results, **CLOSE)
    assert_layers_were_fused(operations)


def test_attention_gets_the_same_arguments(family, monkeypatch):
    sdpa, calls = AttentionInterface._global_mapping["sdpa"], []

    def noted(module, q, k, v, mask, **options):
        calls.append(
            {name: each.tolist() if torch.is_tensor(each) else each for name, each in options.items()}
        )
        return sdpa(module, q, k, v, mask)

    monkeypatch.setitem(AttentionInterface._global_mapping, "noted", noted)
    unpatched = family(attn_implementation="noted", attention_dropout=0.25)
    for model in (stretto.patch(copy.deepcopy(unpatched)), unpatched):
        model(tokens(), use_cache=False, max_length_q=67)
    assert calls[:2] == calls[2:] and calls[0]["dropout"] == 0.25


def test_eager_attention(family):
    unpatched = family(attn_implementation="eager")
    assert_same_training(stretto.patch(copy.deepcopy(unpatched)), unpatched, tokens())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, operations, reentrant):
    pair[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(*pair, tokens(), use_cache=False)
    assert_layers_were_fused(operations, calls=2)


def test_generate_with_a_cache(device, family, operations):
    unpatched = family(device).eval()
    patched, prompt = stretto.patch(copy.deepcopy(unpatched)), tokens(device, (2, 21))
    options = {
        "max_new_tokens": 6,
        "min_new_tokens": 6,
        "do_sample": False,
        "attention_mask": (torch.arange(21) >= torch.tensor([[0], [4]])).to(device, torch.long),
        "pad_token_id": 0,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, wanted = (model.generate(prompt, **options) for model in (patched, unpatched))
    torch.testing.assert_close((found.sequences, found.logits), (wanted.sequences, wanted.logits), **CLOSE)
    assert_layers_were_fused(operations, calls=6)


def test_a_saved_model_is_unpatched(pair, tmp_path):
    ids = tokens()
    for model in pair:
        loss_and_gradients(model, ids)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    pair[0].save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "stretto" not in (tmp_path / "config.json").read_text()
    torch.testing.assert_close(loaded.state_dict(), pair[1].state_dict(), **CLOSE)


def test_recomputing_the_mlp_keeps_no_gate_and_up(pair):
    def widest_kept(model):
        widths = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: (widths.append(each.shape[-1] * (len(each) == 3 * 67) if each.dim() else 0), each)[
                1
            ],
            lambda each: each,
        ):
            model.model(tokens())
        return max(widths)

    assert widest_kept(pair[0]) == 2 * 520
    patched = copy.deepcopy(stretto.patch(pair[0], recompute="mlp"))
    assert widest_kept(patched) < 520
    assert_same_training(patched, pair[1], tokens())
    assert "gate and up are recomputed" in str(stretto.explain(patched))
    assert widest_kept(stretto.patch(patched)) == 2 * 520


_ORIGINAL = {"original_max_position_embeddings": 8192}
ROPE_SCALINGS = {
    "linear": {"factor": 8.0},
    "dynamic": {"factor": 8.0},
    "yarn": {"factor": 4.0, **_ORIGINAL},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ORIGINAL},
    "longrope": {"factor": 4.0, "short_factor": [1.0] * 32, "long_factor": [3.0] * 32, **_ORIGINAL},
}


@pytest.mark.parametrize("scaling", ROPE_SCALINGS)
def test_every_rope_scaling(operations, scaling):
    parameters = {"rope_type": scaling, "rope_theta": 5e5, **ROPE_SCALINGS[scaling]}
    unpatched = llama(rope_parameters=parameters, max_position_embeddings=32768)
    positions = torch.arange(67) + torch.tensor([[0], [8191], [40000]])
    assert_same_training(stretto.patch(copy.deepcopy(unpatched)), unpatched, tokens(), position_ids=positions)
    assert_layers_were_fused(operations)


def test_a_final_norm_gives_the_unpatched_dtype(pair):
    x = torch.randn(2, 256).bfloat16()
    assert pair[0].model.norm(x).dtype == pair[1].model.norm(x).dtype


def test_gemma3_with_bidirectional_attention():
    unpatched = gemma3(use_bidirectional_attention=True)
    assert_same_training(stretto.patch(copy.deepcopy(unpatched)), unpatched, tokens())


@pytest.mark.parametrize("trained", ["", "up_proj", "k_proj o_proj", "norm"])
def test_a_frozen_weight_costs_no_gemm(trained):
    layer = stretto.patch(llama("meta", torch.bfloat16)).model.layers[0]
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(any(part in name for part in trained.split()))
    x = torch.empty(1, 77, 256, dtype=torch.bfloat16, device="meta", requires_grad=True)
    table = x.new_empty(1, 77, 64)
    found = stretto.kernels(layer, x, position_embeddings=(table, table))
    over_tokens = [
        kernel.configuration for kernel in found.backward if kernel.configuration.endswith(" x 77")
    ]
    weights = [each for each in layer.parameters() if each.requires_grad and each.dim() == 2]
    assert sorted(over_tokens) == sorted(f"{len(each)} x {each.shape[1]} x 77" for each in weights)


def test_multimodal_gemma3_has_fused_layers_and_a_fused_loss(operations):
    vision = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = Gemma3Config(text_config=gemma3().config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    unpatched, ids = AutoModelForCausalLM.from_config(config), tokens()
    patched = stretto.patch(copy.deepcopy(unpatched))
    assert_same_training(patched, unpatched, ids, token_type_ids=torch.zeros_like(ids))
    assert_layers_were_fused(operations)
    assert "cross_entropy_backward" in operations and "4 of 5 parts" in str(stretto.explain(patched))
