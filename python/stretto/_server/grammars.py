"""Turns JSON schemas and tools into grammars, and compiles them under limits."""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import llguidance

from stretto._server import schema_trial
from stretto._server.bodies import Function, ResponseFormat
from stretto._server.errors import ApiError
from stretto._server.limits import Limits
from stretto._server.vocabulary import Vocabulary

# With free whitespace, a model can go on writing blanks until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEPT_GRAMMARS = 64


def _rule(name: str, schema: dict[str, Any]) -> str:
    return f"{name}: %json {json.dumps({**schema, 'x-guidance': _LAYOUT})}"


def of_format(chosen: ResponseFormat) -> str | None:
    """A Lark rule named `answer`, or None for free text."""
    if (chosen.type == "json_schema") != (chosen.json_schema is not None):
        raise ApiError(
            f"`response_format.type` is {chosen.type!r}, but `json_schema` must be given with the type "
            "'json_schema', and with no other.",
            "response_format",
        )
    if chosen.json_schema is not None:
        return _rule("answer", chosen.json_schema.definition)
    return _rule("answer", {"type": "object"}) if chosen.type == "json_object" else None


def call_opening(name: str) -> str:
    """A call is this, its arguments and a closing brace."""
    return f'{{"name": "{name}", "arguments": '


def of_calls(functions: Sequence[Function], is_forced: bool) -> str:
    """A rule named `answer` for one call. Unless it is forced, only a strict function's schema applies."""
    calls = [f'{json.dumps(call_opening(each.name))} tool_{i} "}}"' for i, each in enumerate(functions)]
    schemas = [
        {"type": "object", **(each.parameters if is_forced or each.strict else {})} for each in functions
    ]
    rules = [_rule(f"tool_{i}", each) for i, each in enumerate(schemas)]
    return "\n".join([f"answer: {' | '.join(calls)}", *rules])


class Compiler:
    def __init__(self, vocabulary: Vocabulary, limits: Limits) -> None:
        self._vocabulary, self._limits = vocabulary, limits
        self._remembered = functools.lru_cache(_KEPT_GRAMMARS)(self._compile)

    def matcher(self, rules: str, param: str, start: str = "answer") -> llguidance.LLMatcher:
        """Requests share the result, so each must use a copy."""
        if len(rules) > self._limits.schema_bytes:
            raise ApiError(
                f"`{param}` makes a grammar of {len(rules)} bytes, but the limit is "
                f"{self._limits.schema_bytes}. Use a smaller schema.",
                param,
            )
        if not self._vocabulary.end_tokens:
            raise ApiError(f"`{param}` needs a model with an end token, but this one has none.", param)
        found = self._remembered(f"start: {start}\n{rules}\n")
        if isinstance(found, str):
            raise ApiError(f"`{param}` has a schema that cannot be enforced: {found}", param)
        return found

    def _compile(self, lark: str) -> llguidance.LLMatcher | str:
        grammar, seconds = llguidance.LLMatcher.grammar_from_lark(lark), self._limits.schema_seconds
        trial = subprocess.run(
            [sys.executable, "-P", schema_trial.__file__, str(seconds)],
            input=grammar.encode(),
            capture_output=True,
            timeout=30
            * seconds,  # The script limits its own CPU time, so this is only for a stalled machine.
            start_new_session=True,  # Ctrl-C lets the requests in progress finish.
        )
        if trial.returncode > 0:
            raise RuntimeError("The script that tries a grammar has failed.")
        if trial.returncode < 0:
            return (
                f"it is nested too deeply, or takes more than {seconds} seconds or "
                f"{schema_trial.MEMORY_BYTES >> 20} MiB to compile. Simplify it."
            )
        if trial.stdout:
            return _summary(trial.stdout.decode())
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary.load(), grammar, log_level=0, limits=limits)
        return _summary(matcher.get_error()) if matcher.is_error() else matcher


def _summary(error: str) -> str:
    """Leaves out the numbered lines, which quote the grammar."""
    found = re.split(r"\n *\d+ \|", error)[0].split("failed to compile JSON schema: ")[-1]
    return " ".join(found.replace("<non-verbose/>", "").split())[:400]
