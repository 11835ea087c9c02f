"""Rank 0 schedules and samples, and tells the other ranks each forward pass that they must join."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from stretto._serving import cache
from stretto._serving.forward import Forward, Logits
from stretto._serving.runner import FillTokens, Runner, Sizes

Result = TypeVar("Result")
# A server may be idle for any time. A rank that dies closes its connections, which the others notice at once.
_PATIENCE = datetime.timedelta(days=3650)


class Team:
    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"`group` is a {type(group).__name__}, but must be torch.distributed.group.WORLD."
            )
        if group.size() != dist.get_world_size():
            raise ValueError(
                f"`group` has {group.size()} of the {dist.get_world_size()} ranks, but must have all. Start "
                "a torchrun for each replica."
            )
        self.size, self.is_leader = group.size(), dist.get_rank() == 0
        self._channel: Any = dist.new_group(timeout=_PATIENCE, backend="gloo")
        self._why_ended: str | None = None

    def least(self, value: int) -> int:
        found = torch.tensor(value, device="cpu")
        dist.all_reduce(found, dist.ReduceOp.MIN, self._channel)
        return int(found)

    def send(self, *message: Any) -> None:
        if self._why_ended is not None:
            raise RuntimeError(
                f"The engine's ranks no longer work together, because {self._why_ended}. Start them again."
            )
        self.guarded(lambda: dist.broadcast_object_list([message], 0, self._channel))

    def guarded(self, work: Callable[[], Result]) -> Result:
        """After a failure the ranks may be in different collectives, so nothing more may run."""
        try:
            return work()
        except BaseException as error:
            self._why_ended = f"a step failed ({type(error).__name__})"
            raise

    def close(self) -> None:
        if self.is_leader and self._why_ended is None:
            self.send("close")
            self._why_ended = "it has been closed"

    def lead(self, call: Callable[[], Result]) -> Result:
        """Gives the other ranks the call's result, or its error."""
        try:
            result = call()
        except Exception as error:
            if self._why_ended is None:
                self.send(
                    "error",
                    type(error) if type(error) in (ValueError, TypeError) else RuntimeError,
                    str(error),
                )
            raise
        self.send("result", result)
        return result

    def follow(self, runner: Runner, layout: cache.Layout, until_closed: bool) -> Any:
        """Joins rank 0's forward passes until it closes the engine, or else until its next call ends."""
        while True:
            received: list[Any] = [None]
            dist.broadcast_object_list(received, 0, self._channel)
            match received[0]:
                case ("allocate", (pages, requests, dtype)):
                    runner.use(cache.Cache())
                    runner.use(cache.allocate(layout, pages, requests, dtype, runner.forward.device))
                case ("run", tables, sizes, is_padded):
                    runner(torch.frombuffer(tables, dtype=torch.int32), sizes, is_padded)
                case ("result", result) if not until_closed:
                    return result
                case ("error", kind, text) if not until_closed:
                    raise kind(text)
                case ("close",):
                    if until_closed:
                        return None
                    raise RuntimeError("Rank 0 closed the engine in place of making this call.")


class LeadingRunner(Runner):
    def __init__(self, forward: Forward, team: Team) -> None:
        super().__init__(forward, is_exact=False)
        self._team = team

    def use(self, memory: cache.Cache) -> None:
        if memory is not self._cache and memory.size is not None:
            self._team.send("allocate", memory.size)
        super().use(memory)

    def __call__(
        self, tables: Tensor, sizes: Sizes, is_padded: bool, fill_tokens: FillTokens = None
    ) -> Logits:
        """The other ranks need the tokens from the host, so a team never runs ahead."""
        self._team.send("run", bytearray(tables.numpy()), sizes, is_padded)
        run = super().__call__
        return self._team.guarded(lambda: run(tables, sizes, is_padded))
