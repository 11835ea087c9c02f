"""A client that takes little CPU time, so that hundreds can share a machine with their server."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator
from typing import Any


@contextlib.asynccontextmanager
async def sent(port: int, path: str, body: Any = None) -> AsyncIterator[asyncio.StreamReader]:
    """Sends a request to loopback, and hangs up at the end of the block."""
    method, content = ("GET", b"") if body is None else ("POST", json.dumps(body).encode())
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}"
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(head.encode() + b"\r\n\r\n" + content)
        yield reader
    finally:
        writer.close()


async def call(port: int, path: str, body: Any = None) -> tuple[int, bytes]:
    async with sent(port, path, body) as reader:
        head, _, content = (await reader.read()).partition(b"\r\n\r\n")
    return int(head.split()[1]), content


def events_in(content: bytes) -> list[Any]:
    """The server never divides an event between two chunks, so the chunks' sizes can be skipped."""
    return [json.loads(each) for each in re.findall(rb"^data: (\{.*)$", content, re.MULTILINE)]


async def metrics(port: int) -> dict[str, float]:
    lines = (await call(port, "/metrics"))[1].decode().splitlines()
    return {name: float(value) for name, value in (each.rsplit(" ", 1) for each in lines if each[0] != "#")}
