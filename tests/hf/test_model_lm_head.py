"""A patched model's LM head: its forms, the fused loss and the lazy logits."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stretto
from tests.support.accuracy import DRAWS, assert_as_accurate
from tests.support.models import assert_same_training, gemma2, llama, loss_and_gradients, tokens, with_lora

BF16 = torch.bfloat16
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
ONE_LAYER = {"num_hidden_layers": 1}


def pair_of(unpatched):
    return stretto.patch(copy.deepcopy(unpatched)), unpatched


def with_bias(model):
    model.lm_head.bias = nn.Parameter(torch.randn(1001).to(model.lm_head.weight))
    return model


def with_peft(model, **options):
    pytest.importorskip("peft")
    return with_lora(model, **options)


def with_trained_copy(model):
    model = with_peft(model, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model.lm_head.modules_to_save["default"].weight.data *= 2
    return model


ON_HEAD = {"target_modules": ["q_proj", "lm_head"]}
HEADS = {
    "softcap": lambda *place: gemma2(*place, **ONE_LAYER),
    "softcap and bias": lambda *place: with_bias(gemma2(*place, **ONE_LAYER)),
    "lora": lambda *place: with_peft(llama(*place, **ONE_LAYER), **ON_HEAD),
    "lora, softcap and bias": lambda *place: with_peft(
        with_bias(gemma2(*place, **ONE_LAYER)), r=5, **ON_HEAD
    ),
    "lora with dropout": lambda *place: with_peft(llama(*place, **ONE_LAYER), lora_dropout=0.3, **ON_HEAD),
    "trained copy": lambda *place: with_trained_copy(llama(*place, **ONE_LAYER)),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@pytest.mark.parametrize("head", HEADS)
def test_loss_logits_and_the_gradients_of_both(operations, head):
    pair, ids, results = pair_of(HEADS[head]()), tokens(), []
    for model in pair:
        torch.manual_seed(5)
        output = model(ids, labels=ids)
        (output.loss + output.logits[:, -1].square().mean()).backward()
        gradients = [each.grad for each in model.parameters() if each.requires_grad]
        results.append((output.loss, output.logits + 0, gradients))
    torch.testing.assert_close(*results, **CLOSE)
    assert operations.count("cross_entropy_backward") == 1
    assert all(part.fused for part in stretto.explain(pair[0]).parts)


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("head", ["lora, softcap and bias", "trained copy"])
def test_accuracy(device, operations, head, autocast):
    patched, unpatched = pair_of(HEADS[head](device, torch.float32 if autocast else BF16))
    batches = [tokens(device) for _ in range(DRAWS)]

    def on_all_batches(model, enabled):
        steps = [
            loss_and_gradients(model, ids, lambda: torch.autocast(device, BF16, enabled=enabled))
            for ids in batches
        ]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    exact, found = on_all_batches(copy.deepcopy(unpatched).double(), False), on_all_batches(patched, autocast)
    for name, eager in on_all_batches(unpatched, autocast).items():
        assert found[name].dtype == eager.dtype
        assert_as_accurate(found[name], eager, exact[name], BF16, name, by_draw=autocast)
    assert operations.count("cross_entropy_backward") == DRAWS


@pytest.mark.parametrize("head", ["lora, softcap and bias", "trained copy"])
def test_adapted_heads_take_the_tuned_path(head):
    report = stretto.explain(stretto.patch(HEADS[head]("cpu", BF16).to("meta")))
    assert report.parts[-1].detail == "on the GPU"


@pytest.mark.parametrize("head", ["lora", "trained copy"])
def test_a_disabled_adapter_leaves_the_head(operations, head):
    pair, ids = pair_of(HEADS[head]()), tokens()
    with pair[0].disable_adapter(), pair[1].disable_adapter():
        torch.testing.assert_close(*(model(ids, labels=ids).loss for model in pair))
    assert operations.count("cross_entropy") == 1


def test_dora_on_the_head_runs_unpatched_and_says_so(operations):
    pair = pair_of(with_peft(llama(**ONE_LAYER), target_modules=["lm_head"], use_dora=True))
    assert_same_training(*pair, tokens())
    assert "cross_entropy" not in operations
    assert "lm_head has a variant of LoRA" in stretto.explain(pair[0]).parts[-1].detail


class QuantizedLinear(nn.Linear):
    """As in bitsandbytes: a subclass whose weight holds integers."""

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) / 512)


def test_quantized_layers_keep_the_fused_loss(operations):
    model = llama(**ONE_LAYER)
    for module in model.model.modules():
        if type(module) is nn.Linear:
            module.__class__ = QuantizedLinear
            module.weight = nn.Parameter((module.weight * 512).to(torch.int8), requires_grad=False)
    model = with_peft(model)
    for name, module in model.named_modules():
        if "lora_" in name and isinstance(module, nn.Linear):
            module.weight = nn.Parameter(torch.randn(module.weight.shape) * 0.05)
    pair = pair_of(model)
    assert_same_training(*pair, tokens())
    assert "cross_entropy_backward" in operations and "before_attention" not in operations
    layer, *_, head = stretto.explain(pair[0]).parts
    assert head.fused and not layer.fused and "torch.int8" in layer.detail


def test_logits_to_keep_as_a_tensor(operations):
    pair, ids, keep = pair_of(gemma2(**ONE_LAYER)), tokens(), torch.tensor([7, 0, 5, 5])
    assert_same_training(*pair, ids, labels=ids[:, :4], logits_to_keep=keep)
    assert operations.count("cross_entropy_backward") == 1
    found, wanted = (model(ids, labels=ids[:, :4], logits_to_keep=keep).logits + 0 for model in pair)
    torch.testing.assert_close(found, wanted, **CLOSE)


@pytest.mark.parametrize("items", [None, 0, 5])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_all_labels_ignored(device, dtype, items):
    pair, ids = pair_of(llama(device, dtype, **ONE_LAYER)), tokens(device)
    found, wanted = (
        loss_and_gradients(model, ids, labels=torch.full_like(ids, -100), num_items_in_batch=items)
        for model in pair
    )
    torch.testing.assert_close(found.pop("loss"), wanted["loss"], equal_nan=True)
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize("items", [26, torch.tensor(26)], ids=["int", "tensor"])
def test_micro_batches_add_up_to_one_batch(device, items):
    patched, unpatched = pair_of(llama(device, **ONE_LAYER))
    ids = tokens(device, (4, 16))
    labels = ids.masked_fill(
        torch.arange(16).to(device) > torch.tensor([[1], [3], [7], [15]]).to(device), -100
    )
    losses = [
        patched(row, labels=own, num_items_in_batch=items).loss
        for row, own in zip(ids.split(1), labels.split(1), strict=True)
    ]
    for loss in losses:
        loss.backward()
    found = {"loss": sum(losses), **{name: each.grad for name, each in patched.named_parameters()}}
    wanted = loss_and_gradients(unpatched.double(), ids, labels=labels)
    torch.testing.assert_close(found, wanted, check_dtype=False, **CLOSE)


def test_an_fp32_head_is_cast_sparingly_and_its_gradient_is_not_rounded(device):
    model, ids, casts = stretto.patch(llama(device, **ONE_LAYER)), tokens(device), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].shape == (1001, 256):
                casts.append(kwargs["dtype"])
            return function(*args, **kwargs or {})

    with torch.autocast(device, BF16), Watcher():
        output = model(ids, labels=ids)
    output.loss.backward()
    gradient = model.lm_head.weight.grad
    assert casts == [BF16, BF16], "once for the loss, and once as the copy that unread logits hold"
    assert (gradient != gradient.bfloat16()).float().mean() > 0.9
    with torch.autocast(device, BF16):
        assert torch.equal(output.logits, model(ids).logits)


def test_casts_of_unread_logits_round_in_turn():
    model, ids = stretto.patch(llama(**ONE_LAYER)), tokens()
    logits = model(ids, labels=ids).logits
    assert torch.equal(logits.bfloat16().float(), (logits + 0).bfloat16().float())


@pytest.mark.parametrize("keep", [torch.clone, torch.detach])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_logits_that_a_user_put_aside_outlive_a_step(mode, keep):
    model, ids = stretto.patch(llama(**ONE_LAYER)), tokens()
    with mode():
        wanted, kept = model(ids).logits, keep(model(ids, labels=ids).logits)
    model.lm_head.weight.data += 1
    assert torch.equal(kept, wanted)
