"""A patched model is copied, pickled and freed as an unpatched one is."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import stretto
from tests.support.models import assert_same_training, tokens
from tests.support.training import tiny


def ids():
    return tokens(shape=(2, 9)) % 100


def test_a_deep_copy_has_its_own_weights(operations):
    model = stretto.patch(tiny())
    copied = copy.deepcopy(model)
    nn.init.zeros_(model.model.layers[0].mlp.up_proj.weight)
    assert_same_training(copied, tiny(), ids())
    assert operations.count("after_attention") == 2


def test_a_shallow_copy_runs_its_own_modules(operations):
    def with_another_head_and_mlp(model):
        twin, layer = copy.copy(model), copy.copy(model.model.layers[0])
        twin._modules, layer._modules = dict(twin._modules), dict(layer._modules)
        twin.lm_head, layer.mlp = copy.deepcopy(model.lm_head), model.model.layers[1].mlp
        twin.lm_head.weight.data *= 2
        twin.model.layers[0] = layer
        return twin

    assert_same_training(*map(with_another_head_and_mlp, (stretto.patch(tiny()), tiny())), ids())
    assert operations.count("after_attention") == 2 and "cross_entropy" in operations


@pytest.mark.usefixtures("pickling")
@pytest.mark.filterwarnings("error::stretto.FusionWarning")
def test_a_pickled_model_keeps_its_settings(operations):
    model, batch = stretto.patch(tiny(), precision="fp8", strict=True), ids()
    wanted = model(batch, labels=batch).loss
    loaded = pickle.loads(pickle.dumps(model))
    operations.clear()
    assert torch.equal(loaded(batch, labels=batch).loss, wanted)
    assert operations.count("after_attention:fp8") == 2 and "attention" in operations
    assert_same_training(stretto.unpatch(loaded), tiny(), batch)
    assert loaded.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("calls", [0, 1])
def test_deleting_a_model_frees_its_weights_at_once(calls):
    # Nothing else has these widths, so its call makes a trace.
    model, batch = stretto.patch(tiny(intermediate_size=88)), ids()
    weights = [weakref.ref(each) for each in model.parameters()]
    for _ in range(calls):
        model(batch, labels=batch).loss.backward()
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()


def test_a_method_keeps_working_when_nothing_else_holds_the_model(operations):
    model = stretto.patch(tiny()).train(False)
    assert not model.training and not model.model.training
    forward, batch = model.forward, ids()
    del model
    torch.testing.assert_close(forward(batch, labels=batch).loss, tiny()(batch, labels=batch).loss)
    assert operations.count("after_attention") == 2 and "cross_entropy" in operations
