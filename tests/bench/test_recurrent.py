"""Runs each workload of linear attention at a tiny size, with a stand-in for the peer."""

import dataclasses
import types

import pytest

import stretto.recurrent
from bench.ops.recurrent.recurrent import WORKLOADS, measure
from tests.support.bench_cases import TINY, CpuHarness


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_is_timed_beside_its_peer_and_its_floor(name):
    full = WORKLOADS[name]
    shape = dataclasses.replace(
        TINY["recurrent"], call=full.call, length=min(full.length, 12), sequences=min(full.sequences, 3)
    )
    (row,) = measure(CpuHarness(fake_recurrences=stretto.recurrent), shape)
    assert row["time over floor"] == row["stretto ms"] / row["floor ms"]
    assert ("peer ms" in row) == (name not in ("mamba3-mimo", "mamba3-decode", "gdn-norm"))


def test_a_result_that_differs_from_the_peers_is_not_timed():
    def doubled(**arguments):
        return 2 * stretto.recurrent.chunk_gated_delta_rule(**arguments)[0], None

    peer = types.SimpleNamespace(chunk_gated_delta_rule=doubled)
    with pytest.raises(AssertionError, match="differs from its reference"):
        measure(CpuHarness(fake_recurrences=peer), TINY["recurrent"])
