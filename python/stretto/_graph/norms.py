"""Finds RMS norms over the last axis, however they are written."""

from typing import Any, NamedTuple

from torch.fx import Node

from stretto._graph import calls
from stretto._graph.nodes import (
    CASTS,
    after_casts,
    arguments_of,
    before_casts,
    before_widening,
    dtype_of,
    either_order,
    is_floating,
    is_last_axis,
    is_number,
    is_same,
    name_of,
    only_user,
    operands_of,
    shape_of,
    value_of,
    width_of,
)
from stretto._graph.rewrite import replace
from stretto._graph.strides import allow_other_strides, escapes


class Norm(NamedTuple):
    """`output` is `x * rsqrt(mean(x * x) + eps) * (gain + offset)`."""

    node: Node  # Where x is scaled.
    output: Node
    x: Node
    eps: float
    gain: Node | None = None
    offset: float = 0.0


def _squared(node: Any) -> Any:
    if found := operands_of(node, "square", 1):
        return found[0]
    if found := operands_of(node, "pow"):
        return found[0] if is_number(found[1]) and found[1] == 2 else None
    found = operands_of(node, "mul")
    return found[0] if found and before_widening(found[0]) is before_widening(found[1]) else None


def _eps_of(total: Any, x: Node) -> float | None:
    """Where `total` is the mean square of x plus a number."""
    for mean, eps in either_order(total, "add"):
        found = arguments_of(mean, "input", "dim", keepdim=False) if name_of(mean) == "mean" else None
        if found and is_number(eps) and eps > 0 and found[2] is True and is_last_axis(found[1], x):
            return float(eps) if before_widening(_squared(found[0])) is x else None
    return None


def _under_inverse_root(node: Any) -> Any:
    if found := operands_of(node, "rsqrt", 1):
        return found[0]
    found = operands_of(node, "pow")
    return found[0] if found and is_number(found[1]) and found[1] == -0.5 else None


def with_gain(norm: Norm, gain: Any) -> Norm | None:
    if not is_floating(gain) or not is_same(shape_of(gain), (width_of(norm.x),)):
        return None
    for stored, offset in either_order(before_widening(gain), "add"):
        if is_number(offset) and is_floating(stored):
            return norm._replace(gain=before_widening(stored), offset=float(offset))
    return norm._replace(gain=before_widening(gain))


def _scaling(node: Node) -> Norm | None:
    if name_of(node) == "rms_norm":
        found = arguments_of(node, "input", "normalized_shape", weight=None, eps=None)
        if found is None or not is_floating(found[0]) or not isinstance(found[1], tuple | list):
            return None
        if len(found[1]) != 1 or not is_number(found[3]) or found[3] <= 0:
            return None
        norm = Norm(node, node, before_widening(found[0]), float(found[3]))
        return norm if found[2] is None else with_gain(norm, found[2])
    candidates = [(x, _under_inverse_root(before_casts(scale))) for x, scale in either_order(node, "mul")]
    if (quotient := operands_of(node, "div")) and (root := operands_of(before_casts(quotient[1]), "sqrt", 1)):
        candidates.append((quotient[0], root[0]))
    for x, total in candidates:
        if is_floating(x) and (eps := _eps_of(total, before_widening(x))) is not None:
            return Norm(node, node, before_widening(x), eps)
    return None


def norm_from(node: Node) -> Norm | None:
    """The norm that scales its input at `node`, with the gain and the casts that follow."""
    norm = _scaling(node) if is_floating(node) else None
    if norm is None or not width_of(norm.x):
        return None
    unit = after_casts(node)
    if norm.gain is None and (user := only_user(unit)) is not None:
        for own, gain in either_order(user, "mul"):
            if own is unit and (gained := with_gain(norm, gain)) is not None:
                return gained._replace(output=after_casts(user))
    return norm._replace(output=unit)


def norm_at(output: Any) -> Norm | None:
    """The norm whose result is `output`, but for casts."""
    last = before_casts(output)
    if not isinstance(last, Node):
        return None
    for node in (last, *map(before_casts, last.all_input_nodes)):
        if (norm := norm_from(node)) is not None and before_casts(norm.output) is last:
            return norm
    return None


def norm_after(x: Node) -> Norm | None:
    casts = [each for each in x.users if name_of(each) in CASTS]
    for node in [user for each in (x, *casts) for user in each.users]:
        if (norm := norm_from(node)) is not None and norm.x is x:
            return norm
    return None


def fuse_norm(node: Node) -> bool:
    """For a norm that no product could take in."""
    norm = norm_from(node)
    if norm is None or name_of(node) == "rms_norm":
        return False
    is_contiguous = value_of(norm.output).is_contiguous()
    if not is_contiguous and escapes(norm.output):
        return False
    arguments = norm.x, norm.gain, norm.eps, norm.offset, dtype_of(norm.output)
    results = replace([norm.output], [node], calls.norm, *arguments)
    if results is not None and not is_contiguous:
        allow_other_strides(results[0])
    return results is not None
