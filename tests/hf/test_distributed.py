"""DDP and FSDP2 under torchrun give the gradients of one process on the whole batch."""

import importlib.util
import itertools

import pytest
import torch

from tests.support import ranks
from tests.support.accuracy import assert_as_accurate
from tests.support.formats import Emulating, error_of
from tests.support.models import gemma2
from tests.support.ranks import CASES, MIXTURE_CASES, SPLIT_CASES, STEPS, train, whole_batch
from tests.support.torchrun import results_of_ranks
from tests.support.training import tiny

CLOSE = {"rtol": 1e-4, "atol": 2e-5, "check_dtype": False}
NEEDS = {"trl": "trl", "lora on a head alone": "peft", "trainer": "accelerate"}
MISSING = {name: package for name, package in NEEDS.items() if importlib.util.find_spec(package) is None}
RUN = [name for name in (*CASES, "fsdp1", "trainer") if name not in MISSING]
FUSED = [name for name in CASES if name not in ("bf16, stock", "fp8", "tensor parallel")]
IN_FP32 = [name for name in CASES if "bf16" not in name and name != "fp8"]


def run_ranks(device, folder, names):
    """Returns what each rank saw."""
    count = 2 if device == "cpu" else 1
    return results_of_ranks(count, device, folder, [ranks.__file__, device, folder, *names])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def launch(request, tmp_path_factory):
    """Imports are slow, so one launch of torchrun runs every case."""
    return run_ranks(request.param, tmp_path_factory.mktemp("ranks"), RUN)


def one_process(name):
    """The unpatched model in fp64 after training, and its losses and gradients."""
    model = (CASES | SPLIT_CASES)[name][0]().double()
    if name in MIXTURE_CASES:
        model.set_experts_implementation("eager")  # The default has no fp64.
    return model, train(model)[0]


def check_gradients_and_logits(seen, name):
    model, exact = one_process(name)
    torch.testing.assert_close(seen["results"], exact, **CLOSE)
    if name != "trl":
        torch.testing.assert_close(seen["prompt logits"], model(**whole_batch(0)).logits, **CLOSE)


def check_fused(seen, name):
    loss = "token_logprobs" if name == "trl" else "cross_entropy"
    is_sparse = name in MIXTURE_CASES
    second_half, norms, parts = ("moe", 3, 6) if is_sparse else ("after_attention", 1, 4)
    # A layer that holds an FSDP unit is fused part by part, so its first norm is a kernel of its own.
    is_whole = name != "experts alone"
    norms += 0 if is_whole else 2
    for operation, count in ((loss, 1), ("rms_norm", norms), ("before_attention", 2), (second_half, 2)):
        assert seen["operations"].count(f"{operation}_backward") == count * STEPS
    # A checkpoint runs each layer again, and only once.
    assert (
        seen["operations"].count("before_attention") == (4 if name == "patched after sharding" else 2) * STEPS
    )
    assert seen["reads"] == 0
    assert name == "trl" or seen["late logits"].isfinite().all()
    for report in seen["reports"]:
        if is_whole:
            assert f"{parts} of {parts} parts are fused" in report and "stock" not in report
        else:
            assert report.count("stock, because") == report.count("experts is an FSDP unit of its own") > 0
            assert "(experts): fused" in report


def check_bf16(seen, unpatched):
    for name, exact in one_process("bf16")[1].items():
        found, eager = seen["results"][name], unpatched["results"][name]
        assert_as_accurate(found, eager, exact, torch.bfloat16, name, by_draw=True)
    loss = seen["results"]["loss"]
    assert loss.dtype == torch.float32 and not torch.equal(loss, loss.bfloat16().float())
    assert "general path" not in seen["reports"][-1]


def check_fp8(seen):
    """Each rank rounds its own tokens, so only the size of the error is that of one process."""
    model = CASES["fp8"][0]().double()
    with Emulating("fp8", lambda weight: weight is not model.lm_head.weight):
        emulated = train(model)[0]
    for name, exact in one_process("fp8")[1].items():
        if name != "loss":
            assert 1 / 1.4 < error_of(seen["results"][name], exact) / error_of(emulated[name], exact) < 1.4, (
                name
            )
    assert seen["operations"].count("after_attention_backward:fp8") == 2 * STEPS
    assert all("4 of 4 parts are fused" in report and "fused, in fp8" in report for report in seen["reports"])


def check_tensor_parallel(seen):
    assert "cross_entropy" not in seen["operations"]
    assert seen["operations"].count("after_attention_backward") == STEPS
    assert seen["operations"].count("before_attention_backward") == 2 * STEPS
    for report in seen["reports"]:
        assert report.count("stock, because") == report.count("tensor parallelism") == 1


def check_trainer(seen):
    # accelerate wraps nothing for one rank.
    assert seen["wrapper"] == ("DistributedDataParallel" if seen["ranks"] > 1 else "LlamaForCausalLM")
    assert seen["reads"] == 0 and seen["operations"].count("cross_entropy_backward") == 8
    patched, unpatched = seen["losses"]
    assert len(unpatched) == 4 and patched == pytest.approx(unpatched, rel=2**-8)


def check_fsdp1(seen):
    model = tiny(gemma2).double()
    exact = train(model)[0]["loss"], dict(model.named_parameters())
    for losses, weights, reports in seen["runs"]:
        torch.testing.assert_close((losses, weights), exact, **CLOSE)
        assert all("4 of 4 parts are fused" in report for report in reports)
    assert seen["operations"].count("after_attention_backward") == 2 * 2 * STEPS
    assert seen["operations"].count("cross_entropy_backward") == 2 * STEPS


def check(rank, name):
    seen = rank[name]
    if name in IN_FP32:
        check_gradients_and_logits(seen, name)
    if name in FUSED:
        check_fused(seen, name)
    if name == "bf16":
        check_bf16(seen, rank["bf16, stock"])
    if name == "fp8":
        check_fp8(seen)
    if name == "tensor parallel":
        check_tensor_parallel(seen)
    if name == "fsdp1":
        check_fsdp1(seen)
    if name == "trainer":
        check_trainer(seen)


# One test, because pytest-xdist would repeat the launch in every worker that got one of several.
def test_every_case(launch):
    for (number, rank), name in itertools.product(enumerate(launch), RUN):
        print(f"checking {name!r} on rank {number}")
        check(rank, name)


@pytest.mark.slow
def test_layers_that_are_split_among_ranks(tmp_path):
    for rank, name in itertools.product(run_ranks("cpu", tmp_path, SPLIT_CASES), SPLIT_CASES):
        print(f"checking {name!r}")
        seen, hooked = rank[name], int(name == "split with a hook")
        # Older transformers has a backward hook on each head norm.
        if "head norms" in name and "hook" in seen["reports"][-1]:
            hooked = 2
        check_gradients_and_logits(seen, name)
        for operation in ("before_attention_backward", "linear_backward"):
            assert seen["operations"].count(operation) == (2 - hooked) * STEPS
        assert ("has a hook" in seen["reports"][-1]) == bool(hooked)


@pytest.mark.parametrize("name", NEEDS)
def test_a_case_is_left_out_only_for_want_of_its_package(name):
    pytest.importorskip(NEEDS[name])
    assert name in RUN
