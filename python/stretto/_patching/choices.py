"""Chooses between a model's own recurrence and Stretto's, for one call that is being traced."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from stretto._core.kernel_listing import Kernel, architecture_of, kernels
from stretto._core.precision import FLOATING
from stretto._patching.equivalence import Fingerprint, computes_the_same
from stretto._patching.probing import hint
from stretto._patching.recurrences import home_of, reached_from
from stretto._patching.substitutes import SUBSTITUTES

# This file of transformers calls either a function of a model or a kernel from a package in its place.
CHOOSES_KERNELS = "transformers.integrations.hub_kernels"
BOUNDARIES = {"cu_seqlens", "cu_seq_lens_q", "seq_idx"}
_GENERAL_PATH = "#include <kernels/recurrent/general.cuh>"


class Marked(NamedTuple):
    """A function that transformers has marked as standing for a kernel."""

    kernel: str
    function: Any
    implementation: Any  # What transformers would call: the function, or the kernel if that is installed.


class Call(NamedTuple):
    """A call of such a function. Its tensors are fake."""

    arguments: Mapping[str, Any]  # One for each of the function's parameters.
    packing: Any
    keywords: set[str]  # The further ones that are not None. Only a package's kernel may read them.


@dataclasses.dataclass(frozen=True)
class Choice:
    kernel: str
    is_packed: bool
    own_separates: bool  # Another package's kernel would be given the boundaries of the sequences.
    why_not: str | None  # Why Stretto's is not used on any device.
    why_general: str | None = None  # Why Stretto's has no tuned kernel for the call on a GPU.
    why_general_on: Callable[[int], str | None] | None = dataclasses.field(default=None, compare=False)

    @property
    def is_ours(self) -> bool:
        is_needed = self.is_packed and not self.own_separates
        return self.why_not is None and (self.why_general is None or is_needed)

    @property
    def mixes_sequences(self) -> bool:
        return self.is_packed and not (self.is_ours or self.own_separates)

    def on(self, like: Tensor) -> "Choice":
        """A choice on the meta device, as it would be on the device of `like`."""
        if self.why_general_on is None:
            return self
        why_general = None if like.is_cpu else self.why_general_on(architecture_of(like))
        return dataclasses.replace(self, why_general=why_general)

    def describe(self, is_cpu: bool = False) -> str:
        subject = f"`{self.kernel}`" + (" of packed sequences" if self.is_packed else "")
        if not self.is_ours:
            reason = self.why_not or f"Stretto's would take the general path, as {self.why_general}"
            return f"{subject} is the model's own, because {reason}"
        if self.why_general is None:
            return f"{subject} is Stretto's, on the " + ("CPU back end" if is_cpu else "GPU")
        return f"{subject} is Stretto's, but on the general path, because {self.why_general}"


def marked(wrapper: Any) -> Marked | None:
    """Reads the function that transformers' decorator makes, if Stretto may have a substitute for it."""
    if not inspect.isfunction(wrapper) or home_of(wrapper) != CHOOSES_KERNELS:
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    names = ("func_name", "torch_function", "implementation")
    if not cells.keys() >= {*names}:
        return None
    found = Marked(*(cells[name].cell_contents for name in names))
    return found if found.kernel in SUBSTITUTES and inspect.isfunction(found.function) else None


def has_scan(kind: type[nn.Module]) -> bool:
    """Whether the forward of this class reaches a recurrence for which Stretto has a substitute."""
    functions = filter(None, map(marked, reached_from([kind.forward], kind)))
    return any(SUBSTITUTES[each.kernel].role == "scan" for each in functions)


def _on_meta(fake: Tensor) -> Tensor:
    """Its twin, with the sizes of the call that is being traced."""
    shape, strides = [*map(hint, fake.shape)], [*map(hint, fake.stride())]
    offset = hint(fake.storage_offset())
    end = offset + sum(size * stride for size, stride in zip(shape, strides, strict=True))
    twin = torch.empty(end + 1, dtype=fake.dtype, device="meta").as_strided(shape, strides, offset)
    return twin.requires_grad_(fake.requires_grad and torch.is_grad_enabled())


def _obstacle_in(launches: list[Kernel]) -> str | None:
    """A tuned call may also launch a general kernel for a small job, such as checking the boundaries."""
    if any(each.obstacle for each in launches) or all(_GENERAL_PATH in each.source for each in launches):
        return next((each.obstacle for each in launches if each.obstacle), "no tuned kernel takes this call")
    return None


def _why_general(rehearse: Callable[..., Any], architecture: int) -> str | None:
    try:
        found = rehearse(architecture=architecture)
    except ValueError as error:
        return str(error).rstrip(".")
    return _obstacle_in(found.forward) or (_obstacle_in(found.backward) if found.backward else None)


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    """A new thread has none of the modes in which Dynamo traces."""
    with ThreadPoolExecutor(1) as helper:
        return helper.submit(function, *args).result()


def _asking_the_listing(kernel: str, call: Call) -> Callable[[int], str | None]:
    """Returns a function that tells why the call would take the general path on a GPU's architecture."""
    fakes = call.packing, dict(call.arguments)
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        packing, arguments = tree_map_only(Tensor, _on_meta, fakes)
    rehearse = functools.partial(kernels, SUBSTITUTES[kernel].function, packing, **arguments)
    return functools.cache(functools.partial(_apart, _why_general, rehearse))


def _why_not(found: Marked, code: Fingerprint, call: Call, for_the_package: set[str]) -> str | None:
    tensors = [each for each in call.arguments.values() if isinstance(each, Tensor)]
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    ours = SUBSTITUTES[found.kernel]
    if call.packing is None and call.keywords & BOUNDARIES:
        return "Stretto has not seen where the model's sequences begin"
    if options := for_the_package - BOUNDARIES:
        return f"another package's kernel is given `{min(options)}`"
    if not code.is_the_librarys():
        return "it has code that is not transformers' own"
    if not all(each.dtype in FLOATING and each.device.type in ("cpu", "cuda", "meta") for each in tensors):
        return "Stretto's does not take its dtypes or its device"
    if ours.role == "mixer" and (call.packing is None or (for_the_package and not tensors[0].is_cpu)):
        return "another package has a kernel for the whole mixer"
    if ours.overwrites_state and needs_gradients:
        return "Stretto's has no gradients"
    if not computes_the_same(found.function, code, found.kernel, call.arguments):
        return "it computes something else than Stretto's"
    return None


def choose(found: Marked, code: Fingerprint, call: Call) -> Choice:
    has_package = found.implementation is not found.function
    for_the_package = call.keywords & {
        *(inspect.signature(found.implementation).parameters if has_package else ())
    }
    is_packed = call.packing is not None or bool(call.keywords & BOUNDARIES)
    why_not = _why_not(found, code, call, for_the_package)
    choice = Choice(found.kernel, is_packed, bool(for_the_package & BOUNDARIES), why_not)
    if why_not is not None or SUBSTITUTES[found.kernel].role == "mixer":
        return choice
    first = next(each for each in call.arguments.values() if isinstance(each, Tensor))
    return dataclasses.replace(choice, why_general_on=_asking_the_listing(found.kernel, call)).on(first)
