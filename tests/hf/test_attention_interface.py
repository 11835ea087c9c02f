"""`attn_implementation="stretto"` against transformers' eager attention."""

import copy

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

import stretto
from stretto.hf import _attention
from tests.support.models import gemma2, llama, mistral, small_model, tokens

LENGTHS = [30, 1, 36]


def gpt_oss(*place):
    """It has sinks, and a window in every other layer."""
    sizes = {"head_dim": 64, "intermediate_size": 64, "num_local_experts": 2, "num_experts_per_tok": 2}
    return small_model("GptOss", *place, sliding_window=24, experts_implementation="eager", **sizes)


def both(model):
    stretto.register_attention()
    ours = copy.deepcopy(model)
    ours.set_attn_implementation("stretto")
    model.set_attn_implementation("eager")
    assert ours.config._attn_implementation == "stretto"
    return ours, model


@pytest.fixture
def masks(monkeypatch):
    """The dense mask, or None, of each call that reached `stretto.attention`."""
    found = []

    def noted(query, key, value, mask, *arguments, **options):
        found.append(mask)
        return stretto.attention(query, key, value, mask, *arguments, **options)

    monkeypatch.setattr(_attention, "attention", noted)
    return found


def batch_of(kind, device):
    """The arguments of a model, and the positions whose logits mean something."""
    ids = tokens(device)
    columns = torch.arange(67, device=device).expand(3, -1)
    limits = torch.tensor([[67], [20], [1]], device=device)
    if kind == "packed":
        rows = [
            torch.cat([torch.arange(each) for each in lengths]) for lengths in (LENGTHS, [67], LENGTHS[::-1])
        ]
        return {"input_ids": ids, "position_ids": torch.stack(rows).to(device)}, columns >= 0
    is_token = {
        "full": columns >= 0,
        "right": columns < limits,
        "left": columns >= 67 - limits,
        "holes": columns % 9 != 4,
    }
    return {"input_ids": ids, "attention_mask": is_token[kind].long()}, is_token[kind]


def logits_and_gradients(model, arguments, is_token):
    logits = model(**arguments, use_cache=False).logits[is_token].float()
    return [logits, *torch.autograd.grad(logits.square().mean(), list(model.parameters()))]


def assert_near(found, expected, tolerance=1e-4):
    for ours, exact in zip(found, expected, strict=True):
        assert (ours - exact).norm() <= tolerance * exact.norm()


@pytest.mark.parametrize("kind", ["full", "right", "left", "packed", "holes"])
@pytest.mark.parametrize("family", [llama, mistral, gemma2, gpt_oss])
def test_it_equals_eager_attention(device, family, kind, masks):
    ours, eager = both(family(device))
    if (family, kind) == (gpt_oss, "packed"):
        # This family builds its masks without the positions, so both treat a row as one sequence.
        kind = "full"
    batch = batch_of(kind, device)
    assert_near(logits_and_gradients(ours, *batch), logits_and_gradients(eager, *batch))
    if family in (llama, mistral) and (kind == "holes" or device == "cuda"):
        assert not masks  # A dense mask goes to PyTorch, and on a GPU so does fp32.
    else:
        assert [each is not None for each in masks] == [kind == "holes"] * 2


@pytest.mark.parametrize("kind", ["left", "packed"])
def test_a_patched_model_in_bfloat16(device, kind, masks):
    ours, eager = both(mistral(device, torch.bfloat16))
    stretto.patch(ours, logits="eager", strict=True).gradient_checkpointing_enable()
    batch = batch_of(kind, device)
    assert_near(logits_and_gradients(ours, *batch), logits_and_gradients(eager.float(), *batch), 0.05)
    assert masks == [None] * 4


def test_boundaries_from_a_collator(device):
    ours, eager = both(llama(device))
    ids, starts = tokens(device)[:1], torch.tensor([0, 30, 31, 67], dtype=torch.int32, device=device)
    found = ours(ids, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits
    assert_near([found], [torch.cat([eager(each).logits for each in ids.split(LENGTHS, 1)], 1)])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["full", "left"])
@pytest.mark.parametrize("family", [llama, mistral, gemma2])
def test_generation(family, kind, cache):
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "do_sample": False,
    }
    arguments, _ = batch_of(kind, "cpu")
    found, expected = (
        model.generate(**arguments, **options, cache_implementation=cache, pad_token_id=0).logits
        for model in both(family().eval())
    )
    assert_near(found, expected)


def test_an_encoder_and_a_decoder_with_a_position_bias():
    sizes = {
        "vocab_size": 1001,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 32,
        "num_layers": 1,
        "num_heads": 2,
        "dropout_rate": 0.0,
    }
    stretto.register_attention()
    ours, eager = (
        transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, attn_implementation=each))
        for each in ("stretto", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    arguments, is_token = batch_of("right", "cpu")
    is_target = is_token.flip(0)
    arguments |= {"decoder_input_ids": tokens(), "decoder_attention_mask": is_target.long()}
    assert_near(*[logits_and_gradients(each, arguments, is_target) for each in (ours, eager)])


@pytest.mark.parametrize("kind", ["right", "left"])
@pytest.mark.parametrize("family", [llama, mistral])
def test_patch_chooses_it_and_labels_on_padding_keep_their_loss(device, family, kind, masks):
    stock = family(device)
    ours, arguments = stretto.patch(copy.deepcopy(stock)), batch_of(kind, device)[0]
    found, expected = (
        torch.autograd.grad(each(**arguments, labels=arguments["input_ids"]).loss, list(each.parameters()))
        for each in (ours, stock)
    )
    assert_near(found, expected)
    # On a GPU, fp32 is left to PyTorch, whose kernels are faster than the general path.
    assert masks == ([None, None] if device == "cpu" else [])


def chosen(model):
    return model.config._attn_implementation


def test_patch_replaces_only_sdpa_and_unpatch_restores_it():
    model = stretto.patch(llama())
    assert chosen(model) == "stretto" and "Attention is Stretto's, on the CPU" in str(stretto.explain(model))
    assert chosen(stretto.unpatch(copy.deepcopy(model))) == "sdpa" and chosen(model) == "stretto"
    assert chosen(stretto.patch(model, attention="stock")) == "sdpa"
    for other in ("eager", "stretto"):
        model.set_attn_implementation(other)
        assert chosen(stretto.patch(model)) == chosen(stretto.unpatch(model)) == other
    with pytest.raises(ValueError, match="`attention` is 'flash'"):
        stretto.patch(model, attention="flash")


def test_a_replaced_sdpa_is_still_called_with_its_mask(monkeypatch, masks):
    """Context parallelism works in this way."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **options: 2 * sdpa(*args, **options),
    )
    stock, batch = llama(), batch_of("packed", "cpu")
    ours = stretto.patch(copy.deepcopy(stock), logits="eager")
    assert_near(logits_and_gradients(ours, *batch), logits_and_gradients(stock, *batch))
    assert not masks and "Attention is PyTorch's, because `sdpa` has been replaced" in str(
        stretto.explain(ours)
    )


def test_attention_code_of_the_users_own_keeps_its_dense_masks():
    class Own(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *args, attention_mask, **options):
            return super().forward(*args, attention_mask=attention_mask.clone(), **options)

    model = llama()
    model.model.layers[0].self_attn.__class__ = Own
    assert stretto.patch(model).config._attn_implementation == "sdpa"


def test_a_patched_model_runs_on_fake_tensors():
    config = llama().config
    with FakeTensorMode():
        ids, model = tokens(), stretto.patch(transformers.LlamaForCausalLM(config))
        logits = model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    assert logits.shape == (*ids.shape, 1001)


def test_code_that_computes_with_the_mask_gets_the_dense_one():
    seen = []

    def look(layer, args, kwargs):
        mask = kwargs["attention_mask"]
        seen.append([mask.sum(-1), mask[:, :, -1], ~mask, torch.where(mask, 1, 2), mask.to(torch.int8)])

    ids = tokens(shape=(2, 12))
    for model in (stretto.patch(llama()), llama()):
        model.model.layers[0].register_forward_pre_hook(look, with_kwargs=True)
        model(ids, attention_mask=(torch.arange(12) >= torch.tensor([[0], [4]])).long())
    assert all(map(torch.equal, *seen))
