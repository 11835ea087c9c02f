"""The ASGI app: its routes, and what every request goes through."""

import asyncio
import contextlib
import functools
import reprlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from stretto._server import bodies, openapi
from stretto._server.admission import Admission
from stretto._server.errors import ApiError, as_api_error, json_response
from stretto._server.exchange import Exchange
from stretto._server.guard import LOOPBACK_NAMES, Guard
from stretto._server.limits import Limits
from stretto._server.metrics import Metrics
from stretto._server.services import service_of
from stretto._serving.engine import Engine

_THREADS = 4
_BODIES: dict[str, type[bodies.ModelBody]] = {
    "/v1/chat/completions": bodies.ChatBody,
    "/v1/completions": bodies.CompletionBody,
    "/v1/embeddings": bodies.EmbeddingBody,
    "/v1/rerank": bodies.RerankBody,
}
Handler = Callable[[Exchange], Awaitable[None]]


class App:
    """An ASGI app that serves one engine over OpenAI's protocol. docs/server.md describes it.

    Making it runs one request, so it is ready when the constructor returns.

    Args:
        engine: an engine with a tokenizer. One that generates must be frozen.
        name: what clients call the model. Its PEFT adapters are served under their own names.
        api_keys: if there are any, every route but /health needs one of them.
        hosts: the names that the Host header may have, or None for any.
        limits: the limits on bodies, prompts, schemas and the queue.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        *,
        api_keys: Sequence[str] = (),
        hosts: Sequence[str] | None = LOOPBACK_NAMES,
        limits: Limits | None = None,
    ) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"`engine` is a {type(engine).__name__}, but must be a stretto.Engine.")
        if engine.tokenizer is None:
            raise ValueError("`engine` has no tokenizer, but a server needs one. Pass `tokenizer` to Engine.")
        self._guard, self._has_keys = Guard(api_keys, hosts), bool(api_keys)
        self._limits, self._created = limits or Limits(), int(time.time())
        self._service = service_of(engine, self._limits)
        self._names = [name, *self._service.adapters]
        if not isinstance(name, str) or not name or name in self._names[1:]:
            raise ValueError(
                f"`name` is {name!r}, but must be a text that is not empty and names no adapter."
            )
        self._admission = Admission(self._limits, lambda: self._service.statistics()["running"])
        self._metrics = Metrics(lambda: {**self._service.statistics(), "waiting": self._admission.waiting()})
        self._threads = ThreadPoolExecutor(_THREADS, "stretto-server")
        gets: dict[str, Callable[..., Response]] = {
            "/health": self._health,
            "/metrics": self._metrics.response,
            "/openapi.json": self._openapi,
            "/v1/models": lambda: json_response({"object": "list", "data": [*map(self._card, self._names)]}),
            "/v1/models/{name:path}": lambda name: json_response(self._card(self._known(name))),
        }
        routes = [
            *(
                _Endpoint(self, path, "GET", functools.partial(self._get, each))
                for path, each in gets.items()
            ),
            *(_Endpoint(self, path, "POST", functools.partial(self._post, path)) for path in _BODIES),
        ]
        self._router = Router(
            [Route(each.path, each) for each in routes],
            redirect_slashes=False,
            default=_Endpoint(self, "other", None, self._not_found),
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    @property
    def fault(self) -> Exception | None:
        """The error that has broken the engine for good, such as a CUDA fault. The process should end."""
        return self._service.fault

    @contextlib.asynccontextmanager
    async def _lifespan(self, _: Any) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(self._service.stop)

    async def _handle(self, endpoint: "_Endpoint", scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._limits.client_seconds, self._threads)
        with contextlib.suppress(ClientDisconnect):
            try:
                self._admit(endpoint, exchange)
                await endpoint.handler(exchange)
            except ClientDisconnect:
                raise
            except Exception as error:
                await exchange.fail(as_api_error(error))
        self._metrics.requests.labels(endpoint.path, exchange.status).inc()
        self._metrics.seconds.labels(endpoint.path).observe(time.monotonic() - exchange.start)
        if exchange.first_token is not None:
            self._metrics.first_token.observe(exchange.first_token - exchange.start)

    def _admit(self, endpoint: "_Endpoint", exchange: Exchange) -> None:
        self._guard.check_origin(exchange.request)
        if endpoint.path != "/health":
            exchange.tenant = self._guard.tenant_of(exchange.request)
        method = exchange.request.method
        if endpoint.method not in (None, "GET" if method == "HEAD" else method):
            message = f"This route takes only {endpoint.method} requests."
            raise ApiError(message, status=405, headers={"Allow": str(endpoint.method)})

    async def _not_found(self, _: Exchange) -> None:
        raise ApiError("There is no such route. /openapi.json lists them.", status=404)

    async def _get(self, respond: Callable[..., Response], exchange: Exchange) -> None:
        name = exchange.request.path_params.get("name")
        await exchange.respond(respond() if name is None else respond(name))

    async def _post(self, path: str, exchange: Exchange) -> None:
        self._check_health()
        if path not in self._service.paths:
            raise ApiError(f"This model does not serve {path}. Use {' or '.join(self._service.paths)}.")
        with self._admission.place() as exchange.place:
            content = await exchange.place.read_body(exchange.request)
            await exchange.while_connected(self._answer(path, content, exchange))

    async def _answer(self, path: str, content: bytes, exchange: Exchange) -> None:
        send = await exchange.in_thread(self._prepare, path, content)
        await send(exchange)

    def _prepare(self, path: str, content: bytes) -> Handler:
        body = bodies.parsed(_BODIES[path], content)
        body.model = self._names[0] if body.model is None else self._known(body.model)
        return self._service.prepare(body)

    def _known(self, name: str) -> str:
        if name not in self._names:
            message = f"`model` is {reprlib.repr(name)}, but must be one of {self._names}."
            raise ApiError(message, "model", 404, "model_not_found")
        return name

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "stretto"}
        return {**card, "max_model_len": self._service.max_length}

    def _check_health(self) -> None:
        if self.fault is not None:
            raise ApiError("The engine has failed, and the server is stopping.", status=503)

    def _health(self) -> Response:
        self._check_health()
        return json_response({"status": "ok"})

    def _openapi(self) -> Response:
        gets = ["/health", "/metrics", "/v1/models"]
        posts = {each: _BODIES[each] for each in self._service.paths}
        return json_response(openapi.document(gets, posts, self._names, self._has_keys))


class _Endpoint:
    """Starlette passes every method to an ASGI callable, so the key is checked before the method."""

    def __init__(self, app: App, path: str, method: str | None, handler: Handler) -> None:
        self._app, self.path, self.method, self.handler = app, path, method, handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app._handle(self, scope, receive, send)
