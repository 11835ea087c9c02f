"""Decides whether the patched model's gradients are clearly worse than stock's."""

import dataclasses
import math

import torch

from stretto._cli.differences import Differences, Distance
from stretto._cli.steps import Precision

# A verdict must hold on this many batches, because one token that takes another expert can spoil one of them.
BATCHES = 3


@dataclasses.dataclass(frozen=True)
class Limit:
    """Stretto's relative error may be `factor` times stock's, plus `margin`."""

    factor: float
    margin: float


@dataclasses.dataclass(frozen=True)
class Limits:
    together: Limit  # For all gradients as one vector.
    each: Limit


# A gradient that should be zero is all rounding. So none counts as smaller than this share of all together.
_SMALLEST_SHARE = 1e-3


def _limits(precision: Precision, is_fp8: bool) -> Limits | None:
    """Stock has no FP8, so its error in 16 bits is scaled up to FP8's. In fp32 it has none to scale."""
    dtype = torch.bfloat16 if precision.autocasts else precision.weights
    if dtype == torch.float32:
        return None if is_fp8 else Limits(Limit(0, 1e-3), Limit(0, 1e-2))
    if not is_fp8:
        return Limits(Limit(2, 0.01), Limit(4, 0.05))
    coarseness = torch.finfo(torch.float8_e4m3fn).eps / torch.finfo(dtype).eps
    return Limits(Limit(2 * coarseness, 0.1), Limit(4 * coarseness, 0.2))


def _against_fp32(found: Differences) -> tuple[Distance, Distance | None]:
    """Stretto's distance and stock's. Stock has none if it is the reference itself."""
    if "stock from fp32" in found.distances:
        return found.distances["Stretto from fp32"], found.distances["stock from fp32"]
    return found.distances["Stretto from stock"], None


def why_no_verdict(found: Differences, precision: Precision, is_fp8: bool) -> str | None:
    if not found.stock_is_finite:
        return "stock's own gradients are not finite"
    if not math.isfinite(found.distances["Stretto from stock"].gradients):
        return None
    if found.lacks_reference:
        return "there is no comparison with fp32"
    return (
        "--precision is judged only with a --dtype other than fp32"
        if _limits(precision, is_fp8) is None
        else None
    )


def complaint(found: Differences, precision: Precision, is_fp8: bool) -> str | None:
    """Says which of Stretto's gradients are clearly worse, if any are."""
    if why_no_verdict(found, precision, is_fp8) is not None:
        return None
    ours, stock = _against_fp32(found)
    if (limits := _limits(precision, is_fp8)) is None or not math.isfinite(ours.gradients):
        return f"the gradient of {ours.worst_name} is not finite"
    allowed = limits.together.factor * (stock.gradients if stock else 0) + limits.together.margin
    if ours.gradients > allowed:
        return f"all gradients together err by {ours.gradients:.1e}, where {allowed:.1e} is allowed"
    smallest = _SMALLEST_SHARE * math.hypot(*ours.sizes.values())
    for name, error in ours.errors.items():
        size = max(ours.sizes[name], smallest)
        allowed = limits.each.factor * (stock.errors[name] if stock else 0) + limits.each.margin * size
        if error > allowed:
            return f"the gradient of {name} errs by {error / size:.1e}, where {allowed / size:.1e} is allowed"
    return None
