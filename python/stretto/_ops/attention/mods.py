"""Runs attention with `score_mod`, `mask_mod` or a BlockMask, eagerly or under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from stretto._core.arguments import on_meta
from stretto._core.autograd import call
from stretto._core.runtime import Arguments
from stretto._ops.attention.operation import ATTENTION
from stretto._tracing import compiled, compiled_mods
from stretto._tracing.known_mods import known_or_traced
from stretto._tracing.mods import TracedMod

Mod = Callable[..., Any]


def check_mod(name: str, mod: Any) -> None:
    if not callable(mod):
        raise TypeError(f"`{name}` must be a function, but is a {type(mod).__name__}.")


def options_of(name: str, traced: TracedMod) -> Arguments:
    return {name: traced.program, f"{name}_numbers": traced.numbers, f"{name}_integers": traced.integers}


def lists_of(mask: BlockMask, query: Tensor, key: Tensor) -> tuple[Arguments, Arguments]:
    """The tensors and the options that stand for a BlockMask's lists."""
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"`block_mask` is a {type(mask).__name__}, but must be a BlockMask. Make one with "
            "`create_block_mask`, or pass a function as `mask_mod`."
        )
    queries, keys = query.shape[2], key.shape[2]
    if tuple(mask.seq_lengths) != (queries, keys):
        raise ValueError(
            f"`block_mask` was made for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} keys, but "
            f"the call has {queries} and {keys}. Create it for these lengths, or pass its function as "
            "`mask_mod`."
        )
    tensors = {}
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        if (each := getattr(mask, name)) is not None:
            each = on_meta(each) if query.is_meta else each  # A dry run may have captured a real mask.
            missing = (4 if name.endswith("indices") else 3) - each.dim()
            tensors[name] = (each[(None,) * missing] if missing > 0 else each).int()
    return tensors, {"block_queries": mask.BLOCK_SIZE[0], "block_keys": mask.BLOCK_SIZE[1]}


def attend(tensors: Arguments, options: Arguments, mods: dict[str, Mod]) -> tuple[Tensor, ...]:
    """`mods` has the functions by their arguments' names."""
    query = tensors["query"]
    if not torch.compiler.is_dynamo_compiling():
        return _run(tensors, options, {name: known_or_traced(name, mod, query) for name, mod in mods.items()})

    def body() -> Any:
        called = {name: compiled_mods.call_mod(name, mod, query) for name, mod in mods.items()}
        return _end_in_graph(tensors, options, called)

    return tuple(compiled.as_one_node(body))


def _run(tensors: Arguments, options: Arguments, mods: dict[str, TracedMod]) -> tuple[Tensor, ...]:
    tensors, options = dict(tensors), dict(options)
    for name, traced in mods.items():
        options |= options_of(name, traced)
        for number, table in enumerate(traced.tables):
            tensors[f"{name}_tables.{number}"] = table if name == "score_mod" else table.detach()
    if torch.is_grad_enabled():
        # Autograd cannot save a mask that was made in inference mode, such as one that an evaluation cached.
        made_so = {name: each for name, each in tensors.items() if each is not None and each.is_inference()}
        tensors |= {name: each.clone() for name, each in made_so.items()}
    return call(ATTENTION, tensors, options)


@torch.compiler.allow_in_graph
def _end_in_graph(tensors: Arguments, options: Arguments, called: dict[str, list[Any]]) -> list[Tensor]:
    if not compiled.is_describing():
        return list(
            _run(tensors, options, {name: compiled_mods.finish(name, each) for name, each in called.items()})
        )
    plain = {name: each for name, each in tensors.items() if not name.endswith(("_num_blocks", "_indices"))}
    out, lse, *maxima = call(ATTENTION, plain, options)
    # The results need a gradient if a table does.
    score = called["score_mod"][1] if "score_mod" in called else None
    zero = score.sum() * 0 if isinstance(score, Tensor) else 0
    return [out + zero, lse + zero, *maxima]
