"""Mamba-3's scan and decoding step, in its SISO and MIMO forms, under the names of mamba-ssm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._ops.recurrent.arguments import check, check_boundaries, check_if_given, ignore_tuning
from stretto._ops.recurrent.mamba3_scan import Operands, run
from stretto._ops.recurrent.operation import count_sequences

_STATE_NAMES = ("angle", "matrix", "last key", "last value")


def mamba3_mimo_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
    chunk_size: int | None = None,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    return_state: bool = False,
    rotary_dim_divisor: int | None = None,
    dtype: torch.dtype | None = None,
    **tuning: Any,
) -> Any:
    """Mamba-3's scan, in which each token has R queries and keys.

    Args:
        Q: [B, T, R, G, K], where G divides the H heads.
        K: like `Q`.
        V: [B, T, H, V].
        ADT: the logarithm of the decay, [B, H, T].
        DT: the step sizes, [B, H, T].
        Trap: [B, H, T]. Its sigmoid is the share of a step that a token gets, and the one before gets the
            rest.
        Q_bias: [H, R, K].
        K_bias: [H, R, K].
        MIMO_V: [H, R, V], which makes R values of each one.
        MIMO_Z: the same for `Z`.
        MIMO_Out: [H, R, V], which weighs the R outputs in their sum. Without it they are returned apart.
        Angles: [B, T, H, at most K / 2]. The channels i and i + K / 2 turn by `pi * tanh(Angles) * DT` a
            token.
        D: [H]. `D * V` is added to the output.
        Z: like `V`. Its SiLU then multiplies the output.
        Input_States: for each of N sequences, the angle [N, H, ...], the matrix [N, H, V, K], the last
            rotated key [N, R, H, K] and the last value [N, H, V].
        chunk_size: has no effect.
        return_final_states: returns the output and then those four states.
        cu_seqlens: boundaries that divide a batch of one into sequences.
        return_state: mamba-ssm's name for `return_final_states`.
        rotary_dim_divisor: has no effect, since `Angles` has the width.
        dtype: that of the output, by default that of `V`.
        tuning: options that have no effect.
    """
    tuning.pop("outproj_norm_eps", None)
    ignore_tuning("mamba3_mimo_combined", tuning)
    check("Q", Q, None, [None] * 5, "batch, tokens, rank, groups and state size")
    check("V", V, Q, (*Q.shape[:2], None, None), "batch, tokens, heads and head size")
    sizes, meaning = (V.shape[2], Q.shape[2], V.shape[3]), "heads, rank and head size"
    check("MIMO_V", MIMO_V, Q, sizes, meaning)
    (check_if_given if Z is None else check)("MIMO_Z", MIMO_Z, Q, sizes, meaning)
    check_if_given("MIMO_Out", MIMO_Out, Q, sizes, meaning)
    _check(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, Input_States, cu_seqlens)
    wants_states = return_final_states or return_state
    operands = Operands(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, MIMO_V, MIMO_Z, MIMO_Out)
    out, states = run(operands, Input_States, cu_seqlens, wants_states, dtype or V.dtype)
    return (out, *states) if wants_states else out


def mamba3_siso_combined(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
    chunk_size: int | None = None,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Like `mamba3_mimo_combined` at rank one, but adjacent channels turn together.

    `Q`, `K`, their biases and the last key have no axis for the rank.
    """
    check("Q", Q, None, [None] * 4, "batch, tokens, groups and state size")
    check("V", V, Q, (*Q.shape[:2], None, None), "batch, tokens, heads and head size")
    _check(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, Input_States, cu_seqlens)
    given = (
        None if Input_States is None else [*Input_States[:2], Input_States[2].unsqueeze(1), Input_States[3]]
    )
    biases = Q_bias.unsqueeze(1), K_bias.unsqueeze(1)
    operands = Operands(Q.unsqueeze(2), K.unsqueeze(2), V, ADT, DT, Trap, *biases, Angles, D, Z)
    out, states = run(operands, given, cu_seqlens, return_final_states, V.dtype)
    return (out, *states[:2], states[2].squeeze(1), states[3]) if return_final_states else out


def mamba3_siso_step(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """`mamba3_siso_combined` without the axis of tokens.

    It returns the output, and a list of the new states.
    """
    out, *states = mamba3_siso_combined(
        *_as_one_token(Q, K, V, ADT, DT, Trap),
        Q_bias,
        K_bias,
        Angles.unsqueeze(1),
        D,
        None if Z is None else Z.unsqueeze(1),
        Input_States,
        return_final_states=True,
    )
    return out.squeeze(1), states


def mamba3_mimo_step(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """`mamba3_mimo_combined` without the axis of tokens.

    It returns the output, and a list of the new states.
    """
    out, *states = mamba3_mimo_combined(
        *_as_one_token(Q, K, V, ADT, DT, Trap),
        Q_bias,
        K_bias,
        MIMO_V,
        MIMO_Z,
        MIMO_Out,
        Angles.unsqueeze(1),
        D,
        None if Z is None else Z.unsqueeze(1),
        Input_States,
        return_final_states=True,
    )
    return out.squeeze(1), states


def _as_one_token(
    Q: Tensor, K: Tensor, V: Tensor, ADT: Tensor, DT: Tensor, Trap: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    return Q[:, None], K[:, None], V[:, None], ADT[..., None], DT[..., None], Trap[..., None]


def _check(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    states: Sequence[Tensor] | None,
    cu_seqlens: Tensor | None,
) -> None:
    """`Q` and `V` have been checked. Only the MIMO form has an axis for the rank."""
    (batch, tokens, heads, width), rank, (groups, size) = V.shape, Q.shape[2:-2], Q.shape[-2:]
    check("K", K, Q, Q.shape, "the shape of Q")
    for name, each in (("ADT", ADT), ("DT", DT), ("Trap", Trap)):
        check(name, each, Q, (batch, heads, tokens), "batch, heads and tokens")
    for name, each in (("Q_bias", Q_bias), ("K_bias", K_bias)):
        check(name, each, Q, (heads, *rank, size), "heads, any rank, and state size")
    check("Angles", Angles, Q, (batch, tokens, heads, None), "batch, tokens, heads and turning pairs")
    check_if_given("D", D, Q, [heads], "one for each head")
    check_if_given("Z", Z, Q, V.shape, "the shape of V")
    check_boundaries(cu_seqlens, Q)
    if groups == 0 or heads % groups != 0 or size % 2 != 0 or 2 * Angles.shape[3] > size:
        raise ValueError(
            f"`Q` has {groups} groups of size {size}, `V` has {heads} heads and `Angles` has "
            f"{Angles.shape[3]} pairs. The groups must divide the heads, and the size must be even and hold "
            "the pairs."
        )
    if states is None:
        return
    if len(states) != len(_STATE_NAMES):
        raise ValueError(
            f"`Input_States` has {len(states)} tensors, but must have the {', '.join(_STATE_NAMES)}."
        )
    shapes = (heads, Angles.shape[3]), (heads, width, size), (*rank, heads, size), (heads, width)
    for position, (name, shape) in enumerate(zip(_STATE_NAMES, shapes, strict=True)):
        sizes = count_sequences(Q, cu_seqlens), *shape
        check(f"Input_States[{position}]", states[position], Q, sizes, f"each sequence's {name}")
