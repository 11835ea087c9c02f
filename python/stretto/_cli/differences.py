"""Measures how far the patched and unpatched models' losses and gradients are from each other and fp32."""

import copy
import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from stretto._cli.batches import Recipe
from stretto._cli.errors import is_out_of_memory
from stretto._cli.steps import PRECISIONS, Outcome, Precision, release_memory, step
from stretto._cli.tasks import Task

_FEW_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Distance:
    """Each of the first three numbers is the norm of a difference over the norm of its reference."""

    loss: float
    gradients: float  # Over the gradients of all parameters together.
    worst: float
    worst_name: str
    errors: dict[str, float]  # The norm of each gradient's difference.
    sizes: dict[str, float]  # The norm of each of the reference's gradients.


@dataclasses.dataclass(frozen=True)
class Differences:
    shape: tuple[int, ...]
    unpatched_loss: float
    patched_loss: float
    distances: dict[str, Distance]
    lacks_reference: bool  # True if the fp32 reference did not fit in memory.
    stock_is_finite: bool


def _relative(difference: Tensor, size: Tensor) -> Tensor:
    return torch.where(difference == 0, 0.0, difference / size)


def _norm(tensor: Tensor) -> Tensor:
    # Each row is summed on its own, because one fp32 sum over a whole embedding loses digits on the CPU.
    return torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32).double().norm()


def distance(found: Outcome, reference: Outcome) -> Distance:
    names = list(reference.gradients)
    # A gradient that is missing counts as zero, and so shows as a difference of 1.
    errors = torch.stack(
        [_norm(reference.gradients[name].float() - found.gradients.get(name, 0)) for name in names]
    )
    sizes = torch.stack([_norm(reference.gradients[name]) for name in names])
    worst, position = _relative(errors, sizes).max(0)  # A NaN counts as the largest.
    return Distance(
        _relative((found.loss - reference.loss).abs(), reference.loss.abs()).item(),
        _relative(errors.norm(), sizes.norm()).item(),
        worst.item(),
        names[int(position)],
        dict(zip(names, errors.tolist(), strict=True)),
        dict(zip(names, sizes.tolist(), strict=True)),
    )


def _measure(
    unpatched: Any, patched: Any, task: Task, recipe: Recipe, precision: Precision, with_fp32: bool
) -> Differences:
    batch = recipe.draw()
    # The fp32 step needs the most memory, so it runs before any other step's gradients are held.
    in_fp32 = dataclasses.replace(PRECISIONS["fp32"], loss_scale=precision.loss_scale)
    reference = step(copy.deepcopy(unpatched).float(), task, batch, in_fp32) if with_fp32 else None
    theirs, ours = step(unpatched, task, batch, precision), step(patched, task, batch, precision)
    distances = {"Stretto from stock": distance(ours, theirs)}
    if reference is not None:
        distances["Stretto from fp32"] = distance(ours, reference)
        distances["stock from fp32"] = distance(theirs, reference)
    lacks_reference = reference is None and precision != in_fp32
    is_finite = all(map(math.isfinite, distances["Stretto from stock"].sizes.values()))
    return Differences(
        (recipe.rows, recipe.length),
        theirs.loss.item(),
        ours.loss.item(),
        distances,
        lacks_reference,
        is_finite,
    )


def differences(
    unpatched: Any, patched: Any, task: Task, recipe: Recipe, precision: Precision
) -> Differences | None:
    """Compares the two models on a new batch.

    If memory runs out, it tries fewer tokens, and then does without the fp32 reference. It returns None if
    even that does not fit.
    """
    recipes = [recipe, recipe.one_row(_FEW_TOKENS)] if recipe.rows * recipe.length > _FEW_TOKENS else [recipe]
    for with_fp32 in (False,) if precision == PRECISIONS["fp32"] else (True, False):
        for each in recipes:
            try:
                return _measure(unpatched, patched, task, each, precision, with_fp32)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            release_memory()
    return None
