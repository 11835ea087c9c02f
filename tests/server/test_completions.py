"""/v1/completions gives what the engine gives, through the `openai` package."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import stretto
from tests.support.server import MAX_LENGTH, running, script, tiny_model
from tests.support.serving import EOS, VOCABULARY, byte_tokenizer, prompts_of


def test_models_and_health(server):
    assert [each.id for each in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == MAX_LENGTH
    assert server.http.get("/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="must be one of"):
        server.client.completions.create(model="other", prompt="a")


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.5},
        {"top_k": 3, "min_p": 0.1},
        {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 2, "repetition_penalty": 1.5},
        {"logit_bias": {65: 6, 66: 5}, "stop_token_ids": [66]},
        {"logit_bias": {EOS: 100}, "ignore_eos": True},
    ],
    ids=" ".join,
)
def test_choices_equal_the_engines(server, engine, options):
    prompts = ["Hello", "Größe"]
    found = server.complete(prompts, n=2, seed=3, max_tokens=6, logprobs=0, extra_body=options)
    expected = engine.generate(prompts, n=2, seed=3, max_tokens=6, **options)
    assert [
        (each.index, each.text, each.logprobs.token_logprobs, each.finish_reason) for each in found.choices
    ] == [(index, each.text, each.logprobs, each.finish_reason) for index, each in enumerate(expected)]
    tokens = sum(len(each.token_ids) for each in expected)
    assert found.usage.to_dict() == {
        "prompt_tokens": 14,
        "completion_tokens": tokens,
        "total_tokens": 14 + tokens,
    }


def test_copies_of_a_prompt_and_requests_without_a_seed_differ(server):
    texts = [each.text for each in server.complete(["a"] * 8, seed=0, max_tokens=8).choices]
    texts += [server.complete("a", max_tokens=8).choices[0].text for _ in range(2)]
    assert len(set(texts)) == 10


def test_a_stream_has_the_same_text_then_usage_then_done(server):
    body = {"prompt": "Hello", "n": 2, "seed": 1, "max_tokens": 12, "echo": True}
    whole = server.http.post("/v1/completions", json=body).json()
    usage = {"include_usage": True, "continuous_usage_stats": True}
    response = server.http.post("/v1/completions", json={**body, "stream": True, "stream_options": usage})
    *events, done, nothing = response.text.split("\n\n")
    *chunks, last = [json.loads(each.removeprefix("data: ")) for each in events]
    assert (done, nothing) == ("data: [DONE]", "") and response.headers["content-type"].startswith(
        "text/event-stream"
    )
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    counts = [each["usage"]["completion_tokens"] for each in chunks]
    assert counts == sorted(set(counts)) and counts[-1] == whole["usage"]["completion_tokens"]
    for choice in whole["choices"]:
        own = [each["choices"][0] for each in chunks if each["choices"][0]["index"] == choice["index"]]
        assert "".join(each["text"] for each in own) == choice["text"]
        assert [each["finish_reason"] for each in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]


def test_no_part_of_a_stop_string_or_of_a_character_is_streamed(server, monkeypatch):
    script(monkeypatch, server, "文字DE!DEFGHIJ and more")
    chunks = [each.choices[0] for each in server.complete(stream=True, stop="DEFGHIJ", max_tokens=40)]
    assert "".join(each.text for each in chunks) == "文字DE!" and chunks[-1].finish_reason == "stop"
    server.wait_until_idle()


def test_echo_scores_every_token_of_a_prompt_that_is_cached(server, engine):
    [prompt] = prompts_of(150)
    for max_tokens in (1, 1, 0):
        found = server.complete([prompt], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
        lists = found.choices[0].logprobs
        assert len(lists.tokens) == 150 + max_tokens and lists.token_logprobs[:150] == engine.score(prompt)
        assert lists.top_logprobs[0] is None
        rows = zip(lists.tokens[1:], lists.token_logprobs[1:], lists.top_logprobs[1:], strict=True)
        assert all(top[token] == logprob and len(top) <= 2 for token, logprob, top in rows)


def test_offsets_point_into_the_text(server, monkeypatch):
    script(monkeypatch, server, "éb")
    [choice] = server.complete("a</s>c", echo=True, logprobs=0).choices
    assert choice.text == "a</s>céb"
    assert choice.logprobs.tokens == ["<s>", "a", "</s>", "c", r"bytes:\xc3", r"bytes:\xa9", "b", "</s>"]
    assert choice.logprobs.text_offset == [0, 0, 1, 5, 6, 6, 7, 8]


def test_concurrent_requests_get_their_own_answers_and_a_bad_one_harms_none(server, engine):
    def text_of(seed):
        bias = {"191222": 1} if seed == 5 else {}
        try:
            return server.complete(f"p{seed}", seed=seed, max_tokens=8, logit_bias=bias).choices[0].text
        except openai.BadRequestError as error:
            return error.body["message"]

    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(text_of, range(8)))
    assert "`logit_bias` has the token id 191222" in found.pop(5)
    assert found == [engine.generate(f"p{seed}", 8, seed=seed)[0].text for seed in range(8) if seed != 5]


@pytest.mark.parametrize(
    ("changes", "param", "message"),
    [
        ({"prompt": None}, "prompt", "is missing"),
        ({"prompt": []}, "prompt", "at least 1 item"),
        ({"prompt": [[1, 2], [3, "x"]]}, "prompt[1][1]", "is 'x'"),
        ({"prompt": [VOCABULARY]}, None, "`prompt` has the token id 264"),
        ({"prompt": [1] * 3000}, "prompt", "has 3000 tokens"),
        ({"prompt": ["a"] * 17, "n": 128}, "n", "at most 2048 choices"),
        ({"max_tokens": MAX_LENGTH}, "max_tokens", "maximum context length is 2048"),
        ({"max_tokens": -1}, "max_tokens", "is -1"),
        ({"max_tokens": "5"}, "max_tokens", "valid integer"),
        ({"temperature": 2.5}, "temperature", "less than or equal to 2"),
        ({"temperature": 1e-40}, None, "`temperature` is 1e-40"),
        ({"n": 129}, "n", "128"),
        ({"n": True}, "n", "valid integer"),
        ({"logprobs": 21}, "logprobs", "20"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"stop": ["a", ""]}, "stop[1]", "at least 1 character"),
        ({"stop_token_ids": [191222]}, None, "`stop_token_ids` has the token id 191222"),
        ({"logit_bias": {"x": 1}}, "logit_bias.x", "pattern"),
        ({"suffix": "b"}, "suffix", "not an option that this server implements"),
        ({"best_of": 2}, "best_of", "should be 1"),
        ({"stream": True, "stream_options": {"other": 1}}, "stream_options.other", "not an option"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_an_invalid_option_is_named(server, changes, param, message):
    error = server.refusal("/v1/completions", {"prompt": "a", **changes})
    assert error["param"] == param and message in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}'],
    ids=range(7),
)
def test_a_body_that_is_no_json_object(server, body):
    assert "JSON" in server.refusal("/v1/completions", body)["message"]


def test_null_is_the_default_even_of_an_option_that_is_not_implemented(server):
    found = server.complete(suffix=None, stop=None, max_tokens=None, extra_body={"ignore_eos": True})
    assert found.usage.completion_tokens == 16


def test_a_request_that_could_never_fit_the_cache_is_refused():
    engine = stretto.Engine(tiny_model(), byte_tokenizer(), cache_bytes=2 * 16384, frozen=True)
    with running(engine) as server:
        error = server.refusal("/v1/completions", {"prompt": [1] * 120, "max_tokens": 9})
        assert error["code"] == "context_length_exceeded" and "128 tokens" in error["message"]
        assert server.complete([1] * 120, max_tokens=8, temperature=0).usage.total_tokens == 128


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_adapters_are_models_of_their_own(tmp_path):
    import peft

    from stretto._cli.serve import _engine

    tiny_model().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    plain = stretto.Engine(tiny_model(), byte_tokenizer())
    [prompt] = prompts_of(100)
    expected = {"tiny": plain.generate([prompt], 4, 0)[0].logprobs}
    for seed, name in enumerate(["one", "two"]):
        base = tiny_model()
        torch.manual_seed(seed + 1)
        config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(base, config, autocast_adapter_dtype=False)
        adapted.save_pretrained(tmp_path / name)
        expected[name] = stretto.Engine(adapted).generate([prompt], 4, 0)[0].logprobs
    paths = {name: str(tmp_path / name) for name in ("one", "two")}
    with running(_engine(str(tmp_path), paths, {"cache_bytes": 1 << 20})) as server:
        assert [each.id for each in server.client.models.list()] == list(expected)
        for name, logprobs in expected.items():
            found = server.client.completions.create(
                model=name, prompt=prompt, max_tokens=4, temperature=0, logprobs=0
            )
            assert (found.model, found.choices[0].logprobs.token_logprobs) == (name, logprobs)
    assert len({tuple(each) for each in expected.values()}) == 3
