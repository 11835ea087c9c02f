"""What the app needs from a model of any kind."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from stretto._server import chat, completions
from stretto._server.bodies import ChatBody, CompletionBody
from stretto._server.encoding import Encoding
from stretto._server.exchange import Exchange
from stretto._server.generation import Generator
from stretto._server.limits import Limits
from stretto._serving.engine import Engine


class Service(Protocol):
    paths: list[str]  # The routes that it answers.
    adapters: list[str]
    max_length: int

    @property
    def fault(self) -> Exception | None: ...

    def statistics(self) -> Mapping[str, int]:
        """It never waits, and it counts what is `running`."""

    def prepare(self, body: Any) -> Callable[[Exchange], Awaitable[None]]:
        """Checks and tokenizes a body, in any thread. It returns the function that runs and answers it."""

    def stop(self) -> None: ...


class Generating:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self.model = Generator(engine, limits)
        self.paths = ["/v1/chat/completions", "/v1/completions"]
        self.adapters, self.max_length = self.model.worker.adapters, self.model.worker.max_length

    @property
    def fault(self) -> Exception | None:
        return self.model.worker.fault

    def statistics(self) -> Mapping[str, int]:
        return self.model.worker.statistics

    def prepare(self, body: ChatBody | CompletionBody) -> Callable[[Exchange], Awaitable[None]]:
        if isinstance(body, ChatBody):
            return chat.reply_to(body, self.model).send
        return completions.reply_to(body, self.model).send

    def stop(self) -> None:
        self.model.worker.stop()


def service_of(engine: Engine, limits: Limits) -> Service:
    return Generating(engine, limits) if engine.kind == "generate" else Encoding(engine, limits)
