"""What completions and chat share: their options, and the sending of their choices."""

import dataclasses
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from starlette.responses import Response

from stretto._server import limits, prompts
from stretto._server.bodies import GenerationBody
from stretto._server.constraints import Constraints, Masks
from stretto._server.dialects import Dialect
from stretto._server.errors import ApiError, json_response
from stretto._server.exchange import Exchange, event
from stretto._server.grammars import Compiler
from stretto._server.tickets import Part, Ticket, deliver
from stretto._server.vocabulary import Vocabulary
from stretto._serving.engine import Engine
from stretto._serving.requests import Options
from stretto._serving.worker import Worker

# It makes a choice's chunks from each of its parts. Without streaming, there is one part and one result.
Writer = Callable[[Part], list[dict[str, Any]]]
_SAME_OPTIONS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "ignore_eos",
)


@dataclasses.dataclass
class Plan:
    body: GenerationBody
    worker: Worker
    ticket: Ticket
    prompt_tokens: int
    constraints: Constraints | None


class Generator:
    """A language model, with all that its two routes need."""

    def __init__(self, engine: Engine, chosen: limits.Limits) -> None:
        self.tokenizer, self._limits = engine.tokenizer, chosen
        self.worker = worker = Worker(engine, deliver)
        self.tokenizer("")  # The first call may change the tokenizer's settings, so it must not race another.
        self.vocabulary = Vocabulary(self.tokenizer, worker.vocabulary, worker.end_tokens)
        self.compiler = Compiler(self.vocabulary, chosen)
        self.chats = prompts.Chats(self.tokenizer, worker.max_length)
        self.dialect = Dialect.of(self.tokenizer, self.chats.template, self.vocabulary)

    def check_total(self, tokens: int, param: str) -> None:
        if tokens > self._limits.prompt_tokens:
            raise ApiError(
                f"`{param}` comes to more than {self._limits.prompt_tokens} tokens, counted once for each "
                "choice and for each log-probability that is echoed. Divide it among several requests.",
                param,
            )

    def plan(
        self,
        body: GenerationBody,
        ids: Sequence[list[int]],
        param: str,
        max_tokens: int | None,
        top_logprobs: int | None,
        masks: Callable[[], Masks] | None,
    ) -> Plan:
        """`param` names the prompts. Without `max_tokens`, a choice may fill the context."""
        longest, max_length = max(map(len, ids)), self.worker.max_length
        if longest > max_length or (longest == max_length and max_tokens is None):
            raise prompts.too_long(param, str(longest), max_length)
        if max_tokens is not None and longest + max_tokens > max_length:
            raise ApiError(
                f"`{param}` has {longest} tokens and `max_tokens` is {max_tokens}, but this model's maximum "
                f"context length is {max_length} tokens. Shorten the prompt or lower `max_tokens`.",
                "max_tokens",
                code="context_length_exceeded",
            )
        if masks is not None and body.ignore_eos:
            message = "`ignore_eos` is true, but an answer with a schema has to end. Leave it out."
            raise ApiError(message, "ignore_eos")
        self.check_total(sum(map(len, ids)) * body.n, param)
        options = Options(
            max_tokens=max_length - longest if max_tokens is None else max_tokens,
            seed=secrets.randbits(64) if body.seed is None else body.seed,
            top_k=max(body.top_k, 0),
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
            top_logprobs=top_logprobs or 0,
            adapter=body.model if body.model in self.worker.adapters else None,
            **{name: getattr(body, name) for name in _SAME_OPTIONS},
        )
        try:
            requests = self.worker.requests(ids, body.n, options)
        except ValueError as error:
            raise ApiError(str(error)) from None
        if top_logprobs is not None:
            self.vocabulary.load()
        constraints = None
        if masks is not None:
            constraints = Constraints(masks, self.vocabulary)
            for request in requests:
                request.constrain(constraints.for_a_choice())
        return Plan(body, self.worker, Ticket(requests, options), sum(map(len, ids)), constraints)


class Reply:
    """Runs a plan and sends its choices."""

    def __init__(self, plan: Plan, writers: Sequence[Writer], prefix: str, kind: str) -> None:
        self._plan, self._writers, self._tokens = plan, writers, 0
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(16)}",
            "object": kind,
            "created": int(time.time()),
            "model": plan.body.model,
        }

    async def send(self, exchange: Exchange) -> None:
        ticket, worker = self._plan.ticket, self._plan.worker
        exchange.place.hold(len(ticket.requests))
        for request in ticket.requests:
            request.cache_key = exchange.tenant
        ticket.open()
        worker.submit(ticket)
        try:
            await self._wait(exchange)
            exchange.first_token = time.monotonic()
            await (self._stream(exchange) if self._plan.body.stream else self._send_whole(exchange))
        finally:
            if ticket.unfinished:
                worker.cancel(ticket)

    async def _wait(self, exchange: Exchange, for_any_token: bool = True) -> None:
        try:
            await self._plan.ticket.wait(for_any_token)
        except RuntimeError:
            if self._plan.constraints is not None and self._plan.constraints.has_failed:
                raise ApiError(
                    "The schema is too complex to follow, or leaves no token. Simplify it."
                ) from None
            raise
        exchange.place.hold(max(self._plan.ticket.unfinished, 1))

    async def _send_whole(self, exchange: Exchange) -> None:
        while self._plan.ticket.unfinished:
            await self._wait(exchange, for_any_token=False)
        await exchange.respond(await exchange.in_thread(self._whole))

    def _whole(self) -> Response:
        choices = [self._chunks(*each)[0] for each in sorted(self._plan.ticket.take().items())]
        return json_response({**self._head, "choices": choices, "usage": self._usage()})

    async def _stream(self, exchange: Exchange) -> None:
        ticket, options = self._plan.ticket, self._plan.body.stream_options
        empty = {"usage": None} if options.include_usage else {}
        while True:
            is_last, events = not ticket.unfinished, []
            for index, part in ticket.take().items():
                for choice in self._chunks(index, part):
                    usage = {"usage": self._usage()} if options.continuous_usage_stats else empty
                    events.append(event({**self._head, "choices": [choice], **usage}))
            if events:
                await exchange.stream(b"".join(events))
            if is_last:
                break
            await self._wait(exchange)
        last = {**self._head, "choices": [], "usage": self._usage()}
        await exchange.end_stream(event(last) if options.include_usage else b"")

    def _chunks(self, index: int, part: Part) -> list[dict[str, Any]]:
        self._tokens += len(part.token_ids)
        return [{"index": index, **each} for each in self._writers[index](part)]

    def _usage(self) -> dict[str, int]:
        prompt = self._plan.prompt_tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
        }
