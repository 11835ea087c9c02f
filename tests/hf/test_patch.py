"""`patch`, `unpatch` and `explain` on a small model of each family."""

import copy
import inspect

import pytest
import torch
from torch import nn
from transformers import AttentionInterface
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama

import stretto
from tests.support.models import assert_same_training, llama, qwen3, tokens
from tests.support.slow import slow
from tests.support.training import watching_logits

BF16 = torch.bfloat16


@pytest.fixture(params=[llama, slow(qwen3)])
def family(request):
    return request.param


@pytest.mark.parametrize("items", [26, torch.tensor(26)], ids=["int", "tensor"])
def test_loss_arguments(pair, items):
    ids = tokens()
    assert_same_training(*pair, ids, num_items_in_batch=items)
    assert_same_training(*pair, ids, shift_labels=tokens(), ignore_index=int(ids[0, 0]))
    assert_same_training(*pair, ids, labels=ids[:, -9:], logits_to_keep=9)
    assert_same_training(*pair, ids, labels=ids[:, :3], logits_to_keep=torch.tensor([0, 5, 7]))


@pytest.mark.parametrize("kind", ["mask", "empty mask", "positions"])
def test_logits_to_keep_for_each_sequence(pair, operations, kind):
    if not hasattr(modeling_llama, "slice_logits_to_keep"):
        pytest.skip("this transformers has no 2-D logits_to_keep")
    ids = tokens()
    if kind == "positions":
        keep = torch.tensor([[0, 5, 7], [66, 1, 1], [3, 2, 40]])
        labels = {"labels": ids.gather(1, keep)}
    else:
        keep = torch.rand(ids.shape) < (0.3 if kind == "mask" else 0)
        labels = {"labels": ids, "shift_labels": tokens()[keep], "num_items_in_batch": 50}
    found, wanted = (model(ids, logits_to_keep=keep, **labels).logits for model in pair)
    torch.testing.assert_close(found + 0, wanted, rtol=1e-4, atol=1e-4)
    assert_same_training(*pair, ids, logits_to_keep=keep, **labels)
    assert "cross_entropy_backward" in operations or kind == "empty mask"


def test_sliding_windows(monkeypatch, operations):
    unpatched = qwen3(use_sliding_window=True, sliding_window=9, max_window_layers=1)
    patched, ids, calls = stretto.patch(copy.deepcopy(unpatched)), tokens(), []
    sdpa = AttentionInterface._global_mapping["sdpa"]

    def noted(*args, **options):
        calls.append((options["sliding_window"], sorted(options)))
        return sdpa(*args, **options)

    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", noted)
    assert_same_training(patched, unpatched, ids)
    assert calls[:2] == calls[2:] and [window for window, _ in calls[:2]] == [None, 9]
    assert operations.count("before_attention") == 2
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(patched.generate(ids[:1, :7], **options), unpatched.generate(ids[:1, :7], **options))


def test_signatures_positional_arguments_and_a_returned_cache(pair):
    ids, outputs = tokens(), []
    for model in pair:
        first = model(ids[:, :60], torch.ones_like(ids[:, :60]), labels=ids[:, :60], use_cache=True)
        second = model(ids[:, 60:], past_key_values=first.past_key_values, labels=ids[:, 60:])
        outputs.append((first.loss, second.loss))
    torch.testing.assert_close(*outputs)
    assert list(first.keys()) == list(pair[0](ids, labels=ids, use_cache=True).keys())
    assert inspect.signature(pair[0].forward) == inspect.signature(pair[1].forward)


def test_hidden_states_attentions_and_tuples(family, operations):
    unpatched = family(attn_implementation="eager")
    patched, ids = stretto.patch(copy.deepcopy(unpatched)), tokens()
    for options in ({"output_hidden_states": True}, {"output_attentions": True}, {}):
        operations.clear()
        found, wanted = (
            model(ids, labels=ids, return_dict=False, use_cache=False, **options)
            for model in (patched, unpatched)
        )
        torch.testing.assert_close((found[0], found[1].clone(), *found[2:]), wanted, rtol=1e-4, atol=1e-4)
        assert operations.count("before_attention") == operations.count("after_attention") == 2


def test_logits_are_real_differentiable_and_lazy(pair):
    ids = tokens()
    with watching_logits() as compute:
        outputs = [pair[0](ids, labels=ids)]
        assert outputs[0].logits.float().shape == (3, 67, 1001) and not compute.called
    outputs.append(pair[1](ids, labels=ids))
    for output in outputs:
        (output.loss + output.logits.float()[:, -1].square().mean()).backward()
    assert outputs[0].logits.argmax(-1).tolist() == outputs[1].logits.argmax(-1).tolist()
    found, wanted = ([each.grad for each in model.parameters()] for model in pair)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)


STEPS = {
    "plain": lambda model: torch.optim.AdamW(model.parameters()).step(),
    "fused": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "by hand": lambda model: [each.data.add_(each.grad, alpha=-0.1) for each in model.parameters()],
    "but for one column": lambda model: model.lm_head.weight.data[:, 1:].mul_(2),
    "freed": lambda model: model.lm_head.weight.untyped_storage().resize_(0),
}


def test_logits_leave_pytorch_whole(pair):
    ids = tokens()
    with torch.no_grad():
        wanted = pair[1](ids).logits
        for export in (
            torch.from_dlpack,
            copy.deepcopy,
            lambda z: torch.from_numpy(z.numpy()),
            lambda z: z.share_memory_(),
        ):
            torch.testing.assert_close(export(pair[0](ids, labels=ids).logits), wanted, rtol=1e-4, atol=1e-4)
        with pytest.raises(RuntimeError, match="in place"):
            pair[0](ids, labels=ids).logits.transpose_(1, 2)


def test_a_data_parallel_replica_uses_its_own_weights(pair):
    replicas = {module: module._replicate_for_data_parallel() for module in pair[0].modules()}
    for module, replica in replicas.items():
        replica._modules = {name: replicas[child] for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter / 2)
    for parameter in pair[1].parameters():
        parameter.data /= 2
    ids = tokens()
    torch.testing.assert_close(replicas[pair[0]](ids, labels=ids).loss, pair[1](ids, labels=ids).loss)


@pytest.mark.parametrize("family", [llama])
@pytest.mark.parametrize("name", ["fixed_cross_entropy", "ForCausalLMLoss"])
def test_a_loss_that_is_patched_for_the_whole_process_is_honoured(pair, monkeypatch, name):
    unpatched = getattr(loss_utils, name)
    monkeypatch.setattr(loss_utils, name, lambda *args, **kwargs: 2 * unpatched(*args, **kwargs))
    monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", loss_utils.ForCausalLMLoss)
    assert_same_training(*pair, tokens())
    assert all(part.fused for part in stretto.explain(pair[0]).parts)


@pytest.mark.parametrize("step", STEPS)
def test_logits_read_after_a_step_are_those_of_the_forward_pass(pair, step):
    model, ids = pair[0], tokens()
    read, unread = model(ids, labels=ids), model(ids, labels=ids)
    before = read.logits.clone()
    read.loss.backward()
    STEPS[step](model)
    assert torch.equal(read.logits, before)
    assert torch.equal(unread.logits, before)
    assert type(stretto.patch(pair[1], logits="eager")(ids, labels=ids).logits) is torch.Tensor


def test_the_data_of_logits_can_be_assigned(pair):
    logits = pair[0](tokens(), labels=tokens()).logits
    logits.data = doubled = logits.data * 2
    assert torch.equal(logits, doubled)
    with pytest.raises(RuntimeError, match="another shape"):
        logits.data = doubled[0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation(pair, mode):
    ids = tokens()
    with mode():
        found, wanted = (model(ids, labels=ids) for model in pair)
        torch.testing.assert_close(
            (found.loss, found.logits + 0), (wanted.loss, wanted.logits), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("family", [llama])
def test_hooks_on_the_head_run_and_the_loss_stays_fused(pair, operations):
    for model in pair:
        model.lm_head.register_forward_pre_hook(lambda module, args: args[0] * 2)
        model.lm_head.register_forward_hook(lambda module, args, logits: logits / 3)
    assert_same_training(*pair, tokens())
    assert "cross_entropy_backward" in operations


@pytest.mark.parametrize("family", [llama])
def test_a_loss_that_reads_the_logits_is_honoured_and_explained(pair):
    for model in pair:
        model.loss_function = lambda logits, **_: logits.square().mean()
    assert_same_training(*pair, tokens())
    assert "its last call ran stock, because `pow` read the logits" in str(stretto.explain(pair[0]))


def test_explain_names_the_general_path(family):
    with torch.device("meta"):
        wide, half = stretto.patch(family("meta")), stretto.patch(family("meta", BF16))
        odd = stretto.patch(family("meta", BF16, intermediate_size=101))
    assert "general path (cuBLAS, then a separate kernel), because the operands are float32" in str(
        stretto.explain(wide)
    )
    assert "16-byte aligned" in str(stretto.explain(odd))
    assert "4 of 4 parts are fused" in str(stretto.explain(half))
    assert "general path" not in str(stretto.explain(half))


def test_unpatch_restores_everything(family, operations):
    model, other = family(), family()
    before = (
        [set(vars(module)) for module in model.modules()],
        list(model.state_dict()),
        list(model.parameters()),
    )
    assert stretto.patch(stretto.patch(model)) is model
    assert list(model.state_dict()) == before[1]
    assert all(a is b for a, b in zip(model.parameters(), before[2], strict=True))
    assert stretto.unpatch(model) is model
    assert [set(vars(module)) for module in model.modules()] == before[0]
    for each in (model, other):
        each(tokens(), labels=tokens())
    assert not operations
    assert "has not been called" in str(stretto.explain(model))


def test_a_wrapper_around_our_forward_survives_unpatch(pair, operations):
    model, inner = pair[0], pair[0].forward
    model.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    stretto.unpatch(model)
    assert_same_training(*pair, tokens())
    assert not operations


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        stretto.patch("llama")
    model = llama()
    with pytest.raises(ValueError, match="`precision` is 'fp4'"):
        stretto.patch(model, precision="fp4")
    assert not any(part.fused for part in stretto.explain(model).parts)
    with pytest.warns(UserWarning, match="found nothing to fuse in Linear"):
        stretto.patch(nn.Linear(2, 2))
