"""Small quantized models with adapters, their unquantized twins, and a watch on dequantized weights."""

import contextlib
import copy
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch.multiprocessing.reductions import StorageWeakRef

import stretto
from stretto._ops.linear import dequantized
from stretto.hf._quantized_modules import QuantizedWeight
from tests.support.models import llama, with_lora
from tests.support.training import VOCABULARY, tiny

BF16 = torch.bfloat16
SHAPE = (3, 47)  # More tokens than the kernels for decoding take.
_FOUR_BIT = {
    "nf4": {"bnb_4bit_quant_type": "nf4"},
    "nf4-double": {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": BF16},
}


def ids_on(device="cpu", shape=SHAPE):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(2)).to(device)


def quantized(model, format, **options):
    """A quantized copy, made as users make it. `options` go to `BitsAndBytesConfig` or `quantize_model`."""
    if format not in _FOUR_BIT:
        return stretto.quantize_model(copy.deepcopy(model), format, **options)
    pytest.importorskip("bitsandbytes")
    options = {"bnb_4bit_compute_dtype": model.dtype, **_FOUR_BIT[format], **options}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(
            folder, quantization_config=config, device_map={"": model.device}, dtype=model.dtype
        )


def four_bit_values(weight):
    """From the stored bytes and tables alone, in fp64."""
    state, packed = weight.quant_state, weight.data.view(torch.uint8).flatten().long()
    scales = state.absmax.double()
    if state.nested:
        outer = state.state2.absmax.double().repeat_interleave(state.state2.blocksize)[: len(scales)]
        scales = state.state2.code.double()[state.absmax.long()] * outer + state.offset.double()
    values = state.code.double()[torch.stack([packed >> 4, packed & 15], 1).flatten()]
    return (values * scales.repeat_interleave(state.blocksize)[: len(values)]).view(state.shape)


def _values_of(weight):
    if isinstance(weight, QuantizedWeight):
        return weight.value.dequantize(torch.float32)
    return four_bit_values(weight) if hasattr(weight, "quant_state") else weight


def dequantized_twin(plain, model, dtype):
    """A copy of the unquantized `plain` that has the values of the quantized `model`'s weights."""
    twin = copy.deepcopy(plain)
    for name, parameter in twin.named_parameters():
        owner, _, attribute = name.rpartition(".")
        parameter.data = (
            _values_of(getattr(model.get_submodule(owner), attribute)).detach().to(dtype, copy=True)
        )
    return twin


def adapted(model, **options):
    """In training mode, with adapters that depend only on their names and shapes."""
    wrapped, draws = with_lora(model, **options), np.random.default_rng(3)
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(torch.from_numpy(draws.normal(0, 0.05, parameter.shape)).bfloat16())
    return wrapped.train()


def qlora_pair(format, family=llama, device="cpu", dtype=torch.float32, changes=None, **lora):
    """A patched QLoRA model, and an unpatched LoRA model on its dequantized weights."""
    plain = tiny(family, device, dtype, **changes or {})
    model = quantized(plain, format)
    twin = dequantized_twin(plain, model, dtype)
    return stretto.patch(adapted(model, **lora)), adapted(twin, **lora)


class Dequantized:
    """Notes each weight that is dequantized outside a rehearsal, without keeping it alive."""

    def __init__(self):
        self.storages, self.sizes, self.most_alive = [], [], 0

    @property
    def alive(self):
        return sum(not each.expired() for each in self.storages)

    def note(self, values):
        if type(values) is torch.Tensor and not values.is_meta:
            self.storages.append(StorageWeakRef(values.untyped_storage()))
            self.sizes.append(values.nbytes)
            self.most_alive = max(self.most_alive, self.alive)
        return values


@contextlib.contextmanager
def watching_dequantized():
    watch, original = Dequantized(), dequantized._values
    with mock.patch.object(dequantized, "_values", lambda *arguments: watch.note(original(*arguments))):
        yield watch


def saved_sizes(function):
    """The bytes of each storage that autograd keeps for the backward pass, and the function's result."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        result = function()
    return [each.nbytes() for each in storages.values()], result


def saved_bytes(function):
    return sum(saved_sizes(function)[0])
