"""Every kind of operation gives the same bits in a long run, on many threads and on a crowded GPU."""

import gc
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import stretto
from bench.harness import occupier
from tests.support.moe_cases import assert_equal
from tests.support.workloads import SEVERAL_WAVES, WORKLOADS, build, planned

MIB = 2**20


class Repeatable:
    """Workloads, and what each gave when it ran by itself."""

    def __init__(self, device, token_counts, names=WORKLOADS):
        self.workloads = {
            (name, count): build(name, device, count) for name in names for count in token_counts
        }
        self.expected = {key: workload.step() for key, workload in self.workloads.items()}
        stretto.check()

    def repeat(self, seed):
        """Runs the workloads in a new order.

        Nothing is read before the end, so consecutive kernels overlap.
        """
        order = random.Random(seed).sample(list(self.workloads), len(self.workloads))
        for key, found in [(key, self.workloads[key].step()) for key in order]:
            assert list(map(torch.equal, found, self.expected[key])) == [True] * len(self.expected[key]), key


class Memory(NamedTuple):
    resident: int
    python_blocks: int
    in_tensors: int = 0
    on_the_gpu: int = 0


def memory_in_use(device):
    stretto.check()
    time.sleep(0.05)  # Autograd's thread lets go of a backward pass only after it has woken the caller.
    gc.collect()
    # The interpreter keeps up to 4096 names of attributes that were looked up.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    if device == "cpu":
        return Memory(resident, sys.getallocatedblocks())
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return Memory(resident, sys.getallocatedblocks(), torch.cuda.memory_allocated(), total - free)


@pytest.mark.parametrize(
    ("device", "token_counts", "calls"),
    [
        pytest.param("cpu", (17,), 2000, marks=pytest.mark.slow),
        pytest.param("cuda", (17, 301, 1000, 4099), 10_000, marks=pytest.mark.hopper),
    ],
    ids=["cpu", "cuda"],
)
def test_a_long_run_repeats_bit_for_bit_in_flat_memory(operations, device, token_counts, calls):
    """Each call launches one kernel or more."""
    repeatable = Repeatable(device, token_counts)
    operations.clear()
    repeatable.repeat(seed=-1)
    rounds = -(-calls // len(operations))
    before = memory_in_use(device)
    for seed in range(rounds):
        operations.clear()
        repeatable.repeat(seed)
    after = memory_in_use(device)

    assert after.resident - before.resident < 16 * MIB
    assert after.python_blocks - before.python_blocks < calls / 4
    assert after.in_tensors <= before.in_tensors
    if device == "cuda" and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("all else held, but the GPU's free memory depends on the other workers too")
    assert after.on_the_gpu - before.on_the_gpu <= 2 * MIB


def test_threads_on_their_own_streams(device):
    repeatable = Repeatable(device, (301, 4099) if device == "cuda" else (17,))

    def work(number):
        # Autograd has one thread for a GPU, so without this no two backward passes would meet.
        with (
            torch.autograd.set_multithreading_enabled(number % 2 == 0),
            torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None),
        ):
            for turn in range(4 if device == "cuda" else 1):
                repeatable.repeat(seed=10 * number + turn)

    count = 6 if device == "cuda" else 2
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, range(count)))
    stretto.check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_all_work_is_on_the_callers_stream(name):
    """The inputs are NaN until this stream has slept, so a kernel on any other would read that."""
    workload = build(name, "cuda")
    expected = workload.step()
    inputs = [each.detach() for each in workload.tensors() if each.is_floating_point()]
    values = [each.clone() for each in inputs]
    for each in inputs:
        each.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        for each, right in zip(inputs, values, strict=True):
            each.copy_(right)
        assert_equal(workload.step(), expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one():
    for name in WORKLOADS:
        workload = build(name, "cuda:1")
        workload.assert_right()
        assert {each.device.index for each in workload.step()} == {1}, name
        assert torch.cuda.current_device() == 0, name


@pytest.mark.hopper
@pytest.mark.parametrize("held", ["32", "all but 4"])
def test_another_stream_occupies_sms(held):
    """Grids are sized for the whole GPU, so no block may wait for one that has not started."""
    names, count = list(WORKLOADS), 32
    if held == "all but 4":
        # cuBLAS and the narrow GEMM may want larger clusters than fit in what is left.
        names = [
            name
            for name in names
            if not any(kernel.kind == "library" or "narrow" in kernel.name for kernel in planned(name))
        ]
        count = torch.cuda.get_device_properties().multi_processor_count - 4
    repeatable = Repeatable("cuda", (301, SEVERAL_WAVES), names)
    ours, theirs = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(ours):
        repeatable.repeat(seed=0)  # After this, the same run loads no kernel and finds its memory cached.
        with occupier.occupying(count, theirs):
            repeatable.repeat(seed=0)
    stretto.check()


def test_the_occupier_compiles():
    assert b"occupy" in occupier.machine_code()
