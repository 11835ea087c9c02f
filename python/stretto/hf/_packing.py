"""Finds the packed sequences in the arguments of a backbone."""

import ast
import functools
import inspect
import textwrap
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.utils.import_utils import is_tracing

from stretto._patching.packing import Packing, changes_in, from_boundaries, from_restarts

_CACHES = ("cache", "past_key_values", "cache_params")


def _makes_a_cache(backbone: Any, use_cache: bool | None) -> bool:
    is_wanted = getattr(backbone.config, "use_cache", False) if use_cache is None else use_cache
    checkpoints = getattr(backbone, "gradient_checkpointing", False) and backbone.training
    return bool(is_wanted) and not checkpoints


def _keywords_in(node: ast.AST) -> set[Any]:
    if isinstance(node, ast.Dict):
        return {each.value for each in node.keys if isinstance(each, ast.Constant)}
    is_call = isinstance(node, ast.Call) and "recurrent" not in ast.unparse(node.func)
    return {each.arg for each in getattr(node, "keywords", ())} if is_call else set()


@functools.cache
def _read_masks(forward: Any, has_attention: bool) -> bool:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    except (OSError, TypeError, SyntaxError):
        return True
    masks = [names for names in map(_keywords_in, ast.walk(tree)) if names >= {"config", "attention_mask"}]
    return all("position_ids" in names for names in masks) if masks else not has_attention


@torch.compiler.assume_constant_result
def _masks_get_positions(kind: Any, config_class: Any) -> bool:
    """A few backbones make no mask for attention from the positions, which then separate nothing."""
    return _read_masks(kind.forward, hasattr(config_class, "num_attention_heads"))


def _attention_goes_by_positions(
    backbone: Any, arguments: dict[str, Any], has_cache: bool, batch: int
) -> bool:
    """Masks do so only without padding and a cache, and FlashAttention in one row without padding."""
    if not _masks_get_positions(type(backbone), type(backbone.config)):
        return False
    mask = arguments.get("attention_mask")
    if mask is None and not (has_cache or _makes_a_cache(backbone, arguments.get("use_cache"))):
        return True
    if batch != 1 or "flash" not in (backbone.config._attn_implementation or ""):
        return False
    return mask is None or (isinstance(mask, Tensor) and not is_tracing(mask) and bool(mask.all()))


def _from_positions(positions: Tensor, batch: int, length: int) -> Packing | None:
    # With M-RoPE there are three kinds of position, and those of the text may come before them.
    positions = positions[0] if positions.dim() == 3 and positions.shape[0] == 4 else positions
    if positions.dim() != 2 or positions.shape[1] != length:
        return None
    steps = torch.arange(length, device=positions.device)
    restarts, may_read = changes_in(positions - steps).expand(batch, length), not is_tracing(positions)
    return None if may_read and not restarts.any() else from_restarts(restarts, may_read)


def packing_of(backbone: Any, arguments: dict[str, Any]) -> Packing | None:
    tokens = arguments.get("inputs_embeds") if arguments.get("input_ids") is None else arguments["input_ids"]
    caches = [arguments[name] for name in _CACHES if arguments.get(name) is not None]
    # Continuous batching has a cache of another kind, and its boundaries do not begin new sequences.
    if tokens is None or tokens.dim() < 2 or not all(isinstance(each, Cache) for each in caches):
        return None
    batch, length = tokens.shape[:2]
    if (cu_seqlens := arguments.get("cu_seq_lens_q")) is not None:
        return from_boundaries(cu_seqlens.to(tokens.device), batch, length)
    if (numbers := arguments.get("seq_idx")) is not None:
        if numbers.shape != (batch, length):
            raise ValueError(
                f"`seq_idx` has shape {list(numbers.shape)}, but must have one number for each of the "
                f"{[batch, length]} tokens."
            )
        return from_restarts(changes_in(numbers), not is_tracing(numbers))
    positions = arguments.get("position_ids")
    if (
        positions is None
        or length < 2
        or not _attention_goes_by_positions(backbone, arguments, bool(caches), batch)
    ):
        return None
    return _from_positions(positions, batch, length)
