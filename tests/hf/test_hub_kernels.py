"""A model from `from_pretrained` stays fused, although transformers keeps setting hub kernels on it."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.integrations import hub_kernels

import stretto
from tests.support.models import assert_same_training, gemma2, llama, qwen3, tokens
from tests.support.slow import slow

kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
CALLS = []


class Norm(nn.Module):
    def forward(self, hidden_states):
        CALLS.append("norm")
        return F.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    def forward(self, input):
        CALLS.append("activation")
        return F.silu(input)


class Gelu(nn.Module):
    def forward(self, input):
        CALLS.append("activation")
        return F.gelu(input, approximate="tanh")


class Repository:
    """A fake hub repository, whose kernels transformers would install on a GPU."""

    def __init__(self, layer):
        self.layer_name, self.load = layer.__name__, lambda: layer


MAPPING = {
    name: {"cpu": Repository(layer)}
    for name, layer in (("RMSNorm", Norm), ("SiLU", Silu), ("GeluTanh", Gelu))
}


@pytest.fixture(params=[MAPPING, {}], ids=["with kernels for this device", "with none"])
def mapping(request, monkeypatch):
    # Nothing may be fetched, so transformers must not add its own repositories.
    monkeypatch.setattr(hub_kernels, "register_kernel_mapping_transformers", lambda *_: None)
    CALLS.clear()
    with kernels.use_kernel_mapping(request.param, inherit_mapping=False):
        yield request.param


def loaded(unpatched, folder, kind=AutoModelForCausalLM):
    unpatched.save_pretrained(folder)
    return kind.from_pretrained(
        folder, use_kernels=True, attn_implementation=unpatched.config._attn_implementation
    )


@pytest.mark.parametrize("family", [llama, slow(qwen3), gemma2])
def test_everything_stays_fused_across_switches_of_mode(mapping, family, tmp_path, operations):
    unpatched = family()
    model = loaded(unpatched, tmp_path)
    model(tokens())
    assert ("activation" in CALLS) == bool(mapping)
    CALLS.clear()
    stretto.patch(model, strict=True)
    for switch in (model.train, model.eval, model.train, lambda: model.set_use_kernels(True), lambda: None):
        switch()
        operations.clear()
        assert all(part.fused for part in stretto.explain(model).parts)
        assert_same_training(model, unpatched, tokens())
        assert (operations.count("after_attention"), operations.count("rms_norm")) == (2, 1)
    model.use_kernels = False
    assert all(part.fused for part in stretto.explain(model).parts) and not CALLS


def test_a_backbone_alone_and_its_copy_keep_their_final_norm(mapping, tmp_path, operations):
    model = stretto.patch(loaded(llama(), tmp_path, AutoModel))
    for each in (model.train(), copy.deepcopy(model).eval()):
        each(tokens())
    assert operations.count("rms_norm") == 2 and not CALLS


def test_unpatch_gives_the_kernels_back(mapping, tmp_path, operations):
    model = stretto.unpatch(stretto.patch(stretto.patch(loaded(llama(), tmp_path)).train()))
    model(tokens())
    assert CALLS.count("norm") == (5 if mapping else 0) and not operations


def test_a_users_forward_in_place_of_a_kernel_is_honoured(mapping, tmp_path):
    unpatched = llama()
    model = stretto.patch(loaded(unpatched, tmp_path)).train()
    for each in (model, unpatched):
        norm = each.model.layers[0].input_layernorm
        norm.forward = types.MethodType(lambda self, x: self.weight * x.tanh(), norm)
    assert_same_training(model, unpatched, tokens())


def test_a_layer_with_hub_kernels_compiles_whole(mapping, tmp_path, operations):
    unpatched = llama()
    model = stretto.patch(loaded(unpatched, tmp_path)).train()
    torch.compiler.reset()
    model.model.layers[0].compile(backend="eager", fullgraph=True)
    assert_same_training(model, unpatched, tokens(), use_cache=False)
    assert operations.count("after_attention") == 2 and not CALLS
