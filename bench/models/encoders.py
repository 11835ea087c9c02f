"""`Engine.embed`: from token ids against the floor, and from texts against sentence-transformers.

The weights are random and the tokenizer is trained on this project's documentation, so nothing is fetched.
"""

import functools
import random
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import sdpa_kernel
from transformers import AutoConfig, AutoModel, BertTokenizer

import stretto
from bench.harness.checks import require_close, require_fused_model
from bench.harness.harness import Harness, Work
from bench.harness.results import Row
from bench.harness.timing import benchmark
from bench.models.floor import Recording
from bench.models.random_models import MODEL_TOLERANCE

# sentence-transformers gets the better of its default and a larger one.
_PEER_BATCHES = (32, 256)


class Workload(NamedTuple):
    model_type: str
    sizes: dict[str, int]
    length: int = 512
    batch: int = 32  # So many texts of that length fill one row.
    rows: int = 32
    texts: int = 8192


WORKLOADS = {
    "minilm": Workload("bert", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "bert-base": Workload("bert", {}),
    "bert-large": Workload(
        "bert",
        {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16},
    ),
    # Its floor has full attention under a mask in the layers that have a window, and so is a little too high.
    "modernbert-base": Workload("modernbert", {}),
}


def _words() -> list[str]:
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    return [word for page in pages for word in page.read_text(encoding="utf-8").split() if word.isalpha()]


def _mixed_texts(words: list[str], workload: Workload) -> list[str]:
    """Their lengths are log-normal, with a median of an eighth of the limit, which a few of them pass."""
    generator = random.Random(0)
    counts = [1 + int(workload.length / 8 * generator.lognormvariate(0, 1)) for _ in range(workload.texts)]
    starts = [generator.randrange(len(words)) for _ in counts]
    return [" ".join(words[start : start + count]) for start, count in zip(starts, counts, strict=True)]


def _from_ids(harness: Harness, engine: Any, stock: Any, workload: Workload) -> Row:
    ids = torch.randint(stock.config.vocab_size, (workload.rows * workload.batch, workload.length))
    lists = ids.tolist()
    with torch.no_grad(), sdpa_kernel(list(harness.attention), set_priority=True), Recording() as recording:
        expected = stock(ids[: workload.batch].to(harness.device)).last_hidden_state.float().mean(1).cpu()
    require_close("stretto", [engine.embed(lists)[: workload.batch]], [expected], MODEL_TOLERANCE)
    require_fused_model(engine.encoder.model)
    replay = recording.replayer(harness.device)
    candidates: dict[str, Work] = {
        "floor": lambda: [replay() for _ in range(workload.rows)],
        "stretto": lambda: engine.embed(lists),
    }
    times = benchmark(harness, candidates, "floor")
    return {
        "work": f"{len(lists)} lists of {workload.length} ids",
        **times.columns(),
        "million tokens a second": ids.numel() / times.ms["stretto"] / 1e3,
        "share of the floor's speed": times.speed("stretto", over="floor"),
        "noise": times.noise,
    }


def _from_texts(harness: Harness, engine: Any, peer: Any, texts: list[str]) -> Row:
    candidates: dict[str, Work] = {"stretto": functools.partial(engine.embed, texts, truncate=True)}
    for size in () if peer is None else _PEER_BATCHES:
        candidates[f"peer {size}"] = functools.partial(peer.encode, texts, batch_size=size)
        expected = torch.from_numpy(peer.encode(texts, batch_size=size))
        require_close("stretto", [engine.embed(texts, truncate=True)], [expected], MODEL_TOLERANCE)
    times = benchmark(harness, candidates, "stretto")
    tokens = sum(map(len, engine.encoder.tokenize(texts, truncate=True)))
    speeds = [times.speed("stretto", over=each) for each in candidates if each != "stretto"]
    return {
        "work": f"{len(texts)} texts of {tokens // len(texts)} tokens on average",
        **times.columns(),
        "million tokens a second": tokens / times.ms["stretto"] / 1e3,
        **({"speed-up over sentence-transformers": min(speeds)} if speeds else {}),
        "noise": times.noise,
    }


def measure(harness: Harness, workload: Workload) -> list[Row]:
    words, library = _words(), harness.sentence_transformers()
    config = AutoConfig.for_model(workload.model_type, **workload.sizes)
    tokenizer = BertTokenizer().train_new_from_iterator([words], config.vocab_size, show_progress=False)
    tokenizer.model_max_length = workload.length
    stock = AutoModel.from_config(config, dtype=torch.bfloat16).to(harness.device).eval()
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        engine = stretto.Engine(AutoModel.from_pretrained(folder).to(harness.device), folder, frozen=True)
        peer = library and library.SentenceTransformer(folder, device=harness.device)
        return [
            _from_ids(harness, engine, stock, workload),
            _from_texts(harness, engine, peer, _mixed_texts(words, workload)),
        ]
