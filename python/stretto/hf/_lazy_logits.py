"""Logits that are computed only if someone reads them. To autograd they are the ordinary result of the head.

A cast, a view or a soft cap of unread logits is lazy too, and autograd records it as usual. A loss that
_logit_forms.py knows is fused with the head instead, and so never reads them.
"""

import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function
from torch.utils._pytree import tree_map_only

from stretto._core.precision import FLOATING
from stretto._core.saving_hooks import without_saving_hooks
from stretto.hf._logit_forms import LOSSES, STEPS, Form
from stretto.hf._logit_values import HeadCall, Value

aten = torch.ops.aten
# Besides views, these operators can give a lazy tensor.
_ELEMENTWISE = (
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.neg.default,
    aten.tanh.default,
    aten._log_softmax.default,
)
_COPIES = (aten._to_copy.default, aten.clone.default)


class _Thread(threading.local):
    is_in_step = False  # Whether one of STEPS is running, whose operators stay lazy.


_thread = _Thread()


def _is_unread_copy(operator: Any) -> bool:
    """Whether it is one of the copies that wrappers make of every output, whether or not anyone reads it."""
    # DDP clones, and DeepSpeed detaches, inside an autograd function. A user's copy is an ordinary tensor.
    in_autograd_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if operator is aten.detach.default:
        # Autograd unpacks what a soft cap saved, even if no gradient arrives there.
        return in_autograd_function or torch._C._current_graph_task_id() != -1
    return operator is aten._to_copy.default or (operator is aten.clone.default and in_autograd_function)


def _original(function: Any) -> Any:
    """If a user has wrapped a function of torch.nn.functional, PyTorch passes the wrapper, which has run."""
    caller: Any = sys._getframe(2)
    while caller.f_globals.get("__name__", "").startswith("torch._dynamo."):
        caller = caller.f_back
    if caller.f_code is not handle_torch_function.__code__ or (frame := caller.f_back) is None:
        return function
    if (
        frame.f_globals is not vars(F)
        or getattr(function, "__globals__", None) is vars(F)
        or frame.f_code.co_freevars
    ):
        return function
    return types.FunctionType(frame.f_code, frame.f_globals)


def _takes(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    """PyTorch's functions have more spellings than the rules do, such as `out=` and `axis=`."""
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


class LazyLogits(Tensor):
    _value: Value
    _like: Tensor
    _form: Form | None

    def __new__(cls, value: Value, like: Tensor, device: torch.device) -> "LazyLogits":
        """`like` is a meta tensor with the shape, strides and dtype."""
        self: LazyLogits = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        self._value, self._like, self._form = value, like, None
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function, kwargs = _original(function), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            first = args[0] if args else None
            if type(first) is not LazyLogits or (call := first._value.call) is None:
                return function(*args, **kwargs)
            name, form = getattr(function, "__name__", ""), first._form
            if name in ("register_hook", "retain_grad"):
                _note_hook(call, *args[1:], *kwargs.values())
            if form is None or first._fusable() is None:
                return function(*args, **kwargs)
            if name in STEPS and (torch.is_grad_enabled() or not first.requires_grad):
                return first._step(form, name, function, args[1:], kwargs)
            loss = first._fused(call, form, LOSSES[name], args[1:], kwargs) if name in LOSSES else None
            return function(*args, **kwargs) if loss is None else loss

    def _step(self, form: Form, name: str, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _thread.is_in_step = True
        try:
            # Unread logits take no memory, and a hook that offloads them would compute them.
            with without_saving_hooks():
                result = function(self, *args, **kwargs)
        finally:
            _thread.is_in_step = False
        if (
            type(result) is LazyLogits
            and result is not self
            and _takes(STEPS[name], form, self, result, *args, **kwargs)
        ):
            result._form = STEPS[name](form._replace(gathered=None), self, result, *args, **kwargs)
        return result

    def _fusable(self) -> tuple[HeadCall, Form] | None:
        call, form = self._value.call, self._form
        # Inside an autograd function or no_grad, the result's gradient is not that of the step.
        if call is None or form is None or not call.can_fuse or self.requires_grad != form.requires_grad:
            return None
        return call, form

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def fused_with(self, other: Tensor, rule: Callable[..., Any], *args: Any) -> Any:
        """Takes a loss of these logits and of others that need no gradient, or returns None."""
        with torch._C.DisableTorchFunctionSubclass():
            if type(other) is not LazyLogits or other.requires_grad:
                return None
            own, others = self._fusable(), other._fusable()
            return None if own is None or others is None else self._fused(*own, rule, (*others, *args), {})

    def _fused(
        self,
        call: HeadCall,
        form: Form,
        rule: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        if not _takes(rule, call, form, self, *args, **kwargs):
            return None
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() and self.requires_grad),
            call.saving_as_the_head(),
        ):
            loss = rule(call, form, self, *args, **kwargs)
            if loss is None:
                return None
            call.has_fused_loss = True
            call.patch.note(None)
            return _AfterHooks.apply(loss, self) if call.has_fsdp_hook else loss

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        call = first._value.call if type(first) is LazyLogits else None
        if call is not None and not call.was_read and (_thread.is_in_step or _is_unread_copy(operator)):
            with torch._C.DisableTorchFunctionSubclass():
                if (derived := _derived(call, operator, args, kwargs)) is not NotImplemented:
                    return derived
        if torch.Tag.inplace_view in operator.tags and operator is not aten.detach_.default:
            raise RuntimeError(
                f"{operator} cannot change the shape of output.logits in place. Use the form without `_`."
            )
        name, will_write = operator.__name__.partition(".")[0], operator._schema.is_mutable
        args, kwargs = tree_map_only(
            LazyLogits, lambda each: each._value.read(name, will_write), (args, kwargs)
        )
        return operator(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self._value.read("data").data

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                "The `data` of output.logits cannot take another shape, dtype or device. Assign to "
                "output.logits itself."
            )
        self._value.read("data", will_write=True)
        self._value.tensor = values.data

    @property
    def __cuda_array_interface__(self) -> Any:
        return self._value.read("__cuda_array_interface__").__cuda_array_interface__

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._value.read("deepcopy").clone()


def _on_the_values(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._value.read(name), name)(*args, **kwargs)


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


def _note_hook(call: HeadCall, hook: Any = None) -> None:
    if getattr(getattr(hook, "func", hook), "__module__", "").startswith("torch.distributed.fsdp."):
        call.has_fsdp_hook = True
    else:
        call.has_users_hook = True


def _derived(call: HeadCall, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns an operator's result as a lazy tensor, or NotImplemented."""
    first, *rest = args
    meta = first._like
    if operator is aten.index.Tensor:
        if any(each is not None and type(each) is not Tensor for each in rest[0]):
            return NotImplemented
        rest = [[position for each in rest[0] for position in _positions(each)]]
        like = operator(meta, [each if each is None else each.to("meta") for each in rest[0]])
    elif any(isinstance(each, Tensor | complex) for each in rest):
        return NotImplemented
    elif operator in _COPIES:
        dtype = kwargs.get("dtype", first.dtype)
        if dtype not in FLOATING or kwargs.get("device", first.device) != first.device:
            return NotImplemented
        like = torch.empty_like(
            meta, dtype=dtype, memory_format=kwargs.get("memory_format") or torch.preserve_format
        )
    elif operator in _ELEMENTWISE:
        is_widened = operator is aten._log_softmax.default and rest[1]
        like = torch.empty_like(meta, dtype=torch.float32 if is_widened else first.dtype)
    elif operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return operator.decompose(*args, **kwargs)  # Under inference_mode, such operators arrive whole.
    elif operator.is_view or operator is aten._unsafe_view.default:
        like = operator(meta, *rest, **kwargs)
    else:
        return NotImplemented
    source, is_copy = first._value, not (operator.is_view or operator is aten._unsafe_view.default)

    def recipe() -> Tensor:
        found: Tensor = operator(source.tensor, *rest, **kwargs)
        if is_copy and found.stride() != like.stride():
            return found.new_empty_strided(like.shape, like.stride()).copy_(found)
        return found

    with torch.inference_mode(call.is_inference):
        return LazyLogits(Value(call, recipe), like, first.device)


def _positions(index: Tensor | None) -> Sequence[Tensor | None]:
    """Copies an index, which may change before the logits are read. A mask becomes its positions."""
    if index is None:
        return [None]
    return index.nonzero(as_tuple=True) if index.dtype in (torch.bool, torch.uint8) else [index.clone()]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: HeadCall, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(hidden, weight)
        # DDP ties every output to the loss, so backward also runs for logits that nobody used.
        ctx.set_materialize_grads(False)
        like = torch.empty(*hidden.shape[:-1], weight.shape[0], dtype=hidden.dtype, device="meta")
        return LazyLogits(Value(call, call.product), like, hidden.device)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_logits is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        by_token = d_logits.reshape(hidden.shape[:-1].numel(), weight.shape[0])
        return (
            None,
            d_logits @ weight.to(hidden.dtype) if ctx.needs_input_grad[1] else None,
            by_token.T @ hidden.reshape(len(by_token), weight.shape[1]) if ctx.needs_input_grad[2] else None,
            by_token.sum(0) if ctx.needs_input_grad[3] else None,
        )


class _AfterHooks(torch.autograd.Function):
    """Makes a fused loss depend on the logits, with no gradient, so that the hooks on those still run."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, _: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, None]:
        return d_loss, None


def lazy_logits(call: HeadCall, hidden: Tensor) -> Tensor:
    """`hidden` is the head's own input, of which `call` holds a copy."""
    logits: LazyLogits = _Head.apply(call, hidden, *call.parameters)
    logits._form = Form(call.hidden, logits.shape[-1], logits.requires_grad)
    return logits
