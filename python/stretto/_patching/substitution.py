"""Puts Stretto's recurrence or convolution into the graph that Dynamo is tracing, where it is chosen."""

import inspect
from typing import Any

from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables.builder import wrap_fx_proxy

from stretto._core.runtime import settings
from stretto._patching.choices import Call, choose, marked
from stretto._patching.equivalence import Fingerprint
from stretto._patching.outside import current
from stretto._patching.packing import PACKING, warn_of_mixing
from stretto._patching.substitutes import SUBSTITUTES, overwriting_substitute, substitute
from stretto._patching.variables import NoArgumentError, function_of, is_none, specialised, unpacked


def _guard(code: Fingerprint) -> None:
    """Dynamo does not trace a function that has a substitute, and so would miss a change to it."""
    is_forced = settings.force_general_path

    def holds(_: Any) -> bool:
        return code.holds() and settings.force_general_path == is_forced

    def add(builder: Any, _: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, ["a recurrence is as Stretto compared it"], None)

    install_guard(GlobalStateSource().make_guard(add))


def _read(function: Any, args: Any, kwargs: Any) -> tuple[Call, dict[str, Any]]:
    """Also returns the variables of the function's own parameters."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in parameters}).arguments
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    call = Call(
        defaults | {name: specialised(each) for name, each in bound.items()},
        specialised(kwargs[PACKING]) if PACKING in kwargs else None,
        {name for name, each in kwargs.items() if name not in parameters and not is_none(each)},
    )
    return call, bound


def as_substitute(translator: Any, callee: Any, args: Any, kwargs: Any) -> Any:
    """Returns the variable for the result of Stretto's function, or None if the model's own is to run."""
    if (found := marked(function_of(callee))) is None:
        return None
    try:
        call, bound = _read(found.function, args, kwargs)
    except (TypeError, NoArgumentError):
        return None
    ours = SUBSTITUTES[found.kernel]
    code = Fingerprint(found.function, [each for each in call.arguments.values() if isinstance(each, str)])
    choice = choose(found, code, call)
    # Without a package's kernel, the function for a whole mixer computes nothing.
    computes = ours.role != "mixer" or not (choice.is_ours or found.implementation is found.function)
    if computes and current.is_tracing:
        current.choices.append(choice)
    elif computes and call.packing is not None:
        current.compiled_choices.append(choice)
        if choice.mixes_sequences:
            warn_of_mixing(choice.describe())
    if choice.why_not is None:
        install_guard(callee.source.make_guard(GuardBuilder.ID_MATCH))
        _guard(code)
    if not choice.is_ours:
        return None
    if not computes:
        return variables.ConstantVariable.create(None)
    packing = unpacked(kwargs[PACKING], as_fake=False) if PACKING in kwargs else None
    arguments = {
        name: unpacked(bound[name], as_fake=False) if isinstance(each, Tensor) else each
        for name, each in call.arguments.items()
    }
    function = overwriting_substitute if ours.overwrites_state else substitute
    node = translator.output.create_proxy("call_function", function, (found.kernel, packing, arguments), {})
    return wrap_fx_proxy(translator, node)
