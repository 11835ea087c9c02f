"""What `explain` returns."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from stretto._patching.fsdp import Sharded, as_gathered, sharded_parameters
from stretto._patching.install import known_obstacle
from stretto._patching.integration import Integration
from stretto._patching.parts import Part, on_gpu, where_it_runs
from stretto._patching.state import Patch, patch_of
from stretto._patching.target import Target


@dataclasses.dataclass(frozen=True)
class Report:
    model: str
    parts: list[Part]
    # Where Stretto's attention runs, or None if the model has another implementation.
    attention: str | None = None
    # Whose recurrences and convolutions run, as sentences without their full stops.
    recurrences: tuple[str, ...] = ()

    def __str__(self) -> str:
        if not self.parts:
            return f"{self.model}: nothing is fused, because it has no layer or head."
        lines = [
            f"{self.model}: {sum(part.fused for part in self.parts)} of {len(self.parts)} parts are fused."
        ]
        for (work, fused, detail), alike in itertools.groupby(
            self.parts, lambda part: (part.work, part.fused, part.detail)
        ):
            names = [part.name or self.model for part in alike]
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            lines.append(f"  {span} ({work}): {'fused' if fused else 'stock'}, {detail}")
        if self.attention is not None:
            lines.append(f"  Attention {self.attention}.")
        lines += [f"  {each}." for each in self.recurrences]
        lines.append("  All else is the model's own.")
        return "\n".join(lines)

    __repr__ = __str__


def _in_precision(patch: Patch, where: str) -> str:
    precision = patch.options.precision
    recomputes = "; gate and up are recomputed in backward" if patch.recomputes_mlp else ""
    if patch.precision is not None:
        return f"in {precision}, {where}{recomputes}"
    return where + ("" if precision is None else f", so it is not in {precision}") + recomputes


def _missed(patch: Patch) -> str:
    return "" if patch.options.precision is None else f", so it is not in {patch.options.precision}"


def _graph_part(name: str, patch: Patch, first: torch.Tensor, note: str = "") -> Part:
    work = patch.graph.summary.work
    if not work:
        return Part(name, patch.target.work, False, "because it has nothing that Stretto fuses")
    where = "on the CPU back end" if first.is_cpu else on_gpu(patch.graph.general_path_reasons())
    if patch.precision is not None and (count := patch.graph.summary.stock_products):
        note = f"; PyTorch multiplies {count} product(s) in their own dtype{note}"
    if formats := patch.graph.summary.formats:
        note = f"; its {' and '.join(formats)} weights are dequantized for each pass{note}"
    label = ", ".join(work) if patch.target.work == "layer" else patch.target.work
    return Part(name, label, True, _in_precision(patch, where) + note)


def _traced_parts(
    name: str, module: nn.Module, patch: Patch, rehearsed: Patch | None, first: torch.Tensor
) -> list[Part]:
    """A rehearsal shows the module as it is now, and its last call shows what the real arguments did."""
    newest = rehearsed if rehearsed is not None and (rehearsed.graph or rehearsed.last_fallback) else patch
    if newest.graph is not None:
        fallback = patch.last_fallback
        return [
            _graph_part(
                name, newest, first, f"; its last call ran stock, because {fallback}" if fallback else ""
            )
        ]
    reason = newest.last_fallback or "it has not been called yet"
    return [
        Part(name, patch.target.work, False, f"because {reason}{_missed(patch)}"),
        *_inner_parts(name, module, first),
    ]


def _inner_parts(name: str, layer: nn.Module, first: torch.Tensor) -> list[Part]:
    """What was fused in the last call of a layer that runs as written."""
    patches = [(path, patch_of(each)) for path, each in layer.named_modules(prefix=name) if each is not layer]
    return [
        _graph_part(path, each, first)
        for path, each in patches
        if each and each.graph and each.graph.summary.work
    ]


def _parts(
    name: str,
    module: Any,
    target: Target,
    sharded: Sharded,
    rehearsed: Patch | None,
    integration: Integration,
) -> list[Part]:
    if (in_force := integration.patch_in_force(module)) is None:
        return [Part(name, target.work, False, "because stretto.patch has not been called")]
    patch, target, obstacle = in_force
    gathered = as_gathered(module, sharded)
    # FSDP may keep its shards on another device than it computes on.
    whole = next((each for owned in sharded.values() for each in owned.values()), None)
    first = (
        next(module.parameters(), torch.empty(0)) if whole is None else torch.empty(0, device=whole.device)
    )
    if (obstacle := obstacle or known_obstacle(gathered, target)) is not None:
        refusal = "; a call raises an error" if target.is_demanded else ""
        inner = _inner_parts(name, module, first) if target.is_traced else []
        return [Part(name, target.work, False, f"because {obstacle.reason}{_missed(patch)}{refusal}"), *inner]
    if target.rehearse is None:
        return _traced_parts(name, module, patch, rehearsed, first)
    fallback = patch.last_fallback
    last_call = f"; its last call ran stock, because {fallback}{_missed(patch)}" if fallback else ""
    where = _in_precision(patch, where_it_runs([gathered], target.rehearse, first))
    return [Part(name, target.work, True, where + last_call)]


def _recurrences(model: nn.Module, rehearsed: dict[str, Patch]) -> tuple[str, ...]:
    """A rehearsal has neither a cache nor packed sequences, so the last call may have chosen otherwise."""
    first = next(model.parameters(), torch.empty(0))

    def sentences(patches: Iterable[Patch | None]) -> list[str]:
        made = [choice for each in patches if each and each.graph for choice in each.graph.choices]
        return list(dict.fromkeys(each.on(first).describe(first.is_cpu) for each in made))

    usual, last = sentences(rehearsed.values()), sentences(map(patch_of, model.modules()))
    return (*usual, *(f"In the last call, {each}" for each in last if each not in usual))


def report_on(model: nn.Module, integration: Integration) -> Report:
    sharded, found = sharded_parameters(model), integration.targets_in(model)
    is_patched = any(patch_of(module) for _, module, _ in found)
    rehearsed = integration.rehearsed_patches(model, sharded) if is_patched else {}
    parts = [
        part
        for name, module, target in found
        for part in _parts(name, module, target, sharded, rehearsed.get(name), integration)
    ]
    parts += integration.further_parts(model)
    return Report(
        type(model).__name__, parts, integration.attention_of(model), _recurrences(model, rehearsed)
    )
