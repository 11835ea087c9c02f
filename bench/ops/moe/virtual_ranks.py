"""Several ranks of a mixture of experts on one device, with the kernels and addressing of real ones."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core import runtime
from stretto._core.autograd import trained_among
from stretto._ops.moe.call import BACKWARD, BACKWARD_INTO, arguments_of, forward_on_stack, wanted_gradients
from stretto._ops.moe.context import MoEContext
from stretto._ops.moe.moe import prepared
from stretto._ops.moe.plan import MoEPlan

_PHASES = ("publish", "compute", "collect")
_TENSORS = ("x", "expert_ids", "scores", "w13", "w2", "b13", "b2", "norm_weight")


def virtual_contexts(plan: MoEPlan, device: str, timeout: float = 10.0) -> list[MoEContext]:
    buffers = [torch.zeros(plan.shared_bytes, dtype=torch.uint8, device=device) for _ in range(plan.ranks)]
    return [MoEContext._over(plan, buffers, rank, timeout) for rank in range(plan.ranks)]


class InTurns:
    """One layer's call on all ranks, a phase at a time on one stream, so that no rank ever has to wait.

    `shares` has each rank's tensors in the order of `_TENSORS`, with x as a matrix. The last three may be
    left out. `options` are `norm_eps`, `precision` and `gate_layout`.
    """

    def __init__(
        self, contexts: Sequence[MoEContext], shares: Sequence[Sequence[Any]], **options: Any
    ) -> None:
        self._ranks = [
            (context, *prepared(dict(zip(_TENSORS, own, strict=False)), {**options, "training": True}))
            for context, own in zip(contexts, shares, strict=True)
        ]

    def _arguments(self, rank: int, phase: str) -> runtime.Arguments:
        context, call, tensors = self._ranks[rank]
        return arguments_of(context._bound(call, phase), tensors)

    def forward(self, turns: Iterable[tuple[str, int]] = ()) -> list[Tensor]:
        """Each turn is a phase and a rank. By default every rank goes through every phase."""
        results, self._handles = [], []
        for context, _, tensors in self._ranks:
            x = tensors["x"]
            results += runtime.allocate([runtime.like(x)], x.device)
            self._handles.append(context._stack().push(x.dtype))
        for phase, rank in turns or itertools.product(_PHASES, range(len(results))):
            forward_on_stack(self._arguments(rank, phase), results[rank], self._handles[rank])
        return results

    def backward(self, upstream: Sequence[Tensor]) -> list[list[Tensor]]:
        """Returns, for each rank, the gradients of those of its tensors that require one."""
        handles, self._handles, found = self._handles, [], []
        for _, _, tensors in self._ranks:
            with torch.enable_grad():
                wanted = wanted_gradients(tensors, trained_among(tensors))
            gradients = BACKWARD.allocate(tensors, wanted)
            found.append({f"d_{name}": gradients[f"d_{name}"] for name in wanted})
        for phase, rank in itertools.product(_PHASES, range(len(found))):
            saved = handles[rank].arguments()
            BACKWARD_INTO({**self._arguments(rank, phase), **saved, "d_y": upstream[rank], **found[rank]})
        return [list(own.values()) for own in found]
