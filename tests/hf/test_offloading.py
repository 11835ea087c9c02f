"""TRL's activation offloading, with the CPU as the accelerator from which it copies what is saved."""

import contextlib
import copy
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import stretto
from tests.support.models import gemma2, llama, mixtral, qwen3
from tests.support.training import VOCABULARY, tiny, watching_logits

offloading = pytest.importorskip("trl.models.activation_offloading")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
IDS = torch.randint(VOCABULARY, (2, 24), generator=torch.Generator().manual_seed(0))


def offloader_for(model):
    """It takes the path that it takes on a GPU, with streams that do nothing."""
    streams = types.SimpleNamespace(
        Stream=mock.Mock,
        current_stream=mock.Mock,
        stream=lambda _: contextlib.nullcontext(),
        empty_cache=lambda: None,
    )
    with (
        mock.patch.object(torch.accelerator, "current_accelerator", return_value=torch.device("cpu")),
        mock.patch.object(torch, "get_device_module", return_value=streams),
    ):
        return offloading.get_act_offloading_ctx_manager(model, use_pin_memory=False, min_offload_size=1)


def models_loss(model):
    return model(IDS, labels=IDS, use_cache=False).loss


def own_loss(model):
    logprobs = F.log_softmax(model(IDS, use_cache=False).logits[:, :-1] / 0.7, -1)
    return -logprobs.gather(-1, IDS[:, 1:, None]).mean()


def trls_loss(model):
    return model(IDS, labels=IDS, use_cache=False, fused_lm_head=True).loss


def step(model, loss_of, offloader=None):
    """Returns the loss and the gradients, and the shapes of the tensors that were offloaded."""
    with offloader or contextlib.nullcontext(), mock.patch.object(torch.Tensor, "record_stream"):
        loss = loss_of(model)
        shapes = [each[4] for each in offloader.tracker.values() if each[1]] if offloader else []
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))], shapes


@pytest.mark.parametrize(
    ("family", "loss_of"),
    [
        (gemma2, models_loss),
        (gemma2, own_loss),
        (mixtral, trls_loss),
        pytest.param(qwen3, models_loss, marks=pytest.mark.slow),
    ],
)
def test_the_layers_are_offloaded_and_the_loss_stays_fused(family, loss_of):
    unpatched = tiny(family)
    patched = stretto.patch(copy.deepcopy(unpatched))
    for model in (patched, unpatched) if loss_of is trls_loss else ():
        pytest.importorskip("trl.trainer.utils").add_fused_lm_head(model)
    offloader, wanted = offloader_for(patched), step(unpatched, loss_of)[0]
    for _ in range(2):
        with watching_logits() as compute:
            found, shapes = step(patched, loss_of, offloader)
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)
        # TRL exempts the head, so nothing as large as the vocabulary may be copied.
        assert len(shapes) > 10 and not any(VOCABULARY in each for each in shapes) and not compute.called
    assert all(each._stretto.graph is not None for each in patched.model.layers)


@pytest.mark.slow
@pytest.mark.parametrize("family", [llama, mixtral])
@pytest.mark.parametrize("options", [{"precision": "fp8"}, {"precision": "mxfp8"}, {"recompute": "mlp"}, {}])
def test_offloading_changes_no_bit(family, options):
    model = stretto.patch(tiny(family).bfloat16(), **options)
    if not options:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    wanted = step(model, models_loss)[0]
    found, shapes = step(model, models_loss, offloader_for(model))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert shapes
