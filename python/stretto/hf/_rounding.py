"""Chooses the quantized values of a model's weights, a layer at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stretto._ops.quantize.layouts import split_rows, stacked
from stretto._ops.quantize.quantize import quantize, searched
from stretto._quantized import Quantized
from stretto.hf._calibration import Calibration, Inputs
from stretto.hf._checkpoints.names import FUSED
from stretto.hf._quantized_modules import QuantizedWeight
from stretto.hf._quantizing import Site, convert, sites_in

Progress = Callable[[list[Any]], Iterable[Any]]  # Wraps the list of layers, as tqdm does.


def _groups(sites: Iterable[Site], format: str) -> list[list[Site]]:
    """In NVFP4, the projections that multiply the same input are quantized as one matrix."""
    groups: dict[str, list[Site]] = {}
    for site in sites:
        shared = FUSED.get(site.path.rpartition(".")[2]) if format == "nvfp4" else None
        groups.setdefault(shared or site.path, []).append(site)
    return list(groups.values())


def _in_nvfp4(group: list[Site], inputs: Inputs | None, device: torch.device) -> list[Quantized]:
    first, label = group[0], f"The input of {group[0].name}"
    if first.weight_names == ("weight",):
        weights = [site.module.weight.to(device) for site in group]
        factor = None if inputs is None else inputs.moments.pop(first.path).factor(label)
        return split_rows(searched(torch.cat(weights), factor), [len(each) for each in weights])
    stacks = {name: getattr(first.module, name).to(device) for name in first.weight_names}
    if inputs is None:
        return [searched(each, None) for each in stacks.values()]
    by_expert = [
        [searched(stack[expert], moments[name].factor(label)) for name, stack in stacks.items()]
        for expert, moments in enumerate(inputs.of_experts(first.module))
    ]
    return [stacked(each) for each in zip(*by_expert, strict=True)]


def _weights_of(group: list[Site]) -> list[Tensor]:
    return [getattr(site.module, name) for site in group for name in site.weight_names]


@torch.no_grad()
def _results(
    sites: list[Site],
    format: str,
    calibration: Calibration | None,
    device: torch.device | None,
    progress: Progress,
) -> Iterator[tuple[Tensor, Quantized]]:
    for layer in progress([list(each) for _, each in itertools.groupby(sites, lambda site: site.layer)]):
        groups, where = _groups(layer, format), device or _weights_of(layer)[0].device
        paths = [group[0].path for group in groups]
        inputs = None if calibration is None else calibration.through(layer[0].layer, paths, where)
        for group in groups:
            if format == "nvfp4":
                results = _in_nvfp4(group, inputs, where)
            else:
                results = [quantize(each.to(where), format) for each in _weights_of(group)]
            # The results wait on the host until the originals are freed, as a GPU may have no room for both.
            results = [each.to("cpu") if where.type == "cuda" else each for each in results]
            yield from zip(_weights_of(group), results, strict=True)


def quantize_layers(
    model: nn.Module,
    format: str,
    precision: str | None,
    passages: Sequence[Tensor] = (),
    device: torch.device | None = None,
    progress: Progress = iter,
) -> None:
    """The work is done on `device`, or where each layer is."""
    sites = sites_in(model)
    layers = list(dict.fromkeys(site.layer for site in sites))
    done = {
        id(original): (QuantizedWeight(result, precision), original.device)
        for original, result in _results(
            sites, format, Calibration(model, layers, passages) if passages else None, device, progress
        )
    }
    convert(model, sites, lambda _, original: done[id(original)][0])
    for weight, home in done.values():
        weight.to(home)
