"""Finds keys and values that are expanded from a latent, where all keys share their last columns, as in MLA.

As it is written, that cuts every head in two and joins one part to the shared columns, and the backward pass
undoes both. Those copies take longer than the product, so the products write keys and values whole instead.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from stretto._graph.calls import in_graph
from stretto._graph.nodes import (
    arguments_of,
    dtype_of,
    has_effects,
    is_last_axis,
    is_reshape_of,
    is_same,
    name_of,
    only_user,
    operands_of,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.products import column_range, parts_along_columns, plain_product
from stretto._graph.rewrite import replace
from stretto._graph.strides import allow_other_strides, escapes


@in_graph
def keys_and_values(latent: Tensor, weight: Tensor, shared: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
    """`shared` is [B, 1, T, R]. An identity matrix in each head's weight passes it through exactly."""
    batch, _, tokens, extra = shared.shape
    latent = latent.reshape(batch, tokens, -1)
    of_keys, of_values = weight.unflatten(0, (-1, sum(sizes))).split(sizes, 1)
    heads = of_keys.shape[0]
    identity = F.pad(torch.eye(extra, dtype=weight.dtype, device=weight.device), (latent.shape[-1], 0))
    of_keys = torch.cat([F.pad(of_keys, (0, extra)), identity.expand(heads, -1, -1)], 1)
    factors = (torch.cat([latent, shared.squeeze(1).to(latent.dtype)], -1), of_keys), (latent, of_values)
    return tuple(
        F.linear(x, rows.flatten(0, 1)).unflatten(-1, (heads, -1)).transpose(1, 2) for x, rows in factors
    )


def _as_join(copy: Node) -> Node | None:
    """Turns an empty tensor that `copy` and one more copy fill, side by side, into a `cat`."""
    whole: Any = copy.args[0].args[0] if name_of(copy.args[0]) == "getitem" else None  # type: ignore[union-attr]
    if name_of(whole) not in ("new_empty", "empty"):
        return None
    slices, later = sorted(whole.users)[:2], sorted(whole.users)[2:]
    copies: list[Any] = [only_user(each) for each in slices]
    pairs: list[Any] = [operands_of(each, "copy_") for each in copies]
    if len(pairs) != 2 or None in pairs or any(each.users for each in copies):
        return None
    edge, width = width_of(slices[0]), width_of(whole)
    fills_all = [column_range(each, whole) for each in slices] == [(0, edge), (edge, width)] and all(
        target is own and is_same(shape_of(source), shape_of(own)) and dtype_of(source) == dtype_of(own)
        for own, (target, source) in zip(slices, pairs, strict=True)
    )
    others = [each for each in copy.graph.nodes if whole < each < max(copies) and each not in copies]
    if not fills_all or any(map(has_effects, others)) or any(each < max(copies) for each in later):
        return None
    with copy.graph.inserting_after(max(copies)):
        joined = copy.graph.call_function(torch.cat, ([source for _, source in pairs], -1))
    joined.meta = dict(whole.meta)
    for each in (*copies, *slices):
        copy.graph.erase_node(each)
    whole.replace_all_uses_with(joined)
    copy.graph.erase_node(whole)
    return joined


def _shared_columns(keys: Node | None, own: Node) -> Node | None:
    """What `keys` joins to `own`, before it was repeated for each head."""
    found = arguments_of(keys, "tensors", dim=0) if keys and name_of(keys) == "cat" else None
    if found is None or not is_last_axis(found[1], own) or len(found[0]) != 2 or found[0][0] is not own:
        return None
    repeated = found[0][1]
    if name_of(repeated) != "expand" or dtype_of(repeated) != dtype_of(own):
        return None
    batch, _, tokens, _ = shape_of(own)
    shared: Node = repeated.args[0]
    return shared if is_same(shape_of(shared), (batch, 1, tokens, width_of(repeated))) else None


def fuse_latent_heads(node: Node) -> bool:
    product, view = plain_product(node), only_user(node)
    if product is None or product.is_transposed or product.bias is not None or product.output is not node:
        return False
    # TF32 would round the shared columns. Without a backward pass there is little to gain.
    if (value_of(node).is_cuda and dtype_of(node) == torch.float32) or not value_of(node).requires_grad:
        return False
    if view is None or not is_reshape_of(view, node) or len(shape_of(view)) != 4:
        return False
    heads = only_user(view)
    if heads is None or operands_of(heads, "transpose", 3) not in ((view, 1, 2), (view, 2, 1)):
        return False
    if not is_same(shape_of(view)[2] * shape_of(view)[3], width_of(node)):
        return False
    # A tensor that is made like the heads needs only their dtype and device.
    for each in [user for user in heads.users if name_of(user) == "new_empty" and user.args[0] is heads]:
        each.args, each.kwargs = (product.x, *each.args[1:]), {**each.kwargs, "dtype": dtype_of(each)}
    parts = parts_along_columns(heads) or []
    if len(parts) != 2 or (keys := only_user(parts[0])) is None or not all(map(width_of, parts)):
        return False
    keys = _as_join(keys) if name_of(keys) == "copy_" else keys
    shared = _shared_columns(keys, parts[0])
    if keys is None or shared is None or escapes(keys) or escapes(parts[1]):
        return False
    sizes = [width_of(each) for each in parts]
    results = replace([keys, parts[1]], [node], keys_and_values, product.x, product.weight, shared, sizes)
    for each in results or ():
        allow_other_strides(each)
    return results is not None
