"""`stretto precompile` compiles the kernels that training will launch."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import stretto
from stretto._cli import main, precompile
from stretto._cli.steps import PRECISIONS
from stretto._core import kernel_listing, runtime
from stretto._core.arguments import on_meta
from tests.support.models import gemma3, llama, mixtral, qwen3_moe, tokens
from tests.support.slow import slow

SMALL = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128, "vocab_size": 256}


def train_and_evaluate(model, precision, shapes):
    for shape in shapes:
        ids = tokens(model.device, shape) % model.config.vocab_size
        with precision.around(model.device):
            loss = model(ids, labels=ids, num_items_in_batch=torch.tensor(5)).loss
        loss.backward()
        with torch.no_grad(), precision.around(model.device):
            model(ids, labels=ids)


def config_of(family, folder):
    family("meta", **SMALL).config.to_json_file(folder / "config.json")
    return str(folder / "config.json")


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        (llama, "bf16", {}),
        (llama, "autocast", {"recompute": "mlp"}),
        slow(gemma3, "autocast", {"recompute": "mlp"}),
        slow(qwen3_moe, "autocast", {}),
        (mixtral, "bf16", {"precision": "fp8"}),
        slow(llama, "fp16", {}),
        slow(llama, "autocast", {"precision": "fp8"}),
        slow(qwen3_moe, "bf16", {"recompute": "mlp"}),
    ],
)
def test_it_asks_for_the_kernels_of_real_calls(monkeypatch, tmp_path, family, dtype, options):
    """A model trains on the CPU, and each of its calls is planned for Hopper too."""
    asked = set()
    monkeypatch.setattr(precompile, "compile_all", lambda found: asked.update(each.source for each in found))
    monkeypatch.setattr(precompile._native, "needs_compiling", lambda *_: False)
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert main(["precompile", config_of(family, tmp_path), "--dtype", dtype, *flags]) == 0

    def also_on_meta(*call, launch=runtime.launch):
        launch(*tree_map_only(Tensor, on_meta, call))
        launch(*call)

    monkeypatch.setattr(runtime, "launch", also_on_meta)
    model = stretto.patch(family("cpu", PRECISIONS[dtype].weights, **SMALL), **options)
    with kernel_listing.recording() as launched:
        train_and_evaluate(model, PRECISIONS[dtype], [(1, 37), (2, 64), (3, 21)])
    assert launched and [each.name for each in launched if each.source and each.source not in asked] == []


@pytest.fixture
def one_small_kernel(monkeypatch, tmp_path):
    """Replaces a model's kernels, which take a minute to compile on two cores, with one small kernel."""

    def smallest(*arguments, found=precompile.kernels_of_training):
        kernel = min(found(*arguments), key=lambda each: len(each.source))
        # A kernel that this process has compiled before would not be stored again.
        return [dataclasses.replace(kernel, source=f"{kernel.source}// {tmp_path}\n")]

    monkeypatch.setattr(precompile, "kernels_of_training", smallest)
    monkeypatch.setenv("STRETTO_CACHE_DIR", str(tmp_path / "cache"))
    return ["precompile", config_of(llama, tmp_path)]


def test_it_fills_the_cache_once(one_small_kernel, tmp_path, capsys):
    for new in (1, 0):
        assert main(one_small_kernel) == 0
        output = capsys.readouterr().out
        assert f"{new} of them new" in output and f"{tmp_path / 'cache'}, 1 entry" in output


def test_it_fails_if_the_kernels_do_not_stay(one_small_kernel, monkeypatch, capsys):
    monkeypatch.setattr(precompile, "compile_all", lambda found: None)
    assert main(one_small_kernel) == 2
    assert "1 of the 1 kernels did not stay in the cache" in capsys.readouterr().err


def test_it_refuses_a_cache_that_cannot_be_written(one_small_kernel, tmp_path, capsys):
    (tmp_path / "cache").touch()
    assert main(one_small_kernel) == 2
    assert "cannot be written" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::stretto.FusionWarning")
def test_it_takes_a_model_that_is_unlike_llama(one_small_kernel, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1}')
    assert main(["precompile", str(tmp_path)]) == 0
    assert "2 of 2 parts are fused" in capsys.readouterr().out


# This runs in a new process, because a process remembers the kernels that it has compiled.
TRAINING = """
import sys, stretto
from tests.cli import test_precompile as test
from tests.support import models
precision = test.PRECISIONS[sys.argv[2]]
model = stretto.patch(getattr(models, sys.argv[1])("cuda", precision.weights, **test.SMALL))
test.train_and_evaluate(model, precision, [(1, 777), (3, 1501), (8, 1024)])
print(*stretto._native.compile_counts())
"""


@pytest.mark.hopper
@pytest.mark.parametrize(("family", "dtype"), [(llama, "bf16"), (qwen3_moe, "autocast")])
def test_training_compiles_nothing_after_it_ran_without_a_gpu(tmp_path, family, dtype):
    cache = tmp_path / "cache"
    environment = {**os.environ, "STRETTO_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "stretto", "precompile", config_of(family, tmp_path), "--dtype", dtype]
    subprocess.run(command, env={**environment, "CUDA_VISIBLE_DEVICES": ""}, check=True)
    entries = set(cache.iterdir())
    command = [sys.executable, "-c", TRAINING, family.__name__, dtype]
    compiled, from_disk = map(int, subprocess.check_output(command, env=environment, text=True).split())
    assert compiled == 0 < from_disk and set(cache.iterdir()) == entries
