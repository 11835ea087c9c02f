"""The ASGI app of `stretto serve`, for your own server or for Ray Serve. It needs the `serve` extra."""

from stretto._server.app import App
from stretto._server.limits import Limits

__all__ = ["App", "Limits"]
