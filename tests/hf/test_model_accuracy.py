"""A patched model's loss and gradients are as close to fp64 as the unpatched model's."""

import contextlib
import copy
import itertools

import pytest
import torch
from torch import nn

import stretto
from stretto._ops.layer import projections
from tests.support.accuracy import DRAWS, assert_as_accurate
from tests.support.models import (
    gemma2,
    gemma3,
    llama,
    loss_and_gradients,
    mistral,
    olmo2,
    qwen2,
    qwen3,
    tokens,
    with_lora,
)
from tests.support.slow import slow

BF16 = torch.bfloat16
TIED = {"tie_word_embeddings": True}
BIASES = {"attention_bias": True, "mlp_bias": True, "head_dim": 128, "num_key_value_heads": 4}
WIDE_HEADS = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}


def build(family, device, precision, **changes):
    dtype = {"bf16": BF16, "fp16": torch.float16, "autocast": torch.float32}[precision]
    return family(device, dtype, **changes)


def assert_as_accurate_as_unpatched(unpatched, precision, operations, **options):
    device, dtype = unpatched.device.type, torch.float16 if precision == "fp16" else BF16
    around = (lambda: torch.autocast(device, BF16)) if precision == "autocast" else contextlib.nullcontext
    batches = [tokens(device) for _ in range(DRAWS)]

    def on_all_batches(model, *around):
        steps = [loss_and_gradients(model, ids, *around) for ids in batches]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    # Under autocast, or with norms after the blocks, the unpatched model rounds in nearly the same places as
    # ours. In fp16 the two errors are as close.
    by_draw = precision != "bf16" or unpatched.config.model_type.startswith(("gemma", "olmo"))
    exact = on_all_batches(copy.deepcopy(unpatched).double())
    found = on_all_batches(stretto.patch(copy.deepcopy(unpatched), **options), around)
    for name, eager in on_all_batches(unpatched, around).items():
        assert found[name].dtype == eager.dtype
        assert_as_accurate(found[name], eager, exact[name], dtype, name, by_draw=by_draw)
    assert operations.count("before_attention_backward") == 2 * DRAWS
    assert operations.count("after_attention_backward") == 2 * DRAWS
    assert {"cross_entropy_backward", "rms_norm_backward"} <= set(operations)


def name_of(value):
    return getattr(value, "__name__", None) or ("+".join(value) if isinstance(value, dict) else None)


CASES = [("bf16", {}), ("bf16", TIED), ("bf16", BIASES), ("fp16", {}), ("autocast", TIED)]


@pytest.mark.parametrize(
    ("family", "precision", "changes"),
    [
        *[(llama, *case) for case in CASES],
        *[slow(qwen3, *case) for case in CASES[1:]],
        *[(family, "bf16", {}) for family in (qwen2, qwen3, gemma2, gemma3, olmo2)],
        slow(mistral, "bf16", {}),
        *[(family, "autocast", {}) for family in (gemma3, olmo2)],
        *[slow(family, "fp16", {}) for family in (gemma3, olmo2)],
        (gemma2, "bf16", WIDE_HEADS),
        slow(gemma3, "bf16", {**WIDE_HEADS, "attention_bias": True}),
        (olmo2, "bf16", {"attention_bias": True}),
    ],
    ids=name_of,
)
def test_full_fine_tuning(device, operations, family, precision, changes):
    assert_as_accurate_as_unpatched(build(family, device, precision, **changes), precision, operations)


@pytest.mark.parametrize(
    ("family", "precision"),
    [(llama, "bf16"), slow(gemma3, "fp16"), (olmo2, "bf16")],
)
def test_recomputing_the_mlp(device, operations, family, precision):
    assert_as_accurate_as_unpatched(build(family, device, precision), precision, operations, recompute="mlp")


@pytest.mark.parametrize(
    ("family", "precision", "options"),
    [
        *[(llama, each, {}) for each in ("bf16", "autocast")],
        slow(llama, "fp16", {}),
        (qwen3, "bf16", {"r": 5, "rank_pattern": {"k_proj": 70}}),
        (qwen2, "bf16", {"target_modules": ["q_proj", "v_proj", "up_proj"]}),
        slow(gemma3, "bf16", {}),
        (llama, "bf16", {"lora_dropout": 0.25}),
        slow(olmo2, "bf16", {"lora_dropout": 0.25}),
    ],
    ids=name_of,
)
def test_lora(device, operations, monkeypatch, family, precision, options):
    pytest.importorskip("peft")
    # Every model draws the same masks in turn, which the GPU's own dropout would not do across dtypes.
    seeds = itertools.cycle(range(2 * 7 * DRAWS))

    def draw_mask(tokens, width, dropout, place):
        draws = torch.rand(tokens, width, generator=torch.Generator().manual_seed(next(seeds)))
        return (draws >= dropout).to(place)

    def drop(x, p, *others, usual=nn.functional.dropout):
        if torch.compiler.is_dynamo_compiling():
            return usual(x, p, *others)
        return x * draw_mask(x[..., 0].numel(), x.shape[-1], p, x.device).view(x.shape) / (1 - p)

    monkeypatch.setattr(projections, "draw_mask", draw_mask)
    monkeypatch.setattr(nn.functional, "dropout", drop)
    if device == "cuda":
        monkeypatch.setattr("stretto._patching.rehearsal.needs_kernels", lambda tensor: False)
    assert_as_accurate_as_unpatched(
        with_lora(build(family, device, precision), **options), precision, operations
    )
