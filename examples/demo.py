"""Trains a Llama on real text twice from one seed, stock and then patched, and compares the two runs."""

import argparse
import codecs
import dataclasses
import gc
import math
import re
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer  # type: ignore[import-untyped]
from torch import Tensor
from torch.optim import Optimizer
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

import stretto

HELD_OUT_BATCHES = 4
UNTIMED_STEPS = 3  # The first steps compile kernels and fill PyTorch's allocator.


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    vocabulary: int
    batch: int
    length: int
    learning_rate: float


CPU = Size(width=128, layers=2, vocabulary=512, batch=8, length=64, learning_rate=2e-3)
SMALL_GPU = Size(width=768, layers=6, vocabulary=8192, batch=4, length=1024, learning_rate=4e-4)
LARGE_GPU = Size(width=2048, layers=8, vocabulary=32768, batch=8, length=1024, learning_rate=1e-4)


@dataclasses.dataclass(frozen=True)
class Run:
    losses: list[float]
    held_out_loss: float
    tokens_per_second: float
    peak_gib: float


def read_text(path: Path) -> str:
    marks = {
        codecs.BOM_UTF32_LE: "utf-32",
        codecs.BOM_UTF32_BE: "utf-32",
        codecs.BOM_UTF16_LE: "utf-16",
        codecs.BOM_UTF16_BE: "utf-16",
    }
    try:
        data = path.read_bytes()
        text = data.decode(next((name for mark, name in marks.items() if data.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        sys.exit(f"--text {path} cannot be read: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"--text {path} is not {error.encoding} text: see byte {error.start}. Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"--text {path} holds NUL bytes: it is binary, or UTF-16 without a BOM. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)


def built_in_text(with_code: bool) -> str:
    """The language reference that comes with Python, and for a large model its library's source too."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")) if with_code else []
    return "\n".join(
        [*topics.values(), *(file.read_text(encoding="utf-8", errors="replace") for file in files)]
    )


def make_batches(text: str, size: Size, steps: int) -> tuple[Tensor, Tensor]:
    """Training batches for every step, and held-out batches from passages that they never include."""
    tokenizer = ByteLevelBPETokenizer()
    lines = text.splitlines(keepends=True)
    tokenizer.train_from_iterator(lines, vocab_size=size.vocabulary, show_progress=False)
    tokens = torch.tensor(
        [token for line in tokenizer.encode_batch(lines) for token in line.ids], dtype=torch.long
    )
    count = len(tokens) // size.length
    if count < 2:
        sys.exit(
            f"The text has {len(tokens)} tokens, but the demo needs {2 * size.length}. Give it a longer file."
        )
    generator = torch.Generator().manual_seed(0)
    passages = tokens[: count * size.length].view(count, size.length)[
        torch.randperm(count, generator=generator)
    ]
    split = min(HELD_OUT_BATCHES * size.batch, math.ceil(count / 10))
    chosen = torch.randint(split, count, (steps, size.batch), generator=generator)
    return passages[chosen], passages[
        torch.arange(HELD_OUT_BATCHES * size.batch).view(-1, size.batch) % split
    ]


def build_model(size: Size, device: str, seed: int = 0) -> LlamaForCausalLM:
    config = LlamaConfig.from_dict(
        {
            "hidden_size": size.width,
            "intermediate_size": 4 * size.width,
            "num_hidden_layers": size.layers,
            "num_attention_heads": size.width // 64,
            "num_key_value_heads": max(size.width // 256, 1),
            "vocab_size": size.vocabulary,
            "max_position_embeddings": size.length,
            "use_cache": False,
        }
    )
    torch.manual_seed(seed)
    with torch.device(device):
        return LlamaForCausalLM(config)


def reset_peak_memory(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_gib(device: str) -> float:
    """On the CPU it is that of the whole process."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20


def autocast(device: str) -> torch.autocast:
    """On a GPU the weights are fp32 and the GEMMs bf16, as in most training runs."""
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def stepper(model: LlamaForCausalLM, optimizers: list[Optimizer], steps: int) -> Callable[[Tensor], Tensor]:
    """Returns a function that trains on one batch, and gives its loss."""
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min(5 * (step + 1) / steps, 1.25 * (1 - step / steps), 1)
        )
        for optimizer in optimizers
    ]

    def step(batch: Tensor) -> Tensor:
        with autocast(batch.device.type):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return loss

    return step


def evaluate(model: LlamaForCausalLM, batches: Tensor) -> float:
    with torch.no_grad(), autocast(batches.device.type):
        return statistics.mean(model(batch, labels=batch).loss.item() for batch in batches)


def adamw(model: LlamaForCausalLM, size: Size) -> Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=size.learning_rate, betas=(0.9, 0.95), fused=True)


def train(name: str, size: Size, batches: Tensor, held_out: Tensor, precision: str | None = None) -> Run:
    device = batches.device.type
    reset_peak_memory(device)
    model = build_model(size, device)
    if name == "stretto":
        stretto.patch(model, precision=precision)
        with autocast(device):
            print(stretto.explain(model))

    step = stepper(model, [adamw(model, size)], len(batches))
    losses, seconds = [], []
    for batch in (progress := tqdm(batches, desc=f"{name:7}", unit="step")):
        start = time.perf_counter()
        losses.append(step(batch).item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)

    peak = peak_memory_gib(device)
    speed = batches[0].numel() / statistics.mean(seconds[UNTIMED_STEPS:])
    return Run(losses, evaluate(model, held_out), speed, peak)


def report(runs: dict[str, Run], plot: Path) -> None:
    print(f"\n{'':8}{'last loss':>12}{'held-out loss':>16}{'tokens/s':>12}{'peak GiB':>12}")
    for name, run in runs.items():
        print(
            f"{name:8}{run.losses[-1]:12.4f}{run.held_out_loss:16.4f}{run.tokens_per_second:12,.0f}{run.peak_gib:12.2f}"
        )
    stock, ours = runs["stock"], runs["stretto"]
    print(
        f"Stretto's last loss differs by {ours.losses[-1] / stock.losses[-1] - 1:+.2%} "
        f"and its held-out loss by {ours.held_out_loss / stock.held_out_loss - 1:+.2%}, "
        f"at {ours.tokens_per_second / stock.tokens_per_second:.2f} times the speed."
    )

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(stock.losses, label="stock", linewidth=3, color="silver")
    axes.plot(ours.losses, label="stretto.patch", linewidth=1, color="crimson")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    figure.savefig(plot, dpi=150)
    print(f"Both curves are in {plot}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="a text file to train on; by default Python's own documentation"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--precision", choices=("fp8", "mxfp8"), help="of the patched model's layers")
    parser.add_argument("--plot", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()
    if arguments.steps <= UNTIMED_STEPS:
        parser.error(f"--steps is {arguments.steps}, but must be more than {UNTIMED_STEPS}")
    if not arguments.plot.parent.is_dir() or arguments.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(
            f"--plot is {arguments.plot}, but must be a .png, .svg or .pdf file in a folder that exists"
        )

    if torch.cuda.is_available():
        device, size = "cuda", LARGE_GPU if torch.cuda.mem_get_info()[0] > 36 * 2**30 else SMALL_GPU
        print(f"On {torch.cuda.get_device_name()}: {size}")
    else:
        device, size = "cpu", CPU
        print(f"No GPU, so a tiny model checks the maths on the CPU back end, not the speed: {size}")
    text = built_in_text(with_code=device == "cuda") if arguments.text is None else read_text(arguments.text)
    batches, held_out = (each.to(device) for each in make_batches(text, size, arguments.steps))
    runs = {name: train(name, size, batches, held_out, arguments.precision) for name in ("stock", "stretto")}
    report(runs, arguments.plot)


if __name__ == "__main__":
    main()
