"""Kernels compile at full speed with the NVRTC of PyTorch's CUDA 12 wheels, and for unknown cards.

`make nvrtc-12` installs those versions. A process can load only one, so each test starts another.
"""

import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import stretto
from stretto import _native
from tests.support import machine_code
from tests.support.planned_kernels import kernels_of, llama_1b_layer
from tests.support.serving import planned_sampling
from tests.support.slow import slow_but
from tests.support.workloads import WORKLOADS, planned, planned_in_forced_tiles

VERSIONS = ["12.6", "12.8", "12.9"]
# It loads the extension alone, so that PyTorch's own NVRTC is not found first.
SCRIPT = """
import importlib.util, pickle, sys
spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
native = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
native.add_library_folder(sys.argv[2])
results = [(native.compile(*each), native.cubin(*each)) for each in pickle.load(sys.stdin.buffer)]
pickle.dump((native.nvrtc_version(), results), sys.stdout.buffer)
"""


@pytest.fixture(params=VERSIONS)
def compile_with(request):
    """A function that gives each kernel's log and code."""
    folders = list(Path(sys.prefix).glob(f"nvrtc/{request.param}.*/nvidia/cuda_nvrtc/lib"))
    if not folders:
        pytest.skip(f"needs NVRTC {request.param}, which `make nvrtc-12` installs")

    def run(kernels):
        sources = pickle.dumps([(kernel.source, kernel.architecture) for kernel in kernels])
        command = [sys.executable, "-c", SCRIPT, _native.__file__, folders[0]]
        version, results = pickle.loads(subprocess.check_output(command, input=sources))
        assert version == request.param
        return results

    return run


def one_of_each(kernels, kind):
    return list({kind(each): each for each in kernels if each.source}.values())


def assert_compile_at_full_speed(compile_with, kernels):
    for kernel, (log, _) in zip(kernels, compile_with(kernels), strict=True):
        assert "for 'sm_90a'" in log and "warning" not in log, log
        assert "serialized" not in log, f"{kernel.name} would wait for each wgmma"


def mainloop_of(kernel):
    """A GEMM's mode and features, or for any other kernel the header that it instantiates."""
    if "GemmKernel" not in kernel.source:
        return kernel.source.partition("#include")[2].split()[0]
    return "ping-pong" in kernel.configuration, kernel.configuration.partition("columns")[2]


# Other tests compile these kernels with NVRTC 13, so CI has the oldest and the newest.
@pytest.mark.parametrize("compile_with", slow_but(["12.6"], VERSIONS), indirect=True)
def test_each_kind_of_mainloop_and_every_other_kernel_family(compile_with):
    kernels = one_of_each([kernel for name in WORKLOADS for kernel in planned(name)], mainloop_of)
    assert len(kernels) > 15
    assert_compile_at_full_speed(compile_with, kernels)


@pytest.mark.slow
def test_every_kernel(compile_with):
    kernels = [kernel for name in WORKLOADS for kernel in planned(name)] + planned_in_forced_tiles()
    kernels += planned_sampling()
    assert_compile_at_full_speed(compile_with, one_of_each(kernels, lambda kernel: kernel.source))


def test_a_layers_mainloops_neither_spill_nor_wait(compile_with):
    found = stretto.kernels(llama_1b_layer, torch.bfloat16, False)
    kernels = [kernel for kernel in found.forward + found.backward if kernel.kind == "gemm"]
    for kernel, (_, cubin) in zip(kernels, compile_with(kernels), strict=True):
        mainloop = machine_code.mainloop(kernel, cubin)
        assert not machine_code.spills(mainloop), f"{kernel.name} spills in its mainloop"
        # NVRTC 12.6 unrolls the loop, so it may wait several times, but always leaves one group in flight.
        waits = machine_code.waits_for_wgmma(mainloop)
        assert waits and all("0x1 ;" in each for each in waits), f"{kernel.name} waits for each wgmma"


def general_path_for(architecture):
    found = kernels_of("residual_norm", architecture=architecture)
    assert [kernel.kind for kernel in found.forward] == ["library", "map"]
    return [kernel for kernel in found.forward + found.backward if kernel.source]


def assert_is_ptx(code):
    """The PTX must wait for the previous kernel, because it is launched while that one still runs."""
    assert b".target sm_90\n" in code and b"griddepcontrol.wait" in code and code.endswith(b"\0")


def test_a_card_that_nvrtc_12_does_not_know_gets_ptx(compile_with):
    for _, code in compile_with(general_path_for(110)):
        assert_is_ptx(code)


def test_a_future_card_gets_ptx():
    for kernel in general_path_for(990):
        assert_is_ptx(_native.cubin(kernel.source, kernel.architecture))
        assert "warning" not in kernel.compiler_log


def test_a_card_that_is_too_old_is_refused():
    kernel = dataclasses.replace(general_path_for(80)[0], architecture=35)
    with pytest.raises(RuntimeError, match=r"sm_35, because NVRTC .* starts at sm_\d+. Install a PyTorch"):
        _native.compile(kernel.source, kernel.architecture)


@pytest.mark.hopper
def test_the_driver_runs_that_ptx():
    source = 'extern "C" __global__ void fill(float* out) { out[threadIdx.x] = threadIdx.x; }'
    out = torch.full((32,), torch.nan, device="cuda")
    torch.cuda._utils._cuda_load_module(_native.cubin(source, 990), ["fill"])["fill"](
        block=(32, 1, 1), args=[out]
    )
    assert out.tolist() == list(range(32))
