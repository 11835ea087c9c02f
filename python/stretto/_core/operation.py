"""The operations that python/binding/ defines, each with its PyTorch operator.

A call is a dictionary of arguments by name. An eager call goes straight to C++, because the dispatcher would
cost more than the rest of it. While something traces or counts operators, it goes through the operator.
"""

import ast
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.flop_counter import register_flop_formula

from stretto import _native
from stretto._core import runtime
from stretto._core.precision import DTYPE_NAMES, DTYPES_BY_NAME
from stretto._core.runtime import Arguments
from stretto._packed import Packed, flattened, rebuilt

# Maps an output's name to its runtime.Spec, or to a list of those.
Specs = dict[str, Any]
# Counts the multiplications in the GEMMs that plain PyTorch would run for a call. Work that is repeated to
# save memory does not count, as in model FLOPs utilization.
Multiplications = Callable[[Arguments], int]

_unquoted = functools.lru_cache(maxsize=1024)(ast.literal_eval)
_SHORTCUTS = torch.library.Library("stretto", "IMPL")
_Key = torch.DispatchKey


def elements(tensor: Tensor | Packed | None) -> int:
    return 0 if tensor is None else math.prod(tensor.shape)


def rows_of(tensor: Tensor) -> int:
    return math.prod(tensor.shape[:-1])


def _add_shortcut(operator: Any, run: Callable[..., Any], device_key: Any, autograd_key: Any) -> None:
    """Lets a call with ordinary tensors and gradients turned off, as in compiled code, go straight to `run`.

    `custom_op` has a Python kernel for autograd, one for version counters and one for the device, and the
    dispatcher converts every argument on the way into and out of each. All other calls still go through them.
    """
    in_full = torch.library.get_kernel(operator, autograd_key)
    mutated = [place for place, each in enumerate(operator._schema.arguments) if each.is_write]

    # Each operation on a set of keys takes several microseconds.
    @functools.cache
    def is_ordinary(bits: int) -> bool:
        keys = torch.DispatchKeySet.from_raw_repr(bits)
        return bool(
            keys.remove(autograd_key).remove(_Key.ADInplaceOrView).highestPriorityTypeId() == device_key
        )

    @torch.compiler.disable
    def kernel(keys: Any, *values: Any) -> Any:
        if torch.is_grad_enabled() or not is_ordinary(keys.raw_repr()):
            return in_full.call_boxed(keys, *values)
        for place in mutated:
            tensors = values[place] if type(values[place]) is list else [values[place]]
            increment_version([each for each in tensors if each is not None])
        return run(*values)

    _SHORTCUTS.impl(operator, kernel, autograd_key.name, with_keyset=True)


class _Operator:
    """A PyTorch operator whose schema has the given fields, in their order."""

    def __init__(self, operation: str, fields: Sequence[_native.Field], extra: Mapping[str, str]) -> None:
        self.name = operation
        self._first = fields[0].name
        self._programs = [each.name for each in fields if each.is_program]
        # Each maps to whether it is a list.
        self._quantizable = {each.name: "[]" in each.type for each in fields if each.may_be_quantized}
        self._types = {each.name: each.type for each in fields}
        self._defaults = {each.name: each.default for each in fields}
        for name in self._quantizable:
            extra = {**extra, f"{name}_scales": "Tensor?[]", f"{name}_layout": "int[]"}
        self._types |= extra
        self._defaults |= dict.fromkeys(extra, ())

    def _register(
        self,
        name: str,
        run: Callable[[Arguments], Any],
        describe: Callable[[Arguments], Any],
        returns: str,
        mutated: Sequence[str],
        multiplications: Multiplications | None,
    ) -> None:
        types = dict(self._types)
        for number, each in enumerate(mutated):
            types[each] = types[each].replace("Tensor", f"Tensor(a{number}!)")
        parameters = ", ".join(f"{kind} {each}" for each, kind in types.items())

        def kernel(*values: Any) -> Any:
            return run(self._named(values))

        operator = torch.library.custom_op(
            f"stretto::{name}", kernel, mutates_args=mutated, schema=f"({parameters}) -> ({returns})"
        )
        operator.register_fake(lambda *values: describe(self._named(values)))
        packet = getattr(torch.ops.stretto, name)
        self._operator = packet.default
        _add_shortcut(self._operator, kernel, _Key.CPU, _Key.AutogradCPU)
        _add_shortcut(self._operator, kernel, _Key.CUDA, _Key.AutogradCUDA)
        if multiplications is not None:
            register_flop_formula(packet, get_raw=True)(
                lambda *values, **_: 2 * multiplications(self._named(values))
            )

    def _first_tensor(self, arguments: Arguments) -> Tensor:
        first = arguments[self._first]
        if type(first) is list:
            first = first[0]
        return first.codes if type(first) is Packed else first

    def _dispatch(self, arguments: Arguments) -> Any:
        runtime.refuse_jit_trace()
        values = {**self._defaults, **arguments}
        for name in self._programs:
            # On a GPU, Inductor copies the arguments into comments of its code, which a line break would end.
            values[name] = None if values[name] is None else repr(values[name])
        for name, is_list in self._quantizable.items():
            weights = values[name] if is_list else [values[name]]
            tensors, values[f"{name}_layout"] = flattened(weights)
            values[name] = tensors[: len(weights)] if is_list else tensors[0]
            values[f"{name}_scales"] = tensors[len(weights) :]
        return self._operator(*values.values())

    def _named(self, values: Sequence[Any]) -> Arguments:
        """Undoes what `_dispatch` does to the arguments."""
        arguments = dict(zip(self._defaults, values, strict=True))
        for name in self._programs:
            arguments[name] = arguments[name] and _unquoted(arguments[name])
        for name, is_list in self._quantizable.items():
            scales, layout = arguments.pop(f"{name}_scales"), arguments.pop(f"{name}_layout")
            if layout:
                weights = rebuilt([*(arguments[name] if is_list else [arguments[name]]), *scales], layout)
                arguments[name] = weights if is_list else weights[0]
        return arguments


class Operation(_Operator):
    """An operation that returns new tensors by name, and mutates nothing. An absent output may be left out.

    Args:
        name: that of its definition in python/binding/, and of its operator in `torch.ops.stretto`.
        multiplications: for `FlopCounterMode`.
        specs: takes the place of C++'s shapes, for outputs that are no matrices. C++ still checks them.
        shaped_like: outputs that get the shape of an argument, which spares reshaping their matrices.
    """

    def __init__(
        self,
        name: str,
        multiplications: Multiplications | None = None,
        specs: Callable[[Arguments], Specs] | None = None,
        shaped_like: Mapping[str, str] | None = None,
    ) -> None:
        fields = _native.fields(name)
        super().__init__(name, [each for each in fields if not each.is_output], self._extra_arguments())
        self._specs, self._shaped_like = specs, dict(shaped_like or {})
        returned = self._returned({each.name: each.type for each in fields if each.is_output})
        self._outputs = list(returned)
        self._empty: list[Any] = [[] if "[]" in kind else None for kind in returned.values()]
        returns = ", ".join(f"{kind} {each}" for each, kind in returned.items())
        self._register(name, self._run_operator, self._describe, returns, (), multiplications)

    def __call__(self, arguments: Arguments) -> dict[str, Any]:
        if not runtime.is_traced(self._first_tensor(arguments)):
            return self._run(arguments)
        found = self._dispatch(arguments)
        return dict(zip(self._outputs, found if len(self._outputs) > 1 else [found], strict=True))

    def check(self, arguments: Arguments) -> None:
        """Raises what the call would, going by shapes alone. Use it before a costly copy of an argument."""
        if not torch.compiler.is_compiling():
            _native.output_specs(self.name, arguments)

    def _extra_arguments(self) -> dict[str, str]:
        return {}

    def _returned(self, outputs: dict[str, str]) -> dict[str, str]:
        return {name: kind for name, kind in outputs.items() if kind.startswith("Tensor")}

    def _checked_specs(self, arguments: Arguments) -> Specs:
        specs = _native.output_specs(self.name, arguments)
        for output, argument in self._shaped_like.items():
            specs[output] = arguments[argument].shape, specs[output][1]
        return specs

    def _run(self, arguments: Arguments) -> dict[str, Any]:
        first, specs = self._first_tensor(arguments), self._checked_specs(arguments)
        outputs = allocate_named(specs if self._specs is None else self._specs(arguments), first)
        runtime.launch(self.name, first, {**arguments, **outputs})
        return outputs

    def _run_operator(self, arguments: Arguments) -> Any:
        return self._in_order(self._run(arguments))

    def _describe(self, arguments: Arguments) -> Any:
        specs = self._checked_specs(arguments) if self._specs is None else self._specs(arguments)
        return self._in_order(allocate_named(specs, self._first_tensor(arguments), is_fake=True))

    def _in_order(self, outputs: dict[str, Any]) -> Any:
        found = tuple(map(outputs.get, self._outputs, self._empty))
        return found if len(found) > 1 else found[0]


class InPlaceOperation(_Operator):
    """An operation that is given its outputs, which its operator declares as mutated.

    `operator` is the operator's name, if `name` is taken by one that returns new tensors.
    """

    def __init__(
        self, name: str, multiplications: Multiplications | None = None, operator: str | None = None
    ) -> None:
        fields = _native.fields(name)
        super().__init__(name, fields, {})
        mutated = [each.name for each in fields if each.is_output and each.type.startswith("Tensor")]
        self._register(operator or name, self._run, lambda _: None, "", mutated, multiplications)

    def __call__(self, arguments: Arguments) -> None:
        if not runtime.is_traced(self._first_tensor(arguments)):
            return self._run(arguments)
        with torch.no_grad():
            self._dispatch(arguments)

    def _run(self, arguments: Arguments) -> None:
        runtime.launch(self.name, self._first_tensor(arguments), arguments)


class BackwardOperation(Operation):
    """An operation that returns the gradient `d_x` for each argument `x` that is wanted.

    A gradient has the shape of its argument. Entry 2 of a list `operands` goes by the name "operands.2".

    Args:
        joined: weights whose gradients are the rows of one tensor, which a single GEMM then fills. The
            operator returns that tensor under the key's name, as its results must not share memory.
    """

    def __init__(
        self,
        name: str,
        multiplications: Multiplications | None = None,
        joined: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._joined = dict(joined or {})
        self._members = [each for names in self._joined.values() for each in names]
        super().__init__(name, multiplications)

    def gradients(self, arguments: Arguments, wanted: dict[str, torch.dtype]) -> dict[str, Any]:
        """`wanted` has the dtype of each gradient to compute, by its argument's name."""
        first = self._first_tensor(arguments)
        if not runtime.is_traced(first):
            gradients = self._split(self.allocate(arguments, wanted), arguments, wanted)
            runtime.launch(self.name, first, {**arguments, **gradients})
            return gradients
        dtypes = [DTYPE_NAMES[each] for each in wanted.values()]
        found = self({**arguments, "wanted": list(wanted), "wanted_dtypes": dtypes})
        return self._split(found, arguments, wanted)

    def allocate(
        self, arguments: Arguments, wanted: dict[str, torch.dtype], is_fake: bool = False
    ) -> dict[str, Any]:
        specs: Specs = {}
        for key, dtype in wanted.items():
            name, _, index = key.partition(".")
            if index:
                entries = specs.setdefault(f"d_{name}", [None] * len(arguments[name]))
                entries[int(index)] = (arguments[name][int(index)].shape, dtype)
            elif name not in self._members:
                specs[f"d_{name}"] = self._spec_of(name, arguments, dtype)
        for together, names in self._joined.items():
            if trained := [name for name in names if name in wanted]:
                shapes = [arguments[name].shape for name in trained]
                specs[together] = ((sum(rows for rows, _ in shapes), shapes[0][1]), wanted[trained[0]])
        return allocate_named(specs, self._first_tensor(arguments), is_fake)

    def _spec_of(self, name: str, arguments: Arguments, dtype: torch.dtype) -> runtime.Spec:
        return arguments[name].shape, dtype

    def _split(
        self, found: dict[str, Any], arguments: Arguments, wanted: dict[str, torch.dtype]
    ) -> dict[str, Any]:
        gradients = {name: each for name, each in found.items() if name not in self._joined}
        for together, names in self._joined.items():
            if trained := [name for name in names if name in wanted]:
                parts = found[together].split_with_sizes([arguments[name].shape[0] for name in trained])
                for name, part in zip(trained, parts, strict=True):
                    gradients[f"d_{name}"] = part
        return gradients

    def _extra_arguments(self) -> dict[str, str]:
        return {"wanted": "str[]", "wanted_dtypes": "str[]"}

    def _returned(self, outputs: dict[str, str]) -> dict[str, str]:
        alone = {name: kind for name, kind in outputs.items() if name[2:] not in self._members}
        return super()._returned(alone | dict.fromkeys(self._joined, "Tensor?"))

    def _run(self, arguments: Arguments) -> dict[str, Any]:
        wanted = _pop_wanted(arguments)
        found = self.allocate(arguments, wanted)
        gradients = self._split(found, arguments, wanted)
        runtime.launch(self.name, self._first_tensor(arguments), {**arguments, **gradients})
        return found

    def _describe(self, arguments: Arguments) -> Any:
        return self._in_order(self.allocate(arguments, _pop_wanted(arguments), is_fake=True))


def _pop_wanted(arguments: Arguments) -> dict[str, torch.dtype]:
    dtypes = [DTYPES_BY_NAME[each] for each in arguments.pop("wanted_dtypes")]
    return dict(zip(arguments.pop("wanted"), dtypes, strict=True))


def allocate_named(specs: Specs, first: Tensor, is_fake: bool = False) -> dict[str, Any]:
    """Allocates on the device of `first`."""
    device = first.device if is_fake else runtime.device_of(first)
    if list not in map(type, specs.values()):
        return dict(zip(specs, runtime.allocate(list(specs.values()), device), strict=True))
    return {
        name: runtime.allocate(spec, device) if type(spec) is list else runtime.allocate([spec], device)[0]
        for name, spec in specs.items()
    }
