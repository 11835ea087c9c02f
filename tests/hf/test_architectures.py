"""Every language model of the installed transformers gives the same loss and gradients once it is patched."""

import json

import huggingface_hub
import pytest
import torch

import stretto
from stretto._patching import rehearsal
from stretto._patching.recurrences import has_loop
from tests.support.architectures import CLASSES, VOCABULARY, loss_and_gradients, tiny_model
from tests.support.model_table import fused_in
from tests.support.training import watching_logits

# These have a logit scale, a soft cap, a multimodal or nested head, a recurrence, or an encoder.
QUICK = [
    "cohere",
    "granite",
    "gemma4",
    "falcon_h1",
    "gpt2",
    "gpt_oss",
    "llava",
    "qwen3_5",
    "bert",
    "t5gemma2",
]
# Their heads are no plain nn.Linear, or their loss copies the logits.
KEEP_THEIR_LOSS = ["dory", "ergo", "prophetnet"]
_COMMON = """deepseek_v3 cohere2 gemma3_text gemma4_text glm4 glm4_moe gpt2 gpt_neox granite granitemoe llama
    minimax_m2 ministral3 mistral mixtral olmo2 olmo3 olmoe phi phi3 qwen2 qwen2_5_vl qwen2_moe qwen3
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl smollm3 starcoder2"""
TAKE_OUR_ATTENTION = _COMMON.split()


@pytest.mark.parametrize(
    "model_type",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in sorted(CLASSES)],
)
def test_the_loss_is_fused_and_nothing_changes(monkeypatch, operations, record_property, model_type):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = tiny_model(model_type)
    if model is None:
        assert model_type not in QUICK
        pytest.skip("it does not train at a tiny size")
    wanted = loss_and_gradients(model)
    # As on a GPU, the first call also looks for the kernels to compile.
    monkeypatch.setattr(rehearsal, "needs_kernels", lambda tensor: True)
    monkeypatch.setattr(rehearsal, "start_compiling", lambda kernels: None)
    stretto.patch(model)
    if model_type not in QUICK and any(map(has_loop, model.modules())):
        loss_and_gradients(model, length=17)  # A short loop is unrolled until the length has changed.
    with watching_logits() as compute:
        found = loss_and_gradients(model)
    for name, right in wanted.items():
        assert (found[name] - right).norm() <= 1e-3 * (right.norm() + 1e-5), name
    if model_type not in KEEP_THEIR_LOSS:
        assert "cross_entropy_backward" in operations and not compute.called
    fused = fused_in(model, operations)
    record_property(model_type, json.dumps(fused))
    if model_type in QUICK:
        assert fused.has_mlp and fused.is_whole


@pytest.mark.parametrize(
    "model_type",
    [
        each if each in TAKE_OUR_ATTENTION[:1] else pytest.param(each, marks=pytest.mark.slow)
        for each in sorted(CLASSES)
    ],
)
def test_in_place_of_sdpa_it_takes_padding_packing_and_a_cache(monkeypatch, operations, model_type):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if (unpatched := tiny_model(model_type)) is None:
        pytest.skip("it does not train at a tiny size")
    patched = stretto.patch(tiny_model(model_type).eval(), logits="eager")
    if not any(
        each.config._attn_implementation == "stretto"
        for each in patched.modules()
        if hasattr(each, "base_model_prefix")
    ):
        assert model_type not in TAKE_OUR_ATTENTION
        pytest.skip("it keeps its attention")
    ids, mask = torch.randint(3, VOCABULARY, (2, 12)), (torch.arange(12) >= torch.tensor([[0], [4]])).long()
    # A stock recurrence would mix packed sequences, which a patched one keeps apart.
    positions = torch.arange(12) % (12 if any(map(has_loop, unpatched.modules())) else 7)
    packed = {"position_ids": positions.expand(2, -1), "use_cache": False}
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    for call in (
        lambda model: model(input_ids=ids, attention_mask=mask).logits[mask.bool()],
        lambda model: model(input_ids=ids, **packed).logits,
        lambda model: model.generate(input_ids=ids, attention_mask=mask, **options),
    ):
        try:
            wanted = call(unpatched.eval())
        except Exception:  # Some models do not take every kind of call at this size.
            assert model_type not in TAKE_OUR_ATTENTION
            continue
        torch.testing.assert_close(call(patched), wanted, rtol=1e-3, atol=1e-4)
    if model_type in TAKE_OUR_ATTENTION:
        assert "attention" in operations and "Attention is Stretto's" in str(stretto.explain(patched))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(CLASSES))
def test_a_second_padded_step_equals_the_first(monkeypatch, operations, model_type):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if (model := tiny_model(model_type)) is None:
        pytest.skip("it does not train at a tiny size")
    for each in model.modules():
        each.training = not isinstance(each, torch.nn.Dropout)  # It would draw other masks.
    ids, columns = torch.randint(3, VOCABULARY, (3, 12)), torch.arange(12)
    mask = torch.stack([columns < 12, columns < 5, columns >= 4])

    def step():
        torch.manual_seed(1)
        loss = model(
            input_ids=ids, attention_mask=mask.long(), labels=ids.where(mask, -100), use_cache=False
        ).loss
        return [loss, *torch.autograd.grad(loss, trained, materialize_grads=True)]

    trained = [each for each in model.parameters() if each.requires_grad]
    try:
        step()
    except AttributeError:
        pytest.skip("its default configuration takes no mask")
    stretto.patch(model)
    for right, found in zip(step(), step(), strict=True):
        assert (found - right).norm() <= 1e-3 * (right.norm() + 1e-5)
    assert "unpad" in operations or model_type not in TAKE_OUR_ATTENTION
