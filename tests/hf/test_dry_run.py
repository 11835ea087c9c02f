"""A patched model's first call compiles its kernels in parallel, after a dry run on meta tensors."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stretto
from stretto._core import kernel_listing
from stretto._patching import capture, rehearsal
from stretto.hf import _attention_kernels
from tests.support.models import MIXTURES, gemma3, llama, olmo2, qwen2, qwen3, tokens, with_lora

BF16 = torch.bfloat16


@pytest.fixture
def dry_runs(monkeypatch):
    """Collects the sources that each dry run would compile, and turns dry runs on for every device."""
    found = []
    monkeypatch.setattr(rehearsal, "needs_kernels", lambda tensor: True)
    monkeypatch.setattr(rehearsal, "_rehearsed_calls", {})
    _attention_kernels._start.cache_clear()
    capture._capture_for.cache_clear()
    monkeypatch.setattr(rehearsal, "start_compiling", lambda kernels: found.append(sources_of(kernels)))
    return found


def sources_of(kernels):
    return {(kernel.name, kernel.source) for kernel in kernels if kernel.source}


def gpu_autocast():
    return rehearsal.in_mode((True, BF16))


def freeze(*parts):
    def prepare(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(part in name for part in parts))

    return prepare


def checkpoint(reentrant):
    return lambda model: model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def meta_step(
    family, dtype=BF16, shape=(2, 64), prepare=None, around=contextlib.nullcontext, changes=None, **options
):
    """The sources of all the kernels that a step launches."""
    model = stretto.patch(family("meta", dtype, **changes or {}))
    model.model.rotary_emb.to("meta")
    if prepare is not None:
        prepare(model)
    ids = tokens("meta", shape)
    # Given a 4-D mask, transformers reads no tensor's values, which meta tensors do not have.
    mask = torch.empty(shape[0], 1, shape[1], shape[1], dtype=torch.bool, device="meta")
    with kernel_listing.recording() as launched:
        with around():
            loss = model(ids, mask, labels=ids, use_cache=False, **options).loss
        if loss.requires_grad:
            loss.backward()
    return sources_of(launched)


STEPS = {
    "plain": {},
    "fp16": {"dtype": torch.float16},
    "fp32": {"dtype": torch.float32},
    "autocast": {"dtype": torch.float32, "around": gpu_autocast},
    "biases": {"changes": {"attention_bias": True, "mlp_bias": True}},
    "ragged": {"shape": (3, 67)},
    "one row": {"shape": (1, 67)},
    "positions for each row": {"position_ids": torch.empty(2, 64, dtype=torch.long, device="meta")},
    "several chunks": {"shape": (8, 2048)},
    "summed loss": {"num_items_in_batch": 5},
    "frozen embeddings": {"prepare": freeze("embed_tokens")},
    "frozen layer": {"prepare": freeze("embed_tokens", "layers.0")},
    "frozen norms and head": {"prepare": freeze("norm", "lm_head")},
    "no gradients": {"around": torch.no_grad},
    "inference": {"around": torch.inference_mode},
    "checkpointing": {"prepare": checkpoint(False)},
}


@pytest.mark.parametrize("step", STEPS)
def test_exactly_the_steps_kernels_are_precompiled(dry_runs, step):
    launched = meta_step(qwen3, **STEPS[step])
    assert launched and set().union(*dry_runs) == launched


def lora(**options):
    pytest.importorskip("peft")
    return lambda model: with_lora(model, **options)


@pytest.mark.parametrize("family", [llama, qwen2, gemma3, olmo2, *MIXTURES])
def test_other_families_are_precompiled(dry_runs, family):
    launched = meta_step(family)
    assert launched and set().union(*dry_runs) == launched


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_adapters_are_precompiled(dry_runs, dropout):
    launched = meta_step(llama, prepare=lora(lora_dropout=dropout))
    assert "stretto_map_adapter_weight" in dict(launched) and set().union(*dry_runs) == launched


def test_reentrant_checkpointing_precompiles_again_with_gradients(dry_runs):
    launched = meta_step(llama, prepare=checkpoint(True))
    assert set().union(*dry_runs) == launched


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_starts_to_compile_before_the_first_trace(dry_runs, dropout):
    model, ids = llama("meta", BF16, attention_dropout=dropout), tokens("meta", (8, 4096))
    stretto.patch(model.train()).model.rotary_emb.to("meta")
    with kernel_listing.recording() as launched:
        model(ids, labels=ids).loss.backward()
    assert dry_runs[0] == sources_of(each for each in launched if "attention" in each.name)


def test_layers_and_later_calls_share_one_dry_run(dry_runs):
    model = stretto.patch(llama(num_hidden_layers=3))
    for _ in range(2):
        ids = tokens(shape=(2, 16))
        model(ids, labels=ids).loss.backward()
    assert len(dry_runs) == len(["attention", "layer", "final norm", "loss"])


def test_the_caller_sees_nothing_of_it(dry_runs):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen[-1].append(function)
            return function(*args, **kwargs or {})

    def pack(tensor):
        seen[-1].append(tensor.shape)
        return tensor

    model, ids = stretto.patch(qwen3()), tokens()
    random_state = torch.get_rng_state()
    for _ in range(2):
        seen.append([])
        with Watcher(), torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(ids, labels=ids)
    assert len(dry_runs) == 4 and seen[0] == seen[1]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cuda")


def test_a_recording_holds_only_its_own_threads_calls():
    x = torch.empty(64, 64, dtype=BF16, device="meta")
    with kernel_listing.recording() as found:
        other = threading.Thread(target=stretto.linear, args=(x, x, torch.relu))
        other.start()
        other.join()
    assert not found


def test_a_bad_call_raises_its_own_error(dry_runs):
    with pytest.raises(RuntimeError, match="must match the size"):
        stretto.patch(llama()).model.norm(torch.ones(2, 5))


# This runs in a new process, because a process remembers the kernels that it has compiled.
FIRST_STEP = """
import sys, torch, stretto
from tests.support import models
from stretto import _native
from stretto._core import parallel_compile

autocast = sys.argv[2] == "autocast"
model = stretto.patch(getattr(models, sys.argv[1])("cuda", torch.float32 if autocast else torch.bfloat16))
ids = models.tokens("cuda", (3, 1501))
around = lambda: torch.autocast("cuda", torch.bfloat16, enabled=autocast)
for _ in range(2):
    models.loss_and_gradients(model, ids, around)
for each in parallel_compile._started.values():
    each.result()
print(len(parallel_compile._started), sum(_native.compile_counts()))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("case", [("llama", "bf16"), ("qwen3", "autocast")], ids=str)
def test_a_first_step_compiles_everything_ahead(tmp_path, case):
    environment = {**os.environ, "STRETTO_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FIRST_STEP, *case]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    ahead, in_all = map(int, printed.split())
    assert ahead == in_all > 0
