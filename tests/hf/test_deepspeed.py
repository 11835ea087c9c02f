"""DeepSpeed's ZeRO on CPU ranks gives the gradients of one process on the whole batch."""

import importlib.util
import itertools

import pytest
import torch

from tests.support import zero_ranks
from tests.support.ranks import STEPS, train
from tests.support.torchrun import results_of_ranks


@pytest.mark.slow
@pytest.mark.skipif(not all(map(importlib.util.find_spec, ("deepspeed", "trl"))), reason="needs DeepSpeed")
def test_zero(tmp_path):
    ranks = results_of_ranks(2, "cpu", tmp_path, [zero_ranks.__file__, tmp_path], DS_ACCELERATOR="cpu")
    for (name, (build, _)), rank in itertools.product(zero_ranks.CASES.items(), ranks):
        seen, model = rank[name], build().double()
        print(f"checking {name!r}")
        model.set_experts_implementation("eager")  # The default has no fp64.
        torch.testing.assert_close(seen["results"], train(model)[0], rtol=1e-4, atol=2e-5, check_dtype=False)
        assert name == "stage 2" or seen["gathered"] == 0
        if "two steps" in name:
            continue
        assert seen["operations"].count("before_attention_backward") == 2 * STEPS
        assert (
            seen["operations"].count("moe_backward" if "experts" in name else "after_attention_backward")
            == 2 * STEPS
        )
        if "own loss" not in name:
            loss = "token_logprobs_backward" if "trl" in name else "cross_entropy_backward"
            assert seen["operations"].count(loss) == STEPS and seen["reads"] == 0
        if "own loss" not in name and "experts" not in name:
            assert not seen["warnings"] and "4 of 4 parts are fused" in ranks[0][name]["report"]
