"""Logits that are computed only if someone reads them. To autograd they are the result of a linear layer."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

_unread: "weakref.WeakSet[_Source]" = weakref.WeakSet()


@functools.cache
def _watch_optimizers() -> None:
    """A fused optimizer changes a weight without advancing its version, so steps are watched as well."""

    def mark_stale(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if _unread:
            stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
            for source in list(_unread):
                source.is_stale |= any(id(each) in stepped for each in source.parameters)

    register_optimizer_step_post_hook(mark_stale)


def _fingerprint(tensor: Tensor) -> tuple[int, int]:
    return 0 if tensor.is_inference() else tensor._version, tensor.data_ptr()


class _Source:
    """What the logits are computed from, for as long as that still gives the right ones."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.hidden = hidden.detach()
        self.parameters = [weight] if bias is None else [weight, bias]
        self.fingerprints = [_fingerprint(each) for each in (self.hidden, *self.parameters)]
        self.is_stale = False
        _watch_optimizers()
        _unread.add(self)

    def compute(self) -> Tensor:
        if self.is_stale or self.fingerprints != [
            _fingerprint(each) for each in (self.hidden, *self.parameters)
        ]:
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
        function: Callable[..., Any],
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
        args, kwargs = tree_map_only(LazyLogits, LazyLogits._read, (args, kwargs))
        return function(*args, **kwargs)

    # These go around the dispatcher.
    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._read().numpy(force=force)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._read())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._read().clone()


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


@torch.compiler.disable
def lazy_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return _Head.apply(hidden, weight, bias)
