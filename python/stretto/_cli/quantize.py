"""`stretto quantize`."""

import functools
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from stretto._cli import loading
from stretto._cli.errors import CommandError, is_out_of_memory, summary_of
from stretto._saving import from_pretrained
from stretto.hf._calibration import passages_of
from stretto.hf._checkpoints.contents import check_width
from stretto.hf._checkpoints.files import Source
from stretto.hf._checkpoints.folders import replacing
from stretto.hf._checkpoints.writing import write_model
from stretto.hf._quantizing import sites_in
from stretto.hf._rounding import quantize_layers

# What a folder needs beside the model. They are copied as they are.
_OTHER_FILES = (
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "vocab.json",
        "merges.txt",
        "tekken.json",
    ),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "LICENSE"),
)


def _text_in(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise CommandError(f"--calibration {file} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CommandError(
            f"--calibration {file} is not UTF-8 text: see byte {error.start}. Save it as UTF-8."
        ) from error
    if "\0" in text:
        raise CommandError(f"--calibration {file} holds NUL bytes: it is binary or UTF-16. Save it as UTF-8.")
    return text


def _checked_outline(name: str, format: str) -> Any:
    """Refuses what can be refused before the weights are fetched."""
    source = loading.find(name, None)
    if not source.has_weights:
        raise CommandError(f"{name} is a config without weights. Name a model's folder or a hub name.")
    outline = loading.outline(source, torch.bfloat16)
    for site in sites_in(outline):
        for attribute in site.weight_names:
            check_width(f"{site.name}.{attribute}", format, getattr(site.module, attribute).shape[-1])
    return outline


def _quantize(name: str, folder: Path, format: str, texts: list[str], device: torch.device) -> None:
    outline = _checked_outline(name, format)
    outline.name_or_path = name
    passages = passages_of(outline, texts, None) if texts else []
    model, report = from_pretrained(
        name, attn_implementation=loading.attention_for(outline), output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise CommandError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}. Copy it again, whole."
        )
    label = f"Quantizing to {format}" + (f" with {sum(map(len, passages)):,} tokens" if passages else "")
    quantize_layers(model, format, None, passages, device, functools.partial(tqdm, desc=label, unit="layer"))
    write_model(model, folder)
    for file in _OTHER_FILES:
        if (path := Source(name, {}).path_of(file)) is not None:
            shutil.copyfile(path, folder / file)


def quantize(model: str, output: Path, format: str, calibration: list[Path], device: str | None) -> int:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise CommandError(f"{output} exists and is not an empty folder. Name a new one, or remove it.")
    if calibration and format != "nvfp4":
        raise CommandError(f"--calibration is only for nvfp4, but --format is {format}. Leave it out.")
    texts, where = list(map(_text_in, calibration)), loading.device_named(device)
    try:
        with replacing(output) as folder:
            _quantize(model, folder, format, texts, where)
    except CommandError:
        raise
    except Exception as error:  # transformers, the hub client and safetensors raise many kinds.
        remedy = " Try --device cpu." if is_out_of_memory(error) and where.type == "cuda" else ""
        raise CommandError(f"{model} was not quantized: {summary_of(error)}{remedy}") from error
    size = sum(each.stat().st_size for each in output.rglob("*") if each.is_file())
    print(f"Wrote {output}: {size / 2**20:,.1f} MiB in {format}", file=sys.stderr)
    return 0
