"""The demo, the examples and the Python code in the docs all run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import attention_variants, demo, epilogues

ROOT = Path(__file__).parents[2]
TEXT = "Größe, naïve — 文字\nand a second line.\n"


@pytest.mark.parametrize("epilogue", epilogues.EPILOGUES, ids=lambda each: each.__name__)
def test_epilogue_examples(device, epilogue):
    assert epilogues.largest_error(epilogue, device) < 0.02


@pytest.mark.parametrize("variant", attention_variants.VARIANTS, ids=lambda each: each.__name__)
def test_attention_variants(device, variant):
    assert attention_variants.largest_error(variant, device, heads=2, length=256) < 0.01


def held_out_losses(output):
    return [
        float(re.search(rf"^{name} +\S+ +(\S+)", output, re.MULTILINE)[1]) for name in ("stock", "stretto")
    ]


def test_the_demo_learns_the_same_as_unpatched(tmp_path):
    command = [sys.executable, ROOT / "examples/demo.py", "--steps", "30", "--plot", tmp_path / "curves.png"]
    output = subprocess.run(
        command, capture_output=True, text=True, check=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    ).stdout
    unpatched, ours = held_out_losses(output)
    assert unpatched < 5.8  # An untrained model has 6.2.
    assert ours == pytest.approx(unpatched, rel=1e-3)
    assert "4 of 4 parts are fused" in output
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_the_demo_in_a_low_precision(tmp_path, monkeypatch, capsys, operations, precision):
    options = ["--steps", "30", "--precision", precision, "--plot", str(tmp_path / "curves.png")]
    monkeypatch.setattr(sys, "argv", ["demo.py", *options])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    demo.main()
    output = capsys.readouterr().out
    unpatched, ours = held_out_losses(output)
    assert unpatched < 5.8 and ours == pytest.approx(unpatched, rel=0.01)
    assert f"fused, in {precision}" in output
    assert operations.count(f"after_attention_backward:{precision}") == 30 * demo.CPU.layers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_demo_reads_text_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    assert demo.read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Größe".encode("cp1252"), "Save it as UTF-8"),
        ("ab".encode("utf-16-le"), "NUL bytes"),
        (None, "cannot be read"),
    ],
)
def test_the_demo_names_what_is_wrong_with_a_file(tmp_path, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        demo.read_text(tmp_path / "text")


@pytest.mark.parametrize("text", ["", TEXT])
def test_the_demo_refuses_too_little_text(text):
    with pytest.raises(SystemExit, match="longer file"):
        demo.make_batches(text, demo.CPU, 10)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], path
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "tutorial",
                "models",
                "attention",
                "attention-mods",
                "recurrent",
                "loss",
                "muon",
                "moe",
                "low-precision",
                "qlora",
                "serving",
                "embeddings",
            )
        ),
    ],
)
def test_code_in_the_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    names = {}
    for block in blocks:
        exec(block, names)
    assert all(each.isfinite().all() for each in names.values() if isinstance(each, torch.Tensor))
