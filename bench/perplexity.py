"""A pretrained model's perplexity in bf16 and after `quantize_model` to each format. It needs no GPU."""

import argparse
import copy
import math
import platform
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import stretto
from bench.harness.results import Row
from bench.tables import table
from examples import demo

# Each pair is the format of the weights and that of the activations, where None keeps bf16.
_FORMATS = [(each, rounding) for each in ("fp8", "mxfp8", "nvfp4") for rounding in (None, each)]


def spread_passages(tokens: Tensor, count: int, length: int) -> Tensor:
    """Cuts `count` passages that do not overlap, spaced evenly through the text."""
    if count < 1 or length < 2 or count * length > len(tokens):
        raise ValueError(
            f"--passages is {count} and --length is {length}, but they must be at least 1 and 2, with a "
            f"product of at most the text's {len(tokens)} tokens"
        )
    return tokens.unfold(0, length, len(tokens) // count)[:count]


@torch.no_grad()
def perplexity(model: Any, passages: Tensor) -> float:
    losses = [model(ids, labels=ids, use_cache=False).loss.item() for ids in passages.split(1)]
    return math.exp(statistics.mean(losses))


def _row(model: Any, passages: Tensor, weights: str, activations: str) -> Row:
    layers = model.model.layers
    row = {
        "weights": weights,
        "activations": activations,
        "layers' MiB": sum(each.nbytes for each in (*layers.parameters(), *layers.buffers())) / 2**20,
        "perplexity": perplexity(model, passages),
    }
    print(row, file=sys.stderr)
    return row


def measure(model: Any, passages: Tensor, calibration: Tensor) -> list[Row]:
    """A row for the unquantized model, one for each pair of formats, and one for calibrated NVFP4."""
    rows = [_row(model, passages, "bf16", "bf16")]
    for format, precision in _FORMATS:
        quantized = stretto.quantize_model(copy.deepcopy(model), format, precision=precision)
        rows.append(_row(quantized, passages, format, precision or "bf16"))
    calibrated = stretto.quantize_model(copy.deepcopy(model), "nvfp4", calibration=calibration)
    rows.append(_row(calibrated, passages, "nvfp4, calibrated", "bf16"))
    return [row | {"over bf16": row["perplexity"] / rows[0]["perplexity"]} for row in rows]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a folder")
    parser.add_argument("--text", type=Path, help="a text file; by default Python's language reference")
    parser.add_argument("--passages", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024, help="of a passage, in tokens")
    parser.add_argument("--calibration", type=Path, help="another text file; by default Python's library")
    parser.add_argument("--calibration-passages", type=int, default=16)
    arguments = parser.parse_args(argv)
    text = demo.read_text(arguments.text) if arguments.text else demo.built_in_text(with_code=False)
    code = demo.built_in_text(with_code=True).removeprefix(demo.built_in_text(with_code=False))
    other = demo.read_text(arguments.calibration) if arguments.calibration else code
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        passages, calibration = (
            spread_passages(torch.tensor(tokenizer(each, verbose=False).input_ids), count, arguments.length)
            for each, count in ((text, arguments.passages), (other, arguments.calibration_passages))
        )
        model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(table(measure(model.to(device), passages.to(device), calibration)))
    print(
        f"\n{arguments.model}, on {arguments.passages} passages of {arguments.length} tokens from "
        f"{arguments.text or f'the language reference of Python {platform.python_version()}'}, "
        f"calibrated on {arguments.calibration_passages} from {arguments.calibration or 'its library'}; "
        f"{torch.cuda.get_device_name() if device == 'cuda' else 'the CPU back end'}."
    )


if __name__ == "__main__":
    main()
