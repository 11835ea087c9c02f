"""Errors in OpenAI's form, and a log that holds nothing of a request."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

import pydantic_core
from starlette.responses import Response

logger = logging.getLogger("stretto.server")
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(pydantic_core.to_json(content), status, headers, "application/json")


class ApiError(Exception):
    """Its message goes to the client that caused it, and never to the log."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self._headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def as_api_error(error: Exception) -> ApiError:
    """Logs an unexpected error without its message, which could quote a prompt."""
    if isinstance(error, ApiError):
        return error
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s, at:\n%s", type(error).__name__, frames.rstrip())
    return ApiError(f"The server failed with {type(error).__name__}. Its log says where.", status=500)
