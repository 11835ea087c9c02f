"""Gives an operation its place in autograd, with tensors and gradients that go by name."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto._core.operation import BackwardOperation
from stretto._core.precision import FLOATING
from stretto._core.runtime import Arguments


class Differentiable(NamedTuple):
    """An operation with a backward pass."""

    name: str  # The public function to name in errors.
    # Takes the arguments, and the names of those that need a gradient. Returns the results, and the tensors
    # to save. Those may stand in for arguments, and the other arguments are saved as they are.
    forward: Callable[[Arguments, Collection[str]], tuple[tuple[Tensor, ...], Arguments]]
    backward: BackwardOperation
    upstream: Sequence[str]  # What `backward` calls the gradients of the first results.
    weights: Sequence[str] = ()  # These arguments are multiplied in the dtype of autocast.
    # Brings the gradients of the results into the shapes that `backward` takes. Reshaping inside the passes
    # costs the host much less than autograd's views around them would.
    reshaped: Callable[..., Sequence[Tensor]] | None = None
    takes_absent_gradients: bool = False  # Otherwise an unused result's gradient is filled with zeros.


def trained_among(tensors: Arguments) -> list[str]:
    """The names of the tensors that need a gradient."""
    if not torch.is_grad_enabled():
        return []
    return [name for name, each in tensors.items() if isinstance(each, Tensor) and each.requires_grad]


def is_any_trained(tensors: Arguments) -> bool:
    if torch.is_grad_enabled():
        for each in tensors.values():
            if isinstance(each, Tensor) and each.requires_grad:
                return True
    return False


def call(
    operation: Differentiable, tensors: Arguments, options: Arguments, autocast: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    """Runs the operation, and records it if any of `tensors` needs a gradient."""
    given = {name: each for name, each in tensors.items() if each is not None}
    wanted = trained_among(given)
    if not wanted:
        return operation.forward({**options, **_cast(operation, given, autocast)}, wanted)[0]
    results: tuple[Tensor, ...] = apply(
        _Call, operation, options, autocast, list(given), wanted, *given.values()
    )
    return results


def _cast(operation: Differentiable, tensors: Arguments, dtype: torch.dtype | None) -> Arguments:
    """Autograd does not see this cast, so an fp32 weight's gradient is never rounded."""
    if dtype is None:
        return tensors
    weights = {name: tensors.get(name) for name in operation.weights}
    cast = {
        name: each.to(dtype)
        for name, each in weights.items()
        if isinstance(each, Tensor) and each.dtype in FLOATING
    }
    return {**tensors, **cast}


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        operation: Differentiable,
        options: Arguments,
        autocast: torch.dtype | None,
        names: list[str],
        wanted: list[str],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        given = dict(zip(names, tensors, strict=True))
        cast = _cast(operation, given, autocast)
        results, kept = operation.forward({**options, **cast}, wanted)
        saved = {name: each for name, each in {**cast, **kept}.items() if each is not None}
        ctx.save_for_backward(*saved.values())
        ctx.operation, ctx.options, ctx.names, ctx.saved_names = operation, options, names, list(saved)
        ctx.wanted = {name: (given if name in operation.weights else saved)[name].dtype for name in wanted}
        if operation.takes_absent_gradients:
            ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        operation: Differentiable = ctx.operation
        refuse_double_backward(operation.name)
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        gradients = upstream if operation.reshaped is None else operation.reshaped(*upstream)
        given = dict(zip(operation.upstream, gradients, strict=False))
        found = operation.backward.gradients({**ctx.options, **saved, **given}, ctx.wanted)
        return (None, None, None, None, None, *[found.get(f"d_{name}") for name in ctx.names])


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, made safe for a tensor that is passed twice, as x is when it is also the residual.

    Under torch.compile, PyTorch 2.11 silently drops one of its gradients and later releases refuse it.
    """
    if torch.compiler.is_compiling():
        arguments = tuple([each.view_as(each) if isinstance(each, Tensor) else each for each in arguments])
    elif not torch._C._are_functorch_transforms_active():
        # Without torch.func, `Function.apply` adds only 10 µs of Python to this.
        return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]
    return function.apply(*arguments)


def refuse_double_backward(name: str) -> None:
    """Call this first in a backward pass. Without it, second derivatives would silently lack our terms."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"stretto.{name} has no double backward, but its gradient was taken with create_graph=True. "
            "Write that part of the model in plain PyTorch, or unpatch the model."
        )
