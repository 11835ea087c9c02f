"""Runs benchmarks on the GPU and prints a table for each section."""

import argparse
import gc
import importlib
import json
from pathlib import Path
from typing import Any

import torch

SECTIONS = ("step", "mlp", "latency")


def table(rows: list[dict[str, Any]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0])]
    lines += [
        [f"{value:.4g}" if isinstance(value, float) else value for value in row.values()] for row in rows
    ]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="SECTION[:WORKLOAD]", help=f"of {', '.join(SECTIONS)}; all by default"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()

    chosen = []
    for name in arguments.names or SECTIONS:
        section, _, workload = name.partition(":")
        if section not in SECTIONS:
            parser.error(f"there is no section {section!r}; choose from {', '.join(SECTIONS)}")
        module = importlib.import_module(f"bench.{section}")
        if workload and workload not in module.WORKLOADS:
            parser.error(f"{section} has no workload {workload!r}; choose from {', '.join(module.WORKLOADS)}")
        chosen.append((name, module.measure, [workload] if workload else module.WORKLOADS))
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")

    report: dict[str, Any] = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(f"{report['card']}, PyTorch {report['torch']}")
    for name, measure, workloads in chosen:
        report[name] = []
        for workload in workloads:
            report[name].append(measure(workload))
            gc.collect()
            torch.cuda.empty_cache()
        print(f"\n{name}\n{table(report[name])}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
