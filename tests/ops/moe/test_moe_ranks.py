"""Experts spread over ranks give what one rank gives, and an error on one rank is raised on all."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stretto
from bench.ops.moe.virtual_ranks import InTurns, virtual_contexts
from tests.support import moe_ranks
from tests.support.accuracy import TILES, tuning
from tests.support.graphs import captured
from tests.support.moe_cases import assert_equal, ours, with_gradients
from tests.support.moe_ranks import EXPERTS, TIMEOUT, joined, plan_for, shares_of, step, whole_problem

BF16 = torch.bfloat16


def assert_close(found, wanted, roundings=1):
    """Allows a few roundings, because the order of a weight gradient's sum depends on the ranks."""
    for position, (a, b) in enumerate(zip(found, wanted, strict=True)):
        rounding = torch.finfo(b.dtype).eps * (8 if b.dtype == torch.float32 else 1) * roundings
        a, b = a.double(), b.double()
        assert (a - b).norm() <= rounding / 2 * b.norm(), f"tensor {position}"
        assert (a - b).abs().max() <= 2 * rounding * b.abs().max(), f"tensor {position}"


def in_turns(contexts, arguments, dy, norm_eps=None, **options):
    shares, upstream = shares_of(arguments, dy, len(contexts))
    call = InTurns(contexts, shares, norm_eps=norm_eps, **options)
    results = call.forward()
    found = joined([[y, *gradients] for y, gradients in zip(results, call.backward(upstream), strict=True)])
    return [each.to(dy.dtype) for each in found]


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_phase_by_phase(device, ranks, dtype):
    arguments, dy = whole_problem(device, dtype, ranks)
    found = in_turns(virtual_contexts(plan_for(ranks, dtype, pass_load=ranks), device), arguments, dy)
    wanted = with_gradients(ours, arguments, dy)
    assert_close(found, wanted)
    if device == "cuda" and dtype == BF16:
        assert_equal(found, wanted)


@pytest.mark.parametrize("norm_eps", [None, 1e-5])
def test_biases_and_the_norm(device, norm_eps):
    arguments, dy = whole_problem(device, BF16, 3, vectors=2 if norm_eps is None else 3)
    found = in_turns(virtual_contexts(plan_for(3, BF16), device), arguments, dy, norm_eps)
    assert_close(found, with_gradients(lambda *given: ours(*given, norm_eps=norm_eps), arguments, dy))


def test_the_interleaved_gate_layout(device):
    arguments, dy = whole_problem(device, BF16, 2)
    found = in_turns(
        virtual_contexts(plan_for(2, BF16, pass_load=2), device), arguments, dy, gate_layout="interleaved"
    )
    assert_close(found, with_gradients(lambda *given: ours(*given, gate_layout="interleaved"), arguments, dy))


@pytest.mark.hopper
@pytest.mark.parametrize("tile", TILES)
def test_every_tile_with_long_rows(tile, monkeypatch):
    for name, size in {"WIDTH": 2312, "INNER": 264, "TOKENS": {2: (3000, 1111)}}.items():
        monkeypatch.setattr(moe_ranks, name, size)
    arguments, dy = whole_problem("cuda", BF16, 2)
    with tuning(**TILES[tile]):
        found = in_turns(virtual_contexts(plan_for(2, BF16, pass_load=2), "cuda"), arguments, dy)
        assert_equal(found, with_gradients(ours, arguments, dy))


@pytest.mark.parametrize("target", ["one expert", "one rank"])
def test_everything_sent_to_one_place_runs_in_passes(device, target):
    arguments, dy = whole_problem(device, BF16, 4)
    arguments[1] = arguments[1] % 3 + 3 if target == "one rank" else torch.full_like(arguments[1], 4)
    found = []
    for activation_bytes in (2**20, 896 * 2 * moe_ranks.INNER * 2, 0):
        plan = plan_for(4, BF16, pass_load=1, activation_bytes=activation_bytes)
        assert plan.pass_rows == 896 < arguments[1].numel()
        found.append(in_turns(virtual_contexts(plan, device), arguments, dy))
    assert_close(found[0], with_gradients(ours, arguments, dy))
    assert_equal(found[1], found[0])
    assert_equal(found[2], found[0])


def at_once(contexts, work):
    """Each rank in a thread and, on a GPU, a stream of its own. Gives what each returns or raises."""

    def guarded(rank):
        stream = torch.cuda.Stream() if contexts[rank].device.type == "cuda" else None
        try:
            with torch.cuda.stream(stream):
                return work(rank)
        except RuntimeError as error:
            return error
        finally:
            if stream is not None:
                stream.synchronize()

    if contexts[0].device.type == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(contexts)) as pool:
        return list(pool.map(guarded, range(len(contexts))))


def warm_contexts(device, plan, arguments, dy, **options):
    """Contexts whose kernels are already loaded.

    Loading a kernel can wait for the whole GPU, which would deadlock with a peer barrier that is waiting for
    this thread.
    """
    contexts = virtual_contexts(plan, device, **options)
    return contexts, in_turns(contexts, arguments, dy)


def test_real_barriers_under_skew(device):
    arguments, dy = whole_problem(device, BF16, 3)
    contexts, wanted = warm_contexts(device, plan_for(3, BF16), arguments, dy)
    shares, upstream = shares_of(arguments, dy, 3)
    if device == "cuda":
        torch.cuda._sleep(1)
    scaled = [[upstream[rank] * 2**turn for turn in range(6)] for rank in range(3)]

    def work(rank):
        results = []
        for turn in range(6):
            if turn % 3 == rank:
                torch.cuda._sleep(10**7) if device == "cuda" else time.sleep(0.02)
            results.append(step(contexts[rank], shares[rank], scaled[rank][turn]))
        return results

    by_rank = at_once(contexts, work)
    stretto.check()
    for turn, results in enumerate(zip(*by_rank, strict=True)):
        assert_equal(joined(results), [wanted[0], *(each * 2**turn for each in wanted[1:])])


def failure_of(contexts, calls):
    """The errors from the ranks' forward passes: one per rank on the CPU, and one per process on a GPU."""
    with torch.no_grad():
        outcomes = at_once(
            contexts, lambda rank: calls[rank] and stretto.moe(*calls[rank], context=contexts[rank])
        )
    errors = [each for each in outcomes if isinstance(each, RuntimeError)]
    if contexts[0].device.type == "cpu":
        assert len(errors) == sum(call is not None for call in calls)
    elif not errors:
        assert all(each is None or each.isnan().all() for each in outcomes)
        with pytest.raises(RuntimeError) as raised:
            stretto.check()
        errors = [raised.value]
    return [str(error) for error in errors]


def warm_for_inference(contexts, shares):
    """Loads the kernels of a forward pass without gradients."""
    plan = contexts[0].plan
    spare = virtual_contexts(type(plan)(**{**vars(plan), "activation_bytes": 0}), str(contexts[0].device))
    InTurns(spare, shares).forward()


def test_past_the_limit_all_ranks_raise_and_recover(device):
    arguments, dy = whole_problem(device, BF16, 4)
    arguments[1] = torch.randint_like(arguments[1], EXPERTS)
    contexts, wanted = warm_contexts(device, plan_for(4, BF16, most_load=1), arguments, dy)
    warm_for_inference(contexts, shares_of(arguments, dy, 4)[0])
    crowded, _ = shares_of([arguments[0], torch.full_like(arguments[1], 7), *arguments[2:]], dy, 4)
    for message in failure_of(contexts, crowded):
        assert "rank 2 was sent 1024 rows" in message and "most_load" in message
    assert_equal(in_turns(contexts, arguments, dy), wanted)


def test_ranks_in_different_calls_raise_and_recover(device):
    arguments, dy = whole_problem(device, BF16, 2)
    contexts, wanted = warm_contexts(device, plan_for(2, BF16), arguments, dy)
    shares, _ = shares_of(arguments, dy, 2)
    narrow = [
        [x, ids[:, :2].contiguous(), scores[:, :2].contiguous(), *rest] for x, ids, scores, *rest in shares
    ]
    for each in (shares, narrow):
        warm_for_inference(contexts, each)
    for message in failure_of(contexts, [shares[0], narrow[1]]):
        assert "is in another call" in message
    assert_equal(in_turns(contexts, arguments, dy), wanted)


def test_a_retry_on_one_rank_does_not_meet_a_later_layer(device):
    arguments, dy = whole_problem(device, BF16, 2)
    contexts, _ = warm_contexts(device, plan_for(2, BF16), arguments, dy)
    first, second = (shares_of(arguments, dy, 2)[0] for _ in range(2))
    warm_for_inference(contexts, first)

    def run(layer):
        return at_once(contexts, lambda rank: stretto.moe(*layer[rank], context=contexts[rank]).detach())

    wanted = run(first)
    for message in failure_of(contexts, [first[0], second[1]]):
        assert "is in another call" in message
    for layer in (first, second):
        assert_equal(run(layer), wanted)


def test_a_rank_that_starts_over_alone_is_in_another_call(device):
    arguments, dy = whole_problem(device, BF16, 2)
    call = InTurns(virtual_contexts(plan_for(2, BF16), device), shares_of(arguments, dy, 2)[0])
    with pytest.raises(RuntimeError, match="rank 1 is in another call"):
        call.forward([("publish", 0), ("publish", 1), ("compute", 0), ("publish", 1), ("collect", 0)])
        stretto.check()


def test_a_missing_rank_is_an_error_within_the_deadline(device):
    arguments, dy = whole_problem(device, BF16, 2)
    contexts, _ = warm_contexts(device, plan_for(2, BF16), arguments, dy, timeout=0.3)
    shares, _ = shares_of(arguments, dy, 2)
    warm_for_inference(contexts, shares)
    start = time.monotonic()
    # The context stays broken, and the rank that comes too late learns of it without waiting.
    for calls, late in (([shares[0], None], 1), ([shares[0], None], 1), ([None, shares[1]], 0)):
        assert all(f"rank {late} did not answer" in message for message in failure_of(contexts, calls))
    assert 0.3 < time.monotonic() - start < 5


def test_more_tokens_than_planned():
    arguments, _ = whole_problem("cpu", BF16, 2)
    own = [*arguments[:3], *(each[:6] for each in arguments[3:])]
    with pytest.raises(ValueError, match=r"a call with 277 tokens .* for 200 tokens"):
        stretto.moe(*own, context=virtual_contexts(plan_for(2, BF16), "cpu")[0])


@pytest.mark.hopper
def test_a_graph_of_all_ranks_replays_under_new_routing():
    arguments, dy = whole_problem("cuda", BF16, 4)
    contexts = virtual_contexts(plan_for(4, BF16, pass_load=1), "cuda")
    graph, replayed = captured(lambda: in_turns(contexts, arguments, dy))
    for experts in (1, EXPERTS, 3):
        arguments[1].copy_(torch.randint_like(arguments[1], experts))
        graph.replay()
        assert_equal(replayed, in_turns(contexts, arguments, dy))


@pytest.mark.parametrize(
    ("device", "ranks", "transport"),
    [("cpu", 3, "all_to_all"), pytest.param("cuda", 2, "peer_memory", marks=pytest.mark.hopper)],
)
def test_processes(tmp_path, device, ranks, transport):
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    command = [sys.executable, moe_ranks.__file__, str(ranks), device, tmp_path]
    subprocess.run(command, env={**os.environ, **environment}, check=True, timeout=200)
    seen = [torch.load(tmp_path / f"{rank}.pt") for rank in range(ranks)]
    assert all(re.search(f"over {ranks} ranks by {transport}", each["context"]) for each in seen), seen[0]

    torch.manual_seed(0)
    arguments, dy = whole_problem(device, torch.float32 if device == "cpu" else BF16, ranks)
    assert_close(joined(each["random"] for each in seen), with_gradients(ours, arguments, dy))
    arguments[1][:] = EXPERTS - 1
    for routing in ("one expert", "again"):
        assert_close(joined(each[routing] for each in seen), with_gradients(ours, arguments, dy))
    assert all(each["timeout"] == 120 or transport == "all_to_all" for each in seen)
    assert all(re.search("`w13` holds this rank's own experts", each["under ddp"]) for each in seen)
    assert all(each["ignored by ddp"] is None for each in seen)
    if transport == "all_to_all":
        assert all("on rank 0 holds 57" in each["bad id"] for each in seen)
        assert all("is in another call" in each["retry"] for each in seen)
    message, seconds = seen[0]["dead peer"]
    assert seconds < 3 * TIMEOUT and seen[0]["afterwards"] == 2
    assert transport == "all_to_all" or "rank 1 did not answer" in message
