"""Random inputs for a mixture of experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bench.checks import require_close
from bench.rig import Rig
from bench.workloads import Mixture


class Routed(NamedTuple):
    """The positional arguments of `stretto.moe`."""

    x: Tensor
    ids: Tensor
    scores: Tensor
    w13: Tensor
    w2: Tensor

    @property
    def leaves(self) -> list[Tensor]:
        return [self.x, self.scores, self.w13, self.w2]

    def shares(self, ranks: int) -> list["Routed"]:
        """Each rank's tokens and experts, as views."""
        parts = [
            [part.detach().requires_grad_(each.requires_grad) for part in each.chunk(ranks)] for each in self
        ]
        return [Routed(*own) for own in zip(*parts, strict=True)]


def top_k(rig: Rig, shape: Mixture) -> tuple[Tensor, Tensor]:
    """The ids and scores that random logits give."""
    logits, ids = torch.randn(shape.tokens, shape.experts, device=rig.device).topk(shape.top_k)
    return ids, logits.softmax(-1).bfloat16()


def random_inputs(rig: Rig, shape: Mixture) -> Routed:
    def weights(rows: int, columns: int) -> Tensor:
        return rig.weight(shape.experts * rows, columns).view(shape.experts, rows, columns)

    x, (ids, scores) = rig.randn(shape.tokens, shape.width), top_k(rig, shape)
    inputs = Routed(
        x, ids, scores, weights(2 * shape.inner_width, shape.width), weights(shape.width, shape.inner_width)
    )
    for leaf in inputs.leaves:
        leaf.requires_grad_()
    return inputs


def require_close_in_pieces(
    name: str, found: Sequence[Tensor], references: Sequence[Tensor], most: float
) -> None:
    """A whole weight gradient in fp32 would take several GiB."""
    for position, (result, reference) in enumerate(zip(found, references, strict=True)):
        require_close(
            f"{name}, pieces of tensor {position}", result.chunk(8, -1), reference.chunk(8, -1), most
        )
