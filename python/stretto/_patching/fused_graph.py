"""A graph that Dynamo captured from a module, after the pass. It runs as ordinary Python."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from stretto._core.arguments import autocast_dtype, on_meta
from stretto._core.kernel_listing import architecture_of
from stretto._core.runtime import exactly, settings
from stretto._graph.fuse import fuse
from stretto._graph.invariance import invariance_of
from stretto._graph.nodes import changes_mode, name_of
from stretto._graph.options import Options
from stretto._graph.summary import summary_of
from stretto._graph.unpadded import Unpadded, without_padding
from stretto._patching import rehearsal
from stretto._patching.choices import Choice
from stretto._patching.outside import unknown
from stretto._patching.tensor_parallel import share_all_reduces


class RefusedGraphError(Exception):
    """As plain Python, the graph would not do what the module does."""


def _check(node: Node) -> None:
    # A custom backward pass would be frozen as it was traced, and flex_attention needs a compiler.
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        is_function = node.target.name() == "autograd_function_apply"
        raise RefusedGraphError("it uses " + ("an autograd.Function" if is_function else node.target.name()))
    if node.target is unknown and any(name_of(user) is not None for user in node.users):
        raise RefusedGraphError("it computes with the weights that attention returns")


@contextlib.contextmanager
def _restoring_modes() -> Iterator[None]:
    """A graph enters and leaves a mode in two separate nodes, so an error between them would leave it on."""
    has_gradients, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting()
    autocasts = [
        (each, torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")
    ]
    try:
        yield
    finally:
        torch.set_grad_enabled(has_gradients)
        for device, is_enabled, dtype in autocasts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        while (left := torch.autocast_decrement_nesting()) >= depth:
            continue
        if left == 0:
            torch.clear_autocast_cache()


class FusedGraph:
    def __init__(self, module: GraphModule, options: Options, choices: tuple[Choice, ...]) -> None:
        self.choices = choices
        for node in module.graph.nodes:
            _check(node)
        self._changes_mode = any(map(changes_mode, module.graph.nodes))
        share_all_reduces(module.graph)
        fuse(module, lambda _: options)
        _LazyGraphModule.force_recompile(module)  # Otherwise each call would go through `nn.Module.__call__`.
        self.summary = summary_of(module.graph)
        self.invariance = invariance_of(module.graph) if options.is_exact else None
        self._module, self._is_exact = module, options.is_exact
        self._forward = functools.partial(exactly, module.forward) if options.is_exact else module.forward
        self._stand_ins: list[Any] = []
        # Why its GEMMs take the general path, for each architecture and each state of `general_path()`.
        self._obstacles: dict[Any, list[str]] = {}

    def _remember(self, inputs: tuple[Any, ...]) -> None:
        """Dynamo's guards keep the dtypes, the device and the mode the same in all calls of one graph."""
        with torch.inference_mode(False):
            self._stand_ins = [on_meta(each) if isinstance(each, Tensor) else each for each in inputs]
        first = next((each for each in inputs if isinstance(each, Tensor) and each.dim()), torch.empty(0))
        self._mode = torch.is_grad_enabled(), autocast_dtype(first)
        self._architecture, self._is_meta = architecture_of(first), first.is_meta
        self._like = first.new_empty(0).detach()

    def _rehearse(self, *inputs: Any) -> Any:
        with rehearsal.AutocastOnMeta():
            return self._forward(*inputs)

    def general_path_reasons(self, compiles: bool = False) -> list[str]:
        key = settings.force_general_path, compiles
        if key not in self._obstacles:
            self._obstacles[key] = rehearsal.rehearse_apart(
                self._mode, self._architecture, compiles, self._rehearse, *self._stand_ins
            )
        return self._obstacles[key]

    def prepare(self, inputs: tuple[Any, ...]) -> list[str]:
        """Starts to compile its kernels before the first call. Returns `general_path_reasons`."""
        if not self._stand_ins:
            self._remember(inputs)
        return self.general_path_reasons(compiles=True) if rehearsal.needs_kernels(self._like) else []

    @functools.cached_property
    def unpadded(self) -> Unpadded | None:
        return without_padding(self._module)

    def run_unpadded(self, *inputs: Any) -> Any:
        assert self.unpadded is not None
        forward = self.unpadded.forward
        with _restoring_modes() if self._changes_mode else contextlib.nullcontext():
            return exactly(forward, *inputs) if self._is_exact else forward(*inputs)

    def __call__(self, *inputs: Any) -> Any:
        if not (self._is_meta or self._changes_mode):
            return self._forward(*inputs)
        with _restoring_modes(), rehearsal.AutocastOnMeta() if self._is_meta else contextlib.nullcontext():
            return self._forward(*inputs)
