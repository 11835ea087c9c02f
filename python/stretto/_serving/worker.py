"""A thread that steps an engine for callers who cannot block, such as an event loop."""

import collections
import dataclasses
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from stretto import _native
from stretto._serving.completions import Completion, Drawn, Reader
from stretto._serving.engine import Engine
from stretto._serving.requests import Options
from stretto._serving.twin import adapters_of


@dataclasses.dataclass(eq=False)
class Order:
    """Requests that are submitted and cancelled together."""

    requests: list[_native.Request]
    options: Options
    skips_special: bool = True
    # The worker clears it with each delivery. Until its owner sets it again, tokens pile up unread, except to
    # find a stop string or the end. That costs far less than reading them one by one.
    wants_news: bool = True


# The index of a request in its order, a new part of its completion, and with the first part, the scores of
# its prompt. An exception ends the whole order.
News = tuple[int, Completion, Sequence[Drawn]] | Exception


class Worker:
    """Its thread starts with the first order, and calls `deliver` once a step with all the news.

    If a step fails, so do its orders. If a trial request then fails too, as after a CUDA fault, the worker
    keeps that error as its `fault` and fails every later order.
    """

    def __init__(self, engine: Engine, deliver: Callable[[list[tuple[Any, News]]], None]) -> None:
        if not engine._served.loop._plan.is_kept:
            raise ValueError(
                "`engine` may change its weights, so it cannot batch separate requests. Load the model by "
                "name, or pass frozen=True to Engine."
            )
        self._engine, self._loop, self._deliver = engine, engine._loop, deliver
        self._inbox: queue.SimpleQueue[tuple[Order, bool] | None] = queue.SimpleQueue()
        self._readers: dict[Order, dict[int, Reader]] = {}
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self.fault: Exception | None = None
        self._try_a_request()  # This also settles the size of the cache.
        settings = self._loop.settings
        self.statistics = engine.statistics()  # The thread replaces it, so reading it never waits for a step.
        self.vocabulary: int = settings.vocabulary
        self.max_length: int = min(settings.max_length, settings.pages * _native.PAGE_TOKENS)
        self.end_tokens = engine._end_tokens
        self.adapters = adapters_of(engine._served.model)

    def requests(self, prompts: Sequence[list[int]], samples: int, options: Options) -> list[_native.Request]:
        """Any thread may call it. It raises ValueError for a request that the engine would refuse."""
        self._engine._served.check_adapter(options.adapter)
        found = self._engine._requests(prompts, samples, options)
        for each in found[::samples]:
            each.check(self._loop.settings)
        return found

    def submit(self, order: Order) -> None:
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="stretto-engine", daemon=True)
                self._thread.start()
            self._inbox.put((order, True))

    def cancel(self, order: Order) -> None:
        self._inbox.put((order, False))

    def stop(self) -> None:
        """Fails the orders in progress, and waits for the thread."""
        with self._starting:
            if self._thread is not None:
                self._inbox.put(None)
                self._thread.join()
                self._thread = None

    def _try_a_request(self) -> None:
        jobs = self._loop.submit(
            self._engine._requests([[0]], 1, Options(max_tokens=1, temperature=0)),
            self._engine._served.variant(None, None),
        )
        self._loop.run_until(jobs[0].has_ended)

    def _run(self) -> None:
        is_wanted = True
        while is_wanted:
            news: list[tuple[Order, News]] = []
            is_wanted = self._read_inbox(news)
            try:
                self._loop.step()
                self._collect(news)
            except Exception as error:
                self._fail_all(error, news)
                self._check_health()
            self.statistics = self._engine.statistics()
            self._deliver(news)

    def _read_inbox(self, news: list[tuple[Order, News]]) -> bool:
        """Waits if there is nothing to step, and returns whether to go on."""
        for _ in range(max(self._inbox.qsize(), 0 if self._readers else 1)):
            if (message := self._inbox.get()) is None:
                self._fail_all(RuntimeError("The engine has been stopped."), news)
                return False
            order, is_new = message
            if not is_new:
                self._drop(order)
            elif self.fault is not None:
                news.append((order, self.fault))
            else:
                try:
                    self._start(order)
                except Exception as error:
                    self._drop(order)
                    news.append((order, error))
                    self._check_health()
        return True

    def _start(self, order: Order) -> None:
        jobs = self._loop.submit(order.requests, self._engine._served.variant(None, order.options.adapter))
        tokenizer, stop = self._engine.tokenizer, order.options.stop_strings
        try:
            self._readers[order] = {
                index: Reader(job, tokenizer, request.prompt, stop, order.skips_special)
                for index, (job, request) in enumerate(zip(jobs, order.requests, strict=True))
            }
        except Exception:
            self._loop.cancel(jobs)
            raise

    def _collect(self, news: list[tuple[Order, News]]) -> None:
        """It asks every reader, since a direct call of the engine may have run some of the steps."""
        done = collections.defaultdict(list)
        for order, readers in self._readers.items():
            is_eager = order.wants_news or bool(order.options.stop)
            try:
                for index, reader in readers.items():
                    if reader.has_news() if is_eager else reader.job.has_ended():
                        order.wants_news = False
                        news.append((order, (index, reader.read(), reader.job.scored)))
                        reader.job.scored = []
                        if reader.is_done:
                            done[order].append(index)
            except Exception as error:
                news.append((order, error))
                done[order] = list(readers)
        for order, indices in done.items():
            self._loop.cancel([self._readers[order].pop(each).job for each in indices])
            if not self._readers[order]:
                del self._readers[order]

    def _drop(self, order: Order) -> None:
        self._loop.cancel([each.job for each in self._readers.pop(order, {}).values()])

    def _fail_all(self, error: Exception, news: list[tuple[Order, News]]) -> None:
        for order in list(self._readers):
            self._drop(order)
            news.append((order, error))

    def _check_health(self) -> None:
        try:
            self._try_a_request()
        except Exception as error:
            self.fault = error
