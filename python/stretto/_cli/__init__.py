"""The `stretto` command. `info` and `schedule` do not import transformers."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from stretto import _native
from stretto._cli.batches import LAYOUTS
from stretto._cli.errors import CommandError
from stretto._cli.info import report_on_machine, transformers_problem
from stretto._cli.steps import PRECISIONS
from stretto._cli.tasks import TASKS
from stretto._core.precision import FORMATS, TRAINING_FORMATS
from stretto._schedule.loop import EFFORT, ScheduleError

_MAX_COUNT = 2**24


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_COUNT:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1 to {_MAX_COUNT}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 0 to 65535")
    return int(text)


def _add_serve(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a model's folder")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, metavar="N", help="0 takes any free one (default: 8000)")
    add("--name", help="what clients call the model (default: MODEL as typed)")
    add(
        "--api-key-file",
        type=Path,
        metavar="FILE",
        help="one key a line (default: the key in STRETTO_API_KEY)",
    )
    add("--allow-no-key", action="store_true", help="let other machines in without a key")
    add("--allow-host", action="append", default=[], metavar="NAME", help="another name for the Host header")
    add("--adapter", action="append", default=[], metavar="NAME=PATH", help="serve a LoRA adapter as a model")
    add("--queue", type=_count, metavar="N", help="the most requests that may wait (default: 1024)")
    add("--max-length", type=_count, metavar="N", help="the most tokens of a request (default: the model's)")
    add("--cache-bytes", type=int, metavar="N", help="the memory for keys and values, as for stretto.Engine")
    add("--cache-dtype", choices=["fp8"], help="as for stretto.Engine")
    add("--no-exact", dest="exact", action="store_false", help="as exact=False for stretto.Engine")
    add("--speculate", type=int, default=0, metavar="N", help="how many tokens to guess ahead (default: 0)")
    add("--draft", metavar="MODEL", help="a smaller model that makes those guesses")


def _add_quantize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name or a model's folder")
    add("output", type=Path, metavar="OUTPUT", help="a new or empty folder")
    add("--format", choices=FORMATS, default="nvfp4", help="that of the layers' weights (default: nvfp4)")
    add(
        "--calibration",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="UTF-8 text like what the model will see, which makes nvfp4 more accurate; may be repeated",
    )
    add("--device", help="where to compute: cpu, cuda or cuda:N (default: cuda if there is a GPU)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stretto", description="Checks and prepares Stretto for a model.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "report the card, the libraries, the kernel cache and what to fix"
    commands.add_parser("info", help=summary, description=f"{summary.capitalize()}.")
    summary = "run a model's training step stock and patched, and show the differences, time and memory"
    compare = commands.add_parser("compare", help=summary, description=f"{summary.capitalize()}.")
    add = compare.add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder, or a config file for random weights")
    add("--batch", type=_count, metavar="N", help="sequences in a step (default: 4 on a GPU, 1 on the CPU)")
    add("--sequence", type=_count, metavar="N", help="their length (default: 2048 on a GPU, 128 on the CPU)")
    add(
        "--dtype",
        choices=PRECISIONS,
        help="autocast is fp32 weights under bf16 autocast (default: bf16 on a GPU, fp32 on the CPU)",
    )
    add("--layers", type=_count, metavar="N", help="keep only the first N layers")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    add("--task", choices=TASKS, help="what the model is for (default: what its config names, or language)")
    add(
        "--layout", choices=LAYOUTS, default="full", help="how the rows of a batch are filled (default: full)"
    )
    add("--precision", choices=TRAINING_FORMATS, help="as for stretto.patch")
    add("--recompute", choices=["mlp"], help="as for stretto.patch")
    add("--attention", choices=["stretto", "stock"], default="stretto", help="as for stretto.patch")
    summary = "fill the kernel cache for training a model, without its weights or a GPU"
    add = commands.add_parser("precompile", help=summary, description=f"F{summary[1:]}.").add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config file")
    add("--dtype", choices=PRECISIONS, default="bf16", help="as for compare (default: bf16)")
    add("--precision", choices=TRAINING_FORMATS, help="as for stretto.patch")
    add("--recompute", choices=["mlp"], help="as for stretto.patch")
    summary = "say from its config whether a model can be served on some cards"
    add = commands.add_parser("fit", help=summary, description=f"S{summary[1:]}.").add_argument
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config file")
    add("--gpus", type=_count, default=1, metavar="N", help="the cards that share the model (default: 1)")
    add("--gib", type=_count, default=79, metavar="N", help="each card's memory (default: 79, an H100's)")
    add(
        "--tokens",
        type=_count,
        default=32768,
        metavar="N",
        help="tokens that the cache must hold (default: 32768)",
    )
    summary = "solve a loop's software pipeline, and draw it as a timeline of units and warp groups"
    add = commands.add_parser("schedule", help=summary, description=f"S{summary[1:]}.").add_argument
    add(
        "loop", metavar="LOOP", help="a kernel such as forward:128 or backward:64:heavy, a .toml file, or all"
    )
    add("--table", choices=_native.SCHEDULE_NAMES, help="show this table of the kernel instead of solving")
    add("--groups", type=_count, metavar="N", help="warp groups of the forward pass (default: the kernel's)")
    add("--registers", type=_count, metavar="N", help="what each thread has for tiles")
    add(
        "--effort",
        type=_count,
        default=EFFORT,
        metavar="N",
        help=f"the limit of each try (default: {EFFORT})",
    )
    add("--output", type=Path, metavar="FILE", help="with all, write the solved tables to this C++ header")
    summary = "quantize a model's weights, into a folder that Stretto, transformers and vLLM load"
    _add_quantize(commands.add_parser("quantize", help=summary, description=f"Q{summary[1:]}."))
    summary = "serve a model over OpenAI's protocol"
    _add_serve(commands.add_parser("serve", help=summary, description=f"S{summary[1:]}."))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command that `arguments` name, and returns its exit status."""
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        if command == "info":
            return report_on_machine()
        if command == "schedule":
            from stretto._cli.schedule import schedule

            return schedule(**options)
        if problem := transformers_problem():
            raise CommandError(problem)
        if command == "fit":
            from stretto._cli.fit import fit

            return fit(**options)
        if command == "quantize":
            from stretto._cli.quantize import quantize

            return quantize(**options)
        if command == "serve":
            from stretto._cli.serve import serve

            return serve(**options)
        from stretto._cli.compare import compare
        from stretto._cli.precompile import precompile

        return compare(**options) if command == "compare" else precompile(**options)
    except (CommandError, ScheduleError) as error:
        print(f"stretto: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
