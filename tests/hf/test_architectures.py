"""Every language model of the installed transformers gives the same loss and gradients once it is patched."""

import json

import huggingface_hub
import pytest

import stretto
from stretto._patching.recurrences import has_loop
from tests.support.architectures import CLASSES, loss_and_gradients, tiny_model
from tests.support.model_table import fused_in
from tests.support.training import watching_logits

# These have a logit scale, a soft cap, a multimodal or nested head, a recurrence, or an encoder.
QUICK = [
    "cohere",
    "granite",
    "gemma4",
    "falcon_h1",
    "gpt2",
    "gpt_oss",
    "llava",
    "qwen3_5",
    "bert",
    "t5gemma2",
]
# Their heads are no plain nn.Linear, or their loss copies the logits.
KEEP_THEIR_LOSS = ["dory", "ergo", "prophetnet"]


@pytest.mark.parametrize(
    "model_type",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in sorted(CLASSES)],
)
def test_the_loss_is_fused_and_nothing_changes(monkeypatch, operations, record_property, model_type):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model = tiny_model(model_type)
    if model is None:
        assert model_type not in QUICK
        pytest.skip("it does not train at a tiny size")
    wanted = loss_and_gradients(model)
    stretto.patch(model)
    if model_type not in QUICK and any(map(has_loop, model.modules())):
        loss_and_gradients(model, length=17)  # A short loop is unrolled until the length has changed.
    with watching_logits() as compute:
        found = loss_and_gradients(model)
    for name, right in wanted.items():
        assert (found[name] - right).norm() <= 1e-3 * (right.norm() + 1e-5), name
    if model_type not in KEEP_THEIR_LOSS:
        assert "cross_entropy_backward" in operations and not compute.called
    fused = fused_in(model, operations)
    record_property(model_type, json.dumps(fused))
    if model_type in QUICK:
        assert fused.has_mlp and fused.is_whole
