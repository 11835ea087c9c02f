"""The command that runs a script under torchrun, with ranks that meet on the loopback address."""

import os
import subprocess
import sys

import torch

_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def torchrun(ranks: int, device: str, imported: str = "stretto") -> list[str]:
    """The script's path and arguments go after it.

    CPU ranks are forked from a launcher that has `imported` those modules, which takes seconds.
    """
    options = [f"--nproc-per-node={ranks}", *_LOOPBACK]
    if device != "cpu":
        return [sys.executable, "-m", "torch.distributed.run", *options]
    launcher = f"import {imported}, torch.distributed.run as run; run.main()"
    return [sys.executable, "-c", launcher, *options, "--start-method=fork", "--run-path"]


def results_of_ranks(ranks, device, folder, script, **variables):
    """Runs a script that trains models, and returns what each rank saved in `folder`."""
    command = torchrun(ranks, device, "stretto, transformers.trainer, tests.support.training")
    variables |= {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    subprocess.run([*command, *script], env={**os.environ, **variables}, check=True)
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
