"""Bounds the requests that wait, and the memory that their bodies hold."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from starlette.requests import Request

from stretto._server.errors import ApiError
from stretto._server.limits import Limits


def _busy(reason: str) -> ApiError:
    return ApiError(f"{reason} Try again shortly.", None, 429, "rate_limit_exceeded", {"Retry-After": "1"})


class Admission:
    """A request has a place from before its body is read until its answer has been sent.

    Each of its choices waits, unless the engine is running it.
    """

    def __init__(self, limits: Limits, count_running: Callable[[], int]) -> None:
        self.limits, self._count_running = limits, count_running
        self.choices = self.body_bytes = 0

    def waiting(self) -> int:
        return max(self.choices - self._count_running(), 0)

    @contextlib.contextmanager
    def place(self) -> Iterator["Place"]:
        place = Place(self)
        try:
            place.hold(1)
            yield place
        finally:
            self.choices -= place.choices
            self.body_bytes -= place.body_bytes


class Place:
    def __init__(self, admission: Admission) -> None:
        self._admission, self._limits = admission, admission.limits
        self.choices = self.body_bytes = 0

    def hold(self, choices: int) -> None:
        """A request that is larger than the whole queue gets in only when no other waits."""
        more, waiting = choices - self.choices, self._admission.waiting()
        if more > 0 and waiting > self.choices and waiting + more > self._limits.queue:
            raise _busy(f"The queue is full, at its limit of {self._limits.queue} waiting requests.")
        self._admission.choices += more
        self.choices = choices

    async def read_body(self, request: Request) -> bytes:
        with contextlib.suppress(ValueError):
            self._check_size(int(request.headers.get("content-length", "0")))
        chunks = []
        try:
            async with asyncio.timeout(self._limits.client_seconds):
                async for chunk in request.stream():
                    self.body_bytes += len(chunk)
                    self._admission.body_bytes += len(chunk)
                    self._check_size(self.body_bytes)
                    if self._admission.body_bytes > max(self._limits.total_body_bytes, self.body_bytes):
                        raise _busy("The requests in progress hold all the memory that there is for bodies.")
                    chunks.append(chunk)
        except TimeoutError:
            message = f"The body did not arrive within {self._limits.client_seconds:g} seconds."
            raise ApiError(message, status=408, headers={"Connection": "close"}) from None
        return b"".join(chunks)

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            message = f"The body is over the limit of {self._limits.body_bytes} bytes. Send less at a time."
            raise ApiError(message, status=413)
