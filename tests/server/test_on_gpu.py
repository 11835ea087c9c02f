"""The server's thread drives an engine on a GPU, with its CUDA graphs, as a caller's own thread does."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import stretto
from tests.support.server import ENDLESS, MAX_LENGTH, running, wait_until
from tests.support.serving import byte_tokenizer, prompts_of, served


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.hopper)]
)
def test_clients_at_once_get_what_each_would_alone(device):
    model = served(device=device, max_position_embeddings=MAX_LENGTH)
    engine = stretto.Engine(model, byte_tokenizer(), cache_bytes=64 << 20, frozen=True)
    prompts = prompts_of(*range(3, 200, 17))
    options = {"max_tokens": 20, "logprobs": 1, "extra_body": {"ignore_eos": True}}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    with running(engine) as server, ThreadPoolExecutor(len(prompts) + 1) as clients:

        def complete(prompt):
            return server.complete(prompt, seed=len(prompt), **options).choices[0]

        alone = list(map(complete, prompts))
        with server.post_without_reading({**ENDLESS, "stream": True}):
            wait_until(lambda: server.metric("stretto_used_pages"))
            chat = clients.submit(server.chat, response_format=schema, max_tokens=200)
            assert list(clients.map(complete, prompts)) == alone
        assert json.loads(chat.result().choices[0].message.content) in ("yes", "no")
        server.wait_until_idle()
    (direct,) = engine.generate(prompts[:1], 1, seed=len(prompts[0]))
    assert direct.logprobs == alone[0].logprobs.token_logprobs[:1]
