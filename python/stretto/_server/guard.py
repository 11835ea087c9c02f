"""Decides who may call the server."""

import hashlib
import hmac
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.requests import Request

from stretto._server.errors import ApiError

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def check_keys(keys: Sequence[str]) -> None:
    if isinstance(keys, str):
        raise TypeError("`api_keys` is one text, but must be a list of keys.")
    if not all(isinstance(key, str) and key and all("!" <= each <= "~" for each in key) for key in keys):
        raise ValueError("An API key must be printable ASCII without spaces, and must not be empty.")


def _digest(key: str) -> bytes:
    """Digests all have one length, so comparing them does not reveal a key's."""
    return hashlib.sha256(key.encode()).digest()


class Guard:
    def __init__(self, keys: Sequence[str], hosts: Sequence[str] | None) -> None:
        check_keys(keys)
        if isinstance(hosts, str):
            raise TypeError(f"`hosts` is {hosts!r}, but must be a list of names, or None to allow any.")
        self._digests = [_digest(each) for each in keys]
        self._hosts = None if hosts is None else {each.lower() for each in hosts}

    def check_origin(self, request: Request) -> None:
        """Keeps web pages out. One could rebind its own name to this address, or post a form across sites."""
        try:
            host = urlsplit("//" + request.headers.get("host", "")).hostname
        except ValueError:
            host = None
        if self._hosts is not None and host not in self._hosts:
            raise ApiError("The Host header names another server. Use localhost, or serve with --allow-host.")
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and "origin" in request.headers and kind != "application/json":
            raise ApiError("A request from a browser must have the Content-Type application/json.")

    def tenant_of(self, request: Request) -> str:
        """Names the request's key without revealing it."""
        if not self._digests:
            return ""
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, each) for each in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise ApiError(
                "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`.",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return str(matches.index(True))
