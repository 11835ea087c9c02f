"""Muon's step on several ranks, which share out the polar factors.

Ranks form a grid. Along one axis they hold different rows of a parameter, and along the other copies.
Every rank advances the momentum of what it holds. One finds a parameter's polar factors, and all apply them.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.optim._arena import Buffers
from stretto.optim._matrices import Step, Weight


class _Grid(NamedTuple):
    shards: Any  # Each is a process group, or None for this rank alone.
    copies: Any
    is_rehearsal: bool = False  # The step then takes its memory, but sends nothing.


def _size(group: Any) -> int:
    return 1 if group is None else group.size()


def _rank(group: Any) -> int:
    return 0 if group is None else group.rank()


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def _local(weight: Weight) -> Weight:
    return Weight(*[each.to_local() if is_distributed(each) else each for each in weight])  # type: ignore[attr-defined]


def _grid_of(parameter: Any, replicas: Any) -> _Grid | None:
    """Returns the ranks that share a parameter, or None for a layout that is not DDP's or FSDP2's."""
    if not is_distributed(parameter):
        return _Grid(None, replicas)
    from torch.distributed.tensor import Replicate, Shard

    axes = {}
    for axis, placement in enumerate(parameter.placements):
        kind = type(placement)
        if kind in axes or not (kind is Replicate or (kind is Shard and placement.dim == 0)):
            return None
        axes[kind] = parameter.device_mesh.get_group(axis)
    # The shards of a stack are whole matrices, which need no other shard.
    return _Grid(axes.get(Shard) if parameter.dim() == 2 else None, axes.get(Replicate))


def _rows_of_shard(rows: int, shards: int, shard: int) -> slice:
    """Cuts the rows as `torch.chunk` does, which leaves the last shards short or empty."""
    each = -(-rows // shards)
    return slice(min(shard * each, rows), min((shard + 1) * each, rows))


def _views(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    blocks = flat.split([math.prod(shape) for shape in shapes])
    return [block.view(shape) for block, shape in zip(blocks, shapes, strict=True)]


def _exchange(sent: list[list[Tensor]], received: list[list[Tensor]], like: Tensor, grid: _Grid) -> None:
    """Runs an all-to-all among the shards. `sent` and `received` have a list of tensors for each rank."""
    sent_sizes, received_sizes = (
        [sum(each.numel() for each in part) for part in side] for side in (sent, received)
    )
    buffers = Buffers(like)
    outgoing, incoming = buffers.empty(sum(sent_sizes)), buffers.empty(sum(received_sizes))
    if sources := [each.flatten() for part in sent for each in part]:
        torch.cat(sources, out=outgoing)
    if grid.is_rehearsal:
        incoming.zero_()
    else:
        dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, group=grid.shards)
    targets = [each for part in received for each in part]
    if targets:
        torch._foreach_copy_(targets, _views(incoming, [each.shape for each in targets]))


def _orthogonalise_shards(
    step: Step, updates: list[Tensor], directions: list[Tensor], all_rows: list[int], grid: _Grid
) -> None:
    """Rank r takes every matrix whose position is r modulo the number of ranks."""
    ranks, like = _size(grid.shards), updates[0]
    if ranks == 1:
        return step.orthogonalise(updates, directions)
    own = list(zip(all_rows, updates, strict=True))[_rank(grid.shards) :: ranks]
    buffers = Buffers(like)
    inputs, outputs = ([buffers.empty(rows, shard.shape[1]) for rows, shard in own] for _ in range(2))

    def by_owner(shards: list[Tensor]) -> list[list[Tensor]]:
        return [shards[rank::ranks] for rank in range(ranks)]

    def by_holder(whole: list[Tensor]) -> list[list[Tensor]]:
        return [[each[_rows_of_shard(len(each), ranks, rank)] for each in whole] for rank in range(ranks)]

    _exchange(by_owner(updates), by_holder(inputs), like, grid)
    step.orthogonalise(inputs, outputs)
    _exchange(by_holder(outputs), by_owner(directions), like, grid)


def _take_together(step: Step, weights: list[Weight], grid: _Grid) -> None:
    """Steps one bucket of weights, which share a dtype and a device, with the other ranks of `grid`."""
    copies, shards = _size(grid.copies), _size(grid.shards)
    pending, buffers = [], Buffers(_local(weights[0]).parameter)
    for copy in range(min(copies, len(weights))):
        local = [_local(each) for each in weights[copy::copies]]
        all_rows = [each.parameter.shape[-2] for each in weights[copy::copies]]
        shapes = [each.parameter.shape for each in local]
        flat = buffers.empty(sum(map(math.prod, shapes)))
        directions = _views(flat, shapes)
        is_own = copy == _rank(grid.copies)
        # Where another copy finds the directions, the updates are never read.
        updates = _views(buffers.empty(len(flat)), shapes) if is_own else directions
        for weight, update in zip(local, updates, strict=True):
            step.advance_momentum(weight, update)
        if is_own:
            _orthogonalise_shards(step, updates, directions, all_rows, grid)
        pending.append((flat, list(zip(local, directions, all_rows, strict=True))))

    for copy, (flat, moves) in enumerate(pending):
        if copies > 1 and not grid.is_rehearsal:
            dist.broadcast(flat, group=grid.copies, group_src=copy)
        for weight, direction, rows in moves:
            first_row = _rows_of_shard(rows, shards, _rank(grid.shards)).start
            step.descend(weight.parameter, direction, rows, first_row)


def _buckets(weights: list[Weight], ranks: int, shards: int, max_bytes: int) -> Iterator[list[Weight]]:
    """Cuts the weights, alike on all ranks, into buckets that give each rank as many of similar shapes."""
    bucket: list[Weight] = []
    for weight in sorted(weights, key=lambda each: (-each.parameter.numel(), each.parameter.shape)):
        bucket.append(weight)
        if len(bucket) % ranks == 0 and sum(each.parameter.nbytes for each in bucket) >= max_bytes * shards:
            yield bucket
            bucket = []
    if bucket:
        yield bucket


def stepped_copies(step: Step, weight: Weight) -> Iterator[tuple[Tensor, Tensor]]:
    """Gathers a weight and steps a copy. Yields this rank's part of the parameter and of the momentum, each
    with the values that it is to have.
    """
    from torch.distributed.tensor import distribute_tensor

    parameter: Any = weight.parameter
    # Where no axis is sharded, `full_tensor` makes no copy.
    whole = Weight(*[each.clone().full_tensor() for each in weight])  # type: ignore[attr-defined]
    step.take([whole])
    buffer: Any = weight.buffer
    for own, found in ((parameter, whole.parameter), (buffer, whole.buffer)):
        part = distribute_tensor(found, parameter.device_mesh, parameter.placements, src_data_rank=None)
        yield own.to_local(), part.to_local().clone()


def laid_out_as(parameter: Any, gradient: Any) -> Any:
    """A gradient may come as partial sums, or sharded in another way than its parameter."""
    if not is_distributed(parameter) or gradient.placements == parameter.placements:
        return gradient
    return gradient.redistribute(placements=parameter.placements)


class Share(NamedTuple):
    """A group's weights, by who finds their polar factors."""

    alone: list[Weight]
    gathered: list[Weight]
    shared: dict[tuple[_Grid, torch.dtype, torch.device], list[Weight]]

    def on(self, device: int) -> "Share":
        return Share(
            [each for each in self.alone if each.parameter.get_device() == device],
            [],
            {key: alike for key, alike in self.shared.items() if alike[0].parameter.get_device() == device},
        )

    def outline(self) -> list[tuple[Any, ...]]:
        """Describes each weight that takes scratch memory. The first entry is its device."""
        placed: list[tuple[Weight, Hashable]] = [
            (each, None) for each in self.alone if each.parameter.is_cuda
        ]
        placed += [(each, grid) for (grid, _, _), alike in self.shared.items() for each in alike]
        return [
            (p.get_device(), p.shape, p.dtype, p.stride(), g.stride(), grid) for (p, g, _), grid in placed
        ]

    def take(self, step: Step, *, is_rehearsal: bool = False) -> None:
        """The step of all weights but those in `gathered`."""
        for (grid, _, _), alike in self.shared.items():
            shards = _size(grid.shards)
            # Besides the iteration's own memory, a rank holds a bucket's updates and directions twice.
            for bucket in _buckets(
                alike, shards * _size(grid.copies), shards, step.options["workspace_bytes"] // 4
            ):
                _take_together(step, bucket, grid._replace(is_rehearsal=is_rehearsal))
        step.take([each for each in self.alone if each.parameter.is_cuda or not is_rehearsal])


def share_of(weights: list[Weight], replicas: Any) -> Share:
    """`replicas` is the process group whose ranks hold copies of the plain tensors, or None."""
    share = Share([], [], defaultdict(list))
    for weight in weights:
        grid = _grid_of(weight.parameter, replicas)
        if grid is None:
            share.gathered.append(weight)
        elif _size(grid.shards) * _size(grid.copies) == 1:
            share.alone.append(_local(weight))
        else:
            share.shared[grid, weight.parameter.dtype, weight.parameter.device].append(weight)
    return share
