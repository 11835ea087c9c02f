"""An operation that runs out of memory raises PyTorch's error, keeps nothing, and works when tried again."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import stretto
from stretto._core import runtime
from tests.support.moe_cases import assert_equal, problem, with_gradients
from tests.support.workloads import BF16, WORKLOADS, build


class Allocations:
    """Intercepts the allocation of every output, and on a GPU that of the native library's scratch memory."""

    def __init__(self, allocate):
        self._allocate = allocate
        self._storages = []
        self._count = 0
        self._failing = None

    def __call__(self, specs, device):
        self._count, self._device = self._count + 1, device
        if self._count - 1 == self._failing:
            raise torch.OutOfMemoryError
        tensors = self._allocate(specs, device)
        self._storages += [StorageWeakRef(each.untyped_storage()) for each in tensors if each is not None]
        return tensors

    def count_in(self, step):
        self._count = 0
        step()
        return self._count

    def fail(self, step, number, has_branches):
        self._count, self._failing, self._storages = 0, number, []
        with pytest.raises(torch.OutOfMemoryError):
            step()
        self._failing = None
        if has_branches:
            # Autograd keeps the gradients that other branches were waiting with until its next pass.
            torch.zeros((), requires_grad=True, device=self._device).exp().backward()
        # No garbage is collected first, because a caller who catches the error retries at once and needs the
        # memory.
        assert all(each.expired() for each in self._storages), f"failing at allocation {number} keeps memory"


def assert_recovers_at_each_allocation(monkeypatch, step, has_branches=False):
    expected = step()
    allocations = Allocations(runtime.allocate)
    monkeypatch.setattr(runtime, "allocate", allocations)
    # Autograd's own thread would let go of a failed backward pass at a time of its own.
    with torch.autograd.set_multithreading_enabled(False):
        count = allocations.count_in(step)
        assert count > 0
        for number in range(count):
            allocations.fail(step, number, has_branches)
            assert_equal(step(), expected)
    stretto.check()


# On the general path the ranks make hundreds of allocations, and each step waits for the device as often.
# `clear_if` works in place, and allocates nothing.
@pytest.mark.parametrize(
    "name", [name for name in WORKLOADS if name not in ("moe_over_ranks_odd_width", "clear_if")]
)
def test_each_allocation_fails_in_turn(device, monkeypatch, name):
    if name == "muon" and device == "cpu":
        pytest.skip("Muon has no outputs, and the CPU's scratch memory is not PyTorch's")
    step = build(name, device, 301 if device == "cuda" else 17).step
    assert_recovers_at_each_allocation(monkeypatch, step, has_branches=name.startswith("recurrences"))


def test_a_context_of_experts_keeps_no_rows_of_a_failed_call(device, monkeypatch):
    arguments = problem(device, BF16)
    dy = torch.randn_like(arguments[0])
    plan = stretto.plan_moe(tokens=150, hidden=72, intermediate=40, experts=4, top_k=2, layers=2)
    context = stretto.MoEContext(plan, device=device)

    def two_layers(x, *routed):
        assert context.usage() == (0, 0, 0)
        return stretto.moe(stretto.moe(x, *routed, context=context), *routed, context=context)

    assert_recovers_at_each_allocation(monkeypatch, lambda: with_gradients(two_layers, arguments, dy))


@pytest.fixture
def limit_memory():
    """Makes PyTorch's allocator fail as on a full GPU, but spares other processes."""
    total = torch.cuda.mem_get_info()[1]
    yield lambda size: torch.cuda.set_per_process_memory_fraction(min(size / total, 1.0))
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["mlp_fp8", "after_attention", "loss", "token_logprobs", "moe", "muon"])
def test_the_allocator_runs_out(limit_memory, name):
    """The room grows until a step fits, so steps fail at ever later places."""
    # Otherwise an input might pin a cached block that is large enough for a whole step.
    torch.cuda.empty_cache()
    workload = build(name, "cuda", 100_003)
    with torch.autograd.set_multithreading_enabled(False):
        expected = [each.cpu() for each in workload.step()]
        gc.collect()
        torch.cuda.empty_cache()
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        for failures in range(200):
            limit_memory(reserved + failures * 2**24)
            try:
                found = workload.step()
                break
            except torch.OutOfMemoryError:
                pass
            assert torch.cuda.memory_allocated() == allocated
        else:
            pytest.fail("a step never fitted")
    limit_memory(float("inf"))
    assert failures > 1
    assert_equal([each.cpu() for each in found], expected)
    stretto.check()
