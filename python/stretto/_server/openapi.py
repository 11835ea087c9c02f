"""Describes the routes for OpenAPI, from the same classes that check their bodies."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic.json_schema import models_json_schema

from stretto._server.bodies import Body

_TEXT_OR_NULL = {"type": ["string", "null"]}
_DETAILS = {
    "message": {"type": "string"},
    "type": {"type": "string"},
    "param": _TEXT_OR_NULL,
    "code": _TEXT_OR_NULL,
}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": list(_DETAILS), "properties": _DETAILS}},
}


def document(
    gets: Sequence[str], posts: Mapping[str, type[Body]], models: Sequence[str], has_keys: bool
) -> dict[str, Any]:
    references, found = models_json_schema(
        [(each, "validation") for each in posts.values()], ref_template="#/components/schemas/{model}"
    )
    for kind in posts.values():
        found["$defs"][kind.__name__]["properties"]["model"] = {"enum": [*models, None]}
    responses = {
        "200": {"description": "The answer, in OpenAI's form."},
        "default": {"description": "An error.", "content": {"application/json": {"schema": _ERROR}}},
    }
    paths: dict[str, Any] = {path: {"get": {"responses": responses}} for path in gets}
    paths["/health"]["get"]["security"] = []
    for path, kind in posts.items():
        body = {"required": True, "content": {"application/json": {"schema": references[kind, "validation"]}}}
        paths[path] = {"post": {"requestBody": body, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Stretto", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": found["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if has_keys else [],
    }
