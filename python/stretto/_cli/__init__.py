"""The `stretto` command. Only `compare` imports transformers."""

import argparse
import sys
from collections.abc import Sequence

from stretto._cli.errors import CommandError
from stretto._cli.info import report_on_machine, transformers_problem
from stretto._cli.steps import PRECISIONS

_MOST = 2**24


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= _MOST:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1 to {_MOST}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="stretto", description="Checks Stretto on your machine and model.")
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
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = vars(_parser().parse_args(arguments))
    try:
        if options.pop("command") == "info":
            return report_on_machine()
        if problem := transformers_problem():
            raise CommandError(problem)
        from stretto._cli.compare import compare

        return compare(**options)
    except CommandError as error:
        print(f"stretto: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
