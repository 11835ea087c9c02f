"""Steps the native engine for whichever thread is waiting, and keeps its pages and its models."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from stretto import _native
from stretto._core import runtime
from stretto._serving import cache
from stretto._serving.completions import Job
from stretto._serving.runner import Runner

_numbers = itertools.count()


@dataclasses.dataclass(eq=False)
class Variant:
    """The model and any draft model in one state. Only requests of the same variant share steps and pages."""

    runners: list[Runner]
    number: int = dataclasses.field(default_factory=lambda: next(_numbers) % 2**31)


@dataclasses.dataclass(frozen=True)
class CachePlan:
    layouts: list[cache.Layout]  # One for each runner.
    max_bytes: int | None
    dtype: torch.dtype | None
    # Whether to take all the memory at once and to keep it. Otherwise it grows with the requests, and goes
    # with them.
    is_kept: bool


class Loop:
    def __init__(self, settings: _native.EngineSettings, plan: CachePlan) -> None:
        self.settings, self._plan = settings, plan
        self._native = _native.Engine(settings)
        self._jobs: dict[int, tuple[Job, Variant, int]] = {}  # The last is how many pages it needs.
        self._variants: dict[int, Variant] = {}
        self._cancelled: collections.deque[Job] = collections.deque()
        self._caches: list[cache.Cache] = []
        self._pages = self._states = 0
        self._place: tuple[torch.device, list[torch.dtype]] | None = None
        # One thread at a time has the turn. Those that only add requests come before those that would step.
        self._changed = threading.Condition()
        self._is_taken = False
        self._adding = 0

    def configure(self, **settings: int) -> None:
        """Changes fields of the native settings. No request may have been added yet."""
        for name, value in settings.items():
            setattr(self.settings, name, value)
        self._native = _native.Engine(self.settings)

    def statistics(self) -> dict[str, int]:
        with self._turn():
            return {"pages": self._pages, **self._native.statistics()}

    def submit(self, requests: Sequence[_native.Request], variant: Variant) -> list[Job]:
        """If any request is refused, none is added."""
        with self._turn():
            self._move_to(variant)
            needs = [each.check(self.settings) for each in requests]
            self._make_room([*needs, *(pages for _, _, pages in self._jobs.values())])
            self._variants[variant.number] = variant
            jobs = []
            for request, pages in zip(requests, needs, strict=True):
                request.adapter = variant.number
                jobs.append(job := Job(self._native.add(request)))
                self._jobs[job.id] = job, variant, pages
            return jobs

    def cancel(self, jobs: Sequence[Job]) -> None:
        """It never waits, since the collector may close a stream in the middle of a step."""
        with self._changed:
            self._cancelled.extend(jobs)
            if self._is_taken:
                return
            self._is_taken = True
        self._give_up_turn()

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_ready() or not (self._is_taken or self._adding))
                if is_ready():
                    return
                self._is_taken = True
            try:
                self._step()
            finally:
                self._give_up_turn()

    def step(self) -> list[Job]:
        """Runs a step if there is work, and returns the jobs with news. If it raises, all have failed."""
        with self._turn():
            return self._step() if self._jobs else []

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._changed:
            self._adding += 1
            try:
                self._changed.wait_for(lambda: not self._is_taken)
            finally:
                self._adding -= 1
            self._is_taken = True
        try:
            yield
        finally:
            self._give_up_turn()

    def _give_up_turn(self) -> None:
        with self._changed:
            try:
                while self._cancelled:
                    job = self._cancelled.popleft()
                    self._native.cancel(job.id)
                    self._jobs.pop(job.id, None)
                if not self._plan.is_kept:
                    self._drop_unused()
            finally:
                self._is_taken = False
                self._changed.notify_all()

    def _drop_unused(self) -> None:
        if len(self._variants) > 1:
            self._variants = {variant.number: variant for _, variant, _ in self._jobs.values()}
        if not self._jobs:
            self._free()

    def _free(self) -> None:
        self._drop_pages()
        self._variants, self._place = {}, None
        self._native.reset_cache(0)

    def _drop_pages(self) -> None:
        for variant in self._variants.values():
            for runner in variant.runners:
                runner.use(cache.Cache())
        self._caches, self._pages, self._states = [], 0, 0

    def _move_to(self, variant: Variant) -> None:
        """Settles the device and the dtypes of the cache, and from them how many pages it may have."""
        device = variant.runners[0].forward.device
        dtypes = [self._plan.dtype or each.forward.dtype for each in variant.runners]
        if (device, dtypes) == self._place:
            return
        if self._jobs:
            raise RuntimeError(
                f"This call would keep its cache in {dtypes[0]} on {device}, unlike the requests in "
                "progress. Finish or close those first."
            )
        self._free()
        size = sum(map(cache.Layout.page_bytes, self._plan.layouts, dtypes))
        if (max_bytes := self._plan.max_bytes) is None:
            for_states = self.settings.step_requests * self._plan.layouts[0].state_bytes()
            max_bytes = max(cache.default_bytes(device) - for_states, 0)
        most_in_use = self.settings.step_requests * -(-self.settings.max_length // _native.PAGE_TOKENS)
        self.settings.pages = min(
            max_bytes // size if size else most_in_use, most_in_use, _native.MAX_POSITIONS
        )
        self._place = device, dtypes

    def _grown(self, size: int, needed: int, limit: int) -> int:
        if self._plan.is_kept:
            return limit
        return size if size >= needed else min(max(needed, 2 * size), limit)

    def _make_room(self, needs: list[int]) -> None:
        """`needs` has the pages of each request."""
        pages = self._grown(self._pages, sum(needs), self.settings.pages)
        states = (
            self._grown(self._states, len(needs), self.settings.step_requests)
            if self.settings.has_states
            else 0
        )
        if (pages, states) == (self._pages, self._states) or self._place is None:
            return
        device, dtypes = self._place
        self._drop_pages()
        try:
            self._native.reset_cache(pages)
            with torch.inference_mode(False):
                self._caches = [
                    cache.allocate(layout, pages, states, dtype, device)
                    for layout, dtype in zip(self._plan.layouts, dtypes, strict=True)
                ]
        except BaseException as error:
            self._fail_all(error)
            raise
        self._pages, self._states = pages, states

    def _model(
        self, index: int, tables: bytearray, sizes: tuple[int, ...], number: int, is_padded: bool
    ) -> Any:
        runner = self._variants[number].runners[index]
        runner.use(self._caches[index])
        with torch.inference_mode(False):
            return runner(torch.frombuffer(tables, dtype=torch.int32), sizes, is_padded)

    def _step(self) -> list[Job]:
        if self._place is None or not self._jobs:
            raise RuntimeError("A request that was cancelled cannot be waited for.")
        model = functools.partial(self._model, 0)
        draft = functools.partial(self._model, 1) if len(self._caches) > 1 else None
        updates: list[_native.Update] = []
        try:
            runtime.launch_with(functools.partial(self._native.step, model, draft, updates), self._place[0])
            jobs = [self._jobs[number][0] for number, _, _, _ in updates]
            for job, (number, scored, generated, finish) in zip(jobs, updates, strict=True):
                job.add(scored, generated, finish)
                if finish is not None:
                    del self._jobs[number]
        except BaseException as error:
            self._fail_all(error)
            raise
        return jobs

    def _fail_all(self, error: BaseException) -> None:
        """An interrupt may have lost a step's tokens, so no request can go on."""
        jobs = [job for job, _, _ in self._jobs.values()]
        for job in jobs:
            job.fail(f"{type(error).__name__}: {error}")
        self._cancelled.extend(jobs)
