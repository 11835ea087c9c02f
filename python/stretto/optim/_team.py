"""The ranks that step the same parameters, and how they agree that all of them take a step or none does."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stretto._core.faults import check, flag_on, is_on_one_gpu
from stretto.optim._ranks import is_distributed


class Team:
    """`replicas` is the process group whose ranks hold copies of the plain tensors, or None."""

    def __init__(self, parameters: Sequence[Any], replicas: Any) -> None:
        meshes = dict.fromkeys(each.device_mesh for each in parameters if is_distributed(each))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        if replicas is not None and not all(map(is_distributed, parameters)):
            groups.append(replicas)
        self._groups = [group for group in dict.fromkeys(groups) if group.size() > 1]
        self._parameters = parameters

    def _largest(self, number: Tensor) -> Tensor:
        for group in self._groups:
            dist.all_reduce(number, dist.ReduceOp.MAX, group)
        return number

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all. It must not communicate.

        That takes a back end for the CPU, since a host that read the answer from a GPU would wait for it.
        Without one the other ranks stop in `agreed` instead, until this rank tries again.
        """
        if not self._groups or not all("cpu:" in dist.get_backend_config(each) for each in self._groups):
            yield
            return
        try:
            yield
        except Exception:
            self._largest(torch.tensor(dist.get_rank() + 1, device="cpu"))
            raise
        if failed := int(self._largest(torch.tensor(0, device="cpu"))):
            check()  # A fault that this rank has noticed too must not be raised a second time, later.
            raise RuntimeError(
                f"Muon's step has changed nothing, because rank {failed - 1} could not take it. That rank "
                "has raised the cause, such as a lack of memory. All ranks may try again."
            )

    def agreed(self, skip: Tensor | None) -> Tensor | None:
        """Returns a flag that is set if any rank's is. What is queued after this runs once all are here."""
        if not self._groups:
            return skip
        device = self._parameters[0].device
        flag = self._largest(torch.zeros((), dtype=torch.float32, device=device) if skip is None else skip)
        return flag_on(device.index, flag) if is_on_one_gpu(self._parameters) else None
