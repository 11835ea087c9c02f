import concurrent.futures
import copy
import os
import pickle
import sys

import pytest
import torch

import stretto
from stretto._core import parallel_compile, runtime
from tests.support.operations import label_of

pytest.register_assert_rewrite("tests.support")


def pytest_configure():
    # pytest-xdist's workers already fill every core. With more threads, which spin while they wait for each
    # other, some tests were five times slower.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    has_hopper = has_gpu and torch.cuda.get_device_capability() == (9, 0)
    for item in items:
        if item.get_closest_marker("hopper"):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not has_hopper, reason="needs a Hopper GPU"))
        elif item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not has_gpu, reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def operations(monkeypatch):
    """The native operations that have run, rehearsals aside."""
    names, launch = [], runtime.launch

    def noted(name, first, arguments):
        if not first.is_meta:
            names.append(label_of(name, arguments))
        return launch(name, first, arguments)

    monkeypatch.setattr(runtime, "launch", noted)
    return names


@pytest.fixture
def flex_trains_on_the_cpu(monkeypatch):
    """Uncompiled FlexAttention has a backward pass on any device, but refuses it on the CPU."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)


@pytest.fixture
def pair(family):
    """A patched model and an unpatched copy of it. The test, or its module, supplies `family`."""
    unpatched = family()
    return stretto.patch(copy.deepcopy(unpatched)), unpatched


@pytest.fixture
def pickling():
    """Skips the test if no model can be pickled, as with the `kernels` that transformers 5.17 takes."""
    from tests.support.models import llama

    try:
        pickle.dumps(llama())
    except AttributeError as error:
        pytest.skip(f"a stock model cannot be pickled here: {error}")


@pytest.fixture(autouse=True)
def forget_warnings():
    """Stretto warns once per process for each reason, so this resets the warnings before each test."""
    if state := sys.modules.get("stretto._patching.state"):
        state._warned.clear()


@pytest.fixture(autouse=True)
def finish_compiling():
    """Otherwise a kernel that an earlier test began to compile could be counted by this one."""
    concurrent.futures.wait(parallel_compile._started.values())


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Every output and all scratch memory starts as NaN, so an element that no kernel wrote shows."""

    def poison(tensor):
        return tensor.fill_(
            float("nan") if tensor.is_floating_point() else 255 if tensor.dtype == torch.uint8 else 1
        )

    def poisoned(specs, device, allocate=runtime.allocate):
        return [each if each is None else poison(each) for each in allocate(specs, device)]

    monkeypatch.setattr(runtime, "allocate", poisoned)
    torch.manual_seed(0)
