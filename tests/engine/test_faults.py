"""A fault that only a GPU saw reaches neither weights nor optimizer state, and no healthy step waits."""

import copy
import gc
import os
import subprocess
import sys
import time
import weakref

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import stretto
from stretto._core import faults, runtime
from stretto._core.rollback import Rollback, clear_if
from stretto.optim import Muon
from tests.support import faulty_ranks
from tests.support.models import llama, tokens
from tests.support.moe_cases import problem
from tests.support.optimizers import SKIPPING, UNDONE, Homemade, assert_same, snapshot

BF16 = torch.bfloat16
OPTIMIZERS = SKIPPING | UNDONE
LAG = 3 * 10**8  # Cycles, for which the GPU stays behind the host.


class Loop:
    """A training loop that never waits for the GPU."""

    def __init__(self, make_optimizer):
        self.model = stretto.patch(llama("cuda", BF16))
        self.optimizer, self.ids = make_optimizer(self.model), tokens("cuda")
        self.hidden = torch.randn(*self.ids.shape, self.model.config.hidden_size, device="cuda", dtype=BF16)
        self.bad = self.ids.clone()
        self.bad[1, 5] = 10**6

    def loss(self, labels, cycles=0):
        self.optimizer.zero_grad()
        torch.cuda._sleep(cycles)
        hidden = self.model.model.layers[0].mlp(self.hidden)
        loss = stretto.linear_cross_entropy(hidden, self.model.lm_head.weight, labels)
        loss.backward()
        return loss

    def step(self, labels, cycles=0):
        self.loss(labels, cycles)
        self.optimizer.step()

    def warmed(self):
        for _ in range(3):
            self.step(self.ids, 1)
        torch.cuda.synchronize()
        return self

    def assert_raises_next(self):
        torch.cuda.synchronize()
        with pytest.raises(IndexError, match="holds 1000000"):
            self.step(self.ids)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("with_closure", [False, True])
def test_a_bad_label_never_reaches_the_weights(name, with_closure):
    loop = Loop(OPTIMIZERS[name]).warmed()
    before = snapshot(loop.optimizer)
    if with_closure:
        loop.optimizer.step(lambda: loop.loss(loop.bad, LAG))
    else:
        loop.step(loop.bad, LAG)
    loop.step(loop.ids)  # The host may be several steps ahead.
    assert_same(snapshot(loop.optimizer)[0], before[0])
    loop.assert_raises_next()
    assert_same(snapshot(loop.optimizer), before)
    loop.step(loop.ids)
    stretto.check()
    assert not torch.equal(snapshot(loop.optimizer)[0][-1], before[0][-1]) or name == "muon"
    assert not hasattr(loop.optimizer, "found_inf")


@pytest.mark.gpu
@pytest.mark.parametrize("name", UNDONE)
def test_a_faulty_first_step_leaves_no_state(name):
    loop = Loop(UNDONE[name]).warmed()
    loop.optimizer = UNDONE[name](loop.model)
    before = snapshot(loop.optimizer)
    loop.step(loop.bad, LAG)
    loop.assert_raises_next()
    assert_same(snapshot(loop.optimizer), before)


@pytest.mark.gpu
def test_only_the_steps_from_the_fault_on_are_undone_and_a_checkpoint_shows_that():
    loop = Loop(UNDONE["foreach"]).warmed()
    loop.step(loop.ids, LAG)
    loop.step(loop.bad)
    loop.step(loop.ids)
    assert {int(each["step"]) for each in loop.optimizer.state_dict()["state"].values()} == {4}
    loop.assert_raises_next()
    assert {int(each["step"]) for each in loop.optimizer.state.values()} == {4}


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_healthy_step_does_not_wait_for_the_gpu(name):
    loop = Loop(OPTIMIZERS[name]).warmed()
    start = time.monotonic()
    loop.step(loop.ids, 10**9)
    assert time.monotonic() - start < 0.25 and not torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_a_captured_step_is_undone_too():
    loop = Loop(lambda model: torch.optim.AdamW(model.parameters(), capturable=True))
    labels, graph, stream = loop.ids.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        loop.warmed()
    with torch.cuda.graph(graph, stream=stream):
        loop.step(labels)
    for given, is_taken in ((loop.ids, True), (loop.bad, False), (loop.ids, True)):
        before = snapshot(loop.optimizer)
        labels.copy_(given)
        graph.replay()
        if is_taken:
            stretto.check()
            assert not torch.equal(snapshot(loop.optimizer)[0][-1], before[0][-1])
        else:
            with pytest.raises(IndexError):
                stretto.check()
            assert_same(snapshot(loop.optimizer), before)


@pytest.mark.gpu
def test_a_state_that_cannot_be_copied_makes_the_step_wait_instead():
    loop = Loop(UNDONE["homemade"]).warmed()
    loop.optimizer.state[loop.model.lm_head.weight]["offloaded"] = torch.zeros(10**4)
    before = snapshot(loop.optimizer)
    loop.loss(loop.bad, LAG)
    with pytest.raises(IndexError, match="holds 1000000"):
        loop.optimizer.step()
    assert_same(snapshot(loop.optimizer), before)


@pytest.mark.gpu
def test_guarding_a_step_keeps_nothing_alive():
    loop = Loop(UNDONE["foreach"]).warmed()
    for _ in range(20):
        loop.step(loop.ids)
        torch.cuda.synchronize()
    assert len(faults._steps[loop.optimizer]) == 1
    moment = weakref.ref(loop.optimizer.state[loop.model.lm_head.weight]["exp_avg"])
    del loop.optimizer
    gc.collect()
    assert moment() is None


@pytest.mark.parametrize("name", UNDONE)
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("flag", [0.0, 1.0])
def test_a_step_is_undone_only_under_the_flag(name, earlier_steps, flag):
    """The CPU stands in for the GPU."""
    model = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 4))
    model[1].weight.data = model[1].weight.data.T.contiguous().T
    optimizer, spare = UNDONE[name](model), torch.empty(10**4)
    model(torch.randn(2, 5)).square().sum().backward()
    for _ in range(earlier_steps):
        optimizer.step()
    before = snapshot(optimizer)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    rollback = Rollback(optimizer, parameters, {-1: torch.tensor(flag)}, lambda *_: spare.data_ptr())
    optimizer.step()
    after = snapshot(optimizer)
    rollback.close()
    optimizer.param_groups[0]["lr"] = 7.0
    rollback.undo_on_host()
    assert_same(snapshot(optimizer), before if flag else after)
    assert optimizer.param_groups[0]["lr"] == 7.0 and not torch.equal(before[0][0], after[0][0])


def test_a_state_that_was_loaded_since_is_not_undone():
    weight, spare = nn.Parameter(torch.ones(3)), torch.empty(100)
    weight.grad, optimizer = torch.ones(3), Homemade([weight])
    rollback = Rollback(optimizer, [weight], {-1: torch.ones(())}, lambda *_: spare.data_ptr())
    optimizer.step()
    rollback.close()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    rollback.undo_on_host()
    assert optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("flag", [0.0, 1.0])
def test_gradients_of_any_kind_are_cleared_only_under_the_flag(device, flag):
    shapes = [(), (0, 3), (5, 3), (2, 3, 7)] * 11  # These take more than one launch.
    dtypes = [BF16, torch.float32, torch.float64, torch.complex64]
    tensors = [
        torch.full(shape, torch.nan, dtype=dtype, device=device) for shape in shapes for dtype in dtypes
    ]
    tensors += [each.mT.clone() for each in tensors[-4:]]
    clear_if(torch.tensor(flag, device=device), tensors)
    assert all((each == 0).all() if flag else each.isnan().all() for each in tensors)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_and_wrapped_gradients_are_cleared(device):
    dense = [torch.full((3, 4), torch.nan, device=device) for _ in range(3)]
    tensors = [dense[0].to_sparse(), dense[1].to_sparse_csr(), AsyncCollectiveTensor(dense[2])]
    clear_if(torch.ones((), device=device), tensors)
    assert not any(each.any() for each in (tensors[0].to_dense(), tensors[1].to_dense(), dense[2]))


def test_another_ranks_fault_is_raised_once(device):
    def flag(elsewhere):
        found = torch.full((), torch.nan, device=device)
        runtime.launch("fault_flag", found, {"flag": found, "elsewhere": torch.tensor(elsewhere).to(found)})
        stretto.check()
        return found.item()

    with pytest.raises(RuntimeError, match="another rank had a fault"):
        flag(1)
    assert flag(0) == 0


@pytest.mark.gpu
def test_a_fault_on_one_rank_stops_the_step_on_all(tmp_path):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([sys.executable, faulty_ranks.__file__, tmp_path], env=environment, check=True)
    healthy, faulty = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert len(healthy) == len(faulty_ranks.FAULTS) * len(faulty_ranks.OPTIMIZERS)
    for case, (error, before, after, later) in healthy.items():
        print(f"checking {case}")
        assert "another rank had a fault" in error and "holds 999" in faulty[case][0]
        assert_same([after, faulty[case][2]], [before, before])
        assert_same(faulty[case][3], later)
        assert not torch.equal(later[0][0], before[0][0])


@pytest.mark.gpu
def test_gradscaler_still_skips_its_own_steps():
    loop, scaler = Loop(SKIPPING["fused"]), torch.amp.GradScaler()
    loop.step(loop.ids)
    weight = nn.Parameter(torch.ones(4, device="cuda"))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for factor, is_skipped in ((float("inf"), True), (1.0, False)):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert bool((weight == 1).all()) == is_skipped and not hasattr(optimizer, "found_inf")


@pytest.mark.gpu
def test_a_bad_expert_never_reaches_the_weights():
    x, ids, scores, *weights = problem("cuda", BF16)
    optimizer = Muon(weights)

    def step(ids):
        optimizer.zero_grad()
        torch.cuda._sleep(10**8)
        stretto.moe(x, ids, scores, *weights).sum().backward()
        optimizer.step()

    step(ids)
    before = snapshot(optimizer)
    with pytest.raises(IndexError, match="`expert_ids`"):
        step(ids * 57)
        stretto.check()
    assert_same(snapshot(optimizer), before)
