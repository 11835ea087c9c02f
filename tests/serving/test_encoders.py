"""A text in a batch gets the vector or the score that the unpatched model gives it alone."""

import copy
import random
import string
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import stretto
from stretto._core.kernel_listing import recording
from stretto._patching.install import patches_in
from stretto._serving.encoding import encoder as encoder_module
from stretto._serving.encoding.forward import Forward, Positions
from stretto._serving.encoding.loading import patch_for_inference
from stretto._serving.encoding.rows import Row, Tokens
from tests.support.accuracy import assert_as_accurate
from tests.support.devices import cases
from tests.support.encoders import POSITIONS, VOCABULARY, WIDTH, each_alone, encoder, tokenizer, tokenizer_for
from tests.support.serving import served
from tests.support.slow import slow, slow_but

QUERY = "Which one?"
# RoBERTa gives no position to its padding token, even where a user has typed it.
TEXTS = [
    "A cat sits on the mat.",
    "",
    "Größe 文字",
    "a <pad> inside",
    "x",
    "y",
    "The longest of them, by some way, is this.",
]


def texts_of(generator, count, longest):
    lengths = [generator.choice([0, 1, longest, generator.randint(0, longest)]) for _ in range(count)]
    return ["".join(generator.choices(string.ascii_letters + " ", k=each)) for each in lengths]


def assert_as_alone(engine, stock, texts):
    if engine.kind == "embed":
        found, inputs = engine.embed(texts), [engine.tokenizer(each) for each in texts]
        assert (found.dtype, found.device.type) == (torch.float32, "cpu")
    else:
        found = torch.tensor(engine.rerank(QUERY, texts))
        batch = engine.tokenizer([(QUERY, each) for each in texts])
        inputs = [dict(zip(batch, each, strict=True)) for each in zip(*batch.values(), strict=True)]
    assert_as_accurate(
        found, each_alone(stock, inputs), each_alone(stock, inputs, torch.float64), stock.dtype
    )


def engine_and_stock(*arguments, **changes):
    stock = encoder(*arguments, **changes)
    return stretto.Engine(copy.deepcopy(stock), tokenizer_for(stock)), stock


@cases(
    "family, kind, dtype",
    both=[
        ("bert", "rerank", torch.float32),
        ("xlm-roberta", "embed", torch.bfloat16),
        ("modernbert", "embed", torch.bfloat16),
        ("qwen3", "embed", torch.bfloat16),
    ],
    slow_on_cpu=[
        *[(each, "embed", torch.float32) for each in ("bert", "roberta", "modernbert", "mistral", "gpt2")],
        *[
            (each, "embed", torch.float32)
            for each in ("qwen3-bidirectional", "distilbert", "electra", "albert")
        ],
        *[(each, "rerank", torch.float32) for each in ("xlm-roberta", "modernbert", "modernbert-mean")],
        *[(each, "rerank", torch.float32) for each in ("qwen3", "qwen3-no-padding", "qwen3-ends-in-padding")],
        ("bert", "embed", torch.float16),
        ("bert", "rerank", torch.bfloat16),
    ],
)
def test_packed_texts(device, family, kind, dtype, operations):
    engine, stock = engine_and_stock(family, kind, device, dtype)
    assert engine.kind == kind and "packed without padding" in engine.explain()
    operations.clear()
    assert_as_alone(engine, stock, TEXTS)
    assert operations.count("attention") == stock.config.num_hidden_layers
    assert engine.statistics()["steps"] == 1


@cases(
    "family, kind, layout, reason",
    both=[("mpnet", "embed", "padded", "mask itself")],
    slow_on_cpu=[
        ("convbert", "embed", "by length", "padding changes"),
        ("fnet", "embed", "by length", ""),
        ("t5", "embed", "padded", "does not take its positions"),
        ("deberta-v2", "rerank", "padded", ""),
        ("albert", "rerank", "padded", ""),
    ],
)
def test_models_that_cannot_be_packed(device, family, kind, layout, reason):
    engine, stock = engine_and_stock(family, kind, device)
    assert engine.encoder.structure.layout == layout and ", because" in engine.explain()
    assert reason in engine.explain()
    assert_as_alone(engine, stock, TEXTS)


OTHERS = [
    *("big_bird", "bloom", "camembert", "data2vec-text", "deberta", "ernie", "esm", "eurobert", "gemma2"),
    *("gemma3-bidirectional", "gpt_neox", "lfm2", "llama", "longformer", "mamba", "megatron-bert", "mixtral"),
    *("mobilebert", "nomic_bert", "nystromformer", "opt", "rembert", "roformer", "xlm-roberta-xl"),
]


@pytest.mark.slow
@pytest.mark.parametrize("family", OTHERS)
def test_any_layout_that_the_probe_chooses_is_right(family):
    assert_as_alone(*engine_and_stock(family), TEXTS)


def mixes_neighbours(module, args, output):
    return output + 1e-4 * output.roll(1, 1)


def counts_along_the_row(module, args, output):
    return output + (0.1 * torch.arange(output.shape[1])[:, None] * torch.arange(WIDTH)).sin()


@pytest.mark.parametrize(
    ("hook", "layout", "reason"),
    [(mixes_neighbours, "by length", "meet outside"), (counts_along_the_row, "padded", "another result")],
)
def test_a_bert_is_judged_by_what_it_computes(hook, layout, reason):
    stock = encoder()
    stock.embeddings.register_forward_hook(hook)
    engine = stretto.Engine(stock)
    assert engine.encoder.structure.layout == layout and reason in engine.explain()


@cases(
    "family, seed",
    both=[("bert", 0)],
    slow_on_cpu=[(each, seed) for each in ("roberta", "modernbert", "mistral", "mpnet") for seed in (1, 2)],
)
def test_ragged_batches(device, family, seed, monkeypatch):
    engine, stock = engine_and_stock(family, "embed", device)
    generator = random.Random(seed)
    for _ in range(5):
        monkeypatch.setattr(encoder_module, "_FIRST_CHUNK", generator.choice([30, 10**6]))
        engine.encoder.row_tokens = generator.choice([8, 64, 200, 16384])
        assert_as_alone(
            engine, stock, texts_of(generator, generator.randint(1, 20), engine.encoder.max_length - 2)
        )


@pytest.mark.slow
def test_a_full_row(device):
    engine, stock = engine_and_stock("bert", "embed", device, torch.bfloat16)
    assert engine.encoder.row_tokens == (16384 if device == "cpu" else 65536)
    engine.encoder.row_tokens = 16384
    assert_as_alone(
        engine, stock, ["".join(random.Random(each).choices("abcdef", k=62)) for each in range(257)]
    )
    assert engine.statistics() == {"texts": 257, "tokens": 16384 + 64, "steps": 2}


@pytest.fixture(scope="module")
def embedder():
    return stretto.Engine(encoder(), tokenizer(), frozen=True)


@pytest.fixture(scope="module")
def reranker():
    return stretto.Engine(encoder(kind="rerank"), tokenizer(), frozen=True)


def test_token_ids_stand_for_texts(embedder, reranker):
    ids = embedder.tokenizer(TEXTS).input_ids
    mixed = [TEXTS[0], np.array(ids[1], np.uint16), torch.tensor(ids[2]), *ids[3:]]
    assert torch.equal(embedder.embed(mixed), embedder.embed(TEXTS))
    assert torch.equal(embedder.embed(ids[0]), embedder.embed(TEXTS[0]))
    assert torch.equal(embedder.embed(torch.tensor(ids[4:6])), embedder.embed(TEXTS[4:6]))
    query, *bare = reranker.tokenizer([QUERY, *TEXTS], add_special_tokens=False).input_ids
    assert reranker.rerank(query, bare) == reranker.rerank(QUERY, bare) == reranker.rerank(QUERY, TEXTS)
    assert embedder.embed([]).shape == (0, WIDTH) and reranker.rerank(QUERY, []) == []


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [12, 13])
def test_truncation_is_the_tokenizers(side, limit):
    own, texts = tokenizer(truncation_side=side), [string.ascii_letters[:each] for each in range(1, 20)]
    cut = {"truncation": True, "max_length": limit}
    inputs = stretto.Engine(encoder(), own, limit).encoder
    for given in (texts, own(texts).input_ids):
        assert [each.ids.tolist() for each in inputs.tokenize(given, truncate=True)] == own(
            texts, **cut
        ).input_ids
    inputs = stretto.Engine(encoder(kind="rerank"), own, limit).encoder
    for query in texts:
        found = inputs.tokenize(texts, query.upper(), truncate=True)
        expected = own([(query.upper(), each) for each in texts], **cut)
        assert [each.ids.tolist() for each in found] == expected.input_ids
        assert [each.types.tolist() for each in found] == expected.token_type_ids


def test_a_long_text_is_refused_with_its_index(embedder, reranker, monkeypatch):
    monkeypatch.setattr(encoder_module, "_FIRST_CHUNK", 10)
    with pytest.raises(ValueError, match=r"`texts\[7\]` has 67 tokens, but the limit is 66.*truncate=True"):
        embedder.embed([*TEXTS, "a" * 65])
    with pytest.raises(ValueError, match=r"`texts\[1\]` has 67 tokens with the query"):
        reranker.rerank("q" * 60, ["abc", "abcd"])
    assert stretto.Engine(encoder("roberta")).encoder.max_length == POSITIONS - 2


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (None, {}, TypeError, "`texts` is a NoneType"),
        ({"input_ids": [[1]]}, {}, TypeError, "`texts` is a dict"),
        (["a", None], {}, TypeError, r"`texts\[1\]` is None"),
        ([b"a"], {}, TypeError, r"`texts\[0\]` is b'a'"),
        ([[1.0, 2.0]], {}, TypeError, "must be a text or a list of token ids"),
        ([("a", "b")], {}, TypeError, "must be a text or a list of token ids"),
        ([[1], [2, VOCABULARY]], {}, ValueError, r"`texts\[1\]` has the token id 264"),
        ([[-1]], {}, ValueError, "has the token id -1"),
        ([[1], []], {}, ValueError, r"`texts\[1\]` has no tokens"),
        (["a", "b\ud800"], {}, ValueError, r"`texts\[1\]` has the lone surrogate"),
        (["a"], {"truncate": "no"}, TypeError, "`truncate` is 'no'"),
        (["a"], {"prompt_name": "query"}, ValueError, "`prompt_name` is 'query'"),
        (["a"], {"prompt": "p", "prompt_name": "query"}, ValueError, "only one"),
        ([[5]], {"prompt": "p"}, ValueError, "A prompt is given"),
    ],
)
def test_bad_input(embedder, texts, options, error, message):
    for call in (embedder.embed, embedder.encoder.tokenize):
        with pytest.raises(error, match=message):
            call(texts, **options)


def test_a_call_of_the_wrong_kind(embedder, reranker):
    for call, message in [
        (lambda: embedder.generate("a"), "model embeds. Call `embed`"),
        (lambda: embedder.stream("a"), "`stream` needs a model that generates"),
        (lambda: reranker.score([1, 2]), "model reranks"),
        (lambda: embedder.rerank("a", ["b"]), "`rerank` needs a model that reranks"),
        (lambda: reranker.embed(["a"]), "Call `rerank`"),
        (lambda: embedder.encoder.tokenize(["a"], "query"), "`query` is given"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_a_language_model_does_not_embed():
    with pytest.raises(ValueError, match=r"model generates\. Call `generate`"):
        stretto.Engine(served()).embed([[1]])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"speculate": 2}, "`speculate` is given, but this model embeds"),
        ({}, {"max_length": POSITIONS + 1}, "must be from 1 to 66"),
        ({}, {"max_length": 2}, "no room beside 2 special tokens"),
        ({"kind": "rerank"}, {"tokenizer": None}, "Pass `tokenizer`"),
        ({"kind": "rerank", "num_labels": 2}, {}, "2 labels"),
        ({"kind": "rerank", "type_vocab_size": 1}, {}, "gives 2 token types, but the model has 1"),
        (
            {"kind": "rerank", "sbert_ce_default_activation_function": "torch.nn.Tanh"},
            {},
            "applies torch.nn.Tanh",
        ),
    ],
)
def test_a_refused_model_stays_stock(changes, options, message):
    model = encoder(**changes)
    with pytest.raises(ValueError, match=message):
        stretto.Engine(model, **{"tokenizer": tokenizer(), **options})
    assert not patches_in(model)


def test_a_tokenizer_that_is_missing_or_not_the_models():
    for model, own, message in [
        (encoder(), None, "has no tokenizer"),
        (encoder(vocab_size=8), tokenizer(), "Pass the model's own tokenizer"),
        (encoder(), tokenizer(chat_template="{{ messages }}"), "has a chat template"),
    ]:
        with pytest.raises(ValueError, match=message):
            stretto.Engine(model, own).embed(["a"])


def test_a_wrapper_with_code_of_its_own_is_refused():
    with pytest.raises(TypeError, match="is a Sequential, whose own code"):
        stretto.Engine(torch.nn.Sequential(encoder()))


def test_a_training_model_keeps_its_mode_and_each_call_sees_its_weights():
    engine, stock = engine_and_stock()
    model = engine.encoder.model.train()
    engine.embed(TEXTS)
    for each in (model, stock):
        each.encoder.layer[1].output.dense.weight = torch.nn.Parameter(
            -each.encoder.layer[1].output.dense.weight
        )
    with torch.inference_mode():
        assert_as_alone(engine, stock, TEXTS)
    assert model.training and model.config._attn_implementation == "sdpa"
    model.embeddings.word_embeddings.weight.data[9] = torch.nan
    with pytest.raises(FloatingPointError, match=r"`texts\[1\]` is not finite"):
        engine.embed([[5, 6, 7], [8, 9], [10]])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["embed", "rerank"])
def test_lora(kind):
    peft = pytest.importorskip("peft")
    task = "FEATURE_EXTRACTION" if kind == "embed" else "SEQ_CLS"
    config = peft.LoraConfig(task_type=task, target_modules=["query", "dense"], init_lora_weights=False)
    adapted = peft.get_peft_model(encoder(kind=kind), config).eval()
    stock = copy.deepcopy(adapted).get_base_model()
    engine = stretto.Engine(adapted, tokenizer())
    assert engine.encoder.structure.layout == "packed"
    assert_as_alone(engine, stock, TEXTS)


def test_threads_and_merged_requests(reranker):
    generator, start = random.Random(0), threading.Barrier(4)
    requests = [(f"query {each}", texts_of(generator, 5, 30)) for each in range(4)]

    def call(request):
        start.wait()
        return reranker.rerank(*request)

    with ThreadPoolExecutor(4) as pool:
        apart = [score for each in pool.map(call, requests) for score in each]
    tokens = [each for query, texts in requests for each in reranker.encoder.tokenize(texts, query)]
    assert sum(map(len, tokens)) == sum(len(query + each) + 3 for query, texts in requests for each in texts)
    torch.testing.assert_close(reranker.encoder.run(tokens), torch.tensor(apart))


class _Operators(TorchDispatchMode):
    """Lists PyTorch's own operators that compute something for each of the row's 1024 tokens."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        is_large = isinstance(first, torch.Tensor) and first.numel() >= 1024 * 768
        name = function.name().removeprefix("aten::")
        if is_large and function.namespace == "aten" and not function.is_view and "empty" not in name:
            self.names += [] if name in ("_unsafe_view", "fill_.Scalar") else [name]  # Tests fill with NaN.
        return result


@pytest.mark.parametrize(
    ("family", "kernels", "operators"),
    [
        ("bert", ["attention", "gemm", "gemm", "gemm"], ["addmm"] * 3 + ["native_layer_norm"] * 2),
        slow("modernbert", ["gemm", "attention", "gemm", "gemm", "gemm"], ["native_layer_norm"] * 2),
    ],
)
def test_what_a_layer_runs_on_hopper(family, kernels, operators):
    """Biases, GELU, RoPE and residuals are epilogues. Only the norms make a pass of their own."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    with torch.device("meta"):
        model = encoder(family, device="meta", dtype=torch.bfloat16, **sizes)
    patch_for_inference(model)
    forward, watcher = Forward(model, False, "packed", Positions()), _Operators()
    last = (forward.twin.encoder.layer if family == "bert" else forward.twin.layers)[-1]
    last.register_forward_pre_hook(lambda *_: watcher.names.clear())
    last.register_forward_hook(lambda *_: seen.extend(watcher.names))
    seen = []
    with torch.no_grad(), recording() as found, watcher:
        forward(Row([Tokens(np.zeros(64, np.int64))] * 16))
    assert [each.kind for each in found if each.kind != "map"] == kernels * 2
    assert not any(each.obstacle for each in found) and seen == operators


PRETRAINED = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/xlm-roberta-base",
]


@pytest.mark.parametrize("name", slow_but(PRETRAINED[:2], PRETRAINED))
def test_pretrained_models_match_sentence_transformers(name):
    library = pytest.importorskip("sentence_transformers")
    try:
        reference = (library.CrossEncoder if "cross" in name else library.SentenceTransformer)(
            name, device="cpu"
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    engine = stretto.Engine(name)
    assert engine.encoder.max_length == min(reference.max_seq_length, 512)
    assert (engine.encoder.structure.layout == "packed") == ("mpnet" not in name)
    texts = [
        *TEXTS,
        "  Spaces around\n",
        "This one goes on and on. " * (80 if name in PRETRAINED[2:] else 38),
    ]
    if engine.kind == "embed":
        found = engine.embed(texts, truncate=True)
        expected = torch.cat([reference.encode([each], convert_to_tensor=True) for each in texts])
    else:
        found = torch.tensor(engine.rerank(QUERY, texts, truncate=True), dtype=torch.float64).logit()[:, None]
        pairs = [(QUERY, each) for each in texts]
        expected = reference.predict(pairs, batch_size=1, convert_to_tensor=True)[:, None]
    # On a GPU the engine runs in bf16.
    tolerance = 0.05 if torch.cuda.is_available() else 2e-5
    assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1).clamp(min=1)).all()
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()
