"""`stretto info`, and how the command is installed."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
import transformers

import stretto
from stretto import _native
from stretto._cli import info, main

WITHOUT_TRANSFORMERS = """
import importlib.metadata, runpy, sys

def version(package, found=importlib.metadata.version):
    return found("not-installed" if package == "transformers" else package)

importlib.metadata.version, sys.modules["transformers"] = version, None
runpy.run_module("stretto", run_name="__main__")
"""


def test_info_needs_neither_a_gpu_nor_transformers(tmp_path):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "STRETTO_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, "info"]
    output = subprocess.check_output(command, env=environment, text=True)
    for line in (
        r"GPU +none",
        r"transformers +not installed",
        r"CPU +.*the test GEMM is right",
        r"CPU BLAS +OpenBLAS \d.*\.so",
        rf"Kernel cache +{re.escape(str(tmp_path))}/cache, 0 entries",
        r'- .* need transformers\. Run `pip install "transformers>=5.17"`',
    ):
        assert re.search(f"^{line}", output, re.MULTILINE), line


def test_the_package_declares_the_script_and_the_versions_that_info_asks_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert importlib.metadata.EntryPoint("stretto", project["scripts"]["stretto"], "").load() is main
    declared = project["dependencies"] + project["optional-dependencies"]["hf"]
    assert all(f"{name}>={major}.{minor}" in declared for name, (major, minor) in info._OLDEST.items())


def test_info_counts_the_cache_and_names_the_libraries(run, tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE_DIR", str(tmp_path))
    _native.compile(f"// {tmp_path}", 90)
    status, output, _ = run("info")
    assert status == 0
    assert f"{tmp_path}, {len(list(tmp_path.iterdir()))} entr" in output
    assert all(each in output for each in (torch.__version__, transformers.__version__, _native.nvrtc_path()))


@pytest.mark.parametrize(
    ("problem", "advice"),
    [
        ("file", "cannot be written"),
        ("shared", "Every user can write"),
        ("shared entry", "1 of the entries could have been written by another user"),
        ("full", "nearly full"),
        ("no home", "no home folder"),
        ("STRETTO_GENERAL_PATH", "turns the tuned GEMM off"),
    ],
)
def test_info_says_what_costs_time(run, tmp_path, monkeypatch, problem, advice):
    monkeypatch.setenv("STRETTO_CACHE_DIR", str(cache := tmp_path / "cache"))
    if problem == "file":
        cache.touch()
    elif problem == "shared":
        cache.mkdir()
        cache.chmod(0o777)
    elif problem == "shared entry":
        _native.compile(f"// {tmp_path}", 90)
        next(cache.iterdir()).chmod(0o666)
    elif problem == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=0))
    elif problem == "no home":
        for name in ("STRETTO_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
            monkeypatch.delenv(name, raising=False)
    else:
        monkeypatch.setenv(problem, "1")
    status, output, _ = run("info")
    assert status == 0 and advice in output.partition("To fix:")[2]


@pytest.mark.parametrize("size", ["0", "-1", "2G", "1.5", "9" * 20])
def test_info_names_a_bad_cache_size(run, monkeypatch, size):
    monkeypatch.setenv("STRETTO_CACHE_MIB", size)
    status, output, _ = run("info")
    assert status == 1 and f'STRETTO_CACHE_MIB is "{size}", but must be a whole number' in output


@pytest.mark.parametrize(
    ("driver", "built_for", "visible", "advice"),
    [
        ("13.0", None, None, "built without CUDA"),
        ("12.4", "13.0", None, "Update the driver"),
        ("13.0", "13.0", "", "CUDA_VISIBLE_DEVICES is ''"),
        ("12.4", "12.8", None, "nvidia-smi"),
    ],
)
def test_info_says_why_a_driver_gives_no_gpu(run, monkeypatch, driver, built_for, visible, advice):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(_native, "driver_version", lambda: driver)
    monkeypatch.setattr(_native, "opened_libraries", lambda: {"libcuda.so.1": "/lib/libcuda.so.1"})
    monkeypatch.setattr(os, "environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    output = run("info")[1]
    assert f"for CUDA {driver}, /lib/libcuda.so.1" in output and advice in output


@pytest.mark.parametrize("advice", ["wrong result", "Install the library"])
def test_info_fails_if_a_gemm_does(run, monkeypatch, advice):
    def linear(x, w, epilogue):
        if advice == "wrong result":
            return x @ w.T
        raise RuntimeError(advice)

    monkeypatch.setattr(stretto, "linear", linear)
    status, output, _ = run("info")
    assert status == 1 and "the test GEMM failed" in output and advice in output


@pytest.mark.gpu
def test_info_on_a_gpu(run):
    status, output, _ = run("info")
    assert status == 0
    assert re.search(rf"GPU 0 +{re.escape(torch.cuda.get_device_name(0))}, .*GEMM is right", output)
    for line in (
        r"Driver +for CUDA 1\d\.\d, .*libcuda",
        r"cuBLAS +1\d\.\d+\.\d+, .*libcublas",
        r"NVRTC +1\d",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE), line
