"""`torch.compile(model, backend="stretto")`, which PyTorch finds through an entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from stretto._core.precision import TRAINING_FORMATS, check_precision
from stretto._graph.fuse import fuse
from stretto._graph.options import Options


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Fuses what Stretto knows, and hands the graph to Inductor, with all options but "precision"."""
    settings = {**torch._inductor.list_mode_options(mode or "default"), **(options or {})}
    precision = settings.pop("precision", None)
    check_precision(precision, TRAINING_FORMATS)
    chosen = Options(precision, is_for_inductor=True, has_head=precision is not None, takes_attention=True)
    fuse(module, lambda _: chosen)
    compiled: Callable[..., Any] = torch._inductor.compile(module, list(inputs), options=settings)
    return compiled
