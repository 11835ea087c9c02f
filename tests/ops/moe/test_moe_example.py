"""The example of expert parallelism trains, under torchrun, what one process trains."""

import os
import re
import subprocess
import sys

import pytest
import torch

from examples import moe
from tests.support.torchrun import torchrun


def test_ranks_learn_what_one_process_learns(device):
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }
    command = [*torchrun(ranks, device), moe.__file__, "--steps=31", "--time"]
    output = subprocess.check_output(command, env={**os.environ, **environment}, text=True, timeout=200)
    print(output)

    losses = [float(each) for each in re.findall(r"loss (\S+)", output)]
    # SGD, unlike Adam, shows a gradient that is wrong by a factor.
    alone = moe.train(None, torch.device(device), 31)[::10]
    assert losses == pytest.approx(alone, rel=1e-3 if device == "cpu" else 0.02)
    assert losses[-1] < 0.7 * losses[0]
    first, second = (
        [float(n) for n in line.split(",")] for line in re.findall(r" ms .* gradients (.*)", output)
    )
    assert first == pytest.approx(second, rel=0.01) and min(first) > 0
    assert ranks == 1 or "all_to_all: " in output
