"""Several ranks take the step of one process, and find each polar factor once."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import muon_ranks
from tests.support.muon_ranks import LAYOUTS, MATRICES, RANKS, SHORT_OF_MEMORY

# How often each polar factor is computed, if not once: two pairs of ranks each train on their own, and any
# other layout is gathered on every rank.
TIMES_OVER = {"fsdp on two": 2, "columns": RANKS}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("ranks")
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, muon_ranks.__file__, tmp_path]
    subprocess.run(command, env={**os.environ, **environment, "GLOO_SOCKET_IFNAME": "lo"}, check=True)
    return [torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)]


def test_every_layout(ranks):
    model = muon_ranks.Model()
    optimizer = muon_ranks.optimizer_for(model)
    muon_ranks.train(model, optimizer)
    for layout in LAYOUTS:
        print(f"checking {layout!r}")
        results, counts = zip(*[rank[layout] for rank in ranks], strict=True)
        # A last bit of a gradient can change a rounding to fp16. A step moves an element by about 0.01.
        torch.testing.assert_close(results[0], muon_ranks.results(model, optimizer), rtol=0, atol=2e-4)
        assert all(all(map(torch.equal, other, results[0])) for other in results)
        assert sum(counts) == MATRICES * TIMES_OVER.get(layout, 1) and min(counts) > 0


def test_if_one_rank_runs_out_of_memory_none_steps(ranks):
    for layout in SHORT_OF_MEMORY:
        for rank, seen in enumerate(ranks):
            failures, has_stepped = seen[layout, "short of memory"]
            assert len(failures) == 1, "all of a step's memory is taken at once"
            error, is_unchanged = failures[0]
            assert ("OutOfMemoryError" if rank == 1 else "rank 1 could not take it") in error
            assert is_unchanged and has_stepped
