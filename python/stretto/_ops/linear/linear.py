"""`linear` and `mlp`: a GEMM with the user's function as its epilogue, and the derived backward pass."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.arguments import (
    autocast_dtype,
    check_input,
    check_shape,
    gemm_weight,
    needs_gradient,
    with_even_rows,
)
from stretto._core.precision import check_precision
from stretto._core.runtime import is_traced
from stretto._ops.linear.in_pieces import run_in_pieces
from stretto._ops.linear.plan import Plan, make_plan, run_plan
from stretto._packed import Packed, flattened, rebuilt
from stretto._quantized import Quantized
from stretto._tracing import compiled
from stretto._tracing.epilogue import (
    OutDType,
    Result,
    TracedEpilogue,
    close_trace,
    listed,
    result_dtypes,
    trace_epilogue,
)
from stretto._tracing.errors import unsupported
from stretto._tracing.fingerprint import ValueWatch, fingerprint
from stretto._tracing.trace import Input

Weight = Tensor | Quantized
Weights = Weight | Sequence[Weight]


class _Known(NamedTuple):
    """A call that has been checked, traced and planned before."""

    plan: Plan
    is_single: bool
    rest: list[Any]  # For each further operand, its position among the captured tensors, or None.
    passes_all: bool  # Whether every operand is a tensor.
    autocast_to: torch.dtype | None


_known_calls: dict[Hashable, _Known | None] = {}  # None for a call that must be traced every time.
_MAX_KNOWN_CALLS = 1024
_SEQUENCES = (tuple, list)


def linear(
    x: Tensor,
    weight: Weights,
    epilogue: Callable[..., Any] | None = None,
    *operands: Any,
    out_dtype: OutDType = None,
    precision: str | None = None,
) -> Any:
    """`epilogue(x @ weight.T, *operands)` as one GEMM kernel, with gradients.

    Args:
        x: [..., K].
        weight: [N, K] as in `nn.Linear`, or several of any N. The epilogue gets a product for each.
            A result of `stretto.quantize` may stand for a tensor, and gets no gradient.
        epilogue: ordinary PyTorch that returns a tensor or a tuple of them; see docs/epilogues.md.
        operands: its further arguments. Tensors must broadcast to [..., N], or to the part that they meet.
        out_dtype: one for all results or one for each. By default a full result has the dtype that eager
            PyTorch would give it, and a reduced one is fp32.
        precision: "fp8" or "mxfp8" rounds both operands of each GEMM to that format, in the backward pass
            too. "nvfp4" does so for inference. See docs/low-precision.md.
    """
    if epilogue is None and operands:
        raise TypeError(f"`linear` was given {len(operands)} operand(s), but no epilogue to pass them to.")
    return _call(x, weight, _products if epilogue is None else epilogue, None, operands, out_dtype, precision)


def mlp(
    x: Tensor,
    w_in: Weights,
    activation: Callable[..., Any],
    w_out: Weight,
    *operands: Any,
    precision: str | None = None,
) -> Tensor:
    """`linear(x, w_in, activation, *operands) @ w_out.T`.

    The activation's backward pass is the epilogue of `dy @ w_out`, which also computes the activation
    again, so only the products of `w_in` are kept for it. `precision` is as for `linear`.
    """
    if w_out is None:
        raise TypeError("`w_out` must be a tensor, but is None. Without one, use stretto.linear.")
    return _call(x, w_in, activation, w_out, operands, None, precision)


def _call(
    x: Tensor,
    weight: Weights,
    epilogue: Any,
    w_out: Weight | None,
    operands: Sequence[Any],
    out_dtype: OutDType,
    precision: str | None,
) -> Any:
    if is_traced(x):
        return _first_call(None, x, weight, epilogue, w_out, operands, out_dtype, precision)

    # The key holds all that checking, tracing and planning depend on. None stands for something unknown.
    factors: list[Any] = [x, *weight, w_out] if isinstance(weight, _SEQUENCES) else [x, weight, w_out]
    captured: list[Tensor] = []
    parts = [
        fingerprint(epilogue, captured),
        len(factors),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        out_dtype is None or fingerprint(out_dtype),
        precision is None or fingerprint(precision),
    ]
    for position, each in enumerate((*factors, *operands)):
        if each is None:
            parts.append(True)
        elif isinstance(each, Tensor):
            parts.append((each.shape, each.dtype, each.device, each.requires_grad, each.is_contiguous()))
        elif isinstance(each, Quantized) and position < len(factors):
            factors[position] = packed = each._packed
            parts.append((packed.format, packed.codes.shape, packed.codes.device, packed[4:]))
        else:
            parts.append(fingerprint(each))
    key = None if None in parts or not isinstance(x, Tensor) else (autocast_dtype(x), *parts)
    known = _known_calls.get(key)
    if known is None:
        memo = None if key is None or key in _known_calls else (key, captured)
        return _first_call(memo, x, weight, epilogue, w_out, operands, out_dtype, precision)

    if known.autocast_to is not None:
        factors = [each.to(known.autocast_to) if isinstance(each, Tensor) else each for each in factors]
    rest = [None if each is None else captured[each] for each in known.rest] if captured else known.rest
    outputs = run_plan(
        known.plan, [*factors, *(operands if known.passes_all else _tensors_among(operands)), *rest]
    )
    return outputs[0] if known.is_single else tuple(outputs)


def _first_call(
    memo: tuple[Hashable, list[Tensor]] | None,
    given: Tensor,
    weight: Weights,
    epilogue: Any,
    given_w_out: Weight | None,
    operands: Sequence[Any],
    out_dtype: OutDType,
    precision: str | None,
) -> Any:
    check_precision(precision)
    x, weights = _gemm_operands(given, weight, "weight" if given_w_out is None else "w_in")
    _check_callable("epilogue" if given_w_out is None else "activation", epilogue)
    w_out = None if given_w_out is None else gemm_weight("w_out", given_w_out, x, x.dtype, None)
    if torch.compiler.is_dynamo_compiling():
        return _call_in_graph(x, weights, epilogue, w_out, operands, out_dtype, precision)
    watch = ValueWatch() if memo is not None and memo[1] else None
    traced = trace_epilogue(
        epilogue if watch is None else watch.watching(epilogue),
        _product_inputs(x, weights),
        [x, *weights],
        operands,
        out_dtype,
        in_floats=w_out is not None,
        is_reused=memo is not None,
        takes_parts=True,
    )
    if traced.pieces:
        if memo is not None:
            _remember(memo[0], None)
        results = _run(traced, x, weights, w_out, precision)
        return results[0] if traced.is_single else tuple(results)
    plan, inputs = _planned(traced, x, weights, w_out, precision)
    outputs = run_plan(plan, inputs)
    if memo is not None:
        key, captured = memo
        rest = _positions_among(captured, operands, inputs[len(weights) + 2 :])
        # A call is remembered only if its own tensors can be passed on as they are, but for autocast.
        if rest is None or with_even_rows(given) is not given or (watch is not None and watch.has_seen_work):
            _remember(key, None)
        else:
            known = _Known(
                plan._replace(is_eager=True),
                traced.is_single,
                rest,
                len(_tensors_among(operands)) == len(operands),
                autocast_dtype(x),
            )
            _remember(key, known)
    return outputs[0] if traced.is_single else tuple(outputs)


def _remember(key: Hashable, known: _Known | None) -> None:
    if len(_known_calls) >= _MAX_KNOWN_CALLS:
        _known_calls.clear()
    _known_calls[key] = known


def _run(
    traced: TracedEpilogue,
    x: Tensor,
    weights: Sequence[Any],
    w_out: Tensor | Packed | None,
    precision: str | None,
) -> Sequence[Tensor]:
    if not traced.pieces:
        return run_plan(*_planned(traced, x, weights, w_out, precision))
    if w_out is not None:
        traced = traced._replace(results=[_after_second_gemm(traced, x, w_out)])
    return run_in_pieces(traced, weights, lambda piece, rows: _run(piece, x, rows, w_out, precision))


def _product_inputs(x: Tensor, weights: Sequence[Any]) -> list[Input]:
    return [Input((*x.shape[:-1], each.shape[0]), x.dtype, needs_gradient(x, each)) for each in weights]


def _tensors_among(operands: Sequence[Any]) -> list[Tensor]:
    return [each for each in operands if isinstance(each, Tensor)]


def _positions_among(captured: list[Tensor], operands: Sequence[Any], bound: list[Any]) -> list[Any] | None:
    """Finds `_Known.rest`, or None if an operand is bound to a tensor that the next call will not have."""
    passed = list(map(id, _tensors_among(operands)))
    positions = {id(None): None} | {id(each): position for position, each in enumerate(captured)}
    first, rest = list(map(id, bound[: len(passed)])), list(map(id, bound[len(passed) :]))
    return [positions[each] for each in rest] if first == passed and set(rest) <= positions.keys() else None


def _planned(
    traced: TracedEpilogue,
    x: Tensor,
    weights: Sequence[Any],
    w_out: Tensor | Packed | None,
    precision: str | None,
) -> tuple[Plan, list[Any]]:
    results = traced.results if w_out is None else [_after_second_gemm(traced, x, w_out)]
    bound = [each if each is None else with_even_rows(each) for each in traced.operands]
    inputs = [with_even_rows(x), *weights, w_out, *bound]
    return make_plan(traced, precision, results, len(weights), inputs), inputs


def _call_in_graph(
    x: Tensor,
    weights: Sequence[Any],
    epilogue: Any,
    w_out: Tensor | Packed | None,
    operands: Sequence[Any],
    out_dtype: OutDType,
    precision: str | None,
) -> Any:
    tensors, layouts = flattened([x, *weights, w_out])

    def body() -> Any:
        product, returned = compiled.call_epilogue(
            epilogue, _product_inputs(x, weights), x, operands, takes_parts=True
        )
        values, is_single = listed(returned)
        outputs = _end_in_graph(product, values, is_single, out_dtype, precision, layouts, *tensors)
        return outputs[0] if is_single else tuple(outputs)

    return compiled.as_one_node(body)


@torch.compiler.allow_in_graph
def _end_in_graph(
    product: Any,
    values: list[Any],
    is_single: bool,
    out_dtype: OutDType,
    precision: str | None,
    layouts: list[int],
    *tensors: Any,
) -> list[Tensor]:
    x, *weights, w_out = rebuilt(tensors, layouts)
    if not compiled.is_describing():
        traced = close_trace(product.trace, values, is_single, out_dtype, w_out is not None)
        return list(_run(traced, x, weights, w_out, precision))
    is_trained = needs_gradient(x, *weights, w_out, *values)
    if w_out is not None:
        return [compiled.described((*x.shape[:-1], w_out.shape[0]), x.dtype, x, is_trained)]
    dtypes = zip(
        result_dtypes(out_dtype, len(values)), compiled.described_dtypes(product, values), strict=True
    )
    return [
        compiled.described(value.shape, chosen or own, x, is_trained)
        for value, (chosen, own) in zip(values, dtypes, strict=True)
    ]


def _after_second_gemm(traced: TracedEpilogue, x: Tensor, w_out: Tensor | Packed) -> Result:
    results = traced.results
    is_per_head = any(repeats > 1 for piece in traced.pieces for _, repeats in piece.results)
    if not traced.is_single or not results[0].is_tile or len(results[0].shape) != x.dim() or is_per_head:
        raise unsupported(
            f"`activation` must return one tensor of shape {[*x.shape[:-1], w_out.shape[1]]}.",
            "Use stretto.linear for anything else.",
        )
    check_shape("w_out", w_out, (None, results[0].shape[-1]), "output width by the activation's width")
    width = w_out.shape[0]
    return Result((*results[0].shape[:-1], width), (results[0].matrix_shape[0], width), x.dtype, is_tile=True)


def _check_callable(name: str, function: object) -> None:
    if isinstance(function, Tensor) or not callable(function):
        raise TypeError(
            f"`{name}` must be a function, but is a {type(function).__name__}. Its operands come after it."
        )


def _products(*products: Any) -> Any:
    return products[0] if len(products) == 1 else products


def _gemm_operands(x: Tensor, weight: Weights, name: str) -> tuple[Tensor, list[Tensor | Packed]]:
    check_input("x", x)
    dtype = autocast_dtype(x) or x.dtype
    if not isinstance(weight, tuple | list):
        weights = [gemm_weight(name, weight, x, dtype, x.shape[-1])]  # type: ignore[arg-type]
    elif weight:
        weights = [gemm_weight(f"{name}[{i}]", each, x, dtype, x.shape[-1]) for i, each in enumerate(weight)]
    else:
        raise ValueError(f"`{name}` is empty, but must be a tensor or at least one tensor.")
    return x if x.dtype == dtype else x.to(dtype), weights
