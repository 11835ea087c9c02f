"""Divides a model's text, as it arrives, into reasoning, content and tool calls."""

import json
import secrets
from collections.abc import Sequence
from typing import Any

from stretto._server.grammars import call_opening

_FIELDS = {
    "content": "content",
    "reasoning": "reasoning_content",
    "reasoning_content": "reasoning_content",
    "thinking": "reasoning_content",
}


def _new_call(index: int, name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


class Answer:
    """Gives the deltas of one chat message.

    `parser` is one of transformers, or None if all the text is content. With `forced`, the content is
    a call of one of those functions, as `grammars.of_calls` lays it out. Any other call must name one
    of `tools`.
    """

    def __init__(self, parser: Any, tools: Sequence[str], forced: Sequence[str], max_calls: int) -> None:
        self._parser, self._tools, self._forced, self._max_calls = parser, tools, forced, max_calls
        self._blanks: dict[str, str] = {}  # What each field has held back, once it has begun.
        self._region = ""  # The text of a tool call that has not been closed.
        self._unsent = ""  # The text of a forced call that has not been sent.
        self.calls = 0

    def delta(self, text: str, is_last: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        if self._parser is None:
            self._add_content(text, delta)
            return delta
        try:
            self._read(self._parser.feed(text), delta)
            if is_last:
                text = ""
                self._read(self._parser.finalize()[1], delta)
        except (ValueError, KeyError):
            # The model has broken its own template, so the rest of its text is passed on as it is.
            self._parser = None
            self._add_content(self._region + text, delta)
        return delta

    def _read(self, events: list[dict[str, Any]], delta: dict[str, Any]) -> None:
        for event in events:
            field = _FIELDS.get(event["field"])
            if event["type"] == "region_chunk" and field is not None:
                if text := self._stripped(field, event["text"]):
                    if field == "content":
                        self._add_content(text, delta)
                    else:
                        delta[field] = delta.get(field, "") + text
            elif event["type"] == "region_chunk" and event["field"] == "tool_calls":
                self._region += event["text"]
            elif event["type"] == "region_close" and event["field"] == "tool_calls":
                self._add_calls(event["value"], delta)
                self._region = ""

    def _stripped(self, field: str, text: str) -> str:
        """Drops the blanks at both ends of a field, which only set it apart from the others."""
        text = self._blanks[field] + text if field in self._blanks else text.lstrip()
        kept = text.rstrip()
        if text:
            self._blanks[field] = text[len(kept) :]
        return kept

    def _add_calls(self, value: Any, delta: dict[str, Any]) -> None:
        """Anything but a call of an offered tool stays text."""
        calls = []
        for each in value if isinstance(value, list) else [value]:
            call = each if isinstance(each, dict) else {}
            call = call["function"] if isinstance(call.get("function"), dict) else call
            arguments = call.get("arguments", call.get("parameters", {}))
            if call.get("name") not in self._tools or not isinstance(arguments, dict):
                self._add_content(self._stripped("content", self._region), delta)
                return
            calls.append((call["name"], json.dumps(arguments, ensure_ascii=False)))
        for name, text in calls[: self._max_calls - self.calls]:
            delta.setdefault("tool_calls", []).append(_new_call(self.calls, name, text))
            self.calls += 1

    def _add_content(self, text: str, delta: dict[str, Any]) -> None:
        if self._forced:
            self._add_to_forced_call(text, delta)
        elif text:
            delta["content"] = delta.get("content", "") + text

    def _add_to_forced_call(self, text: str, delta: dict[str, Any]) -> None:
        self._unsent += text
        if not self.calls:
            self._unsent = self._unsent.lstrip()
            name = next((each for each in self._forced if self._unsent.startswith(call_opening(each))), None)
            if name is None:
                return
            self._unsent, self.calls = self._unsent.removeprefix(call_opening(name)), 1
            delta["tool_calls"] = [_new_call(0, name, "")]
        # A last brace may be the one that closes the call, which is no part of the arguments.
        if ready := self._unsent.removesuffix("}"):
            self._unsent = self._unsent[len(ready) :]
            call = delta.setdefault("tool_calls", [{"index": 0, "function": {"arguments": ""}}])[0]
            call["function"]["arguments"] += ready
