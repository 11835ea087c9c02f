"""/v1/embeddings and /v1/rerank give what the engine gives."""

import functools
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import stretto
from stretto.server import Limits
from tests.support.server import running, wait_until

TEXTS = ["a b c", "d", "e f g h i j k"]


@functools.cache
def engine_of(kind):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer({each: index for index, each in enumerate(words)})
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(
        vocab_size=32, max_position_embeddings=32, num_labels=1, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    return stretto.Engine(getattr(transformers, kind)(config).eval(), tokenizer, frozen=True)


@pytest.fixture
def embedder():
    return engine_of("BertModel")


@pytest.fixture(scope="module")
def embedding():
    with running(engine_of("BertModel"), limits=Limits(prompt_tokens=1000)) as found:
        yield found


def vectors_of(server, texts, **options):
    found = server.client.embeddings.create(model="tiny", input=texts, **options)
    assert [each.index for each in found.data] == list(range(len(found.data)))
    return torch.tensor([each.embedding for each in found.data])


@pytest.mark.parametrize(
    "options", [{}, {"encoding_format": "float", "dimensions": 64}], ids=["base64", "float"]
)
@pytest.mark.parametrize("texts", [TEXTS, "a b", [2, 7, 3], [[2, 7, 3], [2, 3]]], ids=range(4))
def test_vectors_equal_the_engines(embedding, embedder, texts, options):
    assert torch.equal(vectors_of(embedding, texts, **options), embedder.embed(texts))


def test_a_request_of_several_batches_keeps_its_order(embedding, embedder, monkeypatch):
    texts = [" ".join(string.ascii_lowercase[i % 26] * (1 + i % 5)) for i in range(40)]
    expected = embedder.embed(texts)
    monkeypatch.setattr(embedder.encoder, "row_tokens", 64)
    torch.testing.assert_close(vectors_of(embedding, texts), expected, atol=1e-4, rtol=0)


def test_requests_that_wait_share_a_batch(embedding, embedder, monkeypatch):
    expected, sizes, resume, run = embedder.embed(TEXTS), [], threading.Event(), embedder.encoder.run

    def held(tokens):
        sizes.append(len(tokens))
        resume.wait(60)
        return run(tokens)

    monkeypatch.setattr(embedder.encoder, "run", held)
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(vectors_of, embedding, TEXTS[0])]
        wait_until(lambda: sizes)
        futures += [pool.submit(vectors_of, embedding, each) for each in TEXTS[1:]]
        wait_until(lambda: len(embedding.app._service._batcher._pending) == 2)
        resume.set()
        torch.testing.assert_close(
            torch.cat([each.result() for each in futures]), expected, atol=1e-4, rtol=0
        )
    assert sizes == [1, 2]


def test_a_long_text_is_cut_only_on_request(embedding):
    texts = ["a"] * 33 + ["a " * 40]
    assert "`input[33]` has 42 tokens" in embedding.refusal("/v1/embeddings", {"input": texts})["message"]
    found = embedding.client.embeddings.create(model="tiny", input=texts, extra_body={"truncate": True})
    assert found.usage.prompt_tokens == 33 * 3 + 32


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "at least 1 item"),
        ({"input": [[32]]}, "`input[0]` has the token id 32"),
        ({"input": ["a"] * 400}, "more than 1000 tokens"),
        ({"input": ["a"] * 2049}, "at most 2048 items"),
        ({"input": "a " * 10**6}, "`input[0]` has more than 32 tokens"),
        ({"input": "a", "dimensions": 8}, "this model has 64"),
        ({"input": "a", "prompt_name": "query"}, "the model's prompts are"),
    ],
    ids=range(7),
)
def test_invalid_input_is_refused(embedding, body, message):
    assert message in embedding.refusal("/v1/embeddings", body)["message"]


def test_a_route_of_another_kind_of_model(server, embedding):
    assert "Use /v1/embeddings" in embedding.refusal("/v1/completions", {"prompt": "a"})["message"]
    assert "/v1/completions" in server.refusal("/v1/rerank", {"query": "a", "documents": ["b"]})["message"]


def test_a_lasting_fault_stops_the_server(embedder, monkeypatch):
    with running(embedder) as server:
        monkeypatch.setattr(embedder.encoder, "run", lambda _: 1 / 0)
        server.refusal("/v1/embeddings", {"input": "a"}, 500)
        server.thread.join(60)
        assert not server.thread.is_alive() and isinstance(server.app.fault, ZeroDivisionError)


def test_documents_are_ranked_by_the_engines_scores():
    engine = engine_of("BertForSequenceClassification")
    scores, body = engine.rerank("a b", TEXTS), {"query": "a b", "documents": TEXTS}
    order = sorted(range(3), key=lambda each: -scores[each])
    with running(engine) as server:
        found = server.http.post("/v1/rerank", json=body).json()
        assert found["results"] == [{"index": each, "relevance_score": scores[each]} for each in order]
        assert found["usage"]["total_tokens"] == 11 + 3 * 5 and len(set(scores)) == 3
        [best] = server.http.post("/v1/rerank", json={**body, "top_n": 1, "return_documents": True}).json()[
            "results"
        ]
        assert best["document"] == {"text": TEXTS[order[0]]}
