"""Carries tokens from the engine's thread to the tasks that wait for them."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import Sequence

from stretto._serving.completions import Drawn
from stretto._serving.worker import News, Order


@dataclasses.dataclass(slots=True)
class Part:
    """All of one choice that has arrived and has not been sent. It grows while a client lags."""

    scored: Sequence[Drawn]  # The prompt's tokens after the first, in a choice's first part.
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    texts: list[str]
    finish_reason: str | None


class Ticket(Order):
    """An order with its unread news. All its methods run in the event loop."""

    def open(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.unfinished = len(self.requests)
        self._parts: dict[int, Part] = {}
        self._error: Exception | None = None
        self._has_news = asyncio.Event()

    def add(self, news: News) -> None:
        self._has_news.set()
        if isinstance(news, Exception):
            self._error = news
            return
        index, new, scored = news
        self.unfinished -= new.finish_reason is not None
        if (part := self._parts.get(index)) is None:
            part = self._parts[index] = Part(scored, [], [], [], [], None)
        part.token_ids += new.token_ids
        part.logprobs += new.logprobs
        part.top_logprobs += new.top_logprobs
        part.texts.append(new.text or "")
        part.finish_reason = new.finish_reason

    async def wait(self, for_any_token: bool) -> None:
        """Otherwise it may wait until a choice ends."""
        self.wants_news = for_any_token
        await self._has_news.wait()
        self._has_news.clear()
        if self._error is not None:
            raise self._error

    def take(self) -> dict[int, Part]:
        parts, self._parts = self._parts, {}
        return parts


def _add_all(news: list[tuple[Ticket, News]]) -> None:
    for ticket, each in news:
        ticket.add(each)


def deliver(news: list[tuple[Ticket, News]]) -> None:
    """The engine's thread calls it after each step."""
    by_loop = collections.defaultdict(list)
    for each in news:
        by_loop[each[0].loop].append(each)
    for loop, own in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_add_all, own)
