"""From its second padded step on, a patched model computes only the tokens, and trains as stock does."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.utils import _apply_to_tensors

import stretto
from stretto._patching.padding import Tokens
from stretto._patching.state import patch_of
from stretto.hf._attention_masks import Intervals
from tests.support.models import (
    FAMILIES,
    MIXTURES,
    assert_same_training,
    llama,
    loss_and_gradients,
    qwen3,
    tokens,
    with_lora,
)
from tests.support.slow import slow_but

# Gemma2 keeps its own attention.
BY_NAME = {each.__name__: each for each in (*FAMILIES, *MIXTURES) if each.__name__ != "gemma2"}
RUNS = [(0, 40), (0, 9), (31, 40), (5, 22)]


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("stretto._patching.padding._MIN_WORK_ON_GPU", 0)


def padded(runs=RUNS, length=40, device="cpu"):
    """Each row has one run of tokens."""
    ids, columns = tokens(device, (len(runs), length)), torch.arange(length, device=device)
    mask = torch.stack([(columns >= first) & (columns < end) for first, end in runs])
    return ids, {"attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def warmed_up(model, device="cpu", **options):
    patched = stretto.patch(copy.deepcopy(model), **options)
    ids, arguments = padded() if device == "cpu" else padded([(0, 600), (0, 100)], 600, device)
    loss_and_gradients(patched, ids, **arguments)
    return patched


@pytest.fixture(scope="module")
def models():
    stock = llama()
    return warmed_up(stock), stock


@pytest.mark.parametrize("name", slow_but(["qwen3", "mixtral"], BY_NAME))
def test_each_family_trains_as_stock_does(operations, name):
    stock = BY_NAME[name]()
    patched = warmed_up(stock)
    assert "unpad" not in operations
    ids, arguments = padded()
    assert_same_training(patched, stock, ids, **arguments, use_cache=False)
    assert operations.count("repad_backward") == 2


def test_random_batches_need_no_new_trace_for_their_counts(models, operations):
    (patched, stock), generator = models, random.Random(0)
    for _ in range(6):
        runs = [sorted(generator.sample(range(41), 2)) for _ in range(3)] + [(7, 7)]
        ids, arguments = padded(runs)
        assert_same_training(patched, stock, ids, **arguments)
    assert operations.count("repad_backward") >= 12
    assert sum(patch_of(patched.model.layers[0]).traces.values()) <= 1


def test_outputs_and_the_cache_keep_their_shapes_and_their_tokens(models, operations):
    ids, arguments = padded([(0, 40), (31, 40), (20, 40), (39, 40)])
    mask, seen = arguments["attention_mask"], []
    for model in models:
        output = model(ids, **arguments)
        following = model(
            ids[:, :1], F.pad(mask, (0, 1), value=1), past_key_values=output.past_key_values
        ).logits
        assert output.logits.shape == (4, 40, 1001) and output.logits.isfinite().all()
        seen.append([following, output.logits[mask.bool()]])
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert "unpad" in operations


def test_the_layers_save_nothing_for_the_padding(models):
    ids, arguments = padded([(0, 10), (0, 30), (0, 20), (0, 17)])
    widths = set()

    def note(tensor):
        widths.add((tensor.shape[:-1].numel(), tensor.shape[-1] if tensor.dim() else 0))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        models[0](ids, **arguments)
    gate_and_up = 2 * models[0].config.intermediate_size
    assert {rows for rows, width in widths if width == gate_and_up} == {77}


@pytest.mark.parametrize("name", ["labels", "shift_labels"])
def test_a_label_on_padding_counts(models, operations, name):
    ids, arguments = padded()
    labels = (
        arguments["labels"] if name == "labels" else F.pad(arguments["labels"][:, 1:], (0, 1), value=-100)
    )
    labels[1, 20] = 5
    assert_same_training(*models, ids, **arguments | {name: labels})
    assert "unpad" not in operations


def own_loss(model, ids, mask, weights):
    model.zero_grad()
    loss = (model(ids, mask).logits.logsumexp(-1) * weights).mean()
    loss.backward()
    return [loss, *(each.grad for each in model.parameters())]


def test_a_loss_of_ones_own_that_uses_the_padding_gets_it(operations):
    stock, (ids, arguments) = llama(), padded()
    patched, mask = stretto.patch(copy.deepcopy(stock)), arguments["attention_mask"]
    for weights in (0, 1, mask, 1):
        found, wanted = (own_loss(each, ids, mask, weights) for each in (patched, stock))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)
    assert "unpad" not in operations


def test_a_loss_that_begins_to_use_the_padding_is_refused(device):
    dtype, length = (torch.float32, 40) if device == "cpu" else (torch.bfloat16, 600)
    patched = warmed_up(llama(device, dtype), device)
    optimizer, before = torch.optim.SGD(patched.parameters(), 1), copy.deepcopy(patched.state_dict())
    ids, arguments = padded([(0, length), (0, 9)], length, device)
    own_loss(patched, ids, arguments["attention_mask"], arguments["attention_mask"])
    with pytest.raises(ValueError, match=r'gradient at padding.*padding="keep"'):
        own_loss(patched, ids, arguments["attention_mask"], 1)
        optimizer.step()
        stretto.check()
    torch.testing.assert_close(patched.state_dict(), before, rtol=0, atol=0)
    assert own_loss(stretto.patch(patched, padding="keep"), ids, arguments["attention_mask"], 1)[1].any()


@pytest.mark.parametrize("options", [{"padding": "keep"}, {"logits": "eager"}], ids=str)
def test_an_option_keeps_the_padding(operations, options):
    ids, arguments = padded()
    loss_and_gradients(warmed_up(llama(), **options), ids, **arguments)
    assert "unpad" not in operations


@pytest.mark.parametrize("way", ["no_grad", "eval", "frozen", "hidden_states"])
def test_where_no_gradient_would_notice_its_use_the_padding_is_computed(models, way):
    patched, (ids, arguments) = warmed_up(models[1]), padded()
    patched.train(way != "eval").model.requires_grad_(way != "frozen")
    arguments["output_hidden_states"] = way == "hidden_states"
    with torch.set_grad_enabled(way != "no_grad"):
        found, wanted = (each(ids, **arguments).logits for each in (patched, models[1]))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("logs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_no_layer_skips_if_a_later_one_reads_the_padding_without_a_gradient(operations, logs):
    def hook(module, args, y):
        if logs:
            seen.append(1)
        return y / y.detach().std()

    stock, seen, (ids, arguments) = llama(use_cache=False), [], padded()
    stock.model.layers[1].mlp.register_forward_hook(hook)
    assert_same_training(warmed_up(stock), stock, ids, **arguments)
    assert "unpad" not in operations


def test_fsdp_does_not_copy_the_choices_that_a_checkpoint_needs():
    tokens = Tokens(torch.ones(1, 1, dtype=torch.bool), torch.device("cpu"), list)
    assert _apply_to_tensors(torch.clone, Intervals(tokens=tokens)).tokens is tokens


@pytest.mark.parametrize("use_reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_with_checkpoints_and_adapters(operations, use_reentrant):
    stock = with_lora(llama())
    stock.enable_input_require_grads()
    patched = stretto.patch(copy.deepcopy(stock)).train()
    patched.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    ids, arguments = padded()
    # The second of these is still whole, though the first has shown that it need not be.
    for loss in [patched(ids, **arguments).loss for _ in range(2)]:
        loss.backward()
    assert "unpad" not in operations
    assert_same_training(patched, stock, ids, **arguments)
    assert operations.count("repad_backward") == 2


POSITIONS = torch.randn(40, 256)
HOOKS = {
    "by_position": (lambda y: y * POSITIONS, True),
    "by_row": (lambda y: y + torch.arange(4.0).view(4, 1, 1), True),
    "by_length": (lambda y: y * y.shape[1] ** 0.1, True),
    "flattened": (lambda y: (y.flatten(0, 1) * torch.arange(160.0)[:, None] / 160).view_as(y), True),
    "written_through_a_copy": (lambda y: y + y.transpose(0, 1).contiguous().mul_(2).transpose(0, 1), False),
    "shifted": (lambda y: y + y.roll(1, 0) * 0, False),
    "summed": (lambda y: y + y.cumsum(1) * 0, False),
    "centred": (lambda y: y - y.mean(1, keepdim=True) * 0, False),
    "one_position": (lambda y: y + y[:, :1] * 0, False),
    "reshaped_across": (lambda y: y.view(4, 20, 512).softmax(-1).view_as(y) * 0 + y, False),
}


@pytest.mark.parametrize("name", slow_but(["by_position", "centred", "flattened"], HOOKS))
def test_a_later_hook_sees_the_batch_as_it_is(operations, name):
    (hook, is_by_token), stock = HOOKS[name], llama()
    patched = warmed_up(stock)
    for model in (patched, stock):
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, y: hook(y))
    ids, arguments = padded()
    assert_same_training(patched, stock, ids, **arguments, use_cache=False)
    assert operations.count("repad_backward") == 2 * is_by_token


@pytest.mark.hopper
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", [llama, qwen3, MIXTURES[1]])
def test_on_a_gpu_it_agrees_with_the_whole_batch(operations, family, use_cache):
    model = family("cuda", torch.bfloat16)
    ids, arguments = padded([(0, 700), (0, 9), (411, 700), (50, 223)], 700, "cuda")
    found, wanted = (
        loss_and_gradients(warmed_up(model, "cuda", padding=each), ids, **arguments, use_cache=use_cache)
        for each in ("skip", "keep")
    )
    assert "unpad" in operations
    for name, right in wanted.items():
        assert (found[name] - right).float().norm() <= 0.02 * right.float().norm(), name


def test_a_bad_option_is_refused():
    with pytest.raises(ValueError, match="`padding` is True"):
        stretto.patch(llama(), padding=True)
