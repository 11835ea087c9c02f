"""Steps the native engine for whichever thread is waiting, and keeps its pages and its models."""

import collections
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from stretto import _native
from stretto._core import runtime
from stretto._serving import cache
from stretto._serving.completions import Drawn, Job
from stretto._serving.runner import FillTokens, Runner
from stretto._serving.turns import Turns

_numbers = itertools.count()
_DECODING = runtime.decoding_with()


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


class _Need(NamedTuple):
    """A request's pages by its end."""

    whole: int
    own: int  # Without those that it shares with an earlier sample of its prompt.


class Loop:
    def __init__(self, settings: _native.EngineSettings, plan: CachePlan) -> None:
        self.settings, self._plan = settings, plan
        self._native = _native.Engine(settings)
        self._jobs: dict[int, tuple[Job, Variant, _Need]] = {}
        self._variants: dict[int, Variant] = {}
        self._cancelled: collections.deque[int] = collections.deque()
        self._caches: list[cache.Cache] = []
        self._pages = self._states = 0
        self._place: tuple[torch.device, list[torch.dtype]] | None = None
        self._stream: torch.cuda.Stream | None = None
        self._turns = Turns(self._tidy)

    def configure(self, **settings: int) -> None:
        """Changes fields of the native settings, and starts the totals afresh."""
        with self._turns.taken():
            self._require_idle("The model is on another device")
            self._free()
            for name, value in settings.items():
                setattr(self.settings, name, value)
            self._native = _native.Engine(self.settings)

    def statistics(self) -> dict[str, int]:
        with self._turns.taken():
            return {"pages": self._pages, **self._native.statistics()}

    def submit(self, requests: Sequence[_native.Request], variant: Variant) -> list[Job]:
        """If any request is refused, or the call is interrupted, none is added."""
        numbers: list[int] = []
        with self._turns.taken():
            self._move_to(variant)
            self._follow_last_stream(variant.runners[0].forward.device)
            needs = [self._need_of(each) for each in requests]
            self._make_room([*needs, *(need for _, _, need in self._jobs.values())])
            self._variants[variant.number] = variant
            for request in requests:
                request.adapter = variant.number
            try:
                numbers.extend(map(self._native.add, requests))  # No interrupt can come between these two.
                self._jobs |= {
                    each: (Job(each), variant, need) for each, need in zip(numbers, needs, strict=True)
                }
                return [self._jobs[each][0] for each in numbers]
            except BaseException:
                self._cancelled.extend(numbers)
                raise

    def cancel(self, jobs: Sequence[Job]) -> None:
        """It never waits for a step."""
        self._cancelled.extend(each.id for each in jobs)
        self._turns.tidy_if_free()

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            with self._turns.taken(unless=is_ready) as has_turn:
                if has_turn:
                    self._step()

    def step(self) -> list[Job]:
        """Runs a step if there is work, and returns the jobs with news. If it raises, all have failed."""
        with self._turns.taken():
            return self._step() if self._jobs else []

    def _need_of(self, request: _native.Request) -> _Need:
        pages = request.check(self.settings)
        shares = request.sample > 0 and not (request.scores_prompt or self.settings.has_states)
        return _Need(pages, pages - (len(request.prompt) - 1) // _native.PAGE_TOKENS if shares else pages)

    def _follow_last_stream(self, device: torch.device) -> None:
        """Each thread works on its own stream, and a step without draws leaves its kernels running."""
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self._stream is not None and self._stream != stream:
            self._stream.synchronize()
        self._stream = stream

    def _require_idle(self, problem: str) -> None:
        if self._jobs:
            raise RuntimeError(
                f"{problem}, unlike for the requests in progress. Finish or close those first."
            )

    def _tidy(self) -> None:
        while self._cancelled:
            self._native.cancel(self._cancelled[0])
            self._jobs.pop(self._cancelled[0], None)
            self._cancelled.popleft()
        if not self._plan.is_kept:
            self._drop_unused()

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
        if self._place is not None:
            self._follow_last_stream(self._place[0])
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
        self._require_idle(f"This call would keep its cache in {dtypes[0]} on {device}")
        self._free()
        size = sum(map(cache.Layout.page_bytes, self._plan.layouts, dtypes))
        if (max_bytes := self._plan.max_bytes) is None:
            max_bytes = cache.default_page_bytes(self._plan.layouts[0], self.settings.step_requests, device)
        most_in_use = self.settings.step_requests * -(-self.settings.max_length // _native.PAGE_TOKENS)
        self.settings.pages = min(
            max_bytes // size if size else most_in_use, most_in_use, _native.MAX_POSITIONS
        )
        self._place = device, dtypes

    def _grown(self, size: int, needed: int, limit: int) -> int:
        if self._plan.is_kept:
            return limit
        return size if size >= needed else min(max(needed, 2 * size), limit)

    def _make_room(self, needs: list[_Need]) -> None:
        """Too small an estimate costs only preemptions, as long as each request fits by itself."""
        at_once = sum(heapq.nlargest(self.settings.step_requests, (each.own for each in needs)))
        pages = self._grown(self._pages, max([at_once, *(each.whole for each in needs)]), self.settings.pages)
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
        self,
        index: int,
        tables: bytearray,
        sizes: tuple[int, ...],
        number: int,
        is_padded: bool,
        fill_tokens: FillTokens,
    ) -> Any:
        runner = self._variants[number].runners[index]
        runner.use(self._caches[index])
        with torch.inference_mode(False):
            return runner(torch.frombuffer(tables, dtype=torch.int32), sizes, is_padded, fill_tokens)

    def _step(self) -> list[Job]:
        if self._place is None or not self._jobs:
            raise RuntimeError("A request that was cancelled cannot be waited for.")
        model = functools.partial(self._model, 0)
        draft = functools.partial(self._model, 1) if len(self._caches) > 1 else None
        updates: list[tuple[int, list[Drawn], list[Drawn], str | None]] = []
        try:
            self._follow_last_stream(self._place[0])
            with runtime.decoding(_DECODING):
                runtime.launch_with(
                    functools.partial(self._native.step, model, draft, updates), self._place[0]
                )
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
        for job, _, _ in self._jobs.values():
            job.fail(f"{type(error).__name__}: {error}")
        self._cancelled.extend(self._jobs)
