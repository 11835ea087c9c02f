"""`stretto.attention`: brings the arguments of `scaled_dot_product_attention` into four dimensions."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from stretto._core.arguments import as_number, autocast_dtype, check_tensor
from stretto._core.autograd import call
from stretto._core.precision import FLOATING
from stretto._ops.attention.mods import Mod, attend, check_mod, lists_of
from stretto._ops.attention.operation import ATTENTION

Window = tuple[int | None, int | None]


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    return_lse: Literal[False] = False,
    return_aux: None = None,
    **options: Any,
) -> Tensor: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, return_aux: AuxRequest, **options: Any
) -> tuple[Tensor, AuxOutput]: ...
def attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | Mod | None = None,
    dropout_p: float | BlockMask | None = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    score_mod: Mod | None = None,
    mask_mod: Mod | None = None,
    block_mask: BlockMask | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_offset: int | Literal["end"] = 0,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    return_lse: bool = False,
    return_aux: AuxRequest | None = None,
    kernel_options: Any = None,
) -> Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]:
    """Attention, in place of PyTorch's `scaled_dot_product_attention` and `flex_attention`.

    Results and gradients repeat bit for bit, and memory is linear in the lengths. A query that sees no key
    has zero output and zero gradients. Scores are scaled, capped, given to `score_mod`, added to a float
    mask, and then masked.

    Args:
        query: [B, H, Q, D], with any strides. The output follows its layout.
        key: [B, G, K, D].
        value: [B, G, K, E].
        attn_mask: broadcasts to [B, H, Q, K]. A bool is True where a key is seen, and a float is added to
            the score. On a GPU it takes the slow general path, so prefer the options below. A function in
            this place is `score_mod`.
        dropout_p: the probability of dropping a weight. The seed comes from PyTorch's generator. A
            BlockMask in this place is `block_mask`.
        is_causal: a query sees no key after its own position.
        scale: by default 1 / sqrt(D).
        enable_gqa: lets each of the G KV heads serve H / G query heads.
        score_mod: a function of (score, batch, head, query, key) that returns the new score. The tensors that
            it indexes get gradients. See docs/attention-mods.md.
        mask_mod: a function of (batch, head, query, key) that is true where the key is seen.
        block_mask: a BlockMask, in place of `mask_mod`. Its empty and full blocks are not evaluated again.
        window: (left, right). A query at position p sees keys p - left to p + right, both included. None
            leaves a side open.
        softcap: replaces each scaled score z by `softcap * tanh(z / softcap)`.
        sinks: [H] logits, each of which is one more term in its head's denominators.
        q_offset: the position of the first query. "end" gives the last query the position of the last key.
        cu_seqlens: int32 or int64 boundaries, such as [0, 5, 12], that divide a batch of one into sequences.
            Positions restart in each. The tensor stays on the device.
        cu_seqlens_k: the keys' boundaries, if they differ from the queries'.
        return_lse: also returns each row's log-sum-exp, [B, H, Q] in float32. It is differentiable.
        return_aux: PyTorch's AuxRequest, for the log-sum-exp and each row's largest score.
        kernel_options: FlexAttention's tuning options, which have no effect.

    Returns:
        The output, [B, H, Q, E]. With `return_lse` or `return_aux`, the pair of it and what was asked for.
    """
    if callable(attn_mask):
        attn_mask, score_mod = None, _given_once("score_mod", attn_mask, score_mod)
    if dropout_p is None or isinstance(dropout_p, BlockMask):
        dropout_p, block_mask = 0.0, _given_once("block_mask", dropout_p, block_mask)
        if not isinstance(is_causal, bool):
            is_causal, scale = False, _given_once("scale", is_causal, scale)
    if return_aux is not None and (return_lse or not isinstance(return_aux, AuxRequest)):
        raise ValueError(
            f"`return_aux` is {return_aux!r} and `return_lse` is {return_lse}. Pass only one, such as "
            "`return_aux=AuxRequest(lse=True)`."
        )
    if _need_no_broadcast(query, key, value, enable_gqa):
        rank, batch = 4, tuple(query.shape)[:1]
        query, key, value = _under_autocast(query, key, value)
    else:
        _check_tensors(query, key, value)
        rank, batch = max(query.dim(), key.dim(), value.dim()), _common_batch(query, key, value)
        query, key, value = [_in_four_dimensions(each, batch) for each in _under_autocast(query, key, value)]
        query, key, value = _with_heads(query, key, value, enable_gqa)

    dropout_p = as_number("dropout_p", dropout_p)
    tensors = {
        "query": query,
        "key": key,
        "value": value,
        "attn_mask": None if attn_mask is None else _expanded_mask(attn_mask, batch, query, key),
        "sinks": sinks,
        "cu_seqlens": cu_seqlens,
        "cu_seqlens_k": cu_seqlens_k,
        "seed": torch.randint(2**62, (1,), device=query.device) if dropout_p > 0 else None,
    }
    options = {
        "scale": None if scale is None else as_number("scale", scale),
        "softcap": None if softcap is None else as_number("softcap", softcap),
        "dropout_p": dropout_p,
        "is_causal": is_causal,
        **_positions(window, q_offset),
    }
    if return_aux is not None and return_aux.max_scores:
        options["returns_max_scores"] = True
    if score_mod is None and mask_mod is None and block_mask is None:
        out, *of_rows = call(ATTENTION, tensors, options)
    else:
        out, *of_rows = _with_mods(tensors, options, rank, score_mod, mask_mod, block_mask)
    if rank != 4:
        rows = (*batch, *query.shape[1:3])[1 - rank :]
        out, of_rows = out.reshape(*rows, out.shape[3]), [each.reshape(rows) for each in of_rows]
    if return_aux is not None:
        maxima = of_rows[1].detach() if return_aux.max_scores else None
        return out, AuxOutput(lse=of_rows[0] if return_aux.lse else None, max_scores=maxima)
    return (out, of_rows[0]) if return_lse else out


def _need_no_broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether C++ can take them as they are. It then checks the rest."""
    if not (type(query) is type(key) is type(value) is Tensor and (query.is_cuda or query.is_cpu)):
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or (enable_gqa and q[1] > 1)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, each in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, each, None if each is query else query)
        if each.dim() < 2:
            raise ValueError(f"`{name}` has shape {list(each.shape)}, but must be [..., length, head size].")


def _under_autocast(*tensors: Tensor) -> Sequence[Tensor]:
    if (dtype := autocast_dtype(tensors[0])) is None:
        return tensors
    return [each.to(dtype) if each.dtype in FLOATING else each for each in tensors]


def _given_once(name: str, by_position: Any, by_name: Any) -> Any:
    if by_position is not None and by_name is not None:
        raise TypeError(f"`{name}` is given both by position and by name. Give it once.")
    return by_name if by_position is None else by_position


def _with_mods(
    tensors: dict[str, Any],
    options: dict[str, Any],
    rank: int,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    block_mask: BlockMask | None,
) -> tuple[Tensor, ...]:
    if rank != 4:
        raise ValueError(
            f"`query` has {rank} dimensions, but a mod needs [batch, heads, length, head size]. Reshape it."
        )
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError(
                "Both `mask_mod` and `block_mask` are given. Join their functions with `and_masks`."
            )
        lists, sides = lists_of(block_mask, tensors["query"], tensors["key"])
        tensors, options, mask_mod = {**tensors, **lists}, {**options, **sides}, block_mask.mask_mod
    mods = {name: mod for name, mod in (("score_mod", score_mod), ("mask_mod", mask_mod)) if mod is not None}
    for name, mod in mods.items():
        check_mod(name, mod)
    return attend(tensors, options, mods)


def _common_batch(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    """The dimensions before the heads, which broadcast."""
    shapes = [tuple(each.shape[:-3]) for each in (query, key, value)]
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    try:
        return tuple(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]
    except RuntimeError:
        raise ValueError(
            f"`query`, `key` and `value` have the batches {list(shapes[0])}, {list(shapes[1])} and "
            f"{list(shapes[2])}, which do not broadcast. Give them one batch."
        ) from None


def _in_four_dimensions(tensor: Tensor, batch: Sequence[int]) -> Tensor:
    if tensor.dim() == 4 and len(batch) == 1 and tensor.shape[0] == batch[0]:
        return tensor
    inner = (1, *tensor.shape)[-3:]
    return tensor.expand(*batch, *inner).reshape(math.prod(batch), *inner)


def _with_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Broadcasts single heads, as PyTorch does. One KV head needs no copies: it is a group of all heads."""
    heads = max(key.shape[1], value.shape[1])
    query, key, value = [
        each.expand(-1, heads, -1, -1) if each.shape[1] == 1 and heads > 1 else each
        for each in (query, key, value)
    ]
    if not enable_gqa and heads not in (1, query.shape[1]):
        raise ValueError(
            f"`query` has {query.shape[1]} heads, but `key` and `value` have {heads}. For grouped heads, "
            "pass `enable_gqa=True`."
        )
    return query, key, value


def _expanded_mask(mask: Tensor, batch: Sequence[int], query: Tensor, key: Tensor) -> Tensor:
    """A view of [B or 1, H or 1, Q, K]."""
    check_tensor("attn_mask", mask, query)
    full = (*batch, query.shape[1], query.shape[2], key.shape[2])
    own = (1,) * (max(len(full), 4) - mask.dim()) + tuple(mask.shape)
    padded = full if batch else (1, *full)
    if len(own) > len(padded) or any(
        size != 1 and size != whole for size, whole in zip(own, padded, strict=True)
    ):
        raise ValueError(f"`attn_mask` has shape {list(mask.shape)}, but must broadcast to {list(full)}.")
    if len(own) > 4:
        mask = _in_four_dimensions(mask.reshape(own), batch if math.prod(own[:-3]) > 1 else own[:-3])
        own = tuple(mask.shape)
    return mask.expand(*own[:2], *full[-2:])


def sides_of(window: Window | None) -> Window:
    if window is not None and (not isinstance(window, tuple | list) or len(window) != 2):
        raise TypeError(
            f"`window` is {window!r}, but must be (left, right). A causal window of n keys is (n - 1, 0)."
        )
    return (None, None) if window is None else window


def _positions(window: Window | None, q_offset: int | str) -> dict[str, Any]:
    left, right = sides_of(window)
    if isinstance(q_offset, str) and q_offset != "end":
        raise ValueError(f'`q_offset` is {q_offset!r}, but must be an integer or "end".')
    aligns_ends = isinstance(q_offset, str)
    return {
        "window_left": left,
        "window_right": right,
        "q_offset": 0 if aligns_ends else q_offset,
        "aligns_ends": aligns_ends,
    }
