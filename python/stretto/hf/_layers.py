"""The forward of a transformers model's layers, which keeps checkpointing and the cache out of the graph."""

import functools
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache

from stretto._patching import layers
from stretto._patching.outside import PLAIN
from stretto._patching.packing import PACKING
from stretto._patching.state import patch_of
from stretto._patching.target import Target
from stretto.hf import _outside_calls, _token_rules
from stretto.hf._cache import stand_in_for
from stretto.hf._mixing import begin_compiled_layer, report_compiled_mixing, report_mixing

_outside_calls.install()
_token_rules.install()
_NO_OBJECTS = (*PLAIN, tuple, list, dict)


def _prepare(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Any, tuple[Any, ...]]:
    _outside_calls.note_wanted_outputs()
    objects = [each for each in (*args, *kwargs.values()) if not isinstance(each, _NO_OBJECTS)]
    for index, cache in enumerate(objects):
        if isinstance(cache, Cache):
            stand_in = objects[index] = stand_in_for(cache, module)
            args = tuple(stand_in if each is cache else each for each in args)
            kwargs = {name: stand_in if each is cache else each for name, each in kwargs.items()}
    return args, kwargs, tuple(objects)


def _call(module: nn.Module, function: Any, kwargs: dict[str, Any], *args: Any) -> Any:
    patch = patch_of(module)
    has_scan = patch is not None and patch.target.has_scan
    if not has_scan and PACKING in kwargs:
        kwargs = {name: each for name, each in kwargs.items() if name != PACKING}
    is_traced_pack = torch.compiler.is_dynamo_compiling() and PACKING in kwargs
    if is_traced_pack:
        begin_compiled_layer()
    result = layers.call(module, function, args, kwargs, _prepare)
    if is_traced_pack and patch is not None:
        report_compiled_mixing(module, kwargs, patch.options.strict)
    elif has_scan and not torch.compiler.is_compiling():
        report_mixing(module, kwargs)
    return result


def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    function = type(self).forward
    # Older transformers checkpoints around a layer's call, and newer in a wrapper of its forward.
    checkpoints = getattr(self, "gradient_checkpointing", False) and self.training and torch.is_grad_enabled()
    if (
        not checkpoints
        or getattr(function, "__code__", forward.__code__).co_name != "forward_with_checkpointing"
    ):
        return _call(self, function, kwargs, *args)
    if kwargs.get("use_cache"):
        kwargs["use_cache"] = False
    if not self._can_checkpoint_with_cache:
        # The second run would add to the cache again.
        kwargs = {name: None if isinstance(each, Cache) else each for name, each in kwargs.items()}
    return self._gradient_checkpointing_func(
        functools.partial(_call, self, function.__wrapped__, kwargs), *args
    )


LAYER = Target("a layer", "layer", forward, has_layer_gemms=True, is_traced=True)
NORM = Target("the final norm", "final norm", forward, is_traced=True)
