"""`stretto.moe`: checks its arguments and traces its activation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stretto._core.arguments import (
    as_matrix,
    as_number,
    as_result,
    autocast_dtype,
    check_floating,
    check_input,
    check_shape,
    check_tensor,
    needs_gradient,
    packed_weight,
)
from stretto._core.autograd import trained_among
from stretto._core.precision import check_precision
from stretto._core.runtime import Arguments
from stretto._ops.moe.activation import Activation, begin_in_graph, end_in_graph, trace_activation
from stretto._ops.moe.call import FORWARD, WEIGHTS, Call, is_transposed, run
from stretto._ops.moe.context import MoEContext
from stretto._packed import Packed, flattened, rebuilt
from stretto._quantized import Quantized
from stretto._tracing import compiled
from stretto._tracing.epilogue import TracedEpilogue


def moe(
    x: Tensor,
    expert_ids: Tensor,
    scores: Tensor,
    w13: Tensor | Quantized,
    w2: Tensor | Quantized,
    *,
    activation: Activation | None = None,
    gate_layout: str = "concatenated",
    context: MoEContext | None = None,
    b13: Tensor | None = None,
    b2: Tensor | None = None,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    add_gradients_to: Sequence[Tensor | None] = (None, None),
    precision: str | None = None,
) -> Tensor:
    """Sums `scores[t, k] * w2[e] @ activation(*(w13[e] @ x[t]).chunk(2))` over k; e is `expert_ids[t, k]`.

    Args:
        x: [..., D].
        expert_ids: [..., K], int32 or int64. The ids -1 and E switch a route off.
        scores: [..., K].
        w13: [E, 2F, D], or [E, F, D] without a gate. With several ranks, only this rank's experts.
        w2: [E, D, F]. Either weight may be the transposed view of a contiguous tensor, or a result of
            `stretto.quantize`, which gets no gradient.
        activation: a function of gate and up, as for `stretto.mlp`. SwiGLU by default. It may capture
            numbers and tensors of shape [] or [F], which get gradients.
        gate_layout: "concatenated" if the gate's rows of w13 come first, or "interleaved" if they are the
            even ones. With "none" there is no gate, and `activation` must be a function of up alone.
        context: spreads the experts over ranks, and bounds the memory of saved activations.
        b13: one for each row of w13, added before the activation.
        b2: [E, D], added to each expert's output.
        norm_eps: if given, each expert's output is divided by its root mean square before its score applies.
        norm_weight: [D] or [E, D], the gain of that norm.
        add_gradients_to: a buffer or None for each of w13 and w2, of its shape and any floating dtype. The
            backward pass adds that weight's gradient there, and leaves its `.grad` alone.
        precision: "fp8", "mxfp8" or, for inference, "nvfp4", as for `stretto.linear`.
    """
    if activation is not None and (isinstance(activation, Tensor) or not callable(activation)):
        raise TypeError(f"`activation` must be a function or None, but is a {type(activation).__name__}.")
    if not isinstance(gate_layout, str) or gate_layout not in ("concatenated", "interleaved", "none"):
        raise ValueError(
            f'`gate_layout` is {gate_layout!r}, but must be "concatenated", "interleaved" or "none".'
        )
    tensors: Arguments = {"x": x, "expert_ids": expert_ids, "scores": scores, "w13": w13, "w2": w2}
    tensors |= {"b13": b13, "b2": b2, "norm_weight": norm_weight}
    eps = None if norm_eps is None else as_number("norm_eps", norm_eps)
    options = {"norm_eps": eps, "precision": precision, "gate_layout": gate_layout}
    if context is None and not any(buffer is not None for buffer in _two_buffers(add_gradients_to)):
        if activation is not None and torch.compiler.is_dynamo_compiling():
            return as_result(_run_in_graph(activation, *prepared(tensors, options)), x.shape)
        return as_result(run(*prepared(tensors, options, activation)), x.shape)
    return _with_state(tensors, options, activation, add_gradients_to, context)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_state(
    given: Arguments,
    options: Arguments,
    activation: Activation | None,
    buffers: Any,
    context: MoEContext | None,
) -> Tensor:
    """Writes to memory that no graph owns, which a compiler must not reorder or repeat."""
    if context is not None and not isinstance(context, MoEContext):
        raise TypeError(f"`context` is a {type(context).__name__}, but must be a stretto.MoEContext or None.")
    call, tensors = prepared(given, options, activation, buffers)
    y = run(call, tensors) if context is None else context._run(call, tensors, [given["w13"], given["w2"]])
    return as_result(y, given["x"].shape)


def prepared(
    given: Arguments,
    options: Arguments,
    activation: Activation | None = None,
    buffers: Sequence[Tensor | None] = (None, None),
) -> tuple[Call, Arguments]:
    """Flattens the tokens, casts for autocast, and traces the activation. C++ checks the resulting call."""
    check_precision(options.get("precision"))
    x, ids, scores = given["x"], given["expert_ids"], given["scores"]
    check_input("x", x)
    check_tensor("expert_ids", ids, x)
    check_shape("expert_ids", ids, (*x.shape[:-1], None), "each token's routes")
    check_floating("scores", scores, x)
    check_shape("scores", scores, ids.shape, "one for each of `expert_ids`")
    w13, w2 = _weight("w13", given["w13"], x), _weight("w2", given["w2"], x)
    check_shape("w2", w2, (None, x.shape[-1], None), "experts, the width of `x`, and the experts' own width")
    checked_buffers = {}
    for name, weight, buffer in zip(WEIGHTS, (w13, w2), _two_buffers(buffers), strict=True):
        if buffer is not None:
            _check_buffer(f"add_gradients_to[{WEIGHTS.index(name)}]", buffer, weight)
            if weight.requires_grad:
                checked_buffers[name] = buffer.detach()

    autocast = autocast_dtype(x)
    tensors: Arguments = {
        "x": as_matrix(x.to(autocast or x.dtype)),
        "expert_ids": as_matrix(ids),
        "scores": as_matrix(scores),
        "w13": w13 if autocast is None or isinstance(w13, Packed) else w13.to(autocast),
        "w2": w2 if autocast is None or isinstance(w2, Packed) else w2.to(autocast),
        "b13": given.get("b13"),
        "b2": given.get("b2"),
        "norm_weight": _gain_of_each(given.get("norm_weight"), x, w2.shape[0]),
    }
    if strided := [name for name in ("expert_ids", "scores", *WEIGHTS) if _needs_copy(name, tensors[name])]:
        FORWARD.check({**options, **tensors})
        tensors |= {name: tensors[name].contiguous() for name in strided}
    call = Call(options, checked_buffers)
    if activation is None:
        return call, tensors
    return _with_activation(trace_activation(activation, *_products_of(call, tensors)), call, tensors)


def _needs_copy(name: str, tensor: Tensor | Packed) -> bool:
    return isinstance(tensor, Tensor) and not (
        tensor.is_contiguous() or (name in WEIGHTS and is_transposed(tensor))
    )


def _products_of(call: Call, tensors: Arguments) -> tuple[Tensor, int, bool, bool]:
    """Returns a tensor like gate and up, their width, whether they are trained, and `has_gate`."""
    x = tensors["x"]
    return (
        x,
        tensors["w2"].shape[2],
        len(trained_among({name: tensors[name] for name in ("x", "w13", "b13")})) > 0,
        call.options.get("gate_layout") != "none",
    )


def _with_activation(traced: TracedEpilogue, call: Call, tensors: Arguments) -> tuple[Call, Arguments]:
    options = {"activation": traced.program, "numbers": traced.numbers, "operand_kinds": traced.flags}
    operands = {f"operands.{index}": each for index, each in enumerate(traced.operands)}
    return call._replace(options={**call.options, **options}), {**tensors, **operands}


def _run_in_graph(activation: Activation, call: Call, tensors: Arguments) -> Any:
    flat, layouts = flattened(list(tensors.values()))
    names, norm_eps, precision = list(tensors), call.options["norm_eps"], call.options["precision"]

    def body() -> Any:
        if not torch.compiler.is_dynamo_compiling():  # Dynamo has given up, so the activation runs only once.
            return run(
                *_with_activation(trace_activation(activation, *_products_of(call, tensors)), call, tensors)
            )
        values = begin_in_graph(activation, *_products_of(call, tensors))
        return _end_in_graph(values, norm_eps, precision, call.options["gate_layout"], names, layouts, *flat)

    return compiled.as_one_node(body)


@torch.compiler.allow_in_graph
def _end_in_graph(
    values: list[Any],
    norm_eps: float | None,
    precision: str | None,
    gate_layout: str,
    names: list[str],
    layouts: list[int],
    *flat: Any,
) -> Tensor:
    tensors = dict(zip(names, rebuilt(flat, layouts), strict=True))
    if compiled.is_describing():
        x = tensors["x"]
        return compiled.described(x.shape, x.dtype, x, needs_gradient(*tensors.values(), *values))
    call = Call({"norm_eps": norm_eps, "precision": precision, "gate_layout": gate_layout}, {})
    return run(*_with_activation(end_in_graph(values), call, tensors))


def _weight(name: str, weight: Tensor | Quantized, x: Tensor) -> Tensor | Packed:
    if isinstance(weight, Quantized):
        return packed_weight(name, weight, x)
    check_floating(name, weight, x)
    if weight.dim() != 3:
        check_shape(name, weight, (None, None, None), "a matrix for each expert")
    return weight


def _gain_of_each(gain: Tensor | None, x: Tensor, experts: int) -> Tensor | None:
    if gain is None:
        return None
    check_floating("norm_weight", gain, x)
    shape = (x.shape[-1],) if gain.dim() == 1 else (experts, x.shape[-1])
    check_shape("norm_weight", gain, shape, "one gain for all experts, or a row for each")
    # In fp32 a shared gain's gradient is rounded once, and not for each expert.
    return gain.float().expand(experts, -1)


def _two_buffers(buffers: Any) -> Sequence[Tensor | None]:
    if not isinstance(buffers, tuple | list) or len(buffers) != 2:
        raise TypeError("`add_gradients_to` must be a pair: a tensor or None for `w13`, and one for `w2`.")
    return buffers


def _check_buffer(name: str, buffer: Tensor, weight: Tensor | Packed) -> None:
    if isinstance(weight, Packed):
        raise ValueError(f"`{name}` is given, but its weight is quantized and has no gradient. Pass None.")
    check_floating(name, buffer, weight)
    check_shape(name, buffer, weight.shape, "the shape of its weight")
    if not (buffer.is_contiguous() or buffer.mT.is_contiguous()):
        raise ValueError(
            f"`{name}` has strides {buffer.stride()}, but it or its transpose must be contiguous."
        )
