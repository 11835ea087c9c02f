"""`stretto quantize`."""

import pytest
import torch

import stretto
from tests.support.checkpoints import SMALL, assert_close_logits, change_tensors, files_in
from tests.support.models import llama, mixtral, small_model
from tests.support.serving import byte_tokenizer

TEXT = "Grüße aus einem Text,\nder zwei Zeilen hat.\n" * 3


def saved(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_it_writes_what_quantize_model_gives(run, device, tmp_path):
    source, output = saved(mixtral(**SMALL), tmp_path / "source"), tmp_path / "new" / "nvfp4"
    (tmp_path / "text").write_text(TEXT, "utf-8-sig", newline="\r\n")
    status, _, errors = run(
        "quantize", source, output, "--calibration", tmp_path / "text", "--device", device
    )
    assert status == 0 and "Quantizing to nvfp4 with 136 tokens: 100%" in errors
    assert files_in(output).keys() >= files_in(source).keys() - {"model.safetensors"}
    assert files_in(output)["tokenizer.json"] == files_in(source)["tokenizer.json"]
    wanted = stretto.quantize_model(stretto.from_pretrained(source, device=device), calibration=TEXT)
    # A GPU's embeddings and RoPE tables may round otherwise than those that the command computes on the host.
    assert_close_logits(stretto.from_pretrained(output, device=device), wanted, 0 if device == "cpu" else 0.3)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("the same folder", "exists and is not an empty folder"),
        ("no text", "cannot be read: No such file"),
        ("UTF-16", "is not UTF-8 text"),
        ("fp8", "--calibration is only for nvfp4"),
        ("a width", "it has 72 columns"),
        ("another family", "has no Llama"),
        ("a missing weight", "lacks 1 weights, such as model.norm.weight"),
        ("NaN", "o_proj.weight, because it holds NaN"),
    ],
)
def test_it_names_what_is_wrong_and_writes_nothing(run, tmp_path, problem, message):
    sizes = {**SMALL, "intermediate_size": 72 if problem == "a width" else 64}
    source = saved(
        small_model("Granite", **sizes) if problem == "another family" else llama(**sizes), tmp_path / "a"
    )
    if problem == "a missing weight":
        change_tensors(source, lambda tensors: tensors.pop("model.norm.weight"))
    if problem == "NaN":
        change_tensors(
            source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].fill_(torch.nan)
        )
    (tmp_path / "text").write_text(TEXT, "utf-16")
    options = {
        "no text": ["--calibration", tmp_path / "absent"],
        "UTF-16": ["--calibration", tmp_path / "text"],
        "fp8": ["--calibration", tmp_path / "text", "--format", "fp8"],
    }
    before, output = files_in(tmp_path), source if problem == "the same folder" else tmp_path / "b"
    status, _, errors = run("quantize", source, output, *options.get(problem, []))
    assert status == 2 and message in errors and files_in(tmp_path) == before
