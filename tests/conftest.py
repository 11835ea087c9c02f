import pytest
import torch

from stretto import _runtime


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


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Every output and all scratch memory starts as NaN, so an element that no kernel wrote shows."""

    def poison(tensor):
        return tensor.fill_(
            float("nan") if tensor.is_floating_point() else 255 if tensor.dtype == torch.uint8 else 1
        )

    def poisoned(specs, device, allocate=_runtime.allocate):
        return [each if each is None else poison(each) for each in allocate(specs, device)]

    monkeypatch.setattr(_runtime, "allocate", poisoned)
    torch.manual_seed(0)
