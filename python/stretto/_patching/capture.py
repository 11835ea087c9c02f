"""Has Dynamo capture a module's forward as one graph. Guards notice any later change to it."""

import contextlib
import functools
import gc
import itertools
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves

from stretto._graph.options import Options
from stretto._patching import interception
from stretto._patching.fsdp import letting_dynamo_in
from stretto._patching.fused_graph import FusedGraph, RefusedGraphError
from stretto._patching.guards import CodeGuard
from stretto._patching.outside import current, marked_in
from stretto._patching.padding import run_on, tokens_in
from stretto._patching.quantized import is_decoding
from stretto._patching.rehearsal import report_general_path
from stretto._patching.state import Patch

MISS = object()
SWITCHED_OFF = "torch.compile is switched off"
_NO_LIMIT = 2**20  # `layers.py` limits the traces of each module instead.
_MAX_IMMORTAL_OBJECTS = 2000  # Python 3.12 counts a few hundred of these as frozen.
_SETTINGS = {
    # By default Dynamo misses a later hook, a swapped class, a new default and a cast or frozen weight.
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "side_effect_replay_policy": "warn",
    "specialize_float": True,
    "suppress_errors": False,
    "recompile_limit": _NO_LIMIT,
    "accumulated_recompile_limit": _NO_LIMIT,
    # Filling this cache makes a trace with symbolic sizes a quarter slower, and the next trace cannot use it.
    "fake_tensor_cache_enabled": False,
    # The graph is never compiled, so DDP's hooks fire as usual and it need not be split.
    "optimize_ddp": False,
}
_SIDE_EFFECTS = "While compiling, we found certain side effects"
# A layer may leave something for the next in an argument, as Gemma4 does. And the `kernels` package sets one
# variable around each attention module, and then restores it.
_ONLY_HARMLESS = _SIDE_EFFECTS + r"""[^[]*\[("(L\['(kw)?args'][^"]*|[^"]*_ACTIVE_KERNEL_FUNCS)"(, )?)+]$"""
_numbers = itertools.count()
interception.install()


class CaptureError(Exception):
    """Nothing of the module has run."""


class LimitError(CaptureError):
    """The module does something ordinary that a graph cannot, so there is nothing for the user to mend."""


def _call(function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return MISS
    return function(module, *args, **kwargs)


def _run_graph(graph: FusedGraph, *inputs: Any) -> Any:
    patch: Patch = current.patch
    current.is_tracing, patch.graph = False, graph
    report_general_path(patch, graph.prepare(inputs))
    tokens = tokens_in(current.objects)
    run: Any = graph if tokens is None else functools.partial(run_on, tokens, patch, graph)
    if not current.modes:
        return run(*inputs)
    for mode in current.modes:
        _push_mode(mode)
    try:
        return run(*inputs)
    finally:
        for _ in current.modes:
            _pop_mode()


def _reason_of(error: BaseException) -> str:
    if isinstance(inner := getattr(error, "inner_exception", None), RefusedGraphError):
        return str(inner)
    if _SIDE_EFFECTS in str(error):
        return "it changes Python state"
    return f"Dynamo cannot trace it ({str(error).strip().splitlines()[0].rstrip('.')})"


@contextlib.contextmanager
def _collecting_garbage() -> Iterator[None]:
    """A trace leaves cycles that hold the model. Freezing all older objects makes their collection quick."""
    may_freeze = gc.get_freeze_count() < _MAX_IMMORTAL_OBJECTS
    if may_freeze:
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        if may_freeze:
            gc.unfreeze()


class Capture:
    """The graphs of all modules that have one class, the same shapes of weights and the same options."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._start_over()

    def _start_over(self) -> None:
        # Dynamo keeps its graphs, and what it has learnt about dynamic shapes, with a function's code.
        code = _call.__code__.replace(co_name=f"stretto_module_{next(_numbers)}")
        function = types.FunctionType(code, globals())
        self._run_known = torch._dynamo.run(function)  # type: ignore[no-untyped-call]
        self._trace = torch.compile(function, backend=self._backend, fullgraph=True)
        self._guard = CodeGuard()

    def _backend(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        graph = FusedGraph(module, self._options, tuple(dict.fromkeys(current.choices)))
        self._guard.watch(current.module)
        return lambda *inputs: _run_graph(graph, *inputs)

    def _trace_and_run(self, *arguments: Any) -> Any:
        # Layers then share a graph, though each passes its own index to the cache.
        indices = torch.compiler.config.patch(dynamic_sources=r".*\.layer_idx")  # type: ignore[attr-defined]
        current.is_tracing, current.choices = True, []
        for each in tree_leaves(arguments) if current.varying_size else ():
            if isinstance(each, torch.Tensor) and current.varying_size in each.shape:
                torch._dynamo.maybe_mark_dynamic(each, each.shape.index(current.varying_size))
        try:
            with (
                _collecting_garbage(),
                letting_dynamo_in(current.module),
                torch._dynamo.config.patch(_SETTINGS),
                indices,
                warnings.catch_warnings(),
            ):
                # Code that logs or counts must run as written, or it would be traced again in every call.
                warnings.filterwarnings("error", _SIDE_EFFECTS)
                warnings.filterwarnings("ignore", _ONLY_HARMLESS)
                result = self._trace(*arguments)
        except Exception as error:
            if not current.is_tracing:
                raise
            if (reason := marked_in(error)) is not None:
                raise LimitError(reason) from error
            raise CaptureError(_reason_of(error)) from error
        if result is MISS:
            self._start_over()  # Dynamo has marked this code as never to be traced.
            raise CaptureError(SWITCHED_OFF)
        return result

    def call(
        self,
        patch: Patch,
        function: Callable[..., Any],
        module: nn.Module,
        args: Any,
        kwargs: Any,
        objects: tuple[Any, ...],
        traces: bool = False,
    ) -> Any:
        """Runs `function(module, *args, **kwargs)` as a graph. Unless it `traces`, it may return `MISS`."""
        if not self._guard.holds():
            self._start_over()
        before = current.module, current.objects, current.patch, current.modes, current.is_tracing
        current.module, current.objects, current.patch, current.modes = module, objects, patch, ()
        current.is_decoding = is_decoding(module, args, kwargs)
        run = self._trace_and_run if traces else self._run_known
        try:
            if not torch._C._len_torch_dispatch_stack():
                return run(function, module, args, kwargs)
            # Dynamo gives up under a dispatch mode, such as a FLOP counter. The graph runs under it again.
            with _disable_current_modes() as current.modes:
                return run(function, module, args, kwargs)
        finally:
            current.module, current.objects, current.patch, current.modes, current.is_tracing = before


@functools.cache
def _capture_for(kind: Any, shapes: tuple[torch.Size, ...], options: Options) -> Capture:
    return Capture(options)


def capture_of(module: nn.Module, options: Options) -> Capture:
    kind: Any = type(module)
    return _capture_for(kind, tuple(each.shape for each in module.parameters() if not is_lazy(each)), options)
