"""Everything about a call of `linear` or `mlp` that does not depend on its tensors' values, and its autograd.

A call's tensors are x, the weights, w_out and the operands, with None for a number or an absent w_out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto import _native
from stretto._core import runtime
from stretto._core.arguments import as_result, needs_gradient, shape_only
from stretto._core.autograd import refuse_double_backward
from stretto._core.operation import BackwardOperation, Operation, elements, rows_of
from stretto._core.precision import DTYPE_NAMES
from stretto._core.runtime import Arguments, Spec
from stretto._packed import flattened, rebuilt
from stretto._tracing.epilogue import Result, TracedEpilogue


class Training(NamedTuple):
    options: Arguments
    # What to save, as positions among the call's tensors followed by the outputs. Position -1 saves None.
    saved: list[int]
    reads_x: bool
    gradients: list[Spec | None]  # There is one for each of the call's tensors.


class Plan(NamedTuple):
    options: Arguments
    weights: int
    results: Sequence[Result]
    outputs: list[Spec | None]  # The results, and then each product that the backward pass reads.
    training: Training | None
    is_eager: bool = False  # Whether the caller has found that nothing is tracing.


def _arguments(options: Arguments, weights: int, tensors: Sequence[Any]) -> Arguments:
    return {
        **options,
        "x": tensors[0],
        "weights": tensors[1 : weights + 1],
        "w_out": tensors[weights + 1],
        "operands": tensors[weights + 2 :],
    }


def make_plan(
    traced: TracedEpilogue,
    precision: str | None,
    results: Sequence[Result],
    weights: int,
    tensors: Sequence[Any],
) -> Plan:
    options = {
        "epilogue": traced.program,
        "numbers": traced.numbers,
        "operand_kinds": traced.flags,
        "precision": precision,
    }
    specs: list[Spec | None] = [(result.shape, result.dtype) for result in results]
    if not needs_gradient(*tensors):
        return Plan(options, weights, results, specs, None)

    x, is_trained = tensors[0], [needs_gradient(each) for each in tensors]
    training_options = {
        **options,
        "result_dtypes": [DTYPE_NAMES[result.dtype] for result in results],
        "inexact_results": [result.is_rounded for result in results],
        "trains_x_or_weights": any(is_trained[: weights + 1]),
        "trains_w_out": is_trained[weights + 1],
        "trains_operands": is_trained[weights + 2 :],
    }
    reads_operands, reads_products, reads_results = _native.read_by_linear_backward(
        _arguments(training_options, weights, tensors), x.is_cpu
    )
    product = ((rows_of(x), tensors[1].shape[0]), x.dtype)
    specs += [product if reads else None for reads in reads_products]
    is_read = [*[True] * (weights + 2), *reads_operands, *reads_results, *reads_products]
    saved = [position if reads else -1 for position, reads in enumerate(is_read)]
    gradients = [runtime.like(each, trains) for each, trains in zip(tensors, is_trained, strict=True)]
    training = Training(training_options, saved, any(is_trained[1 : weights + 1]), gradients)
    return Plan(options, weights, results, specs, training)


def run_plan(plan: Plan, tensors: list[Any]) -> Sequence[Tensor]:
    if plan.training is not None:
        results: Sequence[Tensor] = _Linear.apply(plan, *tensors)
        return results
    return _forward(plan, tensors)


def _forward(plan: Plan, tensors: Sequence[Any]) -> list[Any]:
    """Returns a tensor or None for each of `plan.outputs`."""
    x, count = tensors[0], len(plan.results)
    if plan.is_eager or not runtime.is_traced(x):
        # The results get their final shapes at once, and C++ checks them against its own.
        outputs = runtime.allocate(plan.outputs, runtime.device_of(x))
        arguments = _arguments(plan.options, plan.weights, tensors)
        arguments["results"], arguments["accumulators"] = outputs[:count], outputs[count:]
        runtime.launch("linear", x, arguments)
        return outputs
    dtypes = {"result_dtypes": [DTYPE_NAMES[result.dtype] for result in plan.results]}
    options = {**plan.options, **dtypes} if plan.training is None else plan.training.options
    found = _FORWARD(_arguments(options, plan.weights, list(tensors)))
    results = [
        as_result(each, result.shape) for each, result in zip(found["results"], plan.results, strict=True)
    ]
    return [
        *results,
        *found["accumulators"],
        *[None] * (len(plan.outputs) - count - len(found["accumulators"])),
    ]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, *tensors: Any) -> tuple[Tensor, ...]:
        assert plan.training is not None
        outputs = _forward(plan, tensors)
        at_hand = [*tensors, *outputs, None]
        if not plan.training.reads_x:
            at_hand[0] = shape_only(tensors[0])
        saved, ctx.layouts = flattened([at_hand[position] for position in plan.training.saved])
        ctx.save_for_backward(*saved)
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        return tuple(outputs[: len(plan.results)])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("linear")
        if all(gradient is None for gradient in upstream):
            return (None,) * len(ctx.needs_input_grad)
        return (None, *_backward(ctx.plan, rebuilt(ctx.saved_tensors, ctx.layouts), upstream))


def _backward(plan: Plan, saved: list[Any], upstream: Sequence[Tensor | None]) -> list[Any]:
    """Returns a gradient or None for each of the call's tensors."""
    assert plan.training is not None
    x, weights, specs = saved[0], plan.weights, plan.training.gradients
    arguments = _arguments(plan.training.options, weights, saved[: len(specs)])
    arguments["results"], arguments["accumulators"] = saved[len(specs) : -weights], saved[-weights:]
    arguments["d_results"] = [
        each if each is None else each.reshape(result.matrix_shape)
        for each, result in zip(upstream, plan.results, strict=True)
    ]
    if not runtime.is_traced(x):
        d_x, *others = gradients = runtime.allocate(specs, runtime.device_of(x))
        targets = {
            "d_weights": others[:weights],
            "d_w_out": others[weights],
            "d_operands": others[weights + 1 :],
        }
        if arguments["w_out"] is not None and not torch._C._autograd._get_current_graph_task_keep_graph():
            # Otherwise an MLP would hold its products, their gradients and its activation all at once.
            targets["spare"] = arguments["accumulators"]
        runtime.launch("linear_backward", x, {**arguments, "d_x": d_x, **targets})
        return gradients

    # The operator takes each gradient's shape from its argument, so an operand that was not saved needs one.
    operands = arguments["operands"] = [
        x.new_empty((), dtype=spec[1]).expand(spec[0]) if each is None and spec is not None else each
        for each, spec in zip(arguments["operands"], specs[weights + 2 :], strict=True)
    ]
    names = ["x", *[f"weights.{i}" for i in range(weights)], "w_out"]
    names += [f"operands.{i}" for i in range(len(operands))]
    wanted = {name: spec[1] for name, spec in zip(names, specs, strict=True) if spec is not None}
    found = _BACKWARD.gradients(arguments, wanted)
    d_weights, d_operands = (
        found["d_weights"] or [None] * weights,
        found["d_operands"] or [None] * len(operands),
    )
    return [found["d_x"], *d_weights, found["d_w_out"], *d_operands]


def _forward_multiplications(call: Arguments) -> int:
    return rows_of(call["x"]) * sum(map(elements, [*call["weights"], call["w_out"]]))


def _backward_multiplications(call: Arguments) -> int:
    wanted, weights = call["wanted"], call["weights"]
    by_weight = len(weights) * ("x" in wanted) + sum(name.startswith("weights") for name in wanted)
    by_w_out = ("w_out" in wanted) + any(name != "w_out" for name in wanted)
    return rows_of(call["x"]) * (by_weight * elements(weights[0]) + by_w_out * elements(call["w_out"]))


_FORWARD = Operation("linear", _forward_multiplications)
_BACKWARD = BackwardOperation("linear_backward", _backward_multiplications)
