"""The engine follows a model that is being trained, and leaves nothing behind between calls."""

import gc
import weakref
from unittest import mock

import pytest
import torch

import stretto
from stretto._serving import cache
from tests.support.models import llama
from tests.support.serving import prompts_of, served


def fused_step(model):
    """It leaves the weights' version counters as they were."""
    ids = torch.tensor(prompts_of(20), device=model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()


def through_data(model):
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(2)


def new_parameter(model):
    projection = model.model.layers[0].self_attn.v_proj
    projection.weight = torch.nn.Parameter(-projection.weight.detach())


@pytest.mark.parametrize("change", [fused_step, through_data, new_parameter])
def test_after_a_change_the_result_is_a_fresh_engines(device, change):
    model, (prompt,) = served(llama, device), prompts_of(140)
    engine = stretto.Engine(model)
    still_open = engine.stream(prompt, max_tokens=50)
    next(still_open)
    before = engine.generate(prompt, 3, seed=0)
    change(model)
    assert before != engine.generate(prompt, 3, seed=0) == stretto.Engine(model).generate(prompt, 3, seed=0)
    assert engine.statistics()["reused_tokens"] == 0


def test_a_frozen_model_keeps_its_prefixes():
    engine, (prompt,) = stretto.Engine(served(), cache_bytes=1 << 18, frozen=True), prompts_of(140)
    assert engine.generate(prompt, 3, seed=0) == engine.generate(prompt, 3, seed=0)
    assert engine.statistics()["reused_tokens"] == 128
    scores = engine.score(prompt)
    assert (
        engine.score([prompt, prompt[:1]]) == [scores, [None]]
        and len(scores) == 140
        and None not in scores[1:]
    )


def test_memory_grows_with_the_job_and_goes_with_it(device, monkeypatch):
    made, allocate = [], cache.allocate

    def noted(layers, pages, *place):
        found = allocate(layers, pages, *place)
        made.append((pages, weakref.ref(found.layers[0].k)))
        return found

    monkeypatch.setattr(cache, "allocate", noted)
    model = served(llama, device)
    engine, (short, long) = stretto.Engine(model), prompts_of(10, 300)
    (wanted,) = engine.generate(short, 6, seed=0)
    gc.disable()
    try:
        stream = engine.stream(short, max_tokens=6, seed=0)
        first = next(stream)
        engine.generate(long, 2)
        assert [token for part in (first, *stream) for token in part.token_ids] == wanted.token_ids
        engine.stream(short)  # Nobody reads it.
        assert [pages for pages, _ in made] == [1, 1, 6, 5] and all(memory() is None for _, memory in made)
        weights = weakref.ref(model.lm_head.weight)
        del engine, model, stream
        assert weights() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("length", "samples", "pages"), [(650, 50, 11 + 49), (3, 600, 256)])
def test_the_pool_is_sized_for_what_runs_at_once(monkeypatch, length, samples, pages):
    sizes, allocate = [], cache.allocate
    monkeypatch.setattr(cache, "allocate", lambda *args: sizes.append(args[1]) or allocate(*args))
    engine = stretto.Engine(served())
    engine.generate(prompts_of(length), 1, n=samples)
    assert sizes == [pages] and engine.statistics()["preemptions"] == 0


def test_an_interrupt_while_requests_are_queued_leaves_none(monkeypatch):
    engine = stretto.Engine(served())
    with monkeypatch.context() as patching, pytest.raises(KeyboardInterrupt):
        patching.setattr("stretto._serving.loop.Job", mock.Mock(side_effect=KeyboardInterrupt))
        engine.generate([1, 2], n=3)
    assert (engine.statistics()["waiting"], engine.statistics()["pages"]) == (0, 0)


def test_a_failed_step_fails_its_requests_and_no_later_ones():
    model, (prompt,) = served(), prompts_of(140)
    interrupts = []

    def interrupt(*_):
        if interrupts:
            raise interrupts.pop()

    model.model.embed_tokens.register_forward_hook(interrupt)
    engine = stretto.Engine(model, cache_bytes=1 << 19, frozen=True)
    other = engine.stream([1, 2])
    interrupts.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompt, 3)
    with pytest.raises(RuntimeError, match="failed after 0 tokens: KeyboardInterrupt"):
        next(other)
    assert engine.generate(prompt, 3, seed=0) == stretto.Engine(model).generate(prompt, 3, seed=0)


def test_nan_fails_one_request_alone():
    model = served()
    model.model.embed_tokens.weight.data[260] = torch.nan
    engine, options = (
        stretto.Engine(model, cache_bytes=1 << 18, frozen=True),
        {"max_tokens": 4, "temperature": 0},
    )
    healthy = engine.stream([1, 2], **options)
    with pytest.raises(RuntimeError, match="logits held NaN"):
        engine.generate([5, 260])
    assert [token for part in healthy for token in part.token_ids] == engine.generate([1, 2], **options)[
        0
    ].token_ids
