"""Attention in fp64 with a dense mask, and the comparison of `stretto.attention` with it."""

import functools
import itertools
import math

import torch

import stretto
from tests.support.accuracy import randn


def operands(device, dtype, batch=2, heads=4, kv_heads=2, queries=200, keys=None, size=64, value_size=None):
    """Query, key and value with their heads inside their rows, as a projection gives them."""
    keys = queries if keys is None else keys
    shapes = [(queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size or size)]
    return [
        randn(batch, *shape, dtype=dtype, device=device, grad=False).transpose(1, 2).requires_grad_()
        for shape in shapes
    ]


def boundaries(lengths, device, start=0, dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(lengths, initial=start)), dtype=dtype, device=device)


def visible(queries, keys, is_causal=False, window=None, q_offset=0, cu_seqlens=None, cu_seqlens_k=None):
    """The [Q, K] mask that these options stand for."""
    of_queries = [0, queries] if cu_seqlens is None else cu_seqlens.tolist()
    of_keys = (
        [0, keys] if cu_seqlens is None else (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist()
    )
    left, right = window or (None, None)
    mask = torch.zeros(queries, keys, dtype=torch.bool)
    for (top, bottom), (first, end) in zip(
        itertools.pairwise(of_queries), itertools.pairwise(of_keys), strict=True
    ):
        offset = (end - first) - (bottom - top) if q_offset == "end" else q_offset
        ahead = torch.arange(end - first) - (torch.arange(bottom - top)[:, None] + offset)
        seen = torch.ones_like(ahead, dtype=torch.bool)
        if is_causal:
            seen &= ahead <= 0
        if left is not None:
            seen &= ahead >= -left
        if right is not None:
            seen &= ahead <= right
        mask[top:bottom, first:end] = seen
    return mask


def mod_positions(query, key, q_offset=0, cu_seqlens=None, cu_seqlens_k=None, **_):
    """What a mod is called with, as tensors that broadcast to [B, H, Q, K]."""
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    of_queries = [0, queries] if cu_seqlens is None else cu_seqlens.tolist()
    of_keys = (
        [0, keys] if cu_seqlens is None else (cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist()
    )
    rows, columns = torch.zeros(queries, dtype=torch.int64), torch.zeros(keys, dtype=torch.int64)
    for (top, bottom), (first, end) in zip(
        itertools.pairwise(of_queries), itertools.pairwise(of_keys), strict=True
    ):
        offset = (end - first) - (bottom - top) if q_offset == "end" else q_offset
        rows[top:bottom], columns[first:end] = torch.arange(bottom - top) + offset, torch.arange(end - first)
    axes = torch.arange(batch), torch.arange(heads), rows, columns
    return [each.to(query.device).view(-1, *[1] * (3 - axis)) for axis, each in enumerate(axes)]


def reference(
    query,
    key,
    value,
    attn_mask=None,
    scale=None,
    softcap=None,
    sinks=None,
    kept=None,
    score_mod=None,
    mask_mod=None,
    **positions,
):
    """Returns the output and the log-sum-exp. `kept` holds dropout's factors."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    seen = visible(query.shape[2], key.shape[2], **positions).to(query.device)
    if score_mod is not None:
        logits = score_mod(logits, *mod_positions(query, key, **positions)) + 0 * logits
    if mask_mod is not None:
        seen = seen & mask_mod(*mod_positions(query, key, **positions))
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        seen = seen & attn_mask
    elif attn_mask is not None:
        logits = logits + attn_mask
    sinks = logits.new_full(logits.shape[1:2], -math.inf) if sinks is None else sinks
    logits = torch.cat([logits.where(seen, -math.inf), sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
    is_empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.where(~is_empty, 0)
    weights = logits.softmax(-1).where(~is_empty, 0)[..., :-1]
    out = (weights if kept is None else weights * kept) @ value
    return out, logits.logsumexp(-1).where(~is_empty[..., 0], -math.inf)


def assert_close(name, found, exact, dtype, slack=1.0):
    """Bounds the error by a few roundings to `dtype`, by norm and by worst element.

    Rounding a result once errs by 0.21 eps in norm, and the tuned kernels round an operand too. The floor is
    for results that cancel to zero, such as dQ with one key. The inputs must be of about unit size.
    """
    assert found.shape == exact.shape, f"{name} has shape {found.shape}, not {exact.shape}"
    found, exact = found.detach().double(), exact.detach()
    assert torch.equal(found == -math.inf, exact == -math.inf), f"{name} is infinite in other places"
    if exact.numel() == 0:
        return
    error, exact = (found - exact).where(exact != -math.inf, 0), exact.where(exact != -math.inf, 0)
    eps = torch.finfo(dtype).eps * (32 if dtype == torch.float32 else 1) * slack
    norm = exact.norm().clamp_min(0.05 * exact.numel() ** 0.5)
    allowed = 0.6 if exact.numel() >= 1024 else 2
    assert error.norm() <= allowed * eps * norm, f"{name} errs by {error.norm() / norm / eps:.3g} eps in norm"
    largest = exact.abs().max().clamp_min(1)
    assert error.abs().max() <= 2 * eps * largest, (
        f"{name} errs by {error.abs().max() / largest / eps:.3g} eps"
    )


def with_gradients(function, tensors, upstream):
    """The results of `function(**tensors)` and the gradients of those tensors that require one, by name."""
    out, lse = function(**tensors)
    trained = {name: each for name, each in tensors.items() if each.requires_grad}
    pairs = [
        (each, given.to(each.dtype))
        for each, given in zip((out, lse), upstream, strict=False)
        if each.requires_grad
    ]
    gradients = torch.autograd.grad(
        [each for each, _ in pairs], list(trained.values()), [each for _, each in pairs]
    )
    return {
        "out": out,
        "lse": lse,
        **{f"d_{name}": each for name, each in zip(trained, gradients, strict=True)},
    }


def check(
    query,
    key,
    value,
    attn_mask=None,
    sinks=None,
    ours=stretto.attention,
    kept=None,
    slack=1.0,
    tables=None,
    **options,
):
    """Compares the results and all gradients with the reference's, with a gradient on `lse` too.

    A `score_mod` is also given `tables` by name, so that the reference can give it copies in fp64.
    """
    tables = tables or {}
    given = {"query": query, "key": key, "value": value, "attn_mask": attn_mask, "sinks": sinks, **tables}

    def with_tables(function, **more):
        def call(**tensors):
            own = {name: tensors.pop(name) for name in tables}
            bound = {"score_mod": functools.partial(options["score_mod"], **own)} if own else {}
            return function(**tensors, **{**options, **bound, **more})

        return call

    tensors = {name: each for name, each in given.items() if each is not None}
    wide = {
        name: each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for name, each in tensors.items()
    }
    upstream = [
        randn(*shape, dtype=query.dtype, device=query.device, grad=False)
        for shape in ((*query.shape[:3], value.shape[3]), query.shape[:3])
    ]
    found = with_gradients(with_tables(ours, enable_gqa=True, return_lse=True), tensors, upstream)
    options.pop("dropout_p", None)
    exact = with_gradients(with_tables(reference, kept=kept), wide, upstream)
    for name, each in exact.items():
        # The log-sum-exp is not rounded, but the tuned kernels' tanh has 11 bits.
        is_precise = name == "lse" and (query.dtype == torch.float32 or "softcap" not in options)
        dtype = torch.float32 if is_precise else query.dtype
        assert_close(name, found[name], each, dtype, slack * (4 if name[2:] in ("sinks", *tables) else 1))
    return found
