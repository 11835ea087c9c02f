"""Files, pickles and optimizer states that an earlier release wrote still open, and give the same results."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import stretto
from tests.system.stored_data import write

FOLDER = Path(write.__file__).parent


@pytest.fixture(scope="module")
def expected():
    return torch.load(FOLDER / "expected.pt")


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def from_safetensors(name):
    return stretto.load(FOLDER / f"{name}.safetensors")


def outline(name):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(write.MODELS[name][0])


def loaded_into_a_new_model(name):
    return stretto.load_into(outline(name), FOLDER / f"{name}.safetensors")


def unpickled_model(name):
    """A newer transformers needs attributes that its own older modules lack, so those are filled in.

    Stretto's modules get no such help.
    """
    model, current = unpickled(name), dict(outline(name).named_modules())
    for path, module in model.named_modules():
        if type(module).__module__.startswith("transformers."):
            for attribute, value in vars(current[path]).items():
                vars(module).setdefault(attribute, value)
    return model


@pytest.mark.parametrize("load", [from_safetensors, unpickled])
def test_quantized_tensors(expected, load):
    tensors, wanted = load("tensors"), expected["tensors"]
    torch.testing.assert_close(tensors.pop("plain"), wanted["plain"], rtol=0, atol=0)
    assert tensors.keys() == write.TENSORS.keys()
    for name, (shape, dtype, format, block) in write.TENSORS.items():
        found = tensors[name]
        assert isinstance(found, stretto.Quantized)
        assert (found.shape, found.dtype, found.format) == (shape, dtype, format)
        assert found.block == (block or {"fp8": (128, 128), "mxfp8": (1, 32), "nvfp4": (1, 16)}[format])
        torch.testing.assert_close(found.dequantize(), wanted["values"][name], rtol=0, atol=0)
    for name, (x, product) in wanted["products"].items():
        torch.testing.assert_close(stretto.linear(x, tensors[name]), product)


@pytest.mark.parametrize("load", [loaded_into_a_new_model, unpickled_model])
@pytest.mark.parametrize("name", write.MODELS)
def test_quantized_models(expected, name, load, tmp_path):
    model, (ids, logits) = load(name), expected[name]
    torch.testing.assert_close(model(ids).logits, logits)
    if load is unpickled_model:
        with pytest.raises(NotImplementedError, match=r"Use stretto\.save"):
            model.save_pretrained(tmp_path)

    # Saving the model again loses nothing that the old file had.
    stretto.save(model, tmp_path / "again.safetensors")
    old, new = from_safetensors(name), stretto.load(tmp_path / "again.safetensors")
    assert old.keys() == new.keys()
    for key, tensor in old.items():
        values = [each if torch.is_tensor(each) else each.dequantize() for each in (new[key], tensor)]
        torch.testing.assert_close(*values, rtol=0, atol=0)


def test_muon_continues_from_its_state_dict(expected):
    checkpoint, (gradients, weights) = torch.load(FOLDER / "muon.pt"), expected["muon"]
    saved, model = checkpoint["optimizer"], write.trained_model()
    assert {group["algorithm"] for group in saved["param_groups"]} == {"muon", "adamw"}
    model.load_state_dict(checkpoint["model"])
    # The saved options are not the defaults, so the steps below show whether they were restored.
    optimizer = stretto.optim.Muon(stretto.optim.parameter_groups(model))
    optimizer.load_state_dict(saved)
    restored = optimizer.state_dict()
    torch.testing.assert_close(restored["state"], saved["state"], rtol=0, atol=0)
    for found, wanted in zip(restored["param_groups"], saved["param_groups"], strict=True):
        assert {key: found[key] for key in wanted} == wanted

    for each in gradients:
        write.step(model, optimizer, each)
    # Another BLAS may flip a rounding to fp16 in the iteration. A step moves an element by about 0.01.
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=1e-4)
