"""`quantize_model` with calibration text."""

import copy
import gc
import weakref

import pytest
import torch

import stretto
from stretto.hf import _calibration
from tests.support.checkpoints import SMALL, assert_close_logits
from tests.support.models import gemma3, llama, mixtral
from tests.support.serving import BOS, byte_tokenizer

TEXT = "A text of some length, in which </s> is only text. " * 4


def error_of(model, original, ids):
    with torch.no_grad():
        return (model(ids).logits - original(ids).logits).norm().item()


@pytest.mark.parametrize("family", [gemma3, mixtral])
def test_it_lowers_the_error_on_other_text(device, family):
    original = family(device, **SMALL).eval()
    seen, unseen = torch.randint(30, (2, 4, 100))
    plain = stretto.quantize_model(copy.deepcopy(original))
    model = stretto.quantize_model(stretto.patch(copy.deepcopy(original).train()), calibration=seen)
    unseen = unseen.to(device)
    assert error_of(stretto.unpatch(model), original, unseen) < 0.7 * error_of(plain, original, unseen)


def test_each_weight_gets_its_own_inputs():
    """The passages are ragged."""
    original, seen = mixtral(**SMALL).eval(), {}
    passages = [torch.randint(1001, (length,)) for length in (70, 1, 33)]
    model = stretto.quantize_model(copy.deepcopy(original), calibration=passages)
    layer = original.model.layers[1]
    for module in (layer.self_attn.o_proj, layer.mlp.experts):
        module.register_forward_pre_hook(
            lambda module, args: seen.setdefault(module, []).append(args) and None
        )
    for ids in passages:
        original(ids[None])
    x, ids, _ = (torch.cat(each) for each in zip(*seen[layer.mlp.experts], strict=True))
    gate, up = (x[(ids == 2).any(-1)] @ layer.mlp.experts.gate_up_proj[2].T).chunk(2, -1)
    ours = model.model.layers[1]
    for found, weight, inputs in [
        (
            ours.self_attn.o_proj.weight.codes,
            layer.self_attn.o_proj.weight,
            torch.cat([each[0] for each in seen[layer.self_attn.o_proj]], 1),
        ),
        (
            ours.mlp.experts.down_proj.codes[2],
            layer.mlp.experts.down_proj[2],
            torch.nn.functional.silu(gate) * up,
        ),
    ]:
        assert (found == stretto.quantize(weight, "nvfp4", calibration=inputs).codes).float().mean() > 0.98


def test_text_and_its_tokens_give_the_same(tmp_path):
    llama(**SMALL, max_position_embeddings=120).save_pretrained(tmp_path)
    (tokenizer := byte_tokenizer()).save_pretrained(tmp_path)
    ids = [tokenizer.convert_tokens_to_ids(each.replace(" ", "Ġ")) for each in TEXT]
    wanted, *found = (
        stretto.quantize_model(stretto.from_pretrained(tmp_path), calibration=each)
        for each in ([[BOS, *ids[:119]], [BOS, *ids[119:]]], TEXT, [TEXT, ""])
    )
    for each in found:
        assert_close_logits(each, wanted, 0)


def test_the_originals_are_freed_at_once():
    model = mixtral(**SMALL)
    originals = [weakref.ref(each) for name, each in model.named_parameters() if "_proj" in name]
    gc.disable()
    try:
        stretto.quantize_model(model, calibration=list(range(99)))
        assert len(originals) == 12 and not any(each() is not None for each in originals)
    finally:
        gc.enable()


def test_a_long_text_is_sampled_evenly():
    ids = torch.arange(1000).repeat_interleave(2048)
    passages = _calibration.passages_of(llama(**SMALL), ids, None)
    assert [each[0] for each in passages] == list(range(0, 1000, 8))


def overflowing():
    model = llama(**SMALL)
    model.model.layers[1].post_attention_layernorm.weight.data[0] = torch.inf
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (llama, {"calibration": TEXT, "format": "fp8"}, '`calibration` is only for "nvfp4"'),
        (llama, {"calibration": TEXT}, "has no tokenizer. Pass `tokenizer`"),
        (
            llama,
            {"calibration": "book.txt", "tokenizer": byte_tokenizer()},
            "9 tokens.* not the name of a file",
        ),
        (llama, {"calibration": []}, "has 0 tokens"),
        (llama, {"calibration": torch.rand(99)}, r"holds torch.float32 \[99\]"),
        (llama, {"calibration": {"input_ids": [1] * 99}}, "holds a dict"),
        (llama, {"calibration": [-100] * 99}, "has the token -100"),
        (overflowing, {"calibration": [5] * 99}, "The input of model.layers.1.mlp.gate_proj overflows"),
    ],
)
def test_a_refusal_changes_nothing(build, options, message):
    model = build()
    before = [(each, dict(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        stretto.quantize_model(model, **options)
    assert [(each, vars(each), len(each._forward_pre_hooks)) for each in model.modules()] == before
