"""`linear` and `mlp`: a GEMM with the user's function as its epilogue, and the derived backward pass."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._arguments import autocast_dtype, check_input, gemm_weight, with_even_rows
from stretto._linear_plan import Plan, make_plan, run_in_graph, run_plan
from stretto._packed import Packed, flattened
from stretto._precision import FLOATING, check_precision
from stretto._quantized import Quantized
from stretto._tracing.epilogue import Result, trace_epilogue
from stretto._tracing.errors import unsupported
from stretto._tracing.fingerprint import fingerprint

Weight = Tensor | Quantized
Weights = Weight | Sequence[Weight]
OutDType = torch.dtype | Sequence[torch.dtype | None] | None


class _Known(NamedTuple):
    """A call that has been checked, traced and planned before."""

    plan: Plan
    is_single: bool
    numbers: list[None]
    autocast_to: torch.dtype | None


_known_calls: dict[Hashable, _Known] = {}
_MOST_KNOWN_CALLS = 1024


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
        weight: [N, K] as in `nn.Linear`, or several of one shape. The epilogue gets a product for each.
            A result of `stretto.quantize` may stand for a tensor, and gets no gradient.
        epilogue: ordinary PyTorch that returns a tensor or a tuple of them; see docs/epilogues.md.
        operands: its further arguments. Tensors must broadcast to [..., N].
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
    if torch.compiler.is_compiling():
        return _first_call(None, x, weight, epilogue, w_out, operands, out_dtype, precision)

    # The key holds all that checking, tracing and planning depend on. None stands for something unknown.
    factors: list[Any] = [x, *weight, w_out] if isinstance(weight, tuple | list) else [x, weight, w_out]
    parts = [
        fingerprint(epilogue),
        len(factors),
        torch.is_grad_enabled(),
        out_dtype is None or fingerprint(out_dtype),
        precision is None or fingerprint(precision),
    ]
    for position, each in enumerate((*factors, *operands)):
        if isinstance(each, Tensor):
            parts.append((each.shape, each.dtype, each.device, each.requires_grad, each.is_contiguous()))
        elif isinstance(each, Quantized) and position < len(factors):
            factors[position] = packed = each._packed
            parts.append((packed.format, packed.codes.shape, packed.codes.device, packed[4:]))
        else:
            parts.append(each is None or fingerprint(each))
    key = None if None in parts or not isinstance(x, Tensor) else (autocast_dtype(x), *parts)
    known = _known_calls.get(key)
    if known is None:
        return _first_call(key, x, weight, epilogue, w_out, operands, out_dtype, precision)

    if known.autocast_to is not None:
        factors = [each.to(known.autocast_to) if isinstance(each, Tensor) else each for each in factors]
    outputs = run_plan(
        known.plan, [*factors, *[each for each in operands if isinstance(each, Tensor)], *known.numbers]
    )
    return outputs[0] if known.is_single else tuple(outputs)


def _first_call(
    key: Hashable,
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
    traced = trace_epilogue(epilogue, x, weights, operands)
    results = traced.results if out_dtype is None else _with_dtypes(traced.results, out_dtype)
    w_out = None
    if given_w_out is not None:
        w_out = gemm_weight("w_out", given_w_out, x, x.dtype, weights[0].shape[0])
        results = [_after_second_gemm(results, traced.is_single, x, w_out)]

    bound = [each if each is None else with_even_rows(each) for each in traced.operands]
    inputs = [with_even_rows(x), *weights, w_out, *bound]
    call = (traced.numbers, traced.program, traced.flags)
    if torch.compiler.is_compiling():
        tensors, layouts = flattened(inputs)
        described = [tuple(result) for result in results]
        outputs = run_in_graph(call, precision, described, len(weights), layouts, *tensors)
    else:
        plan = make_plan(call, precision, results, len(weights), inputs)
        outputs = run_plan(plan, inputs)
        # A call is remembered only if its own tensors can be passed on as they are, but for autocast.
        numbers = [None] * len(traced.numbers)
        passed = [each for each in operands if isinstance(each, Tensor)]
        if (
            key is not None
            and with_even_rows(given) is given
            and list(map(id, bound)) == list(map(id, passed + numbers))
        ):
            if len(_known_calls) >= _MOST_KNOWN_CALLS:
                _known_calls.clear()
            _known_calls[key] = _Known(plan, traced.is_single, numbers, autocast_dtype(x))
    return outputs[0] if traced.is_single else tuple(outputs)


def _after_second_gemm(results: list[Result], is_single: bool, x: Tensor, w_out: Tensor | Packed) -> Result:
    if not is_single or not results[0].is_tile:
        raise unsupported(
            f"`activation` must return one tensor of shape {[*x.shape[:-1], w_out.shape[1]]}.",
            "Use stretto.linear for anything else.",
        )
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
        first = gemm_weight(f"{name}[0]", weight[0], x, dtype, x.shape[-1])
        weights = [first] + [
            gemm_weight(f"{name}[{i}]", weight[i], x, dtype, x.shape[-1], first.shape[0])
            for i in range(1, len(weight))
        ]
    else:
        raise ValueError(f"`{name}` is empty, but must be a tensor or at least one tensor.")
    return x if x.dtype == dtype else x.to(dtype), weights


def _with_dtypes(results: list[Result], out_dtype: OutDType) -> list[Result]:
    dtypes: list[Any] = list(out_dtype) if isinstance(out_dtype, tuple | list) else [out_dtype] * len(results)
    if len(dtypes) != len(results) or any(dtype is not None and dtype not in FLOATING for dtype in dtypes):
        raise ValueError(
            f"`out_dtype` is {out_dtype}, but must be bfloat16, float16 or float32, "
            f"or one of them for each of the epilogue's {len(results)} result(s)."
        )
    return [
        result
        if dtype is None or dtype == result.dtype
        else Result(result.shape, result.matrix_shape, dtype, result.is_tile, dtype != torch.float32)
        for result, dtype in zip(results, dtypes, strict=True)
    ]
