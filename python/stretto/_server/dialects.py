"""How a model marks its reasoning and its tool calls, as templates for transformers' response parser."""

import dataclasses
from typing import Any

from stretto._server.vocabulary import Vocabulary

THINK = ("<think>", "</think>")
CALL = ("<tool_call>", "</tool_call>")
_VERBATIM = {"content": "text", "content_args": {"strip": False}}
_JSON = {"content": "json", "content_args": {"allow_non_json": True}, "repeats": True}
_REASONING = {"open_pattern": r"\A\s*<think>", "close": THINK[1], **_VERBATIM}
_QWEN_JSON = {"open": CALL[0], "close": CALL[1], **_JSON}
_QWEN_XML = {
    "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close": CALL[1],
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    "repeats": True,
}
# Llama's call is its whole answer. The pattern only looks ahead, so that the brace stays in the call.
_LLAMA = {"open_pattern": r'\A\s*(?=\{\s*"(?:name|type)")', **_JSON}


@dataclasses.dataclass(frozen=True)
class Dialect:
    own: dict[str, Any] | None  # The tokenizer's own template.
    calls: dict[str, Any] | None  # Failing that, the field of a bundled one for tool calls.
    thinking: tuple[int, int] | None  # The tokens of THINK.
    call_marks: tuple[int, int] | None  # The tokens of CALL, if the model writes JSON between them.

    @classmethod
    def of(cls, tokenizer: Any, chat_template: str, vocabulary: Vocabulary) -> "Dialect":
        def tokens(pair: tuple[str, str]) -> tuple[int, int] | None:
            first, last = (vocabulary.added.get(each) for each in pair)
            return None if first is None or last is None else (first, last)

        calls = None
        if CALL[0] in chat_template and "<function=" in chat_template:
            calls = _QWEN_XML
        elif CALL[0] in chat_template and '"arguments":' in chat_template.replace("\\", ""):
            calls = _QWEN_JSON
        elif "<|start_header_id|>" in chat_template and '"parameters":' in chat_template:
            calls = _LLAMA
        own = getattr(tokenizer, "response_template", None)
        return cls(own, calls, tokens(THINK), tokens(CALL) if calls is _QWEN_JSON else None)

    def has_tools(self) -> bool:
        return self.calls is not None if self.own is None else "tool_calls" in self.own["fields"]

    def bundled(self, with_tools: bool) -> dict[str, Any] | None:
        """None if there is nothing to tell from the answer."""
        fields: dict[str, Any] = {} if self.thinking is None else {"reasoning_content": _REASONING}
        if with_tools and self.calls is not None:
            fields["tool_calls"] = self.calls
        # The parser is given no more of the prompt than an opening of reasoning, so the anchor is empty.
        template = {"start_anchor_pattern": r"\A", "fields": {**fields, "content": _VERBATIM}}
        return template if fields else None
