"""Token-by-token fp64 definitions of Stretto's linear attention. They are slow, plain and differentiable.

Argument names and state layouts are those of flash-linear-attention and mamba-ssm. B is the batch, T the
tokens, H the value heads, G the query and key heads (a divisor of H), K and V their widths, and R the rank. A
decode step is a call with T = 1.
"""

import itertools
import math

import torch
import torch.nn.functional as F


def wide(*tensors):
    return [None if x is None else x.double() for x in tensors]


def each_head(x, heads):
    """Value head h reads the query or key head h // (H / G)."""
    return x.repeat_interleave(heads // x.shape[-2], dim=-2)


def delta_rule(q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False):
    """KDA if the log decay g is [B,T,H,K], and Gated DeltaNet if it is [B,T,H].
    q and k are [B,T,G,K], v is [B,T,H,V], beta is [B,T,H] and the state is [B,H,K,V]."""
    q, k, v, g, beta, state = wide(q, k, v, g, beta, initial_state)
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (
        each_head(q, v.shape[2]) * (k.shape[-1] ** -0.5 if scale is None else scale),
        each_head(k, v.shape[2]),
    )
    decay = (g if g.ndim == 4 else g[..., None]).exp()
    state = v.new_zeros(len(v), *k.shape[2:], v.shape[3]) if state is None else state
    out = [v[:, :0]]
    for t in range(v.shape[1]):
        state = decay[:, t, :, :, None] * state
        u = beta[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * u[:, :, None]
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state)[:, None])
    return torch.cat(out, 1), state


def log_decay(x, A_log, dt_bias, lower_bound=None):
    """The gate that makes g from x of [B,T,H] or [B,T,H,K]. A_log is [H], and dt_bias is [H] or [H * K]."""
    x, rate = (
        x.double() + dt_bias.double().view(x.shape[2:]),
        A_log.double().exp().view(-1, *[1] * (x.ndim - 3)),
    )
    return (
        -rate * F.softplus(x, threshold=40) if lower_bound is None else lower_bound * torch.sigmoid(rate * x)
    )


def mamba2(
    x,
    dt,
    A,
    B,
    C,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    dt_softplus=False,
    dt_limit=(0.0, math.inf),
):
    """x and z are [B,T,H,V], dt is [B,T,H], A is [H], B and C are [B,T,G,K], D is [H] or [H,V], and the state
    is [B,H,V,K].
    """
    x, dt, A, B, C, D, z, dt_bias, state = wide(x, dt, A, B, C, D, z, dt_bias, initial_states)
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt, threshold=40) if dt_softplus else dt).clamp(*dt_limit)[..., None, None]
    B, C = each_head(B, len(A)), each_head(C, len(A))
    state = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if state is None else state
    out = [x[:, :0]]
    for t in range(x.shape[1]):
        state = (dt[:, t] * A[:, None, None]).exp() * state + dt[:, t] * x[:, t, :, :, None] * B[
            :, t, :, None
        ]
        out.append(torch.einsum("bhk,bhvk->bhv", C[:, t], state)[:, None])
    y = torch.cat(out, 1) + (0 if D is None else D.view(len(A), -1) * x)
    return y if z is None else y * F.silu(z), state


def rotate(x, angle, adjacent):
    """Turns pair i of x by angle[i].

    A pair is the channels (2i, 2i + 1) if adjacent, and otherwise (i, i + K/2).
    """
    angle = F.pad(angle, (0, x.shape[-1] // 2 - angle.shape[-1]))
    a, b = (x[..., 0::2], x[..., 1::2]) if adjacent else x.chunk(2, -1)
    return torch.stack(
        [a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1 if adjacent else -2
    ).flatten(-2)


def mamba3_mimo(
    Q,
    K,
    V,
    ADT,
    DT,
    Trap,
    Q_bias,
    K_bias,
    MIMO_V,
    MIMO_Z,
    MIMO_Out,
    Angles,
    D=None,
    Z=None,
    Input_States=None,
    adjacent=False,
):
    """Q and K are [B,T,R,G,K], V and Z are [B,T,H,V], ADT, DT and Trap are [B,H,T], the biases are [H,R,K],
    the MIMO weights are [H,R,V] and Angles is [B,T,H,at most K/2].

    Trap and Angles come before their sigmoid and tanh. The states are the angle [B,H,...], the matrix
    [B,H,V,K], the last rotated key [B,R,H,K] and the last value [B,H,V].
    """
    Q, K, V, ADT, DT, Trap, Angles, D, Z = wide(Q, K, V, ADT, DT, Trap, Angles, D, Z)
    Q_bias, K_bias, up, gate, down = (
        w.double().transpose(0, 1) for w in (Q_bias, K_bias, MIMO_V, MIMO_Z, MIMO_Out)
    )
    (batch, _, heads, width), (rank, _, depth) = V.shape, K_bias.shape
    Q, K = each_head(Q, heads) + Q_bias, each_head(K, heads) + K_bias
    shapes = (heads, Angles.shape[3]), (heads, width, depth), (rank, heads, depth), (heads, width)
    angle, state, last_k, last_v = (
        wide(*Input_States) if Input_States else [V.new_zeros(batch, *s) for s in shapes]
    )
    out = [V[:, :0]]
    for t in range(V.shape[1]):
        decay, dt, mix = (x[:, :, t, None, None] for x in (ADT.exp(), DT, Trap.sigmoid()))
        angle = (angle + math.pi * Angles[:, t].tanh() * DT[:, :, t, None]) % (2 * math.pi)
        q, k, v = (
            rotate(Q[:, t], angle[:, None], adjacent),
            rotate(K[:, t], angle[:, None], adjacent),
            V[:, t],
        )
        before, now = (torch.einsum("brhk,bhv,rhv->bhvk", *pair, up) for pair in ((last_k, last_v), (k, v)))
        state, last_k, last_v = decay * (state + (1 - mix) * dt * before) + mix * dt * now, k, v
        y = torch.einsum("brhk,bhvk->brhv", q, state) + (0 if D is None else D[:, None] * v[:, None] * up)
        out.append(((y if Z is None else y * F.silu(Z[:, t, None] * gate)) * down).sum(1, keepdim=True))
    return torch.cat(out, 1), (angle, state, last_k, last_v)


def mamba3_siso(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D=None, Z=None, Input_States=None):
    """This is rank one, with adjacent pairs. Q, K, the biases and the last key have no R axis."""
    one, s = V.new_ones(V.shape[2], 1, V.shape[3]), Input_States
    out, s = mamba3_mimo(
        Q[:, :, None],
        K[:, :, None],
        V,
        ADT,
        DT,
        Trap,
        Q_bias[:, None],
        K_bias[:, None],
        one,
        one,
        one,
        Angles,
        D,
        Z,
        s and (s[0], s[1], s[2][:, None], s[3]),
        adjacent=True,
    )
    return out, (s[0], s[1], s[2][:, 0], s[3])


def causal_conv(x, weight, bias=None, initial_state=None, silu=True):
    """x is [B,T,C] and weight is [C,W], whose last tap meets the current token.

    The state [B,C,W-1] holds earlier inputs.
    """
    x, weight, bias, past = wide(x, weight, bias, initial_state)
    tokens, taps = x.shape[1], weight.shape[1]
    x = torch.cat([x.new_zeros(len(x), taps - 1, len(weight)) if past is None else past.mT, x], 1)
    y = sum(x[:, i : i + tokens] * weight[:, i] for i in range(taps)) + (0 if bias is None else bias)
    return F.silu(y) if silu else y, x[:, tokens:].mT


def gated_norm(x, z, weight, eps, group_size=None, norm_before_gate=True, activation=F.silu):
    """Qwen and Kimi normalise each head and then gate it, Kimi by a sigmoid.

    Mamba-2 gates first and then normalises groups.
    """
    x, gate = x.double(), activation(z.double())
    y = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    y = (y * (y.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight.double()
    return y * gate if norm_before_gate else y


def packed(run, cu_seqlens):
    """Packed sequences are independent.

    run(n, tokens) computes sequence n from that slice; this returns the joined outputs and a list of the
    final states. An empty sequence returns its initial state.
    """
    results = [run(n, slice(a, b)) for n, (a, b) in enumerate(itertools.pairwise(cu_seqlens))]
    return torch.cat([out for out, _ in results], 1), [state for _, state in results]
