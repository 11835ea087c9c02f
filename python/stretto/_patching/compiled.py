"""Under the user's own torch.compile, a patched layer is traced as written, and fused before the back end."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule, Node
from torch.fx.traceback import annotate, get_current_meta

from stretto._graph.fuse import fuse
from stretto._graph.options import Options

_KEY = "stretto"


def _options_of(node: Node) -> Options | None:
    found = node.meta.get("custom", {}).get(_KEY)
    return None if found is None else Options(*found)


def is_in_patched_layer() -> bool:
    """Whether that is where the user's torch.compile is in its trace."""
    return _KEY in get_current_meta().get("custom", ())


def _fuse_annotated(module: GraphModule) -> None:
    fuse(module, _options_of)


@torch.compiler.assume_constant_result
def _fuse_when_complete() -> None:
    """No public interface reaches a graph between Dynamo and a back end that the user chose."""
    output = InstructionTranslator.current_tx().output
    if _fuse_annotated not in output.register_finalizer_fns:
        output.add_graph_finalizer(_fuse_annotated)


def call_under_compile(
    options: Options, function: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
) -> Any:
    _fuse_when_complete()
    with annotate({_KEY: tuple(options)}):
        return function(module, *args, **kwargs)
