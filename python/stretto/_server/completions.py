"""/v1/completions."""

import functools
from typing import Any

from stretto._server import constraints, grammars, limits, logprobs, prompts
from stretto._server.bodies import CompletionBody
from stretto._server.errors import ApiError
from stretto._server.generation import Generator, Reply
from stretto._server.tickets import Part


class _Writer:
    def __init__(self, echo: tuple[str, int] | None, columns: logprobs.Columns | None) -> None:
        self._echo, self._columns = echo, columns  # `echo` is the prompt's text and its first token.

    def __call__(self, part: Part) -> list[dict[str, Any]]:
        text, lists = "".join(part.texts), None
        if self._echo is not None:
            (prompt, first), self._echo = self._echo, None
            text = prompt + text
            if self._columns is not None:
                scored = [(token, logprob, dict(top)) for token, logprob, top in part.scored]
                self._columns.add([(first, None, {}), *scored], prompt)
        if self._columns is not None:
            self._columns.add(logprobs.rows_of(part))
            lists = self._columns.take()
        if not (text or lists or part.finish_reason):
            return []
        return [{"text": text, "logprobs": lists, "finish_reason": part.finish_reason}]


def reply_to(body: CompletionBody, model: Generator) -> Reply:
    given = prompts.as_list(body.prompt)
    if len(given) * body.n > limits.MAX_PROMPTS:
        raise ApiError(
            f"There are {len(given)} prompts and `n` is {body.n}, but a request may have at most "
            f"{limits.MAX_PROMPTS} choices. Divide it among several requests.",
            "n",
        )
    scores = body.echo and body.logprobs is not None
    ids, total = [], 0
    for each in given:
        ids.append(prompts.text_ids(each, model.tokenizer, model.worker.max_length))
        total += len(ids[-1]) * body.n * (1 + (body.logprobs or 0) * scores)
        model.check_total(total, "prompt")
    masks = None
    if (rules := grammars.of_format(body.response_format)) is not None:
        grammar = model.compiler.matcher(rules, "response_format")
        masks = functools.partial(constraints.whole_answer, grammar, model.vocabulary)
    plan = model.plan(body, ids, "prompt", body.max_tokens, body.logprobs, masks)
    for request in plan.ticket.requests:
        request.scores_prompt = scores
    writers = []
    for prompt, tokens in zip(given, ids, strict=True):
        echo = None
        if body.echo:
            echo = (
                prompt if isinstance(prompt, str) else model.tokenizer.backend_tokenizer.decode(tokens),
                tokens[0],
            )
        for _ in range(body.n):
            writers.append(
                _Writer(echo, None if body.logprobs is None else logprobs.Columns(model.vocabulary))
            )
    return Reply(plan, writers, "cmpl", "text_completion")
