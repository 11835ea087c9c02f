"""Writes docs/architectures.md from the JUnit report of test_architectures.py. `make test-models` runs it."""

import collections
import json
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import transformers

from stretto._patching.install import patches_in

_PAGE = """# Architectures

`make test-models` generates this page. It builds every language model in transformers {version} that trains
at a tiny size, and patches it. For each of these {count}, the loss and every gradient equal the stock model's
in fp32. The input is text, so the table leaves out encoders of images and sound.

A layer that is not one graph runs as written, and the modules inside it are fused. Only RMS norms count as
norms. [Models](models.md) has the rules.

| Each layer is one graph | Fused | Model types |
|---|---|---|
"""


class Fused(NamedTuple):
    is_whole: bool
    has_norms: bool
    has_rope: bool
    has_mlp: bool  # Or experts.
    has_loss: bool


def fused_in(model, operations):
    """For a patched model that has just been trained."""
    patches = [patch for _, patch in patches_in(model)]
    layers = [each for each in patches if each.target.work == "layer" and not each.target.is_part]
    work = {each for patch in patches if patch.graph for each in patch.graph.summary.work}
    return Fused(
        any(each.graph for each in layers) and not any(each.last_fallback for each in layers),
        "norms" in work,
        "RoPE" in work,
        bool(work & {"MLP", "gated MLP"}) or "moe" in operations,
        "cross_entropy" in operations,
    )


def main(report, page):
    groups = collections.defaultdict(list)
    for each in ElementTree.parse(report).iter("property"):
        groups[Fused(*json.loads(each.get("value")))].append(each.get("name"))
    lines = []
    for fused, names in sorted(groups.items(), reverse=True):
        work = [
            name
            for name, has in zip(("norms", "RoPE", "MLP or experts", "loss"), fused[1:], strict=True)
            if has
        ]
        lines.append(
            f"| {'yes' if fused.is_whole else 'no'} | {', '.join(work)} | {', '.join(sorted(names))} |\n"
        )
    heading = _PAGE.format(version=transformers.__version__, count=sum(map(len, groups.values())))
    Path(page).write_text(heading + "".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
