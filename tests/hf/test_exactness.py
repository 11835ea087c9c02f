"""In an exact model, a token's log-probability depends only on the earlier tokens of its sequence."""

import functools

import torch
from torch import nn

import stretto
from stretto.hf._exactness import make_exact, why_not_exact
from tests.support import models
from tests.support.devices import cases
from tests.support.models import gemma2, gemma3, llama, mixtral, qwen3, qwen3_moe, small_model, with_lora

BF16 = torch.bfloat16
LENGTHS = [37, 70, 1, 12]


def gpt_oss(*place, **changes):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 72, "head_dim": 64}
    model = small_model("GptOss", *place, **{**sizes, "sliding_window": 24, **changes})
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(std=0.1)
    return model


def deepseek_v3(*place, **changes):
    """Its first layer is dense."""
    experts = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    heads = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64, "num_key_value_heads": 4}
    sizes = {"moe_intermediate_size": 72, "kv_lora_rank": 32, "q_lora_rank": 48, "first_k_dense_replace": 1}
    return small_model("DeepseekV3", *place, **{**experts, **heads, **sizes, **changes})


FAMILIES = [llama, qwen3, gemma2, gemma3, mixtral, qwen3_moe, gpt_oss, deepseek_v3]
ATTENTION = r".*self_attn\..*proj.*(?<!norm)"


def exact_model(model, **options):
    make_exact(stretto.patch(model, **options))
    return model


def with_adapters(model, **options):
    """On every linear layer but the head. The rank is no multiple of 8."""
    names = {name for name, each in model.named_modules() if type(each) is nn.Linear} - {"lm_head"}
    return with_lora(model, **{"r": 6, "target_modules": "|".join(names), **options})


def scores(model, ids, **inputs):
    """Each token's log-probability of a label that follows from the token alone."""
    hidden = model.get_decoder()(input_ids=ids, use_cache=False, **inputs).last_hidden_state
    return stretto.token_logprobs(hidden, model.get_output_embeddings().weight, ids * 7 % 1001).logprob


def padded(sequences, side):
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return pad(sequences), pad([torch.ones_like(each) for each in sequences])


def assert_exact(model):
    assert why_not_exact(model) == []
    sequences = [models.tokens(model.device, (length,)) for length in LENGTHS]
    positions = torch.cat([torch.arange(length) for length in LENGTHS]).to(model.device)

    def in_padded_batch(side):
        ids, mask = padded(sequences, side)
        return scores(model, ids, attention_mask=mask)[mask == 1]

    with torch.no_grad():
        model.eval()
        alone = torch.cat([scores(model, each[None])[0] for each in sequences])
        found = {
            "padded on the left": in_padded_batch("left"),
            "padded on the right": in_padded_batch("right"),
            "packed": scores(model, torch.cat(sequences)[None], position_ids=positions[None])[0],
            "a prefix": scores(model, sequences[0][None, :19])[0],
            "one token": scores(model, sequences[0][None, :1])[0],
        }
    found["in training"] = trained = (model.train(), in_padded_batch("left"))[1]
    assert trained.requires_grad and alone.isfinite().all()
    differing = {name: int((each != alone[: len(each)]).sum()) for name, each in found.items()}
    assert differing == dict.fromkeys(found, 0)


@cases("family", both=[deepseek_v3], slow_on_cpu=[each for each in FAMILIES if each is not deepseek_v3])
def test_a_sequence_keeps_its_bits_in_any_batch(device, family):
    assert_exact(exact_model(family(device, BF16)))


@cases("family", slow_on_cpu=FAMILIES)
def test_so_it_does_with_lora(device, family):
    assert_exact(exact_model(with_adapters(family(device, BF16))))
