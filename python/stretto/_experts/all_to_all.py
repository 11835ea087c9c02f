"""Expert parallelism for ranks that cannot reach each other's memory: rows travel by torch.distributed."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _traded(rows: Tensor, group: "dist.ProcessGroup", sent: list[int], received: list[int]) -> Tensor:
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
    return result


class _Trade(torch.autograd.Function):
    """One node for all tensors, so that every rank's backward pass trades them in the same order."""

    @staticmethod
    def forward(ctx: Any, group: Any, sent: list[int], received: list[int], *tensors: Tensor) -> Any:
        ctx.way_back = (group, received, sent)
        return tuple(_traded(each, group, sent, received) for each in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, None, *[_traded(each, *ctx.way_back) for each in gradients])


def through_experts(
    group: "dist.ProcessGroup",
    experts: int,
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    own_experts: Callable[[Tensor, Tensor, Tensor], Tensor],
) -> Tensor:
    """`own_experts` is given rows with one route each, to this rank's experts as numbered from 0."""
    ranks, (tokens, top_k) = dist.get_world_size(group), ids.shape
    each, flat_ids = experts // ranks, ids.flatten().long()
    owners = torch.where((flat_ids >= 0) & (flat_ids < experts), flat_ids // each, ranks)
    counts = torch.bincount(owners, minlength=ranks + 1)[:ranks]
    sent, received = torch.stack([counts, _traded(counts, group, [1] * ranks, [1] * ranks)]).tolist()
    routes = owners.argsort(stable=True)[: sum(sent)]

    # Indexing by route rather than by token keeps the gradient free of atomic sums.
    rows = x.unsqueeze(1).expand(-1, top_k, -1)[routes // top_k, routes % top_k]
    own_ids = _traded(flat_ids[routes, None] % each, group, sent, received)
    rows, own_scores = _Trade.apply(group, sent, received, rows, scores.flatten()[routes, None])
    (results,) = _Trade.apply(group, received, sent, own_experts(rows, own_ids, own_scores))
    by_route = results.new_zeros(tokens * top_k, x.shape[1]).index_copy_(0, routes, results)
    return by_route.view(tokens, top_k, x.shape[1]).sum(1, dtype=x.dtype)
