"""The gated RMS norm after a recurrence."""

from collections.abc import Collection

from torch import Tensor

from stretto._core.arguments import as_matrix, as_number, as_result, check_input
from stretto._core.autograd import Differentiable, call
from stretto._core.operation import BackwardOperation, Operation
from stretto._core.runtime import Arguments
from stretto._ops.recurrent.arguments import check

_FORWARD = Operation("gated_norm")


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    return (_FORWARD(arguments)["y"],), {}


_GATED_NORM = Differentiable(
    "recurrent.gated_rms_norm", _forward, BackwardOperation("gated_norm_backward"), ["d_y"]
)


def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "silu",
) -> Tensor:
    """`rms_norm(x) * weight * activation(z)`, in float32 and rounded once to the dtype of `x`.

    Args:
        x: [..., N].
        z: like `x`.
        weight: [N].
        eps: is added to the mean square.
        group_size: the columns that are normalised together, by default all.
        norm_before_gate: if False, the result is `rms_norm(x * activation(z)) * weight`, as in Mamba-2.
        activation: "silu", which may also be called "swish", or "sigmoid".
    """
    check_input("x", x)
    check("z", z, x, x.shape, "the shape of x")
    check("weight", weight, x, x.shape[-1:], "the width of x")
    options = {
        "eps": as_number("eps", eps),
        "group_size": group_size,
        "norm_before_gate": bool(norm_before_gate),
        "activation": "silu" if activation == "swish" else activation,
    }
    (y,) = call(_GATED_NORM, {"x": as_matrix(x), "z": as_matrix(z), "weight": weight}, options)
    return as_result(y, x.shape)
