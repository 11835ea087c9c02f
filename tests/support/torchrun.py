"""The command that runs a script under torchrun, with ranks that meet on the loopback address."""

import sys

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
