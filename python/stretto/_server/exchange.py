"""One request and its answer, as a route sees them."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stretto._server.admission import Place
from stretto._server.errors import ApiError

T = TypeVar("T")
HUNG_UP = 499  # The status that metrics give to a request whose client has left or has stopped reading.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def event(content: Any) -> bytes:
    return b"data: " + pydantic_core.to_json(content) + b"\n\n"


class Exchange:
    place: Place  # Only a request with a body has one.

    def __init__(self, scope: Scope, receive: Receive, send: Send, seconds: float, threads: Executor) -> None:
        self.request, self.start = Request(scope, receive), time.monotonic()
        self._send, self._seconds, self._threads = send, seconds, threads
        self.tenant = ""
        self.status = HUNG_UP
        self.first_token: float | None = None  # Its time, on the clock of `start`.
        self._is_streaming = False

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        """Keeps slow work out of the event loop. There are few threads, which bounds that work's memory."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels `work` if the client hangs up. The body must have been read."""
        task, watch = asyncio.create_task(work), asyncio.create_task(self._wait_for_hang_up())
        try:
            await asyncio.wait([task, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            watch.cancel()
            await asyncio.wait([task, watch])
        if not task.cancelled():
            task.result()

    async def respond(self, response: Response) -> None:
        await response(self.request.scope, self.request.receive, self._send_in_time)
        self.status = response.status_code

    async def stream(self, events: bytes) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send_in_time(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        await self._send_in_time({"type": "http.response.body", "body": events, "more_body": True})

    async def end_stream(self, events: bytes, status: int = 200) -> None:
        await self._send_in_time({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})
        self.status = status

    async def fail(self, error: ApiError) -> None:
        if self._is_streaming:
            await self.end_stream(event(error.body), error.status)
        else:
            await self.respond(error.response())

    async def _wait_for_hang_up(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass

    async def _send_in_time(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._seconds):
                await self._send(message)
        except OSError:  # TimeoutError is one.
            raise ClientDisconnect from None
