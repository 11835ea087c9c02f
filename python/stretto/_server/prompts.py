"""Turns texts and chats into tokens. What a client writes in a message never becomes a control token."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import jinja2
import pydantic_core

from stretto._server.bodies import ChatBody, Message
from stretto._server.errors import ApiError
from stretto._serving.requests import encoded

_SLICE = 1 << 15


def too_long(param: str, count: str, max_length: int) -> ApiError:
    return ApiError(
        f"`{param}` has {count} tokens, but this model's maximum context length is {max_length} tokens. "
        "Shorten it.",
        param,
        code="context_length_exceeded",
    )


def refuse_if_far_too_long(text: str, tokenizer: Any, max_length: int, param: str) -> None:
    """Tokenizing megabytes takes seconds and gigabytes, so a suspect text is first counted slice by slice."""
    if len(text) <= max(_SLICE, 4 * max_length):
        return
    count = 0
    for start in range(0, len(text), _SLICE):
        count += len(tokenizer(text[start : start + _SLICE], verbose=False)["input_ids"])
        if count > 2 * max_length:  # The cuts may add a few tokens, but cannot double them.
            raise too_long(param, f"more than {max_length}", max_length)


def as_list(prompts: str | list[Any]) -> list[Any]:
    return [prompts] if isinstance(prompts, str) or isinstance(prompts[0], int) else prompts


def text_ids(prompt: str | list[int], tokenizer: Any, max_length: int) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    refuse_if_far_too_long(prompt, tokenizer, max_length, "prompt")
    return encoded(prompt, tokenizer)


def _for_template(message: Message, index: int) -> dict[str, Any]:
    found = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    found["role"] = "system" if message.role == "developer" else message.role
    content = message.content
    found["content"] = content if isinstance(content, str) else "\n".join(each.text for each in content)
    for call in message.tool_calls or ():
        try:
            arguments = pydantic_core.from_json(call.function.arguments or "{}", allow_inf_nan=False)
        except ValueError as error:
            param = f"messages[{index}].tool_calls"
            raise ApiError(f"`{param}` has `arguments` that are not JSON: {error}.", param) from None
        function = {"name": call.function.name, "arguments": arguments}
        found.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return found


def _texts_in(value: Any, only_keys: bool) -> Iterator[str]:
    if isinstance(value, str) and not only_keys:
        yield value
    elif isinstance(value, dict):
        yield from value
        yield from _texts_in(list(value.values()), only_keys)
    elif isinstance(value, list):
        for each in value:
            yield from _texts_in(each, only_keys)


class Chats:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        templates = tokenizer.chat_template or ""
        self.template: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._sanitizes = (
            "sanitize_control_tokens" in inspect.signature(tokenizer.apply_chat_template).parameters
        )
        controls = [
            re.escape(each.content)
            for each in tokenizer.added_tokens_decoder.values()
            if each.special or (each.content.strip() and each.content in self.template)
        ]
        self._controls = re.compile("|".join(controls) or "(?!)")

    def prompt(self, body: ChatBody) -> tuple[list[int], str]:
        """Returns the tokens and the text that the template makes of a chat."""
        if not self.template:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        messages = [_for_template(each, index) for index, each in enumerate(body.messages)]
        options = {"add_generation_prompt": True, **body.chat_template_kwargs.model_dump(exclude_none=True)}
        if body.reasoning_effort is not None:
            if "reasoning_effort" not in self.template:
                message = (
                    "`reasoning_effort` is given, but this model's chat template has none. Leave it out."
                )
                raise ApiError(message, "reasoning_effort")
            options["reasoning_effort"] = body.reasoning_effort
        if body.tools and body.tool_choice != "none":
            options["tools"] = [
                each.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for each in body.tools
            ]
        text = self._apply(messages, tokenize=False, **options)
        refuse_if_far_too_long(text, self._tokenizer, self._max_length, "messages")
        self._refuse_control_tokens(messages, "messages")
        self._refuse_control_tokens(options.get("tools"), "tools")
        if self._sanitizes:
            options["sanitize_control_tokens"] = True
        return list(self._apply(messages, return_dict=True, **options)["input_ids"]), text

    def _refuse_control_tokens(self, value: Any, param: str) -> None:
        """transformers encodes them as plain text, but not in a key, and not in its older releases."""
        for text in _texts_in(value, only_keys=self._sanitizes):
            if found := self._controls.search(text):
                fix = "Remove it." if self._sanitizes else "Remove it, or upgrade transformers on the server."
                raise ApiError(f"`{param}` spells the model's control token {found[0]!r}. {fix}", param)

    def _apply(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, ValueError, TypeError, LookupError, AttributeError) as error:
            message = f"The model's chat template refuses these messages: {str(error)[:400]}"
            raise ApiError(message, "messages") from None
