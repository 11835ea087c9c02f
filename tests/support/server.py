"""What the tests of the HTTP server share. Every server listens on loopback."""

import contextlib
import copy
import dataclasses
import functools
import json
import socket
import threading
import time

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

import stretto
from stretto._server.listening import Server, bound_socket
from stretto.server import App
from tests.support.serving import EOS, VOCABULARY, byte_tokenizer, served

MAX_LENGTH = 2048
HELLO = [{"role": "user", "content": "Hello"}]
# It would run for seconds, unless it is cancelled.
ENDLESS = {"prompt": "a", "max_tokens": MAX_LENGTH - 2, "ignore_eos": True}


def tiny_model():
    return served(num_hidden_layers=1, max_position_embeddings=MAX_LENGTH)


@functools.cache
def shared_engine():
    return stretto.Engine(tiny_model(), byte_tokenizer(), cache_bytes=16 << 20, frozen=True)


def engine_with(tokenizer):
    """The shared engine, under another tokenizer with the same end token."""
    engine = copy.copy(shared_engine())
    engine.tokenizer = tokenizer
    return engine


def wait_until(is_true, seconds=60):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@dataclasses.dataclass
class Running:
    app: App
    port: int
    http: httpx2.Client
    client: openai.OpenAI
    thread: threading.Thread

    @property
    def model(self):
        return self.app._service.model

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="tiny", messages=messages, **options)

    def streamed_chat(self, messages=HELLO, **options):
        """The `openai` package puts the chunks together."""
        with self.client.chat.completions.stream(model="tiny", messages=messages, **options) as stream:
            stream.until_done()
            return stream.current_completion_snapshot

    def refusal(self, path, body, status=400, **options):
        """Returns the error, after checking its form."""
        given = {"content": body} if isinstance(body, bytes) else {"json": body}
        response = self.http.post(path, **given, **options)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [each for family in families for each in family.samples]
        return sum(
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        )

    def wait_until_idle(self):
        wait_until(
            lambda: not any(self.metric(f"stretto_{each}") for each in ("running", "waiting", "used_pages"))
        )

    def post_without_reading(self, body, length=None):
        """Returns the connection."""
        content, connection = json.dumps(body).encode(), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", self.port))
        size = length or len(content)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
        connection.sendall(head.encode() + content)
        return connection


@contextlib.contextmanager
def running(engine=None, **options):
    app = App(engine or shared_engine(), "tiny", **options)
    server, bound = Server(app), bound_socket("127.0.0.1", 0, 60)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # A client that stops reading fills it soon.
    bound.listen(1024)
    port = bound.getsockname()[1]
    thread = threading.Thread(target=server.run, args=([bound],), daemon=True)
    thread.start()
    url = f"http://127.0.0.1:{port}"
    try:
        with httpx2.Client(base_url=url, trust_env=False, verify=False, timeout=60) as http:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http)
            yield Running(app, port, http, client, thread)
    finally:
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()


def mask_of(token):
    return (1 << token).to_bytes(-(-VOCABULARY // 32) * 4, "little")


def script(monkeypatch, server, text):
    """Makes the model write `text` and then end, whatever it is asked."""
    tokens = [*server.model.tokenizer.encode(text, add_special_tokens=False), EOS]
    worker = server.model.worker

    def submit(order):
        for each in order.requests:
            each.constrain(lambda count, _: mask_of(tokens[count]))
        type(worker).submit(worker, order)

    monkeypatch.setattr(worker, "submit", submit)
