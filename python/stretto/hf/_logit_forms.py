"""Follows what a model or its user does to logits, as far as a fused loss can take the place of the result.

Each rule is given the arguments of a PyTorch function. It returns None for anything that it does not know,
and the logits are then computed and passed to that function.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto._core.arguments import autocast_dtype
from stretto._core.precision import FLOATING
from stretto._ops.loss.cross_entropy import linear_cross_entropy
from stretto._ops.loss.distillation import linear_distillation_loss
from stretto._ops.loss.token_logprobs import token_logprobs
from stretto._patching.rehearsal import compile_ahead
from stretto.hf._logit_values import HeadCall

_NO_LABEL = -(2**53)  # An index of `gather` is never ignored.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-10, 2.0**10  # Within these, scaling the head's input is safe in fp16.


class Form(NamedTuple):
    """Says that a tensor is `factor * log_softmax(cap * tanh(scale * z))`.

    z is `hidden` times the first `columns` rows of the head's weight, plus their bias. Without a cap there is
    no tanh, and without a factor there is no log_softmax.
    """

    hidden: Tensor  # It has the tensor's leading dimensions.
    columns: int
    requires_grad: bool
    scale: float = 1.0
    cap: float | None = None
    factor: float | None = None
    # Whether a tensor of three dimensions has its classes second, as `cross_entropy` takes them.
    is_transposed: bool = False
    # The labels and log-probabilities of a `gather` from this very tensor.
    gathered: tuple[Tensor, Tensor] | None = None


# ---------------------------------------------------------------- Steps, which give another lazy tensor.


def _cast(form: Form, before: Tensor, after: Tensor, *_: Any, **__: Any) -> Form | None:
    return form if after.dtype in (before.dtype, torch.float32) else None


def _reshaped(form: Form, before: Tensor, after: Tensor, *_: Any, **__: Any) -> Form | None:
    if form.is_transposed or after.dtype != before.dtype or after.shape[-1:] != before.shape[-1:]:
        return None
    return form._replace(hidden=form.hidden.reshape(*after.shape[:-1], form.hidden.shape[-1]))


def _dimensions_taken(part: Any) -> int | None:
    if part is None or part is Ellipsis:
        return 0
    if type(part) in (int, slice):
        return 1
    if type(part) is Tensor and part.dtype in (torch.int32, torch.int64, torch.bool):
        return part.dim() if part.dtype == torch.bool else 1
    return None


def _indexed(form: Form, before: Tensor, after: Tensor, index: Any) -> Form | None:
    """Any selection of tokens will do, and so will the first columns of a padded vocabulary."""
    parts = index if type(index) is tuple else (index,)
    taken = [_dimensions_taken(part) for part in parts]
    if form.is_transposed or not parts or parts[-1] is None or None in taken:
        return None
    last, has_ellipsis = parts[-1], any(part is Ellipsis for part in parts[:-1])
    if has_ellipsis or sum(filter(None, taken)) == before.dim():
        if type(last) is not slice or last.start not in (None, 0) or last.step not in (None, 1):
            return None
        parts = (*parts[:-1], slice(None))
    # Fewer columns of log-probabilities are not the log-probabilities of fewer columns.
    if after.shape[-1] == 0 or (form.factor is not None and after.shape[-1] != form.columns):
        return None
    return form._replace(hidden=form.hidden[parts], columns=after.shape[-1])


def _times(form: Form, number: float) -> Form | None:
    if form.factor is not None:
        return form._replace(factor=form.factor * number)
    if not 0 < number < math.inf:
        return None
    return (
        form._replace(scale=form.scale * number) if form.cap is None else form._replace(cap=form.cap * number)
    )


def _multiplied(form: Form, _: Tensor, __: Tensor, other: Any) -> Form | None:
    return _times(form, other) if isinstance(other, int | float) else None


def _divided(form: Form, _: Tensor, __: Tensor, other: Any, rounding_mode: Any = None) -> Form | None:
    is_plain = isinstance(other, int | float) and other != 0 and rounding_mode is None
    return _times(form, 1 / other) if is_plain else None


def _negated(form: Form, *_: Any) -> Form | None:
    return _times(form, -1.0)


def _capped(form: Form, *_: Any) -> Form | None:
    return form._replace(cap=1.0) if form.cap is None and form.factor is None else None


def _transposed(form: Form, before: Tensor, _: Tensor, dim0: int, dim1: int) -> Form | None:
    if before.dim() != 3 or {dim0 % 3, dim1 % 3} != {1, 2}:
        return None
    return form._replace(is_transposed=not form.is_transposed)


def _permuted(form: Form, before: Tensor, after: Tensor, *given: Any, dims: Any = None) -> Form | None:
    order = [
        each % before.dim() for each in dims or (given[0] if isinstance(given[0], tuple | list) else given)
    ]
    return _transposed(form, before, after, 1, 2) if order == [0, 2, 1] else None


def _is_class_dimension(form: Form, tensor: Tensor, dim: Any) -> bool:
    return type(dim) is int and dim % tensor.dim() == (1 if form.is_transposed else tensor.dim() - 1)


def _normalised(
    form: Form, before: Tensor, after: Tensor, dim: Any = None, *_: Any, **__: Any
) -> Form | None:
    if form.factor is not None or not _is_class_dimension(form, before, dim):
        return None
    return _cast(form._replace(factor=1.0), before, after)


Step = Callable[..., Form | None]
STEPS: dict[str, Step] = {
    **dict.fromkeys(("float", "to", "type", "type_as", "contiguous"), _cast),
    **dict.fromkeys(("view", "reshape", "flatten", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _multiplied),
    **dict.fromkeys(("div", "__truediv__"), _divided),
    **dict.fromkeys(("neg", "__neg__"), _negated),
    "__getitem__": _indexed,
    "tanh": _capped,
    "transpose": _transposed,
    "permute": _permuted,
    "log_softmax": _normalised,
}


# ---------------------------------------------------------------- Losses, which give an ordinary tensor.


def fused_cross_entropy(
    _: Any,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    softcap: float | None,
    reduction: str = "mean",
    ignore_index: int = -100,
    smoothing: float = 0.0,
    class_weights: Tensor | None = None,
) -> Tensor:
    options: dict[str, Any] = {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": smoothing,
        "class_weights": class_weights,
    }
    return linear_cross_entropy(hidden, weight, target, bias=bias, softcap=softcap, **options)


def _fused_logprobs(
    _: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, softcap: float | None
) -> Tensor:
    return token_logprobs(hidden, weight, target, bias=bias, softcap=softcap, ignore_index=_NO_LABEL).logprob


def _parameters(call: HeadCall, form: Form) -> tuple[Tensor, Tensor | None]:
    weight, bias = call.parameters
    if form.columns < weight.shape[0]:
        return weight[: form.columns], None if bias is None else bias[: form.columns]
    return weight, bias


def _operands(call: HeadCall, form: Form) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Operands whose product is what the soft cap takes, or without a cap is the logits."""
    hidden, (weight, bias) = form.hidden, _parameters(call, form)
    scale = form.scale * (form.cap or 1)
    if math.isclose(scale, 1, rel_tol=1e-9):
        return hidden, weight, bias
    if not _SMALLEST_SCALE <= scale <= _LARGEST_SCALE:
        return None
    return hidden * scale, weight, None if bias is None else bias.float() * scale


def _run(
    call: HeadCall, form: Form, loss: Callable[..., Tensor], labels: Tensor, *options: Any
) -> Tensor | None:
    """Runs a fused loss in the dtype in which the head was called, whatever autocast is in force by now."""
    operands, dtype = _operands(call, form), form.hidden.dtype
    if operands is None or type(labels) is not Tensor or labels.dtype != torch.int64:
        return None
    if labels.shape != form.hidden.shape[:-1] or labels.device != form.hidden.device:
        return None
    is_right = (autocast_dtype(form.hidden) or operands[1].dtype) == dtype
    needs_cast = operands[1].dtype != dtype
    with (
        contextlib.nullcontext()
        if is_right
        else torch.autocast(labels.device.type, dtype if needs_cast else None, needs_cast)
    ):
        inputs = (*operands, labels, form.cap, *options)
        compile_ahead(call.patch, loss, call.head, *inputs)
        return loss(call.head, *inputs)


def _are_class_weights(weights: Any, form: Form, logits: Tensor) -> bool:
    """PyTorch has its own errors for any others."""
    if type(weights) not in (Tensor, torch.nn.Parameter) or weights.requires_grad:
        return False
    dtypes = FLOATING if autocast_dtype(logits) else [logits.dtype]
    return weights.shape == (form.columns,) and weights.device == logits.device and weights.dtype in dtypes


def _cross_entropy(
    call: HeadCall,
    form: Form,
    logits: Tensor,
    target: Tensor,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """It takes log-probabilities too, whose own log_softmax changes nothing."""
    if any(each is not None for each in (size_average, reduce)) or form.factor not in (None, 1):
        return None
    if weight is not None and not _are_class_weights(weight, form, logits):
        return None
    if (
        logits.dim() < 2
        or not _is_class_dimension(form, logits, 1)
        or reduction not in ("mean", "sum", "none")
    ):
        return None
    loss = _run(call, form, fused_cross_entropy, target, reduction, ignore_index, label_smoothing, weight)
    return loss if loss is None or autocast_dtype(logits) else loss.to(logits.dtype)


def _nll_loss(call: HeadCall, form: Form, *args: Any, **kwargs: Any) -> Tensor | None:
    return _cross_entropy(call, form, *args, **kwargs) if form.factor == 1 else None


def _gather(
    call: HeadCall, form: Form, logits: Any, dim: Any, index: Tensor, sparse_grad: bool = False
) -> Tensor | None:
    if form.factor is None or form.is_transposed or sparse_grad or not _is_class_dimension(form, logits, dim):
        return None
    if type(index) is not Tensor or index.shape != (*logits.shape[:-1], 1):
        return None
    labels = index.squeeze(-1).clone()
    if (logprob := _run(call, form, _fused_logprobs, labels)) is None:
        return None
    logits._form = form._replace(
        gathered=(labels, logprob) if logprob.requires_grad == form.requires_grad else None
    )
    return (logprob.unsqueeze(-1) * form.factor).to(logits.dtype)


def _sum_of_logprobs(call: HeadCall, form: Form) -> Tensor | None:
    operands = _operands(call, form)
    if form.gathered is None or form.cap is not None or operands is None:
        labels = form.hidden.new_zeros(form.hidden.shape[:-1], dtype=torch.int64)
        mean_loss = _run(call, form, fused_cross_entropy, labels, "none", _NO_LABEL, 1.0)
        return None if mean_loss is None else mean_loss * -form.columns
    # Each log-probability differs from the gathered one as its logit does, so no further GEMM is needed.
    (labels, logprob), (hidden, weight, bias) = form.gathered, operands
    mean_row = weight.mean(0, dtype=torch.float32)
    mean_gap = (hidden * (mean_row - F.embedding(labels, weight))).sum(-1)
    if bias is not None:
        mean_gap = mean_gap + bias.float().mean() - bias[labels]
    return (logprob + mean_gap) * form.columns


def _sum(
    call: HeadCall, form: Form, logits: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    """This is the other half of label smoothing, as the Trainer writes it."""
    if form.factor is None or form.is_transposed or not _is_class_dimension(form, logits, dim):
        return None
    if dtype not in (None, torch.float32) or (total := _sum_of_logprobs(call, form)) is None:
        return None
    is_fp32 = dtype is not None or (logits.is_cuda and autocast_dtype(logits))
    return ((total.unsqueeze(-1) if keepdim else total) * form.factor).to(
        torch.float32 if is_fp32 else logits.dtype
    )


def fused_divergence(_: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
    """Returns the sums of the loss and of the student's entropy.

    The inputs are each model's hidden states, weight, bias, scale and cap, and then the mask, beta and the
    temperature.
    """
    model = ("x", "weight", "bias", "logit_scale", "softcap")
    names = (*model, *(f"teacher_{name}" for name in model), "mask", "beta", "temperature")
    arguments = dict(zip(names, inputs, strict=True))
    return linear_distillation_loss(**arguments, reduction="sum", return_entropy=True)


def divergence(
    call: HeadCall,
    form: Form,
    _: Tensor,
    teacher_call: HeadCall,
    teacher: Form,
    mask: Tensor | None,
    beta: float,
    temperature: float,
) -> Tensor | None:
    """The summed divergence from a teacher's lazy logits. Each head multiplies in the dtype of its call."""
    tokens, device = form.hidden.shape[:-1], form.hidden.device
    if (teacher.hidden.shape[:-1], teacher.hidden.device, teacher.columns) != (tokens, device, form.columns):
        return None
    if mask is not None and (mask.shape, mask.device) != (tokens, device):
        return None
    inputs: list[Any] = []
    for each_call, each in ((call, form), (teacher_call, teacher)):
        if each.factor is not None or each.is_transposed:
            return None
        weight, bias = _parameters(each_call, each)
        inputs += [each.hidden, weight.to(each.hidden.dtype), bias, each.scale * (each.cap or 1), each.cap]
    inputs += [mask, beta, temperature]
    with torch.autocast(device.type, enabled=False):
        compile_ahead(call.patch, fused_divergence, call.head, *inputs)
        loss = fused_divergence(call.head, *inputs)[0]
    teacher_call.has_fused_loss = True
    return loss


LOSSES: dict[str, Callable[..., Tensor | None]] = {
    "cross_entropy": _cross_entropy,
    "nll_loss": _nll_loss,
    "gather": _gather,
    "sum": _sum,
}
