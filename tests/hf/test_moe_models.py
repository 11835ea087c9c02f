"""Patched Qwen3-MoE and Mixtral do all that the unpatched models do."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.mixtral import modeling_mixtral

import stretto
from tests.support.accuracy import DRAWS, assert_as_accurate
from tests.support.models import (
    MIXTURES,
    assert_same_training,
    loss_and_gradients,
    mixtral,
    qwen3_moe,
    tokens,
    with_lora,
)
from tests.support.slow import slow

BF16 = torch.bfloat16
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
BALANCED = {"output_router_logits": True}
mostly_mixtral = pytest.mark.parametrize("family", [mixtral, slow(qwen3_moe)])


@pytest.fixture(params=MIXTURES)
def family(request):
    return request.param


def blocks_of(model):
    return [layer.mlp for layer in model.get_decoder().layers if hasattr(layer.mlp, "experts")]


def assert_fused(model, operations, calls=1):
    sparse = len(blocks_of(model))
    counts = [operations.count(name) for name in ("before_attention", "moe", "after_attention")]
    assert counts == [2 * calls, sparse * calls, (2 - sparse) * calls]


def test_the_balancing_loss_and_router_gradients(pair, operations):
    ids = tokens()
    mask = torch.arange(67) >= torch.tensor([[0], [5], [40]])
    options = {"attention_mask": mask, "labels": ids.masked_fill(~mask.roll(1, 1) | ~mask, -100), **BALANCED}
    assert_same_training(*pair, ids, num_items_in_batch=26, **options)
    assert_fused(pair[0], operations)
    assert "cross_entropy_backward" in operations

    results = []
    for model in pair:
        output = model(ids, **options)
        routers = [block.gate.weight for block in blocks_of(model)]
        results.append((output.aux_loss, output.router_logits, torch.autograd.grad(output.aux_loss, routers)))
    torch.testing.assert_close(*results, **CLOSE)
    assert all(gradient.norm() > 0.01 for gradient in results[0][2])


@mostly_mixtral
@pytest.mark.parametrize("in_config", [False, True])
def test_outputs_have_the_unpatched_fields_in_the_unpatched_order(family, in_config):
    unpatched, ids = family(output_router_logits=in_config), tokens(shape=(2, 9))
    pair = stretto.patch(copy.deepcopy(unpatched)), unpatched
    for options in ({}, *({"output_router_logits": each} for each in (None, False, True))):
        found, wanted = (
            m(ids, labels=ids, use_cache=False, output_hidden_states=True, **options) for m in pair
        )
        assert type(found) is type(wanted) and list(found) == list(wanted)
        torch.testing.assert_close({**found, "logits": found.logits + 0}, dict(wanted), **CLOSE)
    found, wanted = (model(ids, labels=ids, use_cache=False, return_dict=False) for model in pair)
    assert len(found) == len(wanted) == (4 if in_config else 2)


@mostly_mixtral
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(pair, operations, reentrant):
    # Reentrant checkpointing cuts the routers' logits off the graph, in the unpatched model too.
    for model in pair:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training(*pair, tokens(), use_cache=False, **BALANCED)
    assert_fused(pair[0], operations, calls=2)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (qwen3_moe, {"attention_bias": True, "norm_topk_prob": True, "mlp_only_layers": []}),
        (mixtral, {"router_jitter_noise": 0.1, "hidden_act": "gelu"}),
    ],
    ids=["biases", "jitter and gelu"],
)
def test_options_of_the_config(family, changes, operations):
    unpatched, ids, found = family(**changes), tokens(), []
    for model in (stretto.patch(copy.deepcopy(unpatched)), unpatched):
        torch.manual_seed(1)
        found.append(loss_and_gradients(model, ids))
    torch.testing.assert_close(*found, rtol=1e-4, atol=2e-5)
    assert_fused(unpatched, operations)


@mostly_mixtral
def test_generate_with_a_cache(device, family, operations):
    unpatched = family(device).eval()
    patched, prompt = stretto.patch(copy.deepcopy(unpatched)), tokens(device, (2, 21))
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    found, wanted = (
        model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
        for model in (patched, unpatched)
    )
    torch.testing.assert_close((found.sequences, found.logits), (wanted.sequences, wanted.logits), **CLOSE)
    assert_fused(unpatched, operations, calls=6)


def test_saving_and_unpatching_give_the_unpatched_model(pair, tmp_path, operations):
    ids = tokens()
    for model in pair:
        loss_and_gradients(model, ids)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    pair[0].save_pretrained(tmp_path)
    assert "stretto" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), pair[1].state_dict(), **CLOSE)
    operations.clear()
    stretto.unpatch(pair[0])(ids, labels=ids)
    assert not operations
    assert not any({"forward", "_stretto"} & set(vars(module)) for module in pair[0].modules())


def test_recomputing_keeps_no_gate_and_up(pair):
    def keeps_them(model):
        widths = []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: widths.append(each.shape[1:]), id):
            model.model(tokens())
        return (2 * 72,) in widths

    assert keeps_them(pair[0])
    stretto.patch(pair[0], recompute="mlp")
    assert not keeps_them(pair[0])
    assert_same_training(*pair, tokens())
    assert "(experts): fused, on the CPU back end; gate and up are recomputed" in str(
        stretto.explain(pair[0])
    )


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_proj", "o_proj"]},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ],
    ids=["attention", "experts"],
)
@pytest.mark.parametrize("patches_first", [False, True])
def test_lora(operations, targets, patches_first):
    pytest.importorskip("peft")
    unpatched, pair = mixtral(), []
    for model in (
        stretto.patch(copy.deepcopy(unpatched)) if patches_first else copy.deepcopy(unpatched),
        unpatched,
    ):
        torch.manual_seed(1)
        pair.append(with_lora(model, **targets))
    assert_same_training(pair[0] if patches_first else stretto.patch(pair[0]), pair[1], tokens())
    assert operations.count("before_attention") == operations.count("moe_backward") == 2


@pytest.mark.parametrize("family", [mixtral])
def test_hooks_on_the_block_the_router_and_the_experts_fire(pair, operations):
    for block in (each for model in pair for each in blocks_of(model)):
        for module in (block, block.experts):
            module.register_forward_hook(lambda module, args, out: out * 2)
        block.gate.register_forward_pre_hook(lambda module, args: -args[0])
    assert_same_training(*pair, tokens())
    assert_fused(pair[0], operations)


class OwnExperts(modeling_mixtral.MixtralExperts):
    def forward(self, *inputs):
        return 2 * inputs[0]


FALLBACK_REASONS = {
    "act_fn has a hook": lambda layer: layer.mlp.experts.act_fn.register_forward_hook(lambda *io: io[2] * 3),
    "its gate cannot be traced": lambda layer: setattr(layer.mlp.experts, "act_fn", nn.Softmin(0)),
    "OwnExperts.forward is not the stock one": lambda layer: setattr(
        layer.mlp.experts, "__class__", OwnExperts
    ),
}


@pytest.mark.parametrize("reason", FALLBACK_REASONS)
def test_what_cannot_be_fused_runs_unpatched_and_says_so(reason, operations):
    unpatched = mixtral()
    FALLBACK_REASONS[reason](unpatched.model.layers[1])
    patched = stretto.patch(copy.deepcopy(unpatched))
    assert_same_training(patched, unpatched, tokens(shape=(2, 9)))
    assert [reason in part.detail for part in stretto.explain(patched).parts if not part.fused] == [True]
    assert (operations.count("before_attention"), operations.count("moe")) == (2, 1)


@pytest.mark.parametrize("family", [mixtral])
def test_experts_that_are_patched_for_the_whole_process_are_honoured(pair, monkeypatch):
    unpatched = modeling_mixtral.MixtralExperts.forward
    monkeypatch.setattr(modeling_mixtral.MixtralExperts, "forward", lambda *inputs: 2 * unpatched(*inputs))
    assert_same_training(*pair, tokens(shape=(2, 9)))
    assert "MixtralExperts.forward is not the stock one" in str(stretto.explain(pair[0]))


def test_explain_tells_dense_layers_from_sparse_ones_and_names_the_general_path():
    with torch.device("meta"):
        fast = stretto.explain(stretto.patch(qwen3_moe("meta", BF16)))
        odd = stretto.explain(stretto.patch(qwen3_moe("meta", BF16, moe_intermediate_size=35)))
    assert [part.detail for part in fast.parts] == ["on the GPU"] * 5
    assert ["MLP" in part.work for part in fast.parts[:2]] == [True, False]
    assert [part.name for part in odd.parts if "general path" in part.detail] == [
        "model.layers.1.mlp.experts"
    ]


@pytest.mark.parametrize(("family", "backend"), [(mixtral, "aot_eager"), slow(qwen3_moe, "inductor")])
def test_compiled_layers(device, operations, family, backend):
    """Inductor would round a router's logits differently in bf16, and so choose other experts."""
    torch.compiler.reset()
    model = stretto.patch(family(device, BF16 if backend == "aot_eager" else torch.float32))
    batches = [tokens(device, (1, length)) for length in (128, 200)]
    wanted = [loss_and_gradients(model, ids, use_cache=False) for ids in batches]
    model.model.layers[1].compile(fullgraph=True, backend=backend)
    if backend == "aot_eager":
        assert torch.equal(loss_and_gradients(model, batches[0], use_cache=False)["loss"], wanted[0]["loss"])
    operations.clear()
    for ids, eager in zip(batches, wanted, strict=True):
        for name, found in loss_and_gradients(model, ids, use_cache=False).items():
            assert (found - eager[name]).norm() <= 0.01 * eager[name].norm(), name
    assert_fused(model, operations, calls=2)


@contextlib.contextmanager
def replaying(routes, monkeypatch):
    """Makes top-k record its choices, or replay them. One flipped route would swamp all rounding errors."""
    earlier, topk = iter(list(routes)), torch.topk

    def choose(values, count, dim):
        if (ids := next(earlier, None)) is None:
            routes.append(ids := topk(values, count, dim)[1])
        # Routers divide the result in place.
        return values.gather(dim, ids).clone(), ids

    with monkeypatch.context() as patches:
        patches.setattr(torch, "topk", choose)
        yield


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        (mixtral, "bf16"),
        (qwen3_moe, "bf16"),
        (qwen3_moe, "autocast"),
        slow(mixtral, "autocast"),
        slow(mixtral, "fp16"),
    ],
)
def test_as_accurate_as_unpatched(device, operations, monkeypatch, family, precision):
    dtype = torch.float16 if precision == "fp16" else BF16
    is_autocast = precision == "autocast"
    # The default experts have no fp64, and under autocast they stay in fp32.
    unpatched = family(device, torch.float32 if is_autocast else dtype, experts_implementation="eager")
    batches, routes = [tokens(device) for _ in range(DRAWS)], []

    def around():
        return torch.autocast(device, BF16, enabled=is_autocast)

    def on_all_batches(model, *around):
        with replaying(routes, monkeypatch):
            steps = [loss_and_gradients(model, ids, *around, **BALANCED) for ids in batches]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    exact = on_all_batches(copy.deepcopy(unpatched).double())
    found = on_all_batches(stretto.patch(copy.deepcopy(unpatched)), around)
    for name, eager in on_all_batches(unpatched, around).items():
        assert found[name].dtype == eager.dtype
        assert_as_accurate(found[name], eager, exact[name], dtype, name, by_draw=True)
    assert_fused(unpatched, operations, calls=DRAWS)
    assert len(routes) == 2 * DRAWS * len(blocks_of(unpatched))
