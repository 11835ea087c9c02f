"""Fuses any model's linear head with its loss. The model's own forward runs, with lazy logits."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from stretto._patching import fsdp, zero
from stretto._patching.methods import forward_slot
from stretto._patching.obstacles import Obstacle
from stretto._patching.state import Patch, patch_of
from stretto._patching.target import Target
from stretto.hf._attention_kernels import start_compiling_attention
from stretto.hf._backbone import handing_down, would_lose_packing
from stretto.hf._labels import showing_labels
from stretto.hf._lazy_logits import lazy_logits
from stretto.hf._linears import projection_of
from stretto.hf._lm_head import head_obstacle, head_of, operands_of, stand_in_operands, unsharded
from stretto.hf._logit_forms import fused_cross_entropy
from stretto.hf._logit_values import HeadCall
from stretto.hf._signatures import by_name, parameters_of

WORK = "head and loss"
_COMPILED_WITHOUT_LABELS = Obstacle(
    "it was compiled and given no labels, as with label smoothing or a trainer's own loss",
    'Pass `labels`, compile the layers one by one, or patch with logits="eager".',
)
_PREFETCHED = Obstacle("DeepSpeed was still fetching its weight", None)
_NOT_CALLED = Obstacle("the model's forward does not call it", 'Patch with logits="eager".')


class _LazyHead:
    """Takes the place of a head's forward during one forward pass of its model."""

    def __init__(self, patch: Patch, model: nn.Module | None, head: nn.Module) -> None:
        self._patch, self._head = patch, head
        # Otherwise FSDP may free the head's weight before the model's forward ends.
        self._keeps_weight = (
            model is not None and head in model._modules.values() and not fsdp.is_sharded(head)
        )
        self._displaced = head.__dict__.get(forward_slot(head))
        self.calls: list[weakref.ref[HeadCall]] | None = []

    @torch.compiler.disable(  # type: ignore[untyped-decorator]
        reason='Lazy logits end the graph. For fullgraph=True use stretto.patch(model, logits="eager").'
    )
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head = self._head
        if len(args) != 1 or kwargs or self.calls is None:
            return type(head).forward(head, *args, **kwargs)
        operands = operands_of(unsharded(head), args[0])
        call = HeadCall(self._patch, head, operands)
        logits = lazy_logits(call, operands.hidden)
        if not self._keeps_weight:
            call.copy_parameters(keeps_dtype=True)
        self.calls.append(weakref.ref(call))
        return logits

    def remove(self) -> None:
        attributes, slot = self._head.__dict__, forward_slot(self._head)
        attributes.pop(slot, None)
        if self._displaced is not None:
            attributes[slot] = self._displaced

    def finish(self) -> None:
        """Copying the weight only now keeps that copy out of the loss's peak of memory."""
        calls, self.calls = self.calls, None
        if not calls:
            self._patch.note(_NOT_CALLED)
        for reference in calls or ():
            if self._keeps_weight and (call := reference()) is not None:
                call.copy_parameters()


# The model's forward inside it can still be compiled.
@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _with_lazy_head(patch: Patch, model: Any, head: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    lazy = _install(patch, model, head)
    try:
        output = type(model).forward(model, *args, **kwargs)
    finally:
        _remove(lazy)
    _finish(lazy)
    return output


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _install(patch: Patch, model: Any, head: Any) -> _LazyHead:
    lazy = head.__dict__[forward_slot(head)] = _LazyHead(patch, model, head)
    return lazy


_remove = torch.compiler.disable(_LazyHead.remove)
_finish = torch.compiler.disable(_LazyHead.finish)


@contextlib.contextmanager
def lazy_heads(patch: Patch, heads: Iterable[nn.Module]) -> Iterator[None]:
    """Makes heads without an obstacle return lazy logits, in any mode and even if they are not patched."""
    with contextlib.ExitStack() as installed:
        for head in heads:
            if not isinstance(head.__dict__.get(forward_slot(head)), _LazyHead):
                installed.callback(_remove, _install(patch, None, head))
        yield


def _rehearse_tokens(model: Any, tokens: int) -> Tensor:
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return fused_cross_entropy(model, *stand_in_operands(model, tokens), target, softcap)


def _forward(self: Any, named: dict[str, Any], args: Any, kwargs: dict[str, Any]) -> Any:
    patch, has_labels = patch_of(self), named.get("labels") is not None
    # Without labels or training, as in `generate`, the logits themselves are wanted.
    if patch is None or not (has_labels or (self.training and torch.is_grad_enabled())):
        return type(self).forward(self, *args, **kwargs)
    head = head_of(self)
    # A model inside another that has the same head, or a call on another thread, may have come first.
    if isinstance(head.__dict__.get(forward_slot(head)), _LazyHead):
        return type(self).forward(self, *args, **kwargs)
    is_compiled = not has_labels and torch.compiler.is_compiling()
    if patch.falls_back(_COMPILED_WITHOUT_LABELS if is_compiled else head_obstacle(self)):
        return type(self).forward(self, *args, **kwargs)
    if not (torch.compiler.is_compiling() or patch.rehearsed_modes):
        start_compiling_attention(self, projection_of(unsharded(head)).weight, named.get("attention_mask"))
    if not zero.has_hooks(head):
        return _with_lazy_head(patch, self, head, args, kwargs)
    if patch.falls_back(None if zero.gather(head) else _PREFETCHED):
        return type(self).forward(self, *args, **kwargs)
    with zero.without_hooks(head.modules()):
        return _with_lazy_head(patch, self, head, args, kwargs)


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    if would_lose_packing(self, kwargs):
        return handing_down(forward, self, args, kwargs)
    named = by_name(parameters_of(type(self).forward), args, kwargs) if len(args) > 1 else kwargs
    if torch.compiler.is_compiling():
        return _forward(self, named, args, kwargs)
    with showing_labels(named):
        return _forward(self, named, args, kwargs)


HEAD = Target("the head", WORK, forward, head_obstacle, _rehearse_tokens)
