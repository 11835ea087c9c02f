"""Sees each call that Dynamo is about to trace for `patch`, and keeps some out of the graph.

Dynamo's public decorators would change a function for every torch.compile in the process. So this wraps two
methods of its translator, which behave as before outside a patched layer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.builder import wrap_fx_proxy

from stretto._patching import choices, recurrences
from stretto._patching.compiled import is_in_patched_layer
from stretto._patching.outside import current, marked
from stretto._patching.probing import results_of, tensors_in, varies
from stretto._patching.quantized import four_bit_forward, is_four_bit_forward
from stretto._patching.substitution import as_substitute
from stretto._patching.variables import NoArgumentError, arguments_of, function_of, unpacked

_MAX_UNROLLED = 32
_ENCODER = nn.TransformerEncoder.forward.__code__
_trace_call: Any = InstructionTranslatorBase.call_function
_trace_inside: Any = InstructionTranslatorBase.inline_user_function_return


def _reference_for(translator: Any) -> Any:
    """The model's own function, if the caller is about to call it or a kernel that stands for it."""
    if translator.f_globals.get("__name__") != choices.CHOOSES_KERNELS:
        return None
    return getattr(getattr(getattr(translator, "funcvar", None), "fn", None), "__wrapped__", None)


def _as_one_node(translator: Any, callee: Any, args: Any, kwargs: Any) -> Any:
    """Returns the variable for the call's result, or None if Dynamo is to trace the call."""
    if (function := function_of(callee)) is None:
        return None
    reference = _reference_for(translator)
    if reference is None and not recurrences.loops(function):
        return None
    try:
        fakes = arguments_of(args, kwargs, as_fake=True)
    except NoArgumentError:
        return None
    tensors: list[Tensor] = tensors_in(*fakes)
    if not tensors:
        return None
    # A kernel cannot run on the meta device, where the model's function says what it would return.
    probed = reference if reference is not None and tensors[0].device.type == "meta" else function
    is_kernel = reference not in (None, probed)
    if not (is_kernel or recurrences.only_computes(probed)):
        return None
    if (results := results_of(probed, *fakes, is_kernel)) is None:
        return None
    install_guard(callee.source.make_guard(GuardBuilder.ID_MATCH))
    arguments = recurrences.number_of(function), tuple(results), *arguments_of(args, kwargs, as_fake=False)
    return wrap_fx_proxy(
        translator, translator.output.create_proxy("call_function", recurrences.recurrence, arguments, {})
    )


def _is_long(bounds: Any) -> bool:
    """Whether unrolling a range would take long, or would hold for only one length."""
    try:
        numbers = [unpacked(each, as_fake=True) for each in bounds]
    except NoArgumentError:
        return False
    if any(isinstance(each, Tensor) or varies(each) for each in numbers):
        return True
    return len(range(*map(int, numbers))) > _MAX_UNROLLED


def _reason_to_stop(translator: Any, callee: Any, args: Any) -> str | None:
    if vars(callee).get("fn") is range and _is_long(args):
        return "it has a loop over its input that cannot be taken out of the graph"
    # It asks this only where it may drop the padding, which gives other values there than a trace would.
    if translator.f_code is _ENCODER and vars(callee).get("value") is torch.compiler.is_compiling:
        return "nn.TransformerEncoder may skip its padding"
    return None


def _call_function(translator: Any, callee: Any, args: Any, kwargs: Any) -> None:
    is_ours = current.is_tracing or is_in_patched_layer()
    if is_ours and (result := as_substitute(translator, callee.realize(), args, kwargs)) is not None:
        translator.push(result)
        return
    if current.is_tracing:
        callee = callee.realize()
        if (reason := _reason_to_stop(translator, callee, args)) is not None:
            raise RuntimeError(marked(reason))
        # Dynamo 2.11 claims to be exporting, and transformers would then pass over its kernels.
        asks_if_exporting = vars(callee).get("value") is torch.compiler.is_exporting
        result = (
            variables.ConstantVariable.create(False)
            if asks_if_exporting
            else _as_one_node(translator, callee, args, kwargs)
        )
        if result is not None:
            translator.push(result)
            return
    _trace_call(translator, callee, args, kwargs)


def _inline(translator: Any, callee: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> Any:
    """A module's forward comes here without a call in the code."""
    code = getattr(vars(callee).get("fn"), "__code__", None)
    is_four_bit = (
        code is not None and is_four_bit_forward(code) and translator.f_code is not four_bit_forward.__code__
    )
    if is_four_bit and (current.is_tracing or is_in_patched_layer()):
        callee = variables.UserFunctionVariable(four_bit_forward)  # type: ignore[arg-type]
    return _trace_inside(translator, callee, args, kwargs, *more, **options)


def install() -> None:
    InstructionTranslatorBase.inline_user_function_return = _inline  # type: ignore[method-assign, assignment]
    InstructionTranslatorBase.call_function = _call_function  # type: ignore[method-assign, assignment]
