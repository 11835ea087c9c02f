"""A pretrained model on real text. Its activations have outliers that random weights lack."""

import copy
import json
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import stretto
from tests.support import real_checkpoint
from tests.support.accuracy import assert_as_accurate
from tests.support.training import trainer_options

BF16 = torch.bfloat16
STEPS = 3
# Most of either error comes from how a few outliers happen to round, so it is averaged over these scales of
# the input.
SCALES = torch.linspace(1, 1.25, 32).tolist()
TOLERANCES = {"loss": 1e-5, "logits": 1e-4}
# The first step agrees to 2e-5. Training then draws the models apart, by about three times a step.
GRADIENT_TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return real_checkpoint.load()
    except OSError as error:
        pytest.skip(f"{real_checkpoint.NAME} cannot be fetched: {str(error).splitlines()[0]}")


@pytest.fixture(scope="module")
def recorded_layers(request):
    if path := os.environ.get(real_checkpoint.RECORDING_VARIABLE):
        return torch.load(path, weights_only=True)
    return real_checkpoint.record_layers(*request.getfixturevalue("checkpoint"))


def run_layer(layer, recording, scale):
    layer.zero_grad()
    like = next(layer.parameters())
    x = (recording["x"] * scale).to(like).requires_grad_()
    y = layer(x, position_embeddings=tuple(each.to(like) for each in recording["tables"]))
    y.backward(recording["upstream"].to(like))
    # The outliers sit in each sequence's first token, and would hide any error in the others.
    later_tokens = {"output after the first token": y[:, 1:], "x after the first token": x.grad[:, 1:]}
    weights = {name: each.grad for name, each in layer.named_parameters()}
    return {"output": y, "x": x.grad, **later_tokens, **weights}


def at_all_scales(layer, recording):
    scales = SCALES[::4] if next(layer.parameters()).is_cpu else SCALES
    runs = [run_layer(layer, recording, scale) for scale in scales]
    return {name: torch.stack([run[name].detach() for run in runs]) for name in runs[0]}


@pytest.mark.parametrize("role", ["makes", pytest.param("takes", marks=pytest.mark.slow)])
def test_a_layer_with_outliers(device, operations, recorded_layers, role):
    recording = recorded_layers[role]
    config = LlamaConfig.from_dict(json.loads(recording["config"]), attn_implementation="sdpa")
    unpatched = LlamaDecoderLayer(config, recording["index"]).to(device, BF16)
    unpatched.load_state_dict(recording["weights"])
    patched = stretto.patch(copy.deepcopy(unpatched))

    exact, found = (
        at_all_scales(copy.deepcopy(unpatched).double(), recording),
        at_all_scales(patched, recording),
    )
    for name, eager in at_all_scales(unpatched, recording).items():
        assert_as_accurate(found[name], eager, exact[name], BF16, name, by_draw=True)
    sizes = (exact["output"] if role == "makes" else recording["x"]).abs()
    assert sizes.max() > 1000 * sizes.median()
    assert {"before_attention_backward", "after_attention_backward"} <= set(operations)
    if device == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert [part.detail for part in stretto.explain(patched).parts] == ["on the GPU"]


def largest(tensor):
    return torch.stack(tensor.aminmax()).abs().max()


def assert_close(name, found, wanted, tolerance):
    difference = found - wanted
    assert difference.norm() <= tolerance * wanted.norm(), f"{name} by norm"
    assert largest(difference) <= tolerance * largest(wanted), f"{name} by worst element"


def loss_in_fp64(logits, labels, **_):
    """PyTorch's fp32 softmax over this vocabulary is off by enough to move some gradients by 1e-3."""
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).double(), labels[:, 1:].flatten())


def train(model, ids):
    """Yields each step's results, and takes the step once they have been looked at."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(STEPS):
        output = model(ids, labels=ids)
        output.loss.backward()
        gradients = {name: each.grad for name, each in model.named_parameters()}
        yield {"loss": output.loss.detach(), "logits": output.logits.detach(), **gradients}
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)


@pytest.mark.filterwarnings("error::stretto.FusionWarning")
def test_the_main_job_with_default_arguments(checkpoint, tmp_path, operations, monkeypatch):
    """`from_pretrained`, `patch` and TRL's SFT trainer, in the checkpoint's bf16."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    tokenizer = AutoTokenizer.from_pretrained(real_checkpoint.NAME)
    texts = [tokenizer.decode(checkpoint[1][200 + 40 * row :][: 18 + 3 * row]) for row in range(4)]
    options = trainer_options(
        tmp_path,
        max_steps=2,
        gradient_accumulation_steps=1,
        learning_rate=1e-3,
        use_cpu=not torch.cuda.is_available(),
    )

    def run(prepare):
        model = prepare(AutoModelForCausalLM.from_pretrained(real_checkpoint.NAME))
        data = datasets.Dataset.from_dict({"text": texts})
        trainer = trl.SFTTrainer(model, trl.SFTConfig(**options), train_dataset=data)
        trainer.train()
        return model, [entry["loss"] for entry in trainer.state.log_history[:-1]]

    try:
        with mock.patch.dict(os.environ):
            (patched, losses), (_, unpatched) = run(stretto.patch), run(lambda model: model)
    finally:
        pytest.importorskip("accelerate").state.AcceleratorState._reset_state(reset_partial_state=True)
    assert len(unpatched) == 2 and losses == pytest.approx(unpatched, rel=0.01)
    assert all(part.fused and "stock" not in part.detail for part in stretto.explain(patched).parts)
    counts = [
        operations.count(f"{name}_backward") for name in ("after_attention", "rms_norm", "token_logprobs")
    ]
    assert counts == [2 * len(patched.model.layers), 2, 2]


@pytest.mark.slow
def test_fine_tuning_follows_the_unpatched_model(checkpoint, operations):
    model, tokens = checkpoint
    ids = tokens[200:248].view(2, -1)
    patched, unpatched = stretto.patch(copy.deepcopy(model)), copy.deepcopy(model)
    unpatched.loss_function = loss_in_fp64
    losses = []
    for found, wanted in zip(train(patched, ids), train(unpatched, ids), strict=True):
        for name in wanted:
            tolerance = TOLERANCES.get(name, GRADIENT_TOLERANCE)
            assert_close(f"step {len(losses)}, {name}", found[name], wanted[name], tolerance)
        losses.append(found["loss"].item())
    # Random weights would start at 10.8.
    assert losses[0] < 5 and losses[-1] < 0.9 * losses[0]
    assert operations.count("after_attention_backward") == STEPS * len(model.model.layers)
    assert operations.count("cross_entropy_backward") == STEPS
