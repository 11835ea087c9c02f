"""/v1/embeddings and /v1/rerank."""

import base64
import functools
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.responses import Response
from torch import Tensor

from stretto._server import prompts
from stretto._server.batcher import Batcher
from stretto._server.bodies import EmbeddingBody, RerankBody
from stretto._server.errors import ApiError, json_response
from stretto._server.exchange import Exchange
from stretto._server.limits import Limits
from stretto._serving.encoding.rows import Tokens
from stretto._serving.engine import Engine

_TEXTS_AT_ONCE = 32  # Tokenizing takes far more memory than its result does.
_LONGEST_TO_TRUNCATE = 1 << 16  # In tokens.


class Encoding:
    """The service of a model that embeds or reranks."""

    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._encoder, self._tokenizer, self._limits = engine.encoder, engine.tokenizer, limits
        self._tokenizer("")  # The first call may change its settings, so it must not race another.
        self._batcher = Batcher(engine.encoder)
        self.paths = ["/v1/embeddings" if engine.kind == "embed" else "/v1/rerank"]
        self.adapters: list[str] = []
        self.max_length = engine.encoder.max_length

    @property
    def fault(self) -> Exception | None:
        return self._batcher.fault

    def statistics(self) -> Mapping[str, int]:
        totals = self._encoder.statistics()
        return {
            "running": self._batcher.running,
            "steps": totals["steps"],
            "computed_tokens": totals["tokens"],
        }

    def stop(self) -> None:
        """A batch ends by itself."""

    def prepare(self, body: EmbeddingBody | RerankBody) -> Callable[[Exchange], Awaitable[None]]:
        if isinstance(body, RerankBody):
            self._check_size(body.query, body, "query")
            tokens = self._tokens(body.documents, body.query, body, "documents")
        elif body.dimensions in (None, self._encoder.width):
            tokens = self._tokens(prompts.as_list(body.input), None, body, "input")
        else:
            message = (
                f"`dimensions` is {body.dimensions}, but this model has {self._encoder.width}. Leave it out."
            )
            raise ApiError(message, "dimensions")
        return functools.partial(self._send, body, tokens)

    def _check_size(self, text: str | list[int], body: EmbeddingBody | RerankBody, param: str) -> None:
        if isinstance(text, str):
            limit = max(self.max_length, _LONGEST_TO_TRUNCATE if body.truncate else 0)
            prompts.refuse_if_far_too_long(text, self._tokenizer, limit, param)

    def _tokens(
        self, texts: list[Any], query: str | None, body: EmbeddingBody | RerankBody, param: str
    ) -> list[Tokens]:
        found: list[Tokens] = []
        while some := texts[len(found) : len(found) + _TEXTS_AT_ONCE]:
            for index, each in enumerate(some, len(found)):
                self._check_size(each, body, f"{param}[{index}]")
            try:
                found += self._encoder.tokenize(
                    some, query, prompt_name=body.prompt_name, truncate=body.truncate
                )
            except ValueError as error:
                raise ApiError(_renamed(str(error), param, len(found)), param) from None
            if sum(map(len, found)) > self._limits.prompt_tokens:
                raise ApiError(
                    f"`{param}` comes to more than {self._limits.prompt_tokens} tokens. Divide it among "
                    "several requests.",
                    param,
                )
        return found

    async def _send(self, body: EmbeddingBody | RerankBody, tokens: list[Tokens], exchange: Exchange) -> None:
        results = await self._batcher.run(tokens)
        await exchange.respond(await exchange.in_thread(_response, body, results, sum(map(len, tokens))))


def _renamed(message: str, param: str, first: int) -> str:
    """The encoder calls its texts `texts`, and counts them from zero."""
    return re.sub(r"^`texts\[(\d+)", lambda each: f"`{param}[{first + int(each[1])}", message[:1000])


def _response(body: EmbeddingBody | RerankBody, results: Tensor, tokens: int) -> Response:
    if not results.isfinite().all():
        raise FloatingPointError("The model's result is not finite.")
    common = {"model": body.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    if isinstance(body, RerankBody):
        ranked = sorted(enumerate(results.tolist()), key=lambda each: -each[1])[: body.top_n]
        listed = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
            for index, score in ranked
        ]
        return json_response({"id": f"rerank-{secrets.token_hex(16)}", "results": listed, **common})
    is_packed = body.encoding_format == "base64"
    vectors = [base64.b64encode(each.tobytes()) if is_packed else each.tolist() for each in results.numpy()]
    data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors)]
    return json_response({"object": "list", "data": data, **common})
