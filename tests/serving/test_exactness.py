"""A request's result depends on nothing else, and its log-probabilities are those of the training pass."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stretto
from stretto._serving.completions import joined
from stretto._serving.runner import Runner
from tests.support.models import FAMILIES, MIXTURES, llama, mixtral, with_lora
from tests.support.serving import prompts_of, served, stock_logprobs, training_logprobs
from tests.support.slow import slow_but

PAGE_BYTES = 64 * 2 * 2 * 64 * 2  # Tokens, layers, keys and values, channels, and bytes.
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")


@pytest.mark.parametrize("family", slow_but([llama, mixtral], FAMILIES + MIXTURES))
def test_log_probabilities_equal_the_training_pass(device, family):
    model = served(family, device)
    exact = copy.deepcopy(model).double().eval()
    exact.set_attn_implementation("eager")
    exact.set_experts_implementation("eager")
    engine, prompts = stretto.Engine(model), prompts_of(1, 60, 150)
    assert "\nExact" in engine.explain() and model.training
    for prompt, result in zip(prompts, engine.generate(prompts, 9, 0.7, seed=1), strict=True):
        ids = prompt + result.token_ids
        trained = training_logprobs(model, ids, 0.7)
        assert result.logprobs == trained[-9:] and engine.score(ids, 0.7) == [None, *trained]
        errors = torch.tensor(trained) - torch.tensor(stock_logprobs(exact, ids, 0.7))
        # In a mixture, rounding sends a few tokens to another expert.
        errors = errors.abs().sort().values[: len(errors) * (9 if family in MIXTURES else 10) // 10]
        assert errors.square().mean().sqrt() < 0.02 and errors.max() < 0.08


def random_request(rng):
    shared = prompts_of(rng.choice([1, 40, 63, 64, 65, 128, 140]), seed=rng.randrange(2))[0]
    options = {
        "max_tokens": rng.choice([1, 6, 14]),
        "temperature": rng.choice([0, 0.7, 1]),
        "seed": rng.randrange(2),
        "frequency_penalty": rng.choice([0, 0, -2]),
        "stop_token_ids": rng.sample(range(256), rng.choice([0, 20])),
    }
    return shared + [rng.randrange(256)] * rng.randrange(2), options


@pytest.mark.parametrize("seed", slow_but(range(3), range(20)))
def test_each_request_equals_its_run_alone_and_every_page_comes_back(device, seed):
    """The pool is tiny, and starts full of NaN."""
    rng, model = random.Random(seed), served(llama, device)
    draft = served(llama, device, intermediate_size=104) if seed % 3 == 2 else None
    pages = rng.choice([3, 4, 6])
    size = pages * PAGE_BYTES * (1 if draft is None else 2)
    engine = stretto.Engine(model, cache_bytes=size, speculate=seed % 3 * 2, draft=draft, frozen=True)
    engine._loop.configure(
        step_tokens=rng.choice([23, 64, 2048]),
        pads_small_steps=device == "cuda" or seed % 2 == 1,
        runs_ahead=True,
    )
    waiting, running, finished = [random_request(rng) for _ in range(12)], [], []
    while waiting or running:
        while waiting and (not running or rng.random() < 0.5):
            prompt, options = waiting.pop()
            running.append((prompt, options, engine.stream(prompt, **options), []))
        _, _, stream, parts = request = running.pop(rng.randrange(len(running)))
        if rng.random() < 0.05:
            stream.close()
        else:
            parts.append(next(stream))
            (running if parts[-1].finish_reason is None else finished).append(request)
    statistics = engine.statistics()
    assert statistics["pages"] == pages and statistics["used_pages"] == statistics["waiting"] == 0
    alone = stretto.Engine(model)
    assert finished
    for prompt, options, _, parts in finished:
        result = joined(parts)
        assert [result] == alone.generate([prompt], **options)
        trained = training_logprobs(model, prompt + result.token_ids, options["temperature"] or 1)
        assert result.logprobs == trained[len(prompt) - 1 :]


def test_running_ahead_is_invisible(device, monkeypatch):
    """Requests stop at different steps, so the rows of the others move up."""
    model, prompts = served(llama, device), prompts_of(58, 61, 62, 5)
    options = {"max_tokens": 12, "seed": 0, "stop_token_ids": range(0, 256, 8)}
    engine, fills, call = stretto.Engine(model), [], Runner.__call__
    engine._loop.configure(runs_ahead=False)
    wanted = engine.generate(prompts, **options)
    assert len({len(each.token_ids) for each in wanted}) > 2

    engine._loop.configure(runs_ahead=True)
    monkeypatch.setattr(Runner, "__call__", lambda *given: fills.append(given[-1]) or call(*given))
    assert engine.generate(prompts, **options) == wanted
    # Only the prefill and the first decoding step wait for the tokens before them.
    assert fills[:2] == [None, None] and None not in fills[2:] and len(fills) > 5


def test_preemption_is_invisible(device):
    model, prompts = served(llama, device), prompts_of(60, 61, 62)
    small = stretto.Engine(model, cache_bytes=3 * PAGE_BYTES)
    assert small.generate(prompts, 8, seed=0) == stretto.Engine(model).generate(prompts, 8, seed=0)
    assert small.statistics()["preemptions"] > 0


def test_samples_share_their_prefill_and_are_independent(device):
    engine, (prompt, other) = stretto.Engine(served(llama, device)), prompts_of(130, 5)
    results = engine.generate([prompt], 4, n=8, seed=0)
    assert len({tuple(each.token_ids) for each in results}) == 8
    assert engine.statistics()["reused_tokens"] == 7 * 128
    assert engine.generate([other, *[prompt] * 8], 4, seed=0)[1:] == results
    assert engine.generate([prompt], 4, seed=1) != results[:1]


def test_without_a_seed_pytorchs_generator_decides():
    engine = stretto.Engine(served())
    runs = []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([engine.generate([1, 2], 4) for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_a_draft_that_is_the_model_is_always_right(device):
    model, prompts = served(llama, device), prompts_of(3, 62)
    engine, options = stretto.Engine(model, speculate=4, draft=model), {"seed": 0, "presence_penalty": 1.5}
    assert engine.generate(prompts, 15, **options) == stretto.Engine(model).generate(prompts, 15, **options)
    statistics = engine.statistics()
    assert statistics["steps"] == 3 and statistics["accepted_guesses"] == statistics["guesses"] == 24


def test_repeats_are_guessed(device):
    model, options = served(llama, device), {"temperature": 0, "logit_bias": {7: 100}}
    engine = stretto.Engine(model, speculate=5)
    assert engine.generate([7] * 4, 18, **options) == stretto.Engine(model).generate([7] * 4, 18, **options)
    assert engine.statistics()["steps"] == 3


def test_threads_share_one_engine(device):
    engine, prompts = (
        stretto.Engine(served(llama, device), cache_bytes=5 * PAGE_BYTES, frozen=True),
        prompts_of(*range(56, 64)),
    )
    wanted = engine.generate(prompts, 10, seed=0)
    with ThreadPoolExecutor(4) as threads:
        assert (
            list(threads.map(lambda each: joined(list(engine.stream(each, max_tokens=10, seed=0))), prompts))
            == wanted
        )


def test_adapters_by_name(device):
    peft = pytest.importorskip("peft")
    model, (prompt,) = with_lora(served(llama, device)), prompts_of(70)
    engine = stretto.Engine(model)

    def add_second():
        model.add_adapter("second", peft.LoraConfig(r=8, target_modules=["v_proj"], init_lora_weights=False))

    add_second()
    streams = [engine.stream(prompt, max_tokens=5, seed=0, adapter=each) for each in (None, "second")]
    first, second = (joined(list(each)) for each in streams)
    assert model.active_adapters == ["default"]
    assert first.logprobs == training_logprobs(model, prompt + first.token_ids)[-5:] != second.logprobs
    model.delete_adapter("second")
    add_second()
    (replaced,) = engine.generate(prompt, 5, seed=0, adapter="second")
    model.set_adapter("second")
    assert replaced.logprobs == training_logprobs(model, prompt + replaced.token_ids)[-5:] != second.logprobs
    with pytest.raises(
        ValueError, match=r"`adapter` is 'third', but the model's adapters are \['default', 'second'\]"
    ):
        engine.generate(prompt, adapter="third")


def test_fp32_weights_under_autocast(device, monkeypatch):
    monkeypatch.setattr("stretto._serving.twin._NARROWEST_CAST", 32)
    model, (prompt,) = served(llama, device, torch.float32), prompts_of(70)
    engine = stretto.Engine(model)
    with torch.autocast(device, torch.bfloat16):
        (result,) = engine.generate(prompt, 5)
        assert result.logprobs == training_logprobs(model, prompt + result.token_ids)[-5:]
    assert all(each.dtype == torch.float32 for each in model.parameters())


@pytest.mark.parametrize(
    ("options", "reason"), [({"cache_dtype": "fp8"}, "FP8"), ({"exact": False}, "exact=False")]
)
def test_explain_names_what_is_not_exact(device, options, reason):
    model, (ids,) = served(llama, device), prompts_of(100)
    engine = stretto.Engine(model, **options)
    assert reason in engine.explain().partition("\nNot exact")[2]
    assert engine.score(ids)[1:] == pytest.approx(training_logprobs(model, ids), abs=0.1)


@pytest.mark.gpu
def test_small_steps_replay_graphs(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, prompts = served(llama, "cuda"), prompts_of(300, 3, 60)
    for prompt, result in zip(prompts, stretto.Engine(model).generate(prompts, 20), strict=True):
        assert result.logprobs == training_logprobs(model, prompt + result.token_ids)[-20:]
    assert len(replays) == 18
