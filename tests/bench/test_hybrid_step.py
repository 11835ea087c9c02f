"""Each row for Qwen3.5 runs the recurrences that it claims to, here with a stand-in for fla-core."""

import types

import pytest

from bench.models import architectures
from tests.support import recurrences
from tests.support.bench_cases import CpuHarness

TINY = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TINY |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "layer_types": ["linear_attention"]}
TINY |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}


def tiny(name):
    return architectures.WORKLOADS[name]._replace(changes=TINY, batch=2, sequence=8)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-fla"])
def test_both_candidates_are_stock_or_neither_is(name, operations):
    calls = []

    def kernel(q, k, v, output_final_state, **options):
        calls.append(output_final_state)
        return recurrences.delta_rule(q, k, v, **options)[0].to(v.dtype), None

    harness = CpuHarness(fake_recurrences=types.SimpleNamespace(chunk_gated_delta_rule=kernel))
    (row,) = architectures.measure(harness, tiny(name))
    assert row["speed-up over compiled"] > 0 and "after_attention" in operations
    assert bool(calls) == ("recurrence_backward" in operations) == (name == "qwen3.5-fla")


def test_without_fla_its_row_has_no_figure():
    rows = architectures.measure(CpuHarness(), tiny("qwen3.5-fla"))
    assert rows == [{"compiled ms": "fla-core is not installed"}]
