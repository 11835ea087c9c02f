"""`linear` and `mlp`: a GEMM with the user's function as its epilogue, and the derived backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto import _native, _runtime
from stretto._arguments import (
    FLOATING,
    autocast_dtype,
    check_input,
    gemm_weight,
    needs_gradient,
    shape_only,
    with_even_rows,
)
from stretto._runtime import Spec, Tensors
from stretto._tracing.epilogue import Result, TracedEpilogue, trace_epilogue
from stretto._tracing.errors import unsupported

Weights = Tensor | Sequence[Tensor]
Call = tuple[list[float], str, str]  # The numbers, program and flags of `_runtime.run`.
OutDType = torch.dtype | Sequence[torch.dtype | None] | None


def linear(
    x: Tensor,
    weight: Weights,
    epilogue: Callable[..., Any] | None = None,
    *operands: Any,
    out_dtype: OutDType = None,
) -> Any:
    """`epilogue(x @ weight.T, *operands)` as one GEMM kernel, with gradients.

    Args:
        x: [..., K].
        weight: [N, K] as in `nn.Linear`, or several of one shape. The epilogue gets a product for each.
        epilogue: ordinary PyTorch that returns a tensor or a tuple of them; see docs/epilogues.md.
        operands: its further arguments. Tensors must broadcast to [..., N].
        out_dtype: one for all results or one for each. By default a full result has the dtype that eager
            PyTorch would give it, and a reduced one is fp32.
    """
    x, weights = _gemm_operands(x, weight, "weight")
    if epilogue is None:
        if operands:
            raise TypeError(
                f"`linear` was given {len(operands)} operand(s), but no epilogue to pass them to."
            )
        epilogue = _products
    _check_callable("epilogue", epilogue)
    traced, bound = trace_epilogue(epilogue, x, weights, operands)
    results = traced.results if out_dtype is None else _with_dtypes(traced.results, out_dtype)
    outputs = _run(traced, results, x, weights, None, bound)
    return outputs[0] if traced.is_single else tuple(outputs)


def mlp(x: Tensor, w_in: Weights, activation: Callable[..., Any], w_out: Tensor, *operands: Any) -> Tensor:
    """`linear(x, w_in, activation, *operands) @ w_out.T`.

    The activation's backward pass is the epilogue of `dy @ w_out`, which also computes the activation
    again, so only the products of `w_in` are kept for it.
    """
    x, weights = _gemm_operands(x, w_in, "w_in")
    w_out = gemm_weight("w_out", w_out, x, x.dtype, weights[0].shape[0])
    _check_callable("activation", activation)
    traced, bound = trace_epilogue(activation, x, weights, operands)
    if not traced.is_single or not traced.results[0].is_tile:
        raise unsupported(
            f"`activation` must return one tensor of shape {[*x.shape[:-1], weights[0].shape[0]]}.",
            "Use stretto.linear for anything else.",
        )
    shape = (*traced.results[0].shape[:-1], w_out.shape[0])
    result = Result(shape, (traced.results[0].matrix_shape[0], shape[-1]), x.dtype, is_tile=True)
    return _run(traced, [result], x, weights, w_out, bound)[0]


def _check_callable(name: str, function: object) -> None:
    if isinstance(function, Tensor) or not callable(function):
        raise TypeError(
            f"`{name}` must be a function, but is a {type(function).__name__}. Its operands come after it."
        )


def _products(*products: Any) -> Any:
    return products[0] if len(products) == 1 else products


def _gemm_operands(x: Tensor, weight: Weights, name: str) -> tuple[Tensor, list[Tensor]]:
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


def _run(
    traced: TracedEpilogue,
    results: list[Result],
    x: Tensor,
    weights: list[Tensor],
    w_out: Tensor | None,
    operands: Tensors,
) -> Sequence[Tensor]:
    inputs = [
        with_even_rows(x),
        *weights,
        w_out,
        *[each if each is None else with_even_rows(each) for each in operands],
    ]
    call = (traced.numbers, traced.program, traced.flags)
    if not needs_gradient(*inputs):
        return _forward(call, results, inputs, [None] * len(weights))[: len(results)]
    if torch.compiler.is_compiling():
        return _apply_in_graph(call, [tuple(result) for result in results], len(weights), *inputs)
    return _Linear.apply(call, results, len(weights), *inputs)


def _forward(
    call: Call, results: list[Result], inputs: Tensors, products: Sequence[Spec | None]
) -> list[Any]:
    return _runtime.run(
        "linear", inputs, [*[(result.shape, result.dtype) for result in results], *products], *call
    )


@torch.compiler.allow_in_graph
def _apply_in_graph(call: Call, results: list[tuple[Any, ...]], count: int, *inputs: Any) -> Sequence[Tensor]:
    """Leaves the backward pass to the autograd engine. Dynamo's own tracing of it would give an unused
    result a gradient of zeros instead of none, and zero times an infinite derivative is NaN."""
    return _Linear.apply(call, [Result(*each) for each in results], count, *inputs)


class _Linear(torch.autograd.Function):
    """The inputs are x, the weights, w_out and the operands, with None for a number or no w_out."""

    @staticmethod
    def forward(ctx: Any, call: Call, results: list[Result], count: int, *inputs: Any) -> tuple[Tensor, ...]:
        x, w_out, operands = inputs[0], inputs[count + 1], inputs[count + 2 :]
        wanted = ctx.needs_input_grad[3:]
        is_mlp = w_out is not None
        reusable = [
            not is_mlp
            and result.is_tile
            and not result.is_rounded
            and result.dtype in (x.dtype, torch.float32)
            for result in results
        ]
        keep_operands, keep_products, keep_results = _native.saved_for_backward(
            call[1], any(wanted[: count + 1]), wanted[count + 2 :], reusable, is_mlp, wanted[count + 1]
        )

        product = ((*x.shape[:-1], inputs[1].shape[0]), x.dtype)
        written = _forward(call, results, list(inputs), [product if keep else None for keep in keep_products])
        outputs, products = written[: len(results)], written[len(results) :]
        ctx.save_for_backward(
            x if any(wanted[1 : count + 1]) else shape_only(x),
            *inputs[1 : count + 2],
            *[operand if keep else None for operand, keep in zip(operands, keep_operands, strict=True)],
            *products,
            *[output if keep else None for output, keep in zip(outputs, keep_results, strict=True)],
        )
        ctx.shapes = [result.matrix_shape for result in results]
        ctx.call = call
        ctx.gradients = [_runtime.like(tensor, want) for tensor, want in zip(inputs, wanted, strict=True)]
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        _runtime.refuse_double_backward("linear")
        if all(gradient is None for gradient in upstream):
            return (None,) * (3 + len(ctx.gradients))
        matrices = [
            each if each is None else each.reshape(shape)
            for each, shape in zip(upstream, ctx.shapes, strict=True)
        ]
        return (
            None,
            None,
            None,
            *_runtime.run("linear_backward", [*ctx.saved_tensors, *matrices], ctx.gradients, *ctx.call),
        )
