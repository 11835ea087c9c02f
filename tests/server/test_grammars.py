"""A model with random weights keeps to a schema, and a schema cannot harm the server."""

import copy
import json
import socket
import string
from typing import Literal

import pydantic
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stretto._server import constraints
from tests.support.server import HELLO, engine_with, running
from tests.support.serving import EOS
from tests.support.tool_calls import QWEN, TOOLS, calls_in, marked_tokenizer

VALID_CALLS = [
    *(("weather", {"city": each}) for each in ("Paris", "Zürich {}")),
    *(("count", {"to": each}) for each in range(1, 10)),
]
COUNT = {"type": "function", "function": {"name": "count"}}


class Size(pydantic.BaseModel):
    legs: int = pydantic.Field(ge=0, le=8)


class Animal(pydantic.BaseModel):
    kind: Literal["cat", 'say "ä"\n']
    size: Size


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def qwen():
    with running(engine_with(marked_tokenizer(QWEN))) as found:
        yield found


def ids_of(server, *tokens):
    return server.model.tokenizer.convert_tokens_to_ids(list(tokens))


def test_every_choice_fits_the_schema(server):
    found = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Animal, n=8, seed=0
    )
    animals = [each.message.parsed for each in found.choices]
    assert len({each.kind for each in animals}) == 2 and len({each.size.legs for each in animals}) > 2


def test_a_completion_may_be_any_json_object(server):
    bias = {str(each): 4 for each in ids_of(server, '"', "}")}
    options = {"response_format": {"type": "json_object"}}
    found = server.complete(n=4, seed=0, max_tokens=400, logit_bias=bias, extra_body=options)
    assert [type(json.loads(each.text)) for each in found.choices] == [dict] * 4


@pytest.mark.parametrize(
    ("choice", "names"), [("required", {"weather", "count"}), (COUNT, {"count"})], ids=["required", "named"]
)
def test_a_forced_call_needs_no_template_of_calls(server, choice, names):
    options = {"tools": TOOLS, "tool_choice": choice, "n": 8, "seed": 0}
    whole, streamed = server.chat(**options).choices, server.streamed_chat(**options).choices
    calls = [calls_in(each.message) for each in whole]
    assert calls == [calls_in(each.message) for each in streamed]
    assert all(call in VALID_CALLS for [call] in calls) and {name for [(name, _)] in calls} == names
    assert {(each.finish_reason, each.message.content) for each in whole} == {("tool_calls", None)}


def test_a_forced_call_that_runs_out_of_tokens_says_so(server):
    [choice] = server.chat(tools=TOOLS, tool_choice=COUNT, max_tokens=35).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("length", '{"to')


def test_a_forced_call_with_a_tokenizer_that_llguidance_cannot_read():
    pieces = [*string.printable, "ü"]
    pieces += [f"unused{each}" for each in range(EOS - len(pieces))]
    backend = Tokenizer(models.WordLevel({each: i for i, each in enumerate(pieces)}, "unused0"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", chat_template="{{ messages[0].content }}"
    )
    with running(engine_with(tokenizer)) as server:
        [call] = calls_in(server.chat(tools=TOOLS, tool_choice="required", seed=0).choices[0].message)
    assert call in VALID_CALLS


@pytest.mark.parametrize("is_opened_by_template", [False, True])
def test_a_grammar_starts_after_the_reasoning(qwen, is_opened_by_template):
    start, end, letter = ids_of(qwen, "<think>", "</think>", "x")
    bias = {start: -100 if is_opened_by_template else 9, end: 18, letter: 20, EOS: 50}
    options = {"chat_template_kwargs": {"enable_thinking": is_opened_by_template}}
    found = qwen.chat(
        tools=TOOLS, tool_choice=COUNT, n=4, seed=0, logit_bias=bias, extra_body=options
    ).choices
    assert all(calls_in(each.message)[0] in VALID_CALLS for each in found)
    assert {*"".join(getattr(each.message, "reasoning_content", "") for each in found)} == {"x"}


def test_a_strict_tool_keeps_to_its_schema_when_the_model_chooses_to_call(qwen):
    tools = copy.deepcopy(TOOLS)
    for each in tools:
        each["function"]["strict"] = True
    [mark] = ids_of(qwen, "<tool_call>")
    found = qwen.chat(
        tools=tools, n=4, seed=0, logit_bias={mark: 90, EOS: 60}, presence_penalty=2, max_tokens=60
    )
    assert all(calls_in(each.message)[0] in VALID_CALLS for each in found.choices)


def test_a_repeated_step_gets_the_same_mask(server):
    model = server.model
    grammar = model.compiler.matcher('answer: "ab"', "test")
    constraint = constraints.Constraints(
        lambda: constraints.whole_answer(grammar, model.vocabulary), model.vocabulary
    ).for_a_choice()
    a, b = ids_of(server, "a", "b")
    masks = [constraint(*each) for each in [(0, None), (0, None), (1, a), (1, a), (2, b), (3, a)]]
    assert [int.from_bytes(each, "little") for each in masks] == [1 << a, 1 << a, 1 << b, 1 << b, 1 << EOS, 0]


def test_a_grammar_that_gives_up_fails_only_its_request(server, monkeypatch):
    monkeypatch.setattr(constraints, "_mask_of", lambda *_: 1 / 0)
    other = server.complete(stream=True, max_tokens=60, extra_body={"ignore_eos": True})
    error = server.refusal("/v1/completions", {"prompt": "a", "response_format": {"type": "json_object"}})
    assert "too complex" in error["message"] and list(other)[-1].choices[0].finish_reason == "length"


def test_two_slow_masks_end_all_the_choices(server, monkeypatch):
    calls, mask_of = [], constraints._mask_of
    monkeypatch.setattr(constraints, "SLOW_MASK_SECONDS", -1)
    monkeypatch.setattr(constraints, "_mask_of", lambda *given: calls.append(1) or mask_of(*given))
    server.refusal("/v1/completions", {"prompt": "a", "n": 8, "response_format": {"type": "json_object"}})
    assert len(calls) == 2


def chain_of(count, link):
    definitions = {f"{i}": link({"$ref": f"#/$defs/{i + 1}"}) for i in range(count)}
    return {"$defs": {**definitions, f"{count}": {"type": "null"}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "colour"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"enum": [str(each) for each in range(20_000)]}, "the limit is 65536"),
        (
            {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(26)]},
            "too large",
        ),
        (chain_of(1400, lambda each: {"items": each}), "nested too deeply"),
        ({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}, "cannot be enforced"),
    ],
    ids=["invalid", "not implemented", "lenient", "large", "exponential", "deep", "slow masks"],
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, message):
    error = server.refusal(
        "/v1/chat/completions", {"messages": HELLO, "response_format": with_schema(schema)}
    )
    assert error["param"] == "response_format" and message in error["message"]


def test_no_url_of_a_request_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as own:
        url = f"http://127.0.0.1:{own.getsockname()[1]}/a"
        image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
        server.refusal("/v1/chat/completions", {"messages": image})
        server.refusal(
            "/v1/chat/completions", {"messages": HELLO, "response_format": with_schema({"$ref": url})}
        )
        own.setblocking(False)
        with pytest.raises(BlockingIOError):
            own.accept()


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"response_format": {"type": "json_object"}, "tools": TOOLS}, "response_format"),
    ],
    ids=range(3),
)
def test_options_that_a_schema_rules_out(qwen, changes, param):
    assert qwen.refusal("/v1/chat/completions", {"messages": HELLO, **changes})["param"] == param
