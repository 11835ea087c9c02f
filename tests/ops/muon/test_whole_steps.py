"""An optimizer's step is all or nothing."""

import copy
import itertools
import random
import signal

import pytest
import torch
from torch import nn

from stretto._core import runtime
from stretto.optim import Muon
from stretto.optim._arena import Arena, DryRun, size_of
from tests.support.optimizers import assert_same, snapshot

BF16 = torch.bfloat16


def stepped_once(device, method="auto"):
    shapes = [(264, 520), (264, 520), (3, 520, 264), (72, 40), (40,)]
    *matrices, vector = [nn.Parameter(torch.randn(shape, device=device, dtype=BF16)) for shape in shapes]
    optimizer = Muon([{"params": [vector], "algorithm": "adamw"}, {"params": matrices}], method=method)
    for each in (*matrices, vector):
        each.grad = torch.randn_like(each)
    optimizer.step()
    return optimizer


def test_ctrl_c_comes_after_the_step(monkeypatch):
    optimizer = stepped_once("cpu")
    duplicate, launch = copy.deepcopy(optimizer), runtime.launch
    for ours, theirs in zip(optimizer.state, duplicate.state, strict=True):
        theirs.grad = ours.grad
    duplicate.step()

    def interrupted(*arguments):
        launch(*arguments)
        signal.raise_signal(signal.SIGINT)  # AdamW's groups are still to come.

    monkeypatch.setattr(runtime, "launch", interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert_same(snapshot(optimizer), snapshot(duplicate))


def test_a_step_that_did_stop_halfway_cannot_be_repeated(monkeypatch):
    optimizer = stepped_once("cpu")
    saved = copy.deepcopy(optimizer.state_dict())

    def impatient(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(runtime, "launch", impatient)
        optimizer.step()
    with pytest.raises(RuntimeError, match="stopped halfway"):
        optimizer.step()
    optimizer.load_state_dict(saved)
    optimizer.step()


@pytest.mark.parametrize("seed", range(5))
def test_an_arena_keeps_live_blocks_apart_in_little_more_than_their_size(seed):
    def use(source, seed):
        """Returns the peak of the bytes in use, and the address of each allocation."""
        choices, alive, peak, addresses = random.Random(seed), [], 0, []
        for mark in range(200):
            alive = [(own, block) for own, block in alive if choices.random() < 0.8]
            alive.append((mark, source.take(512 * choices.choice([1, 3, 50, 400]), -1).fill_(mark)))
            assert all((block == own).all() for own, block in alive)
            peak = max(peak, sum(len(block) for _, block in alive))
            addresses.append(alive[-1][1].data_ptr())
        return peak, addresses

    dry_run = DryRun()
    peak, layout = use(dry_run, seed)[0], dry_run.layout()
    memory = torch.empty(size_of(layout), dtype=torch.uint8)
    assert peak <= len(memory) <= 1.15 * peak
    assert all(0 <= each - memory.data_ptr() < len(memory) for each in use(Arena(memory, layout), seed)[1])
    use(Arena(memory, layout), seed + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["auto", "rational"])
@pytest.mark.parametrize("is_first", [False, True])
def test_running_out_of_memory_changes_nothing(monkeypatch, method, is_first):
    optimizer, allocate = stepped_once("cuda", method), runtime.allocate
    if is_first:
        optimizer._known_layouts.clear()
    before = snapshot(optimizer)

    def failing(*arguments):
        if next(countdown) == 0:
            raise torch.OutOfMemoryError
        return allocate(*arguments)

    monkeypatch.setattr(runtime, "allocate", failing)
    for allowed in itertools.count():
        countdown = itertools.count(allowed, -1)
        try:
            optimizer.step()
            break
        except torch.OutOfMemoryError:
            assert_same(snapshot(optimizer), before)
    assert is_first or allowed <= 2, "the arena, and the flag if a fault is possible"
    assert allowed > 0 and not torch.equal(snapshot(optimizer)[0][1], before[0][1])
