"""Gated DeltaNet and Kimi Delta Attention, under the names of flash-linear-attention."""

from typing import Any

import torch
from torch import Tensor

from stretto._core.arguments import as_number
from stretto._ops.recurrent.arguments import check, check_boundaries, check_if_given, ignore_tuning
from stretto._ops.recurrent.operation import count_sequences, recurrence

Results = tuple[Tensor, Tensor | None]


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    **tuning: Any,
) -> Results:
    """The gated delta rule. `chunk_kda` is the same function, since the shape of `g` tells the two apart.

    Args:
        q: [B, T, G, K].
        k: [B, T, G, K].
        v: [B, T, H, V], where H is a multiple of G.
        g: the logarithm of the decay, [B, T, H], or with one for each key channel [B, T, H, K].
        beta: [B, T, H].
        scale: multiplies the queries, by default by 1 / sqrt(K).
        initial_state: [N, H, K, V], for the N sequences. It gets a gradient.
        output_final_state: also returns the states in float32. They take a gradient.
        use_qk_l2norm_in_kernel: first gives each query and key the length 1.
        cu_seqlens: int32 or int64 boundaries that divide a batch of one into sequences. They stay on the
            device.
        use_gate_in_kernel: the decay's logarithm is `-exp(A_log) * softplus(g + dt_bias)`.
        A_log: [H].
        dt_bias: [H], or [H * K] with a decay for each channel.
        lower_bound: that logarithm is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` instead.
        use_beta_sigmoid_in_kernel: `beta` is given before its sigmoid.
        allow_neg_eigval: doubles that sigmoid.
        state_v_first: both states are [N, H, V, K].
        tuning: options such as `chunk_size`, which have no effect.

    Returns:
        The output, which is like `v`, and the final states or None.
    """
    state_v_first = tuning.pop("transpose_state_layout", False) or state_v_first
    ignore_tuning("delta rule", tuning)
    check("q", q, None, [None] * 4, "batch, tokens, key heads and key size")
    check("k", k, q, q.shape, "the shape of q")
    check("v", v, q, (*q.shape[:2], None, None), "the batch and tokens of q, value heads and value size")
    by_channel = isinstance(g, Tensor) and g.dim() == 4
    check(
        "g",
        g,
        q,
        (*v.shape[:3], *q.shape[3:][:by_channel]),
        "batch, tokens, value heads and perhaps key size",
    )
    check("beta", beta, q, v.shape[:3], "batch, tokens and value heads")
    check_boundaries(cu_seqlens, q)
    sides = (v.shape[3], q.shape[3]) if state_v_first else (q.shape[3], v.shape[3])
    sizes = count_sequences(q, cu_seqlens), v.shape[2], *sides
    check_if_given("initial_state", initial_state, q, sizes, "sequences, value heads and each state's sides")
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("`allow_neg_eigval` doubles the sigmoid of `use_beta_sigmoid_in_kernel`. Pass both.")

    g = g if by_channel else g.unsqueeze(-1)
    tensors = {
        "query": q,
        "key": k,
        "value": v,
        "log_decay": g,
        "beta": beta.float().sigmoid() * (2 if allow_neg_eigval else 1)
        if use_beta_sigmoid_in_kernel
        else beta,
        "initial_state": initial_state.mT if state_v_first and initial_state is not None else initial_state,
        "cu_seqlens": cu_seqlens,
    }
    if use_gate_in_kernel:
        tensors |= _gate(g, A_log, dt_bias)
    bound = as_number("lower_bound", lower_bound) if use_gate_in_kernel and lower_bound is not None else None
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else as_number("scale", scale)
    out, state = recurrence(
        tensors,
        v.dtype,
        output_final_state,
        scale=scale,
        normalizes=bool(use_qk_l2norm_in_kernel),
        lower_bound=bound,
    )
    return out, state.mT.contiguous() if state_v_first and state is not None else state


def _gate(g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None) -> dict[str, Tensor]:
    """`g` is [B, T, H, 1 or K]."""
    batch, tokens, heads, channels = g.shape
    A_log = g.new_zeros(heads, dtype=torch.float32) if A_log is None else A_log.flatten()
    bias = g.new_zeros(heads * channels, dtype=torch.float32) if dt_bias is None else dt_bias.flatten()
    check("dt_bias", bias, g, [heads * channels], "one for each head and each of its decays")
    check("A_log", A_log, g, [heads], "one for each value head")
    return {
        "log_decay": g.reshape(batch * tokens, heads * channels).view(g.shape),
        "decay_rate": A_log.float().unsqueeze(1).expand(heads, channels).exp().flatten(),
        "decay_bias": bias.float().contiguous(),
    }


chunk_kda = chunk_gated_delta_rule


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Results:
    """`chunk_kda`, with the order of arguments that decoding code uses.

    It leaves `initial_state` unchanged.
    """
    return chunk_kda(
        q, k, v, g, beta, scale, initial_state, output_final_state, A_log=A_log, dt_bias=dt_bias, **options
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    **options: Any,
) -> Results:
    """`chunk_gated_delta_rule`, with the order of arguments that decoding code uses.

    `gk` is a decay for each key channel, which is added to `g`. By default nothing decays, and `beta` is one.
    """
    check("v", v, None, [None] * 4, "batch, tokens, value heads and value size")
    if beta is None and gk is not None and gk.dim() == 3:
        gk, beta = None, gk  # The caller has used the chunked function's order.
    if gk is not None and options.get("use_gate_in_kernel"):
        raise ValueError(
            "`gk` cannot be combined with `use_gate_in_kernel`. Pass the decay's logarithm itself."
        )
    if gk is not None:
        check("gk", gk, v, (*v.shape[:3], None), "batch, tokens, value heads and key size")
        check_if_given("g", g, v, v.shape[:3], "batch, tokens and value heads")
        g = gk if g is None else gk.float() + g.unsqueeze(-1)
    g = v.new_zeros(()).expand(v.shape[:3]) if g is None else g
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    return chunk_gated_delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, gv=gv, **options
    )
