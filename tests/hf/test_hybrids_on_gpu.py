"""On a GPU, a patched hybrid runs the tuned recurrences, and the general ones only for packed sequences."""

import copy

import pytest
import torch
import transformers

import stretto
from tests.support.hybrid_runs import (
    ROWS,
    assert_as_accurate,
    assert_close,
    each_alone,
    in_fp64,
    in_pieces,
    logits_of,
    packed,
    results,
)
from tests.support.hybrids import (
    bamba,
    kimi_linear,
    qwen3_5,
)
from tests.support.models import tokens

pytestmark = pytest.mark.filterwarnings(
    "error::stretto.FusionWarning", "ignore:Stretto runs GEMMs:stretto.FusionWarning"
)


def tuned_pair(family):
    stock = family("cuda", torch.bfloat16, size=128)
    return stretto.patch(copy.deepcopy(stock)), stock, in_fp64(stock)


def kernels_of(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return " ".join(each.key for each in profile.key_averages())


@pytest.mark.hopper
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize("family", [qwen3_5, bamba, kimi_linear])
def test_training_on_the_tuned_kernels(family, is_packed):
    (patched, stock, exact), ids = tuned_pair(family), tokens("cuda", (2, 78))
    run = logits_of(ids, **(packed(ROWS, "cuda", "position_ids") if is_packed else {}))
    alone = each_alone(ids, ROWS) if is_packed else run
    assert_as_accurate(results(patched, run), results(stock, alone), results(exact, alone))
    names = kernels_of(lambda: results(patched, run))
    assert "recurrent_prepare" in names and "recurrent_reverse" in names and "token_loop" not in names
    assert "recurrent_convolution_backward" in names and "gated_norm_backward" in names


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("family", "step"),
    [(qwen3_5, "recurrent_step"), (bamba, "update_state"), (kimi_linear, "recurrent_step")],
)
def test_decoding_on_the_tuned_kernels(family, step):
    models, ids = tuned_pair(family), tokens("cuda", (2, 90))

    @torch.no_grad()
    def decode(model):
        cache = transformers.DynamicCache(config=model.eval().config)
        return {"logits": in_pieces(model, cache, ids, [70, 1, 1, 16, 1, 1]).float()}

    with torch.no_grad():
        exact = {"logits": logits_of(ids)(models[2].eval())}
    assert_as_accurate(decode(models[0]), decode(models[1]), exact)
    names = kernels_of(lambda: decode(models[0]))
    assert "recurrent_prepare" in names and step in names and "token_loop" not in names


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "packed"])
def test_only_packing_makes_fp32_take_the_general_path(is_packed, operations, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock, ids = qwen3_5("cuda"), tokens("cuda", (2, 78))
    patched = stretto.patch(copy.deepcopy(stock))
    run = logits_of(ids, **(packed(ROWS, "cuda", "position_ids") if is_packed else {}))
    assert_close(results(patched, run), results(in_fp64(stock), each_alone(ids, ROWS) if is_packed else run))
    operations.clear()
    run(patched)
    assert ("recurrence" in operations) == is_packed
