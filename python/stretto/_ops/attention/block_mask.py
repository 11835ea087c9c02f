"""`create_block_mask`: PyTorch's BlockMask, from a kernel that never stores the mask."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from stretto import _native
from stretto._core import runtime
from stretto._core.operation import InPlaceOperation
from stretto._core.runtime import Arguments
from stretto._ops.attention.mods import Mod, check_mod, options_of
from stretto._tracing import compiled, compiled_mods
from stretto._tracing.known_mods import known_or_traced
from stretto._tracing.mods import TracedMod

_PARTIAL, _FULL = 1, 2  # As in stretto::BlockKinds.


class _Classify(InPlaceOperation):
    def _register(self, *args: Any, **kwargs: Any) -> None:
        # As plain integers, each new length would make torch.compile start again.
        self._types |= dict.fromkeys(("batch", "heads", "queries", "keys"), "SymInt")
        super()._register(*args, **kwargs)

    def _first_tensor(self, arguments: Arguments) -> Tensor:
        return arguments["kinds"]


_CLASSIFY = _Classify("attention_block_kinds")


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> BlockMask:
    """Takes the place of PyTorch's function of this name, and gives the same BlockMask.

    Args:
        mask_mod: a function of the batch, the head, the query and the key that is true where the key is seen.
        B: the batch's size, or None if the mask is the same for all members.
        H: the number of query heads, or None if the mask is the same for all.
        Q_LEN: the number of queries.
        KV_LEN: the number of keys.
        device: by default the GPU, if there is one.
        BLOCK_SIZE: a block's side, or its queries and its keys.
        _compile: has no effect.
        separate_full_blocks: False lists the full blocks as partial ones.
    """
    check_mod("mask_mod", mask_mod)
    sides = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, tuple | list) else (BLOCK_SIZE, BLOCK_SIZE)
    if len(sides) != 2:
        raise ValueError(f"`BLOCK_SIZE` is {BLOCK_SIZE}, but must be one size or (queries, keys).")
    like = torch.empty(
        0, device=("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
    )
    sizes = {
        "batch": 1 if B is None else B,
        "heads": 1 if H is None else H,
        "queries": Q_LEN,
        "keys": KV_LEN,
        "block_queries": sides[0],
        "block_keys": sides[1],
    }
    if torch.compiler.is_dynamo_compiling():
        kinds = compiled.as_one_node(
            lambda: _end_in_graph(like, sizes, compiled_mods.call_mod("mask_mod", mask_mod, like))
        )
    else:
        kinds = _classified(like, sizes, known_or_traced("mask_mod", mask_mod, like))
    # The partial and the full blocks are listed together, since these small kernels cost mostly host time.
    is_listed = torch.stack([kinds == _PARTIAL, kinds == _FULL] if separate_full_blocks else [kinds != 0])
    lists: dict[str, Any] = {}
    for axis, by_rows in (("kv", is_listed), ("q", is_listed.mT)):
        for name, found in zip(("num_blocks", "indices"), _listed(by_rows), strict=True):
            lists[f"{axis}_{name}"] = found[0]
            lists[f"full_{axis}_{name}"] = found[1] if separate_full_blocks else None
    return BlockMask(seq_lengths=(Q_LEN, KV_LEN), **lists, BLOCK_SIZE=(sides[0], sides[1]), mask_mod=mask_mod)


def _listed(is_listed: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row lists, and all its blocks with those first."""
    order = is_listed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return is_listed.sum(-1, dtype=torch.int32), order.to(torch.int32, memory_format=torch.contiguous_format)


def _shape_of(sizes: dict[str, int]) -> tuple[int, ...]:
    rows, columns = (-(-sizes[axis] // sizes[f"block_{axis}"]) for axis in ("queries", "keys"))
    return sizes["batch"], sizes["heads"], rows, columns


def _classified(like: Tensor, sizes: dict[str, int], traced: TracedMod) -> Tensor:
    arguments = {
        **sizes,
        **options_of("mask_mod", traced),
        "mask_mod_tables": [each.detach() for each in traced.tables],
    }
    if not any(isinstance(each, torch.SymInt) for each in sizes.values()):
        _native.output_specs(_CLASSIFY.name, arguments)
    (kinds,) = runtime.allocate([(_shape_of(sizes), torch.int32)], like.device)
    _CLASSIFY({**arguments, "kinds": kinds})
    return kinds


@torch.compiler.allow_in_graph
def _end_in_graph(like: Tensor, sizes: dict[str, int], called: list[Any]) -> Tensor:
    if compiled.is_describing():
        return like.new_empty(_shape_of(sizes), dtype=torch.int32)
    return _classified(like, sizes, compiled_mods.finish("mask_mod", called))
