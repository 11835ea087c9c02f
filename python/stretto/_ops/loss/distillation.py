"""The divergence between a student's and a teacher's heads, without a tokens x vocabulary buffer."""

from collections.abc import Collection
from typing import Literal, Unpack, overload

from torch import Tensor

from stretto._core.arguments import (
    as_integer,
    as_matrix,
    as_number,
    as_result,
    autocast_dtype,
    check_input,
    check_shape,
    check_tensor,
    shape_only,
)
from stretto._core.autograd import Differentiable, call, trained_among
from stretto._core.operation import BackwardOperation, Operation, elements, rows_of
from stretto._core.runtime import Arguments
from stretto._ops.loss.lm_head import HeadOptions, backward_multiplications, forward_multiplications


class _Options(HeadOptions, total=False):
    mask: Tensor | None
    beta: float
    temperature: float
    reduction: str
    teacher_bias: Tensor | None
    logit_scale: float
    teacher_logit_scale: float
    teacher_softcap: float | None


@overload
def linear_distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    return_entropy: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def linear_distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    return_entropy: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
def linear_distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    reduction: str = "mean",
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    chunk_tokens: int | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The divergence between a student's softmax p of `x @ weight.T + bias` and a teacher's q, in fp32.

    Only the student gets gradients.

    Args:
        x: [..., H].
        weight: [V, H].
        teacher_x: [..., H'], of any width and floating dtype.
        teacher_weight: [V, H'].
        mask: [...], bool. Where it is false, a token adds nothing and costs no GEMM work.
        beta: 0 gives the forward KL(q | p), and 1 the reverse KL(p | q). In between the loss is the
            generalised JSD, `beta * KL(q | m) + (1 - beta) * KL(p | m)` with `m = beta * q + (1 - beta) * p`.
        temperature: divides both models' logits, after their softcaps. The loss is not scaled by its square.
        reduction: "mean" over the tokens that count, "sum" or "none".
        bias, teacher_bias: [V].
        logit_scale, teacher_logit_scale: multiply the logits, before the softcap.
        softcap, teacher_softcap: replace each logit z by `softcap * tanh(z / softcap)`.
        chunk_tokens: how many tokens' logits exist at once. By default up to 4096.
        return_entropy: returns the loss and the student's entropy, which is reduced as the loss is and has no
            gradient.
    """
    check_input("x", x)
    check_input("teacher_x", teacher_x, x)
    check_shape("teacher_x", teacher_x, (*x.shape[:-1], None), "a row for each row of x")
    if mask is not None:
        check_tensor("mask", mask, x)
        check_shape("mask", mask, x.shape[:-1], "one value for each row of x")
    dtype = autocast_dtype(x)
    student = {"x": as_matrix(x).to(dtype or x.dtype), "weight": weight, "bias": bias}
    teacher = {
        "teacher_x": as_matrix(teacher_x).to(dtype or teacher_x.dtype),
        "teacher_weight": teacher_weight,
        "teacher_bias": teacher_bias,
    }
    tensors = {
        **student,
        **{name: each.detach() if isinstance(each, Tensor) else each for name, each in teacher.items()},
        "mask": None if mask is None else mask.contiguous().view(mask.numel(), 1),
    }
    numbers = {
        "beta": beta,
        "temperature": temperature,
        "logit_scale": logit_scale,
        "teacher_logit_scale": teacher_logit_scale,
        "softcap": softcap,
        "teacher_softcap": teacher_softcap,
    }
    options = {
        **{name: None if each is None else as_number(name, each) for name, each in numbers.items()},
        **{f"trains_{name}": True for name in trained_among(student)},
        "reduction": reduction,
        "chunk_tokens": as_integer(chunk_tokens),
    }
    loss, entropy = call(_DISTILLATION, tensors, options, dtype)
    if reduction == "none":
        loss, entropy = loss.view(x.shape[:-1]), entropy.view(x.shape[:-1])
    return (loss, entropy.detach()) if return_entropy else loss


def _forward(arguments: Arguments, _: Collection[str]) -> tuple[tuple[Tensor, ...], Arguments]:
    outputs = _FORWARD(arguments)
    results = outputs["loss"], outputs["entropy"]
    saved = {**outputs, "loss": None, "entropy": None}
    if outputs.get("early_x") is not None or outputs.get("early_weight") is not None:
        # The gradients are known up to a factor, so the teacher and autocast's copy of the weight can go.
        saved |= {name: shape_only(arguments[name]) for name in ("weight", "teacher_x", "teacher_weight")}
    if arguments["reduction"] == "none":
        return results, saved
    return tuple(as_result(each, ()) for each in results), saved


def _multiplications(call: Arguments) -> int:
    return forward_multiplications(call) + rows_of(call["x"]) * elements(call["teacher_weight"])


_FORWARD = Operation("distillation", _multiplications)
_BACKWARD = BackwardOperation("distillation_backward", backward_multiplications)
_DISTILLATION = Differentiable(
    "linear_distillation_loss", _forward, _BACKWARD, ["d_loss"], ["weight", "teacher_weight"]
)
