"""`stretto precompile`: fills the kernel cache for a model, with neither its weights nor a GPU."""

import itertools
import sys
import time
from typing import Any

import torch

import stretto
from stretto import _native
from stretto._cli import loading
from stretto._cli.cache import Cache
from stretto._cli.errors import CommandError, summary_of
from stretto._cli.steps import PRECISIONS
from stretto._core.kernel_listing import Kernel, compile_all, recording
from stretto._patching.rehearsal import in_mode
from stretto.hf._attention_choice import sdpa_is_equivalent
from stretto.hf._attention_kernels import heads_of, rehearse
from stretto.hf._experts import is_experts

# Batch sizes and lengths: one sequence and several, with a length that fills whole tiles and one that does
# not. No other token count needs another kernel.
_SHAPES = ((1, 4096), (2, 501))


def _rehearse_attention(config: Any, dtype: torch.dtype) -> None:
    """The model's own calls have a dense mask here, and so never reach Stretto's attention."""
    if not sdpa_is_equivalent(config):
        return
    boundaries = torch.empty(3, dtype=torch.int64, device="meta")
    cases = itertools.product(heads_of(config), (False, True), (128, 32768), (None, boundaries))
    for heads, trains, length, packing in cases:
        if (out := rehearse(heads, dtype, trains, length, packing)) is not None:
            out.backward(torch.empty_like(out))


def _rehearse_experts(model: Any, autocast: torch.dtype) -> None:
    """A trace on meta tensors misses autocast, under which some routers give their scores in its dtype."""
    config = model.config.get_text_config()
    for experts in [each for each in model.modules() if is_experts(each)][:1]:
        for (batch, length), trains in itertools.product(_SHAPES, (True, False)):
            x = torch.empty(batch * length, config.hidden_size, device="meta", requires_grad=trains)
            ids = x.new_empty(len(x), getattr(config, "num_experts_per_tok", 1), dtype=torch.int64)
            with in_mode((trains, autocast)):
                y = experts(x, ids, torch.empty_like(ids, dtype=autocast, requires_grad=trains))
            if trains:
                y.backward(torch.empty_like(y))


def kernels_of_training(model: Any, autocast: torch.dtype | None) -> list[Kernel]:
    """The kernels that a patched model needs to train and to evaluate, with a mean or a summed loss.

    The model must be on the meta device.
    """
    with recording() as found:
        for (batch, length), trains, items in itertools.product(_SHAPES, (True, False), (None, 1)):
            ids = torch.empty(batch, length, dtype=torch.int64, device="meta")
            # Given a 4-D mask, transformers reads no tensor's values, which meta tensors do not have.
            mask = torch.empty(batch, 1, length, length, dtype=torch.bool, device="meta")
            with in_mode((trains, autocast)):
                loss = model(
                    ids, attention_mask=mask, labels=ids, use_cache=False, num_items_in_batch=items
                ).loss
            if trains:
                loss.backward()
        if autocast is not None:
            _rehearse_experts(model, autocast)
        _rehearse_attention(model.config.get_text_config(), autocast or model.dtype)
    return list({kernel.source: kernel for kernel in found if kernel.source}.values())


def precompile(model: str, dtype: str, precision: str | None, recompute: str | None) -> int:
    """Compiles the model's kernels into the cache, prints a summary, and returns the exit status."""
    cache, chosen = Cache.prepare(), PRECISIONS[dtype]
    if not cache.is_writable:
        raise CommandError(f"The kernel cache cannot be filled. {cache.problem()}")
    outline = loading.outline(loading.find(model, None), chosen.weights)
    if not (report := stretto.explain(outline)).parts:
        print(report)
        return 1
    stretto.patch(outline, precision=precision, recompute=recompute)

    start, autocast = time.perf_counter(), torch.bfloat16 if chosen.autocasts else None
    try:
        found = kernels_of_training(outline, autocast)
        with in_mode((True, autocast)):
            print(stretto.explain(outline), flush=True)
        missing = sum(_native.needs_compiling(each.source, each.architecture) for each in found)
        print(f"Compiling {missing} of its {len(found)} kernels.", file=sys.stderr)
        compile_all(found)
    except Exception as error:
        raise CommandError(f"The kernels of {model} cannot be compiled: {summary_of(error)}") from error

    cache = Cache.prepare()
    if lost := sum(_native.needs_compiling(each.source, each.architecture) for each in found):
        advice = cache.problem() or "Raise STRETTO_CACHE_MIB."
        raise CommandError(f"{lost} of the {len(found)} kernels did not stay in the cache. {advice}")
    print(
        f"{len(found)} kernels are ready for Hopper and NVRTC {_native.nvrtc_version()}, {missing} of them "
        f"new, after {time.perf_counter() - start:.0f} s.\nKernel cache: {cache}"
    )
    return 0
