"""PEFT's LoRA in the decoder layers."""

import contextlib
import copy

import pytest
import torch
from torch import nn

import stretto
from stretto._ops.layer import projections
from tests.support.models import (
    FAMILIES,
    assert_same_training,
    gemma3,
    llama,
    loss_and_gradients,
    olmo2,
    qwen3,
    tokens,
    with_lora,
)
from tests.support.slow import slow, slow_but

peft = pytest.importorskip("peft")
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def lora_pair(family=llama, **options):
    unpatched = with_lora(family(), **options)
    return stretto.patch(copy.deepcopy(unpatched)), unpatched


def assert_fused_and_same(pair, operations, **options):
    operations.clear()
    assert_same_training(*pair, tokens(), **options)
    assert operations.count("after_attention_backward") == 2


@pytest.mark.parametrize("family", slow_but([llama, qwen3, gemma3, olmo2], FAMILIES))
def test_every_family(family, operations):
    assert_fused_and_same(lora_pair(family), operations)


@pytest.mark.parametrize(
    "targets", [*([name] for name in PROJECTIONS), ["q_proj", "v_proj"], ["lm_head"]], ids=str
)
def test_any_projection_and_adapters_added_after_patching(operations, targets):
    base = llama(attention_bias=True, mlp_bias=True)
    pair = []
    for model in (stretto.patch(copy.deepcopy(base)), base):
        torch.manual_seed(1)
        pair.append(with_lora(model, target_modules=targets, bias="all"))
    assert_fused_and_same(pair, operations)
    assert operations.count("cross_entropy_backward") == 1


def test_ranks_and_scales_that_differ(operations):
    ranks, alphas = {"q_proj": 1, "k_proj": 70, "up_proj": 9}, {"v_proj": 5, "up_proj": 100}
    assert_fused_and_same(
        lora_pair(r=4, rank_pattern=ranks, alpha_pattern=alphas, use_rslora=True), operations
    )


@pytest.mark.parametrize("frozen", ["lora_A", "lora_B", "k_proj"])
def test_partly_frozen_adapters(operations, frozen):
    pair = lora_pair()
    for name, parameter in (*pair[0].named_parameters(), *pair[1].named_parameters()):
        parameter.requires_grad_("embed" not in name and frozen not in name)
    assert_fused_and_same(pair, operations)


@contextlib.contextmanager
def same_draws():
    """Gives both models the same dropout masks. On the CPU, nn.Dropout draws the masks that Stretto does."""
    torch.manual_seed(5)
    yield


@pytest.mark.parametrize("way", ["plain", "recompute", "checkpoint", slow("reentrant"), "one without"])
def test_dropout(operations, way):
    pair = lora_pair(lora_dropout=0.3)
    stretto.patch(pair[0], recompute="mlp" if way == "recompute" else None)
    if way in ("checkpoint", "reentrant"):
        pair[0].gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    for model in pair:
        model.get_decoder().layers[1].self_attn.k_proj.train(way != "one without")
    assert_fused_and_same(pair, operations, around=same_draws, use_cache=False)
    ids = tokens()
    assert pair[0](ids, labels=ids).loss != pair[0](ids, labels=ids).loss
    assert_same_training(pair[0].eval(), pair[1].eval(), ids)


def test_a_mask_keeps_its_share(device):
    kept = projections.draw_mask(1000, 1000, 0.1, torch.device(device))
    assert kept.float().mean().item() == pytest.approx(0.9, abs=2e-3)


def test_disabled_switched_and_merged_adapters(operations):
    pair, ids = lora_pair(), tokens()

    def assert_same_logits():
        operations.clear()
        torch.testing.assert_close(*(model(ids).logits for model in pair), rtol=1e-4, atol=1e-4)
        assert operations.count("after_attention") == 2

    with pair[0].disable_adapter(), pair[1].disable_adapter():
        assert_same_logits()
    for model in pair:
        torch.manual_seed(1)
        model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
        model.set_adapter("other")
    assert_same_logits()
    for model in pair:
        model.merge_adapter()
    assert_same_logits()
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        torch.testing.assert_close(*(model(ids).logits for model in pair), rtol=1e-4, atol=1e-4)
    pair = [model.merge_and_unload() for model in pair]
    assert_same_logits()


def two_adapters(model):
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "other"])


def hook_on_a(model):
    first = model.get_decoder().layers[0].mlp.up_proj.lora_A["default"]
    first.register_forward_hook(lambda module, args, out: out * 3)


def other_dropout(model):
    model.get_decoder().layers[0].mlp.up_proj.lora_dropout["default"] = nn.Tanh()


OTHER_ADAPTERS = {
    "DoRA": ({"use_dora": True}, None),
    "a bias": ({"lora_bias": True}, None),
    "all dropped": ({"lora_dropout": 1.0}, None),
    "two at once": ({}, two_adapters),
    "a hook on A": ({}, hook_on_a),
    "another dropout": ({}, other_dropout),
}


@pytest.mark.parametrize("kind", OTHER_ADAPTERS)
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_other_adapters_give_the_same_results(kind):
    options, change = OTHER_ADAPTERS[kind]
    pair = lora_pair(**options)
    for model in pair if change else ():
        torch.manual_seed(1)
        change(model)
    assert_same_training(*pair, tokens())


def test_a_batch_that_mixes_adapters():
    pair, ids, names = lora_pair(), tokens(), ["default", "__base__", "default"]
    found, wanted = (model.eval()(ids, adapter_names=names).logits for model in pair)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_trained_copy_of_a_projection(operations):
    pair = lora_pair(target_modules=["q_proj"], modules_to_save=["down_proj"])
    for model in pair:
        model.get_decoder().layers[0].mlp.down_proj.modules_to_save["default"].weight.data *= 2
    assert_fused_and_same(pair, operations)


def test_adapters_start_to_learn_from_a_b_of_zero(device):
    unpatched = peft.get_peft_model(
        llama(device, torch.bfloat16), peft.LoraConfig(target_modules="all-linear")
    )
    ids = tokens(device)
    found, wanted = (
        loss_and_gradients(each, ids) for each in (stretto.patch(copy.deepcopy(unpatched)), unpatched)
    )
    for name, gradient in wanted.items():
        assert found[name].dtype == torch.float32
        assert (found[name] - gradient).norm() <= 0.05 * gradient.norm()


@pytest.mark.parametrize("patches_first", [False, True])
def test_a_trained_copy_of_the_final_norm(operations, patches_first):
    def build(before=lambda model: model):
        torch.manual_seed(0)
        return with_lora(before(llama()), modules_to_save=["model.norm"])

    patched = build(stretto.patch) if patches_first else stretto.patch(build())
    assert_fused_and_same((patched, build()), operations)
    assert "rms_norm" in operations
    operations.clear()
    stretto.unpatch(patched)(tokens())
    assert not operations
