"""`save_pretrained` writes what Stretto, transformers and vLLM read, or leaves the folder as it was."""

import copy
import gc
import json
import os
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file

import stretto
from stretto.hf._checkpoints import writing
from tests.support.architectures import tiny_model
from tests.support.checkpoints import (
    SMALL,
    assert_close_logits,
    files_in,
    fine_grained,
    formats_in,
    gpt_oss,
    modelopt,
    mxfp4,
    publish,
)
from tests.support.models import gemma3, llama, mixtral, qwen2, qwen3_moe

E4M3 = torch.float8_e4m3fn
slow = pytest.mark.slow


def quantized(family, format="nvfp4", *place, **changes):
    inner = {"moe_intermediate_size": 64, "num_experts": 3} if family is qwen3_moe else {}
    return stretto.quantize_model(family(*place, **{**SMALL, **inner, **changes}), format)


@pytest.mark.parametrize(
    ("family", "format"), [(gemma3, "nvfp4"), (mixtral, "nvfp4"), (qwen3_moe, "fp8"), (qwen2, "mxfp8")]
)
def test_there_and_back(device, tmp_path, family, format):
    model = quantized(family, format, device, torch.bfloat16)
    model.generation_config.eos_token_id, model.generation_config.temperature = [2, 7], 0.6
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert not hasattr(model.config, "quantization_config")
    loaded = stretto.from_pretrained(tmp_path, device=device)
    assert formats_in(loaded) == {format} and loaded.generation_config.eos_token_id == [2, 7]
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family is gemma3)
    assert_close_logits(loaded, model, 0)
    loaded.save_pretrained(tmp_path)
    assert not list(tmp_path.rglob("*-of-*"))
    assert_close_logits(stretto.from_pretrained(tmp_path, device=device), model, 0)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        (qwen2, "nvfp4"),
        (gemma3, "fp8"),
        (qwen3_moe, "fp8"),
        (qwen3_moe, "nvfp4"),
        pytest.param(mixtral, "nvfp4", marks=slow),
        pytest.param(mixtral, "fp8", marks=slow),
        pytest.param(llama, "mxfp8", marks=slow),
    ],
)
def test_transformers_reads_it(tmp_path, family, format):
    """It dequantizes to bf16. The widths end in the middle of a block of FP8."""
    pytest.importorskip("compressed_tensors")
    model = quantized(family, format, "cpu", torch.bfloat16, num_experts_per_tok=3)
    model.save_pretrained(tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and all("_global_scale" in each for each in report["unexpected_keys"])
    assert_close_logits(theirs, model.float(), 0.02)


@slow
def test_a_model_with_a_vision_tower(tmp_path):
    """Its checkpoints have other names than it has, and only its language model is quantized."""
    pytest.importorskip("compressed_tensors")
    model = transformers.AutoModelForCausalLM.from_config(tiny_model("gemma3").config, dtype=torch.bfloat16)
    stretto.quantize_model(model, calibration=torch.randint(100, (2, 50)))
    model.save_pretrained(tmp_path)
    assert "language_model.model.layers.0.mlp.up_proj.weight_packed" in load_file(
        tmp_path / "model.safetensors"
    )
    assert_close_logits(stretto.from_pretrained(tmp_path), model, 0)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close_logits(theirs, model, 0.02)


def test_patch_points_from_transformers_loader_to_ours(tmp_path):
    pytest.importorskip("compressed_tensors")
    quantized(llama).save_pretrained(tmp_path)
    with pytest.warns(stretto.FusionWarning, match=r"load it with stretto\.from_pretrained"):
        stretto.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_what_vllm_expects_of_nvfp4(tmp_path):
    quantized(qwen3_moe).save_pretrained(tmp_path)
    stored = {name: each for file in tmp_path.glob("*.safetensors") for name, each in load_file(file).items()}
    assert (
        json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].keys()
        == stored.keys()
    )
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert settings["ignore"] == ["lm_head", "model.layers.1.mlp.gate"]
    up = "model.layers.1.mlp.experts.2.up_proj."
    assert {name[len(up) :]: (each.dtype, *each.shape) for name, each in stored.items() if up in name} == {
        "weight_packed": (torch.uint8, 64, 64),
        "weight_scale": (E4M3, 64, 8),
        "weight_global_scale": (torch.float32, 1),
    }
    for parent, members in [
        ("1.self_attn", ("q", "k", "v")),
        ("0.mlp", ("gate", "up")),
        ("1.mlp.experts.2", ("gate", "up")),
    ]:
        names = [f"model.layers.{parent}.{each}_proj.weight_global_scale" for each in members]
        assert len({stored[name].item() for name in names}) == 1


def test_fp8_is_written_as_it_was_published(tmp_path):
    publish(mixtral(intermediate_size=128), tmp_path / "old", fine_grained)
    stretto.from_pretrained(tmp_path / "old").save_pretrained(tmp_path / "new")
    old, new = (load_file(tmp_path / each / "model.safetensors") for each in ("old", "new"))
    torch.testing.assert_close(new, old, rtol=0, atol=0)
    settings = json.loads((tmp_path / "new" / "config.json").read_text())["quantization_config"]
    assert settings["weight_block_size"] == [128, 128]
    assert "model.layers.0.block_sparse_moe.gate" in settings["ignored_layers"]


def test_the_method_follows_copies_and_patches_and_holds_no_model(tmp_path):
    original = quantized(llama)
    model, gone = stretto.unpatch(stretto.patch(copy.deepcopy(original))), weakref.ref(original)
    gc.disable()
    try:
        del original
        assert gone() is None
    finally:
        gc.enable()
    model.model.norm.weight.data += 1
    model.save_pretrained(tmp_path, state_dict=model.state_dict(), safe_serialization=True)
    stretto.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert_close_logits(stretto.from_pretrained(tmp_path), model, 0)
    assert len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1


def test_a_changed_bit_is_found(tmp_path):
    quantized(llama).save_pretrained(tmp_path)
    data = bytearray((tmp_path / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(ValueError, match=r"nvfp4-pack-quantized', is damaged: \S+_packed does not match its"):
        stretto.from_pretrained(tmp_path)


def test_a_failed_save_leaves_the_old_folder_whole(tmp_path, monkeypatch):
    llama(**SMALL).save_pretrained(tmp_path, max_shard_size="600KB")
    (tmp_path / "notes.txt").write_text("mine")
    model, before = quantized(llama, num_hidden_layers=1), files_in(tmp_path)
    for owner, name, failure in ((writing, "save_file", OSError), (os, "replace", KeyboardInterrupt)):
        for count in range(100):
            calls, real = iter(range(100)), getattr(owner, name)

            def failing(*arguments, real=real, calls=calls, count=count, failure=failure):
                if next(calls) == count:
                    raise failure
                return real(*arguments)

            with monkeypatch.context() as patched:
                patched.setattr(owner, name, failing)
                try:
                    model.save_pretrained(tmp_path, max_shard_size="600KB")
                except failure:
                    assert files_in(tmp_path) == before
                else:
                    break
        before = files_in(tmp_path)
        assert count >= 2 and before["notes.txt"] == b"mine"
    assert_close_logits(stretto.from_pretrained(tmp_path), model, 0)


def loaded(model, layout, folder):
    publish(model, folder, layout)
    return stretto.from_pretrained(folder)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (
            lambda _: quantized(llama, intermediate_size=72),
            {},
            r"0\.mlp\.down_proj\.weight, because it has 72",
        ),
        (
            lambda at: loaded(llama(**SMALL), modelopt, at),
            {},
            "k_proj.weight, because its global scale is not",
        ),
        (lambda at: loaded(gpt_oss(**SMALL), mxfp4, at), {}, "_proj, because checkpoints of gpt_oss"),
        (lambda _: quantized(llama), {"variant": "small"}, "does not take `variant`"),
        (lambda _: quantized(llama), {"state_dict": {"x": torch.ones(1)}}, "`state_dict` is not the model's"),
    ],
)
def test_a_refusal_writes_nothing(tmp_path, build, options, message):
    model = build(tmp_path / "source")
    with pytest.raises((TypeError, ValueError), match=message):
        model.save_pretrained(tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()
