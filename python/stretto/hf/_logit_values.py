"""The values behind lazy logits: one call of a head, and the tensors derived from its result."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stretto._core.saving_hooks import saving_hooks, without_saving_hooks
from stretto._ops.linear.dequantized import is_dequantized_weight, saving_codes
from stretto._patching.obstacles import Obstacle
from stretto._patching.state import Patch
from stretto.hf._lm_head import Operands

_USE_A_KNOWN_LOSS = (
    'Take `cross_entropy`, or `log_softmax` and `gather`, before any other use, or patch with logits="eager".'
)


class HeadCall:
    """What all lazy tensors from one call of a head share. Its operands stay part of autograd's graph."""

    def __init__(self, patch: Patch, head: nn.Module, operands: Operands) -> None:
        self.patch, self.head = patch, head
        self.hidden, self._weight, self._bias = operands.hidden.clone(), operands.weight, operands.bias
        self._versions = self._current_versions()
        self._has_gradients, self.is_inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        self._saving_hooks = saving_hooks()
        # Each replay of a CUDA graph fills the operands again, so the logits cannot be kept.
        self._is_in_graph = self.hidden.is_cuda and torch.cuda.is_current_stream_capturing()
        self._values: list[weakref.ref[Value]] = []
        self.was_read = self.has_fused_loss = False
        # A user's hook must see the true gradient of the logits, which a fused loss never forms.
        self.has_users_hook = False
        # FSDP's hook needs no gradient, but must run before the rest of the backward pass.
        self.has_fsdp_hook = False

    def _current_versions(self) -> list[int]:
        return [
            each._version
            for each in (self._weight, self._bias)
            if each is not None and not each.is_inference()
        ]

    @property
    def parameters(self) -> tuple[Tensor, Tensor | None]:
        if self._versions != self._current_versions():
            raise RuntimeError(
                "The model changed its head's weight in place after it had called that head. Patch it with "
                'logits="eager".'
            )
        return self._weight, self._bias

    def copy_parameters(self, keeps_dtype: bool = False) -> None:
        """Call this before the parameters can change.

        They may do so in ways that nothing reports: through `.data`, a fused optimizer, FSDP's resharding or
        the replay of a graph. The copies go with the logits, which most loops drop at once.
        """
        with torch.inference_mode(self.is_inference), torch.set_grad_enabled(self._has_gradients):
            weight, bias = self.parameters
            dtype = weight.dtype if keeps_dtype else self.hidden.dtype
            self._weight = weight.to(dtype, copy=not is_dequantized_weight(weight))
            self._bias = None if bias is None else bias.clone()
        self._versions = self._current_versions()

    @contextlib.contextmanager
    def saving_as_the_head(self) -> Iterator[None]:
        """TRL offloads all that is saved outside the head's call. A fused loss is that head's work too."""
        with (
            contextlib.nullcontext() if saving_hooks() == self._saving_hooks else without_saving_hooks(),
            saving_codes() if is_dequantized_weight(self._weight) else contextlib.nullcontext(),
        ):
            yield

    def product(self) -> Tensor:
        """Multiplies in the dtype in which the head was called, whatever autocast is in force by now."""
        hidden, (weight, bias) = self.hidden, self.parameters
        with torch.autocast(hidden.device.type, enabled=False):
            return F.linear(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))

    def add(self, value: "Value") -> None:
        self._values.append(weakref.ref(value))

    def compute_all(self, reader: str, will_write: bool = False) -> None:
        """Computes every value that is still alive, because a write to one must not show in its copies."""
        if not (self.was_read or self.has_fused_loss):
            reason = f"`{reader}` read the logits before a loss that Stretto knows"
            self.patch.note(Obstacle(reason, _USE_A_KNOWN_LOSS))
        self.was_read = True
        # What is kept must outlive an inference_mode in which it happens to be read first.
        with torch.inference_mode(self.is_inference), torch.no_grad():
            for reference in self._values:
                if (value := reference()) is not None:
                    value.compute(keeps_recipe=self._is_in_graph and not will_write)

    @property
    def can_fuse(self) -> bool:
        return not (self.was_read or self.has_users_hook)


class Value:
    """The values of one lazy tensor. Once they are computed, it lets go of what they came from."""

    def __init__(self, call: HeadCall, recipe: Callable[[], Tensor]) -> None:
        self.call: HeadCall | None = call
        self._recipe: Callable[[], Tensor] | None = recipe
        self.tensor: Any = None
        call.add(self)

    def compute(self, keeps_recipe: bool) -> None:
        """The value that this one is derived from must have been computed."""
        if self._recipe is not None:
            self.tensor = self._recipe()
        if not keeps_recipe:
            self.call = self._recipe = None

    def read(self, reader: str, will_write: bool = False) -> Tensor:
        if self.call is not None:
            self.call.compute_all(reader, will_write)
        tensor: Tensor = self.tensor
        return tensor
