"""Logits that are computed only if someone reads them. To autograd they are the result of a linear layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only


def _identity(tensor: Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


def _sample(parameter: Tensor) -> Tensor:
    """A value for each label. Fused optimizers and `.data` change a weight without advancing its version."""
    return parameter.detach() if parameter.dim() == 1 else parameter.detach()[:, :1]


class _Source:
    """What the logits are computed from, for as long as that still gives the right ones."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden = hidden.detach()
        self.parameters = [weight] if bias is None else [weight, bias]
        self.identities = [_identity(each) for each in (self.hidden, *self.parameters)]
        self.samples = [_sample(each).clone() for each in self.parameters]

    def _is_fresh(self) -> bool:
        return self.identities == [_identity(each) for each in (self.hidden, *self.parameters)] and all(
            torch.allclose(_sample(each), sample, rtol=0, atol=0, equal_nan=True)
            for each, sample in zip(self.parameters, self.samples, strict=True)
        )

    def compute(self) -> Tensor:
        if not self._is_fresh():
            raise RuntimeError(
                "output.logits was first read after the head's weights had been stepped, moved or "
                "resharded, so it would be wrong. Read it before that, or use "
                'stretto.patch(model, logits="eager").'
            )
        with torch.no_grad(), torch.autocast(self.hidden.device.type, enabled=False):
            return F.linear(self.hidden, *[each.to(self.hidden.dtype) for each in self.parameters])


class LazyLogits(Tensor):
    _source: _Source | None
    _computed: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: _Source, dtype: torch.dtype) -> "LazyLogits":
        shape = (*source.hidden.shape[:-1], source.parameters[0].shape[0])
        self: LazyLogits = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=source.hidden.device)
        self._source, self._computed = source, None
        return self

    def _read(self) -> Tensor:
        if self._computed is None:
            assert self._source is not None
            # What is kept must outlive an inference_mode in which it happens to be read first.
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                self._computed, self._source = self._source.compute().to(self.dtype), None
        return self._computed

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        function: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # accelerate turns every output into fp32, whether or not anyone reads it.
        if (
            function is torch.ops.aten._to_copy.default
            and args[0]._source is not None
            and kwargs.get("dtype") == torch.float32
            and kwargs.get("device", args[0].device) == args[0].device
        ):
            return LazyLogits(args[0]._source, torch.float32)
        if torch.Tag.inplace_view in function.tags and function is not torch.ops.aten.detach_.default:
            raise RuntimeError(
                f"{function} cannot change the shape of output.logits in place. Use the form without `_`."
            )
        args, kwargs = tree_map_only(LazyLogits, LazyLogits._read, (args, kwargs))
        return function(*args, **kwargs)

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._read().__cuda_array_interface__

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()


def _on_the_values(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._read(), name)(*args, **kwargs)


# These go around the dispatcher, straight to memory that the wrapper does not have.
for _name in (
    "data_ptr",
    "tolist",
    "numpy",
    "untyped_storage",
    "storage",
    "share_memory_",
    "__dlpack__",
    "__repr__",
    "__reduce_ex__",
):
    setattr(LazyLogits, _name, _on_the_values(_name))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return LazyLogits(_Source(hidden, weight, bias), hidden.dtype)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        by_token = d_logits.flatten(0, -2)
        return (
            d_logits @ weight if ctx.needs_input_grad[0] else None,
            by_token.T @ hidden.flatten(0, -2) if ctx.needs_input_grad[1] else None,
            by_token.sum(0) if ctx.needs_input_grad[2] else None,
        )


@torch.compiler.disable(
    reason='Lazy logits end the graph. For fullgraph=True use stretto.patch(model, logits="eager").'
)
def lazy_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return _Head.apply(hidden, weight, bias)
