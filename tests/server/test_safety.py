"""The safe defaults, the limits, and what happens when a client or the engine fails."""

import contextlib
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import stretto
from stretto._server import completions
from stretto.server import App, Limits
from tests.support.server import ENDLESS, HELLO, running, tiny_model, wait_until
from tests.support.serving import byte_tokenizer, prompts_of

SECRET = "swordfish"
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def strict():
    limits = Limits(queue=3, body_bytes=3000, total_body_bytes=4000, prompt_tokens=100, client_seconds=1)
    with running(limits=limits) as found:
        yield found


@pytest.fixture(scope="module")
def locked():
    with running(api_keys=["first", "second"]) as found:
        yield found


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextlib.contextmanager
def paused(engine, monkeypatch):
    resume, step = threading.Event(), engine._loop.step
    monkeypatch.setattr(engine._loop, "step", lambda: resume.wait(60) and step())
    try:
        yield
    finally:
        resume.set()


@pytest.fixture
def log():
    """All that any logger writes."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(handler.format(record))
    loggers = [logging.getLogger(each) for each in ("", "uvicorn", "uvicorn.access", "transformers")]
    for each in loggers:
        each.addHandler(handler)
    yield lines
    for each in loggers:
        each.removeHandler(handler)


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:80", 200), ("localhost.example", 400), ("[", 400), ("", 400)],
)
def test_the_host_header_must_name_loopback(server, host, status):
    assert server.http.get("/v1/models", headers={"Host": host}).status_code == status


def test_a_web_page_gets_no_cors_headers_and_cannot_post_a_form(server):
    page = {"Origin": "http://page.example"}
    asked = server.http.options("/v1/completions", headers={**page, "Access-Control-Request-Method": "POST"})
    answered = server.http.post("/v1/completions", json=SHORT, headers=page)
    assert (asked.status_code, asked.headers["allow"], answered.status_code) == (405, "POST", 200)
    assert not any(each.startswith("access-control") for each in [*asked.headers, *answered.headers])
    server.refusal(
        "/v1/completions", json.dumps(SHORT).encode(), headers={**page, "Content-Type": "text/plain"}
    )


def test_the_key_guards_every_route_but_health(locked):
    paths = {each.path.replace("{name:path}", "tiny") for each in locked.app._router.routes} - {"/health"}
    assert len(paths) >= 6 and locked.http.get("/health").status_code == 200
    for path in [*paths, "/other", "/health/", "/health/%2e%2e/metrics"]:
        assert {locked.http.request(each, path).status_code for each in ("GET", "POST")} == {401}, path
    wrong = [
        bearer("firs"),
        bearer("first1"),
        {"Authorization": "Basic first"},
        {"Authorization": b"Bearer \xe9"},
    ]
    for headers in wrong:
        assert locked.refusal("/v1/completions", SHORT, 401, headers=headers)["code"] == "invalid_api_key"
    assert locked.http.get("/metrics", headers=bearer("second")).status_code == 200


def test_keys_share_no_cached_prefix(locked, engine):
    def reused(key):
        before, body = (
            engine.statistics()["reused_tokens"],
            {"prompt": prompts_of(70, seed=9), "max_tokens": 1},
        )
        locked.http.post("/v1/completions", json=body, headers=bearer(key)).raise_for_status()
        return engine.statistics()["reused_tokens"] - before

    assert [reused("first"), reused("second"), reused("first")] == [0, 0, 64]


def test_a_body_past_the_limit_is_refused_before_it_has_arrived(server, strict):
    with server.post_without_reading({}, length=(8 << 20) + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")
    assert strict.http.post("/v1/completions", content=iter([b" " * 2000] * 2)).status_code == 413


def test_a_body_that_stalls_gives_up_its_place(strict):
    with strict.post_without_reading({}, length=100) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")
    strict.wait_until_idle()


def test_a_huge_prompt_is_refused_after_a_slice_of_it(server, engine, monkeypatch):
    lengths, call = [], type(engine.tokenizer).__call__

    def noted(tokenizer, text, **options):
        lengths.append(len(text))
        return call(tokenizer, text, **options)

    monkeypatch.setattr(type(engine.tokenizer), "__call__", noted)
    text = "a " * 4_000_000
    chat = {"messages": [{"role": "user", "content": text}]}
    assert server.refusal("/v1/completions", {"prompt": text})["code"] == "context_length_exceeded"
    assert server.refusal("/v1/chat/completions", chat)["code"] == "context_length_exceeded"
    assert lengths == [32768] * 2


def test_the_tokens_of_a_request_are_limited_in_all(strict):
    for body in ({"prompt": [1] * 51, "n": 2}, {"prompt": [1] * 10, "echo": True, "logprobs": 10}):
        assert "more than 100 tokens" in strict.refusal("/v1/completions", body)["message"]
    strict.refusal("/v1/chat/completions", {"messages": HELLO, "n": 5})


def test_many_faults_make_one_short_error(server):
    for body in ({"prompt": [None] * 50_000}, {"prompt": "a", **{f"{each:099}": 1 for each in range(5000)}}):
        assert len(server.refusal("/v1/completions", body)["message"]) < 200


def test_ten_times_the_queue_gets_429_and_nothing_else(strict, engine, monkeypatch):
    with ThreadPoolExecutor(30) as pool:
        with paused(engine, monkeypatch):
            futures = [pool.submit(strict.http.post, "/v1/completions", json=SHORT) for _ in range(30)]
            early = as_completed(futures, 60)
            refused = [next(early).result() for _ in range(27)]
            assert strict.metric("stretto_waiting") == 3
        assert sorted(each.result().status_code for each in futures) == [200] * 3 + [429] * 27
    assert {(each.headers["retry-after"], each.json()["error"]["type"]) for each in refused} == {
        ("1", "rate_limit_error")
    }


def test_choices_and_bytes_count_against_the_queue(strict, engine, monkeypatch):
    large = {**SHORT, "user": "a" * 2500}
    with paused(engine, monkeypatch), strict.post_without_reading(large):
        wait_until(lambda: strict.app._admission.body_bytes > 2500)
        assert "memory" in strict.refusal("/v1/completions", large, 429)["message"]
        assert "queue is full" in strict.refusal("/v1/completions", {**SHORT, "n": 3}, 429)["message"]
    strict.wait_until_idle()
    assert len(strict.complete(n=5, max_tokens=1).choices) == 5
    wait_until(lambda: strict.app._admission.body_bytes == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_its_pages(server, stream):
    tokens, hang_ups = (
        server.metric("stretto_generated_tokens_total"),
        server.metric("stretto_requests_total", status="499"),
    )
    with server.post_without_reading({**ENDLESS, "stream": stream}):
        wait_until(lambda: server.metric("stretto_used_pages"))
    server.wait_until_idle()
    assert server.metric("stretto_generated_tokens_total") - tokens < ENDLESS["max_tokens"]
    assert server.metric("stretto_requests_total", status="499") == hang_ups + 1


def test_a_client_that_stops_reading_is_cancelled(strict):
    tokens = strict.metric("stretto_generated_tokens_total")
    with strict.post_without_reading({**ENDLESS, "stream": True, "logprobs": 20, "n": 8}):
        wait_until(lambda: strict.metric("stretto_used_pages"))
        strict.wait_until_idle()
    assert strict.metric("stretto_generated_tokens_total") - tokens < 8 * ENDLESS["max_tokens"]


def test_metrics_count_and_hold_no_text_of_a_client(server):
    names = ["stretto_generated_tokens_total", "stretto_first_token_seconds_count"]
    server.complete(max_tokens=1)  # Other servers share the engine, and this brings the figures up to date.
    server.wait_until_idle()
    before = [server.metric(each) for each in names]
    server.complete(SECRET, max_tokens=3, user=SECRET, extra_body={"ignore_eos": True})
    assert (
        server.http.get(f"/{SECRET}").status_code
        == server.http.get(f"/v1/models/{SECRET}").status_code
        == 404
    )
    assert [server.metric(each) for each in names] == [before[0] + 3, before[1] + 1]
    assert server.metric("stretto_requests_total", route="other", status="404") >= 1
    assert SECRET not in server.http.get("/metrics").text


def test_the_log_has_no_prompt_or_key_even_of_an_error(server, monkeypatch, log):
    options = {"headers": bearer(SECRET), "params": {"key": SECRET}}
    server.http.post(
        "/v1/completions", json={"prompt": SECRET, "max_tokens": 1}, **options
    ).raise_for_status()
    server.refusal("/v1/completions", {"prompt": SECRET, "n": SECRET}, **options)
    monkeypatch.setattr(completions, "reply_to", lambda body, _: {}[body.prompt])
    error = server.refusal("/v1/completions", {"prompt": SECRET}, 500, **options)
    assert len(log) == 1 and "failed with KeyError" in log[0] and SECRET not in log[0] + error["message"]


def fail(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def test_a_step_that_fails_once_fails_only_its_requests(server, engine, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        fail()

    monkeypatch.setattr(engine._loop, "_model", fail_once)
    assert server.refusal("/v1/completions", SHORT, 500)["type"] == "server_error"
    assert server.complete(max_tokens=1).usage.completion_tokens == 1 and server.app.fault is None


def test_a_lasting_fault_fails_every_request_and_stops_the_server(engine, monkeypatch):
    with running() as server, server.post_without_reading(ENDLESS) as whole:
        with server.http.stream("POST", "/v1/completions", json={**ENDLESS, "stream": True}) as stream:
            wait_until(lambda: server.metric("stretto_running") == 2)
            monkeypatch.setattr(engine._loop, "_model", fail)
            *_, error, done = filter(None, stream.iter_lines())
        assert (
            json.loads(error.removeprefix("data: "))["error"]["type"] == "server_error"
            and done == "data: [DONE]"
        )
        assert whole.recv(4096).startswith(b"HTTP/1.1 500")
        server.thread.join(60)
        assert not server.thread.is_alive() and "illegal memory access" in str(server.app.fault)
    assert engine.statistics()["used_pages"] == 0


def test_the_schema_describes_the_bodies(server):
    found = server.http.get("/openapi.json").json()
    body = found["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"][
        "schema"
    ]
    fields = found["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"]
    assert fields["n"]["maximum"] == 128 and fields["model"] == {"enum": ["tiny", None]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda engine: App(engine, "a", api_keys="key"), "must be a list of keys"),
        (lambda engine: App(engine, "a", api_keys=[""]), "must not be empty"),
        (lambda engine: App(engine, "a", hosts="localhost"), "must be a list of names"),
        (lambda engine: App(engine, ""), "`name` is ''"),
        (lambda _: App("a", "a"), "must be a stretto.Engine"),
        (lambda _: App(stretto.Engine(tiny_model(), frozen=True), "a"), "no tokenizer"),
        (lambda _: App(stretto.Engine(tiny_model(), byte_tokenizer()), "a"), "frozen=True"),
        (lambda _: Limits(queue=0), "`queue` is 0"),
    ],
    ids=range(8),
)
def test_an_app_that_would_be_wrong_is_refused(engine, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(engine)
