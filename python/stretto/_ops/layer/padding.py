"""Takes the tokens out of a padded batch, and puts their results back."""

import functools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from stretto._core.arguments import shape_only
from stretto._core.autograd import Differentiable, call
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments


class Rows(NamedTuple):
    """The fields of `Padding` in include/stretto/padding.hpp."""

    tokens: Tensor
    skipped: Tensor
    places: Tensor


def rows_from(is_token: Tensor, device: torch.device) -> Rows:
    """`is_token` is a vector on the host, so the counts need no wait for the device."""
    parts = is_token.nonzero(), (~is_token).nonzero(), (is_token.cumsum(0) - 1).where(is_token, -1)[:, None]
    return Rows(*torch.cat(parts).to(device, non_blocking=True).split([len(each) for each in parts]))


def _forward(
    operation: Operation, arguments: Arguments, _: Collection[str]
) -> tuple[tuple[Tensor, ...], Arguments]:
    return (operation(arguments)["y"],), {"x": shape_only(arguments["x"]), "fill": None}


_UNPAD, _REPAD = (
    Differentiable(
        "patch", functools.partial(_forward, Operation(name)), BackwardOperation(f"{name}_backward"), ["d_y"]
    )
    for name in ("unpad", "repad")
)


def unpad(x: Tensor, rows: Rows) -> Tensor:
    return call(_UNPAD, {"x": x, **rows._asdict()}, {})[0]


def repad(x: Tensor, rows: Rows, fill: Tensor | None = None, forbids_gradient: bool = False) -> Tensor:
    tensors = {"x": x, **rows._asdict(), "fill": None if fill is None else fill.detach()}
    return call(_REPAD, tensors, {"forbids_gradient": forbids_gradient})[0]
