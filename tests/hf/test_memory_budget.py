"""Under a memory budget only the first layers recompute their MLP, and no more of them than it takes."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stretto
from stretto._core import runtime
from stretto._patching import budget
from tests.support.models import assert_same_training, llama, loss_and_gradients, mixtral, tokens

MIB = 2**20
LAYERS, SHAPE = 6, (4, 64)
MLP_BYTES = 256 * 2 * 1024 * 4


@pytest.fixture
def metered(monkeypatch):
    """Counts what Stretto's own outputs hold, since PyTorch does not count the CPU's memory."""
    alive = weakref.WeakSet()

    def counted(specs, device, allocate=runtime.allocate):
        tensors = allocate(specs, device)
        alive.update(each.untyped_storage() for each in tensors if each is not None)
        return tensors

    monkeypatch.setattr(runtime, "allocate", counted)
    monkeypatch.setattr(budget, "allocated_bytes", lambda device: sum(each.nbytes() for each in alive))


@pytest.fixture
def recomputed(monkeypatch):
    """For each layer that has run, whether it dropped its gate and up."""
    found, launch = [], runtime.launch

    def noted(name, first, arguments):
        if name == "after_attention" and not first.is_meta:
            found.append(arguments["recomputes"])
        return launch(name, first, arguments)

    monkeypatch.setattr(runtime, "launch", noted)
    return found


@pytest.fixture(scope="module")
def stock():
    return llama(num_hidden_layers=LAYERS, intermediate_size=1024, use_cache=False)


def count_in_a_later_step(model, recomputed, shape=SHAPE):
    for _ in range(2):
        recomputed.clear()
        model.zero_grad()
        torch.autograd.grad(model(ids := tokens(shape=shape), labels=ids).loss, model.lm_head.weight)
    assert recomputed == sorted(recomputed, reverse=True)
    return sum(recomputed)


def test_each_further_mlp_of_budget_spares_one_layer(metered, recomputed, stock):
    model = copy.deepcopy(stock)
    counts = [
        count_in_a_later_step(stretto.patch(model, memory_budget=17 * MIB + more * MLP_BYTES), recomputed)
        for more in range(6)
    ]
    assert counts[0] >= 4 and counts == [max(counts[0] - more, 0) for more in range(6)]


def test_it_follows_the_batch_and_changes_no_result(metered, recomputed, stock):
    model = stretto.patch(copy.deepcopy(stock), memory_budget=20 * MIB, strict=True)
    assert count_in_a_later_step(model, recomputed, (2, 64)) == 0 < count_in_a_later_step(model, recomputed)
    assert count_in_a_later_step(copy.deepcopy(model), recomputed) < LAYERS
    assert_same_training(model, stock, tokens(shape=SHAPE))


def test_a_budget_that_cannot_be_kept_is_reported(metered, stock):
    with pytest.warns(stretto.FusionWarning, match="within its `memory_budget` of 1048576 bytes"):
        loss_and_gradients(stretto.patch(copy.deepcopy(stock), memory_budget=MIB), tokens(shape=SHAPE))


def test_checkpoints_save_the_same_in_both_runs(metered, recomputed):
    stock = llama(use_cache=False)
    model = stretto.patch(copy.deepcopy(stock), memory_budget=MIB).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_training(model, stock, tokens())
    assert recomputed and not any(recomputed)


def test_a_checkpoint_inside_a_layer_saves_the_same_in_both_runs():
    stock = llama(use_cache=False, num_hidden_layers=1)
    stock.model.layers[0].mlp = checkpoint_wrapper(stock.model.layers[0].mlp)
    assert_same_training(stretto.patch(copy.deepcopy(stock), memory_budget=MIB), stock, tokens())


@pytest.mark.slow
def test_experts_recompute_too(pickling):
    stock = mixtral(use_cache=False)
    model = pickle.loads(pickle.dumps(stretto.patch(copy.deepcopy(stock), memory_budget=MIB)))
    assert_same_training(model, stock, tokens())


@pytest.mark.hopper
@pytest.mark.parametrize("share", [0.7, 0.85, 1.2])
def test_the_peak_on_a_gpu_stays_within_it(recomputed, share):
    model = llama("cuda", torch.bfloat16, num_hidden_layers=12, intermediate_size=1024, use_cache=False)
    ids = tokens("cuda", (8, 2048))

    def peak():
        for _ in range(2):
            recomputed.clear()
            model.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            model(ids, labels=ids).loss.backward()
        model.zero_grad()
        return torch.cuda.max_memory_allocated()

    stretto.patch(model)
    usual, held = peak(), torch.cuda.memory_allocated()
    limit = int(held + share * (usual - held))
    stretto.patch(model, memory_budget=limit, strict=True)
    found, mlp_bytes = peak(), ids.numel() * 2 * 1024 * 2
    assert found <= limit and (found > limit - 3 * mlp_bytes if share < 1 else not any(recomputed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_budget": 0.5}, "is 0.5, but must be a number of bytes"),
        ({"memory_budget": "40GiB"}, "is '40GiB', but must be a number of bytes"),
        ({"memory_budget": MIB, "recompute": "mlp"}, "Pass one"),
        ({"memory_budget": 40e9}, "needs the layers of a transformers model, and Sequential has none"),
    ],
)
def test_a_bad_budget_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        stretto.patch(nn.Sequential(nn.Linear(8, 8)), **options)
