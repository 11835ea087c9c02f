import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support.torchrun import torchrun

EXAMPLE = Path(__file__).parents[3] / "examples/ring_attention.py"


def test_three_cpu_ranks_match_attention_over_the_whole_sequence():
    command = [*torchrun(3, "cpu"), EXAMPLE]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    finished = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert finished.returncode == 0, finished.stderr
    errors = [float(each) for each in re.findall(r"PyTorch's by (\S+)", finished.stdout)]
    assert len(errors) == 3 and all(each < 1e-5 for each in errors)
