"""/v1/chat/completions."""

import functools
from collections.abc import Callable
from typing import Any

from stretto._server import constraints, grammars, limits, logprobs
from stretto._server.answers import Answer
from stretto._server.bodies import ChatBody, Function, NamedTool
from stretto._server.dialects import THINK
from stretto._server.errors import ApiError
from stretto._server.generation import Generator, Reply
from stretto._server.tickets import Part

_OPENING: dict[str, Any] = {
    "delta": {"role": "assistant", "content": ""},
    "logprobs": None,
    "finish_reason": None,
}


class _Writer:
    def __init__(self, body: ChatBody, model: Generator, answer: Answer, keeps_special: bool) -> None:
        self._body, self._vocabulary, self._answer = body, model.vocabulary, answer
        self._keeps_special, self._is_first = keeps_special, True

    def __call__(self, part: Part) -> list[dict[str, Any]]:
        text, finish = "".join(part.texts), part.finish_reason
        if self._keeps_special and finish == "stop" and part.token_ids[-1] in self._vocabulary.end_tokens:
            text = text.removesuffix(self._vocabulary.name_of(part.token_ids[-1]))
        delta = self._answer.delta(text, is_last=finish is not None)
        finish = "tool_calls" if finish == "stop" and self._answer.calls else finish
        listed = logprobs.of_chat(part, self._vocabulary) if self._body.logprobs else None
        if not self._body.stream:
            for call in delta.get("tool_calls", ()):
                del call["index"]
            message = {"role": "assistant", "content": None if self._answer.calls else "", "refusal": None}
            return [{"message": {**message, **delta}, "logprobs": listed, "finish_reason": finish}]
        # The role has a chunk to itself. The `openai` package would count that chunk's tokens twice.
        chunks, self._is_first = [_OPENING] if self._is_first else [], False
        if delta or listed or finish:
            chunks.append({"delta": delta, "logprobs": listed, "finish_reason": finish})
        return chunks


def _offered(body: ChatBody) -> tuple[list[Function], bool]:
    """The functions that the model may call, and whether it must call one."""
    functions, choice = [each.function for each in body.tools], body.tool_choice
    if len({each.name for each in functions}) < len(functions):
        raise ApiError("`tools` has two functions of one name. Rename one.", "tools")
    if choice in ("none", "auto"):
        return functions if choice == "auto" else [], False
    if isinstance(choice, NamedTool):
        functions = [each for each in functions if each.name == choice.function.name]
    if not functions:
        raise ApiError("`tool_choice` asks for a tool that is not in `tools`. Add it there.", "tool_choice")
    return functions, True


def _check(body: ChatBody) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("`top_logprobs` is given, but `logprobs` is not true. Set it.", "top_logprobs")
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        message = "`max_tokens` and `max_completion_tokens` differ. Give only one of them."
        raise ApiError(message, "max_completion_tokens")


def _masks_of_free_calls(
    functions: list[Function], model: Generator, has_format: bool, is_thinking: bool
) -> Callable[[], constraints.Masks] | None:
    """For a model that decides for itself whether to call."""
    dialect, force = model.dialect, "Set `tool_choice` to 'required' or to one function"
    if not dialect.has_tools():
        raise ApiError(
            f"`tools` is given, but the server cannot read this model's own calls. {force}.", "tools"
        )
    if has_format:
        message = "`response_format` leaves the model no way to call `tools`. Leave one of them out."
        raise ApiError(message, "response_format")
    if not any(each.strict for each in functions):
        return None
    if dialect.call_marks is None:
        message = f"`strict` cannot be enforced while this model chooses freely. {force}, or leave it out."
        raise ApiError(message, "tools")
    grammar = model.compiler.matcher(grammars.of_calls(functions, False), "tools", r'"\n" answer "\n"')
    return functools.partial(
        constraints.marked_calls, grammar, model.vocabulary, dialect.call_marks, dialect.thinking, is_thinking
    )


def reply_to(body: ChatBody, model: Generator) -> Reply:
    _check(body)
    (functions, is_forced), dialect = _offered(body), model.dialect
    ids, text = model.chats.prompt(body)
    # Some templates open the reasoning themselves.
    is_thinking = (
        dialect.thinking is not None and dialect.thinking[0] in ids[-2:] and text.rstrip().endswith(THINK[0])
    )
    rules, masks = grammars.of_format(body.response_format), None
    if is_forced:
        rules = grammars.of_calls(functions, is_forced)
    elif functions:
        masks = _masks_of_free_calls(functions, model, rules is not None, is_thinking)
    if rules is not None:
        start = "answer" if dialect.thinking is None else r"/\n{1,2}/? answer"
        grammar = model.compiler.matcher(rules, "tools" if is_forced else "response_format", start)
        masks = functools.partial(
            constraints.whole_answer, grammar, model.vocabulary, dialect.thinking, is_thinking
        )
    max_tokens = body.max_completion_tokens if body.max_tokens is None else body.max_tokens
    plan = model.plan(
        body, [ids], "messages", max_tokens, body.top_logprobs if body.logprobs else None, masks
    )

    template: dict[str, Any] | None
    # A grammar's answer has none of the marks that the tokenizer's own template expects.
    if is_own := dialect.own is not None and rules is None:
        template, prefix = dialect.own, text
    else:
        template = dialect.bundled(with_tools=bool(functions) and not is_forced)
        prefix = THINK[0] if is_thinking else ""
    marks = {*(dialect.thinking or ()), *(dialect.call_marks or ())}
    if keeps_special := is_own or (template is not None and not marks.isdisjoint(model.vocabulary.special)):
        plan.ticket.skips_special = False
        model.vocabulary.load()
    names, tools = [each.name for each in functions], [each.model_dump() for each in body.tools]
    max_calls = limits.MAX_TOOLS if body.parallel_tool_calls else 1
    writers = []
    for _ in range(body.n):
        parser = template and model.tokenizer.get_response_parser(template, prefix=prefix, tools=tools)
        answer = Answer(parser, names, names if is_forced else [], max_calls)
        writers.append(_Writer(body, model, answer, keeps_special))
    return Reply(plan, writers, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
