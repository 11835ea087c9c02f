"""Runs an app under uvicorn."""

import contextlib
import gc
import resource
import signal
import socket
import threading

import uvicorn

from stretto._server.app import App


def bound_socket(host: str, port: int, client_seconds: float) -> socket.socket:
    """It refuses connections until the server runs."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Otherwise a client that has stopped reading would keep its connection and block a shutdown.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(client_seconds * 1000))
        bound.bind(address)
    except OSError:
        bound.close()
        raise
    return bound


class Server(uvicorn.Server):
    """It stops at SIGTERM, at Ctrl-C or when the engine breaks, after the requests in progress have ended."""

    def __init__(self, app: App) -> None:
        # h11 limits the size of headers, and httptools does not. An access log would hold query strings.
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="on",
            access_log=False,
            server_header=False,
            log_level="warning",
        )
        super().__init__(config)
        self._app = app

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._app.fault is not None

    def serve_on(self, bound: socket.socket) -> None:
        # A full queue needs more connections than the usual limit of 1024 files allows.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        if threading.current_thread() is threading.main_thread():
            # uvicorn raises the signal again when it has finished, which would otherwise kill the process.
            signal.signal(signal.SIGTERM, self.handle_exit)
        # Every full collection would otherwise stall all streams to visit what PyTorch and transformers hold.
        gc.freeze()
        try:
            self.run([bound])
        finally:
            gc.unfreeze()  # Otherwise extension modules report leaks at exit.
