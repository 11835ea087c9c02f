"""The PyTorch functions that an epilogue may use. One entry serves `torch.*`, `F.*` and the method."""

import math
from collections.abc import Callable
from typing import Any

import torch

from stretto._tracing import columns, norms, reductions, shapes
from stretto._tracing.dropout import dropout
from stretto._tracing.elementwise import (
    AUTOCAST_FP32,
    BOOL,
    FLOAT,
    SAME,
    cast,
    common_dtype,
    copy_of,
    overwrite,
    record,
    result_dtype,
    trace_of,
    truncated,
)
from stretto._tracing.errors import unsupported
from stretto._tracing.integers import is_integer
from stretto._tracing.reductions import Dims
from stretto._tracing.trace import NATIVE_DTYPES
from stretto._tracing.traced import TRAINED, Traced

Function = Callable[..., Any]

# Exponents for which src/program/value.cpp has something cheaper than pow.
_CHEAP_POWERS = (1, 2, 3, 4, 0.5, -0.5, -1, -2)


def _clamp_passes_gradient_at_bound() -> bool:
    """Whether the installed PyTorch's `clamp` passes the whole gradient where its input equals a bound.

    PyTorch 2.11 does. In 2.16 none passes if the bound is a number, and half if it is a tensor.
    """
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), device="cpu", requires_grad=True)
        # Calling the node by hand leaves autograd's threads unstarted, so the process can still fork.
        node: Any = one.clamp(min=1).grad_fn
        return bool(node(one.detach()) == 1)


_CLAMP_PASSES_GRADIENT_AT_BOUND = _clamp_passes_gradient_at_bound()


def _unary(name: str, rule: int) -> Function:
    return lambda input: record(name, (input,), rule)


def _binary(name: str, rule: int) -> Function:
    return lambda input, other: record(name, (input, other), rule)


def _round(input: Any, *, decimals: int = 0) -> Any:
    if decimals != 0:
        raise unsupported(
            "`round` takes no `decimals` in an epilogue.",
            "Write `(x * 10**decimals).round() / 10**decimals`.",
        )
    return record("round", (input,), SAME)


def _activation(name: str) -> Function:
    def apply(input: Any, inplace: bool = False) -> Any:
        is_whole = name == "relu" and is_integer(input.dtype)
        result = record("maximum", (input, 0)) if is_whole else record(name, (input,), FLOAT)
        return overwrite(input, result) if inplace else result

    return apply


def _reduction(name: str, rule: int) -> Function:
    def apply(
        input: Any,
        dim: Dims = None,
        keepdim: bool = False,
        *,
        dtype: torch.dtype | None = None,
        axis: Dims = None,
        keepdims: bool = False,
    ) -> Any:
        dim, keepdim = axis if dim is None else dim, keepdim or keepdims
        result = reductions.reduce(name, rule, input if dtype is None else cast(input, dtype), dim, keepdim)
        return cast(result, dtype) if dtype is not None and is_integer(dtype) else result

    return apply


def _softmax(name: str) -> Function:
    def apply(
        input: Any, dim: int | None = None, dtype: torch.dtype | None = None, _stacklevel: int = 0
    ) -> Any:
        if dim is None:
            raise unsupported(f"`{name}` has no dim.", "Pass dim=-1.")
        return reductions.along(name, AUTOCAST_FP32, input if dtype is None else cast(input, dtype), dim)

    return apply


def _extreme(elementwise: str, reduction: str) -> Function:
    def apply(input: Any, other: Any = None, **options: Any) -> Any:
        if options or isinstance(other, int):
            raise unsupported("An epilogue cannot return the position of an extreme.", f"Use `{reduction}`.")
        return (
            reductions.reduce(reduction, SAME, input, None, False)
            if other is None
            else record(elementwise, (input, other))
        )

    return apply


def _cast(dtype: torch.dtype) -> Function:
    return lambda input: cast(input, dtype)


def _bitwise(of_booleans: str, of_integers: str) -> Function:
    def apply(input: Any, other: Any) -> Any:
        dtype = common_dtype((input, other))
        if dtype.is_floating_point:
            raise unsupported("`&`, `|`, `^` and `~` work on booleans and integers only.", "Compare first.")
        return record(of_booleans if dtype == torch.bool else of_integers, (input, other))

    return apply


def add(input: Any, other: Any, *, alpha: Any = None) -> Any:
    result = record("add", (input, other if alpha is None else other * alpha))
    return record("ne", (result, 0), BOOL) if result.dtype == torch.bool else result


def sub(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return record("sub", (input, other if alpha is None else other * alpha))


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _of_integers("floor_divide", input, other)
    if rounding_mode is not None:
        raise unsupported(
            f"An epilogue cannot divide with rounding_mode={rounding_mode!r}.", "Use `//` or `trunc`."
        )
    return record("div", (input, other), FLOAT)


def power(input: Any, exponent: Any) -> Any:
    trace = trace_of((input, exponent))
    if not common_dtype((input, exponent)).is_floating_point:
        return _whole_power(input, exponent)
    # An exponent that came as an operand stays a run-time value, so that changing it compiles nothing.
    if (
        isinstance(exponent, int | float)
        and exponent in _CHEAP_POWERS
        and not any(exponent is each for each in trace.number_operands)
    ):
        exponent = trace.add(f"constant {exponent + 0}", 0, 0, common_dtype((input, exponent)))
    return record("pow", (input, exponent), AUTOCAST_FP32)


def _whole_power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, torch.Tensor):
        return _power_bit_by_bit(base, trace_of((base, exponent)).value_of(exponent))
    if exponent < 0:
        raise unsupported("An integer cannot be raised to a negative power.", "Cast one of them to float.")
    if exponent == 0:
        return FUNCTIONS["ones_like"](base)
    if exponent == 1:
        return copy_of(base, base.dtype)
    half = _whole_power(record("mul", (base, base)), exponent // 2)
    return record("mul", (half, base)) if exponent % 2 else half


def _power_bit_by_bit(base: Any, exponent: Any) -> Any:
    """Raises an integer to an integer tensor's power, by repeated squaring over the exponent's six bits.

    With an exponent above 63 the result overflows, unless the base is -1, 0 or 1. For those bases only the
    exponent's lowest bit matters.
    """
    dtype = common_dtype((base, exponent))
    bits = where(exponent > 63, 62 + (exponent & 1), exponent)
    result = FUNCTIONS["ones_like"](exponent, dtype=dtype)
    factor = result * base
    is_fraction = (exponent < 0) & (factor.abs() != 1)
    for bit in range(6):
        result, factor = where(bits & 2**bit != 0, result * factor, result), factor * factor
    return where(is_fraction, 0, result)


def _of_integers(name: str, input: Any, other: Any) -> Any:
    if not is_integer(common_dtype((input, other))):
        raise unsupported(
            "`//`, `%`, `<<` and `>>` work on integers only in an epilogue.", "Use `/` and `floor`."
        )
    return record(name, (input, other))


def _shift(name: str) -> Function:
    def apply(input: Any, other: Any) -> Any:
        if not isinstance(other, int) or not 0 <= other < 63:
            raise unsupported(
                "An epilogue can shift only by a Python integer from 0 to 62.", "Use `*` or `//`."
            )
        return _of_integers(name, input, 2**other)

    return apply


def sign(input: Any) -> Any:
    if input.dtype.is_floating_point:
        return record("sign", (input,))
    negative = record("where", (record("lt", (input, 0), BOOL), -1, 0), dtype=input.dtype)
    return record("where", (record("gt", (input, 0), BOOL), 1, negative), dtype=input.dtype)


def clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise unsupported("`clamp` has no bound.", "Pass min, max or both.")
    raised = input if min is None else _bound(input, min, "clamp_min", "maximum", "le")
    return raised if max is None else _bound(raised, max, "clamp_max", "minimum", "ge")


def _bound(input: Any, bound: Any, clamp: str, extreme: str, reaches: str) -> Any:
    if _CLAMP_PASSES_GRADIENT_AT_BOUND:
        return record(clamp, (input, bound))
    if hasattr(bound, "dtype"):
        return record(extreme, (input, bound))
    return where(record(reaches, (input, bound), BOOL), bound, input)


def where(condition: Any, input: Any, other: Any) -> Any:
    return record("where", (condition, input, other), dtype=common_dtype((input, other)))


def gelu(input: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise unsupported(f"`gelu` has no approximation {approximate!r}.", 'Pass "none" or "tanh".')
    return record("gelu" if approximate == "none" else "gelu_tanh", (input,), FLOAT)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    result = record("leaky_relu", (input, negative_slope), FLOAT)
    return overwrite(input, result) if inplace else result


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    result = record("elu", (input, alpha), FLOAT)
    return overwrite(input, result) if inplace else result


def _with_product(name: str) -> Function:
    def apply(input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
        arguments = input, tensor1, tensor2
        dtype = result_dtype(trace_of(arguments), SAME if name == "mul" else FLOAT, common_dtype(arguments))
        if dtype == torch.bool:
            raise unsupported("`addcmul` takes no booleans.", "Use `&` and `|`.")
        # If both factors are ordinary tensors, PyTorch combines them.
        is_traced = isinstance(tensor1, Traced) or isinstance(tensor2, Traced)
        term = (
            record(name, (tensor1, tensor2), dtype=dtype)
            if is_traced
            else getattr(torch, name)(tensor1, tensor2)
        )
        return record(
            "add", (input, term if isinstance(value, int) and value == 1 else term * value), dtype=dtype
        )

    return apply


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return record("softplus", (input, beta, threshold), AUTOCAST_FP32)


def to(input: Any, *targets: Any, device: Any = None, dtype: torch.dtype | None = None) -> Any:
    for target in targets:
        if isinstance(target, str | torch.device):
            device = target
        else:
            dtype = target if isinstance(target, torch.dtype) else target.dtype
    if device is not None and torch.device(device).type != input.device.type:
        raise unsupported(
            "An epilogue cannot move a value to another device.", "Move the call's result instead."
        )
    if not isinstance(input, Traced):
        return input.to(dtype)
    return input if dtype is None else cast(input, dtype)


def masked_fill(input: Any, mask: Any, value: Any) -> Any:
    if input.dtype == torch.bool:
        value = value != 0
    return record("where", (mask, value, input), dtype=input.dtype)


def take_along_dim(input: Any, indices: Any, dim: int) -> Any:
    index = trace_of((input, indices)).value_of(indices)
    return reductions.gather(input, dim, where(index < 0, index + input.shape[-1], index))


def detach(input: Any) -> Any:
    if input.heads is not None:
        return input.keeping_heads(detach)
    result = record("detach", (input,))
    result.become(result.number, result.traits & ~TRAINED, result.ndim)
    input.is_aliased = result.is_aliased = True
    return result


def _in_shape_of(input: Any, value: Any, dtype: torch.dtype) -> Any:
    never = record("lt", (input, input), BOOL)
    if dtype == torch.bool:
        value = value != 0
    return record("where", (never, value, value), dtype=dtype)


def full_like(input: Any, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    if not isinstance(input, Traced) or getattr(fill_value, "ndim", 0) != 0:
        raise unsupported(
            "An epilogue can fill only one of its own values, with a number.", "Use torch.where."
        )
    if dtype is not None and dtype not in (*NATIVE_DTYPES, torch.uint8, torch.int8, torch.int16):
        raise unsupported(f"An epilogue cannot make a {dtype} value.", "Use float32.")
    return _in_shape_of(to(input, device=device), fill_value, dtype or input.dtype)


def copy(input: Any, src: Any) -> Any:
    """The out-of-place form of `copy_`."""
    if not isinstance(src, torch.Tensor):
        return full_like(input, src)
    target, value = map(trace_of((input, src)).value_of, (input, src))
    return _in_shape_of(
        target, value if value.dtype == input.dtype else cast(value, input.dtype), input.dtype
    )


FUNCTIONS: dict[str, Function] = {
    **{name: _unary(name, SAME) for name in ("neg", "abs")},
    **{
        name: _unary(name, FLOAT)
        for name in ("sqrt", "tanh", "erf", "sin", "cos", "sigmoid", "exp2", "log_sigmoid")
    },
    **{name: _unary(name, AUTOCAST_FP32) for name in ("exp", "expm1", "log", "log2", "log1p", "rsqrt")},
    **{name: _binary(name, SAME) for name in ("mul", "maximum", "minimum")},
    **{
        name: _binary(name, BOOL)
        for name in ("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or")
    },
    **{name: _activation(name) for name in ("relu", "silu", "mish")},
    **{name: _softmax(name) for name in ("softmax", "log_softmax")},
    "add": add,
    "sub": sub,
    "div": div,
    "pow": power,
    "square": lambda input: record("mul", (input, input), SAME if is_integer(input.dtype) else AUTOCAST_FP32),
    "floor": _unary("floor", SAME),
    "ceil": lambda input: -record("floor", (-input,)),
    "round": _round,
    "trunc": truncated,
    "sign": sign,
    "floor_divide": lambda input, other: _of_integers("floor_divide", input, other),
    "remainder": lambda input, other: _of_integers("remainder", input, other),
    "bitwise_left_shift": _shift("mul"),
    "bitwise_right_shift": _shift("floor_divide"),
    "reciprocal": lambda input: record("div", (1, input), AUTOCAST_FP32),
    "logical_not": _unary("logical_not", BOOL),
    "bitwise_and": _bitwise("logical_and", "and"),
    "bitwise_or": _bitwise("logical_or", "or"),
    "bitwise_xor": _bitwise("ne", "xor"),
    "bitwise_not": lambda input: (
        FUNCTIONS["bitwise_xor"](input, -1)
        if input.dtype != torch.bool
        else record("logical_not", (input,), BOOL)
    ),
    "where": where,
    "masked_fill": masked_fill,
    "full_like": full_like,
    "zeros_like": lambda input, **options: full_like(input, 0, **options),
    "ones_like": lambda input, **options: full_like(input, 1, **options),
    "fill": lambda input, value: full_like(input, value),
    "zero": lambda input: full_like(input, 0),
    "copy": copy,
    "lerp": lambda input, end, weight: record("lerp", (input, end, weight), FLOAT),
    "addcmul": _with_product("mul"),
    "addcdiv": _with_product("div"),
    "elu": elu,
    "glu": columns.glu,
    "dropout": dropout,
    "clamp": clamp,
    "clamp_min": lambda input, min: clamp(input, min=min),
    "clamp_max": lambda input, max: clamp(input, max=max),
    "gelu": gelu,
    "leaky_relu": leaky_relu,
    "softplus": softplus,
    "sum": _reduction("sum", AUTOCAST_FP32),
    "mean": _reduction("mean", FLOAT),
    "amax": _reduction("amax", SAME),
    "amin": _reduction("amin", SAME),
    "logsumexp": _reduction("logsumexp", AUTOCAST_FP32),
    "max": _extreme("maximum", "amax"),
    "min": _extreme("minimum", "amin"),
    "rms_norm": norms.rms_norm,
    "layer_norm": norms.layer_norm,
    "norm": norms.norm,
    "linalg_norm": norms.linalg_norm,
    "linalg_vector_norm": norms.vector_norm,
    "normalize": norms.normalize,
    "var": norms.spread("variance"),
    "std": norms.spread("standard_deviation"),
    "gather": reductions.gather,
    "take_along_dim": take_along_dim,
    "chunk": columns.chunk,
    "split": columns.split,
    "narrow": columns.narrow,
    "repeat_interleave": columns.repeat_interleave,
    "unsqueeze": shapes.unsqueeze,
    "squeeze": shapes.squeeze,
    "view": shapes.view("view"),
    "reshape": shapes.view("reshape"),
    "view_as": shapes.view_as,
    "unflatten": shapes.unflatten,
    "flatten": shapes.flatten,
    "to": to,
    "type_as": to,
    "float": _cast(torch.float32),
    "bfloat16": _cast(torch.bfloat16),
    "half": _cast(torch.float16),
    "bool": _cast(torch.bool),
    "int": _cast(torch.int32),
    "long": _cast(torch.int64),
    "detach": detach,
    "clone": lambda input: copy_of(input, input.dtype),
    "is_floating_point": lambda input: input.dtype.is_floating_point,
    "is_complex": lambda input: False,
    "numel": lambda input: math.prod(input.shape),
    "contiguous": lambda input: input,
}

_OTHER_NAMES = {
    "neg": ("negative", "__neg__"),
    "abs": ("absolute", "__abs__"),
    "add": ("__add__",),
    "sub": ("subtract", "__sub__"),
    "mul": ("multiply", "__mul__"),
    "div": ("divide", "true_divide", "__truediv__"),
    "pow": ("__pow__",),
    "floor_divide": ("__floordiv__",),
    "remainder": ("__mod__",),
    "bitwise_left_shift": ("__lshift__",),
    "bitwise_right_shift": ("__rshift__",),
    "lt": ("less", "__lt__"),
    "le": ("less_equal", "__le__"),
    "gt": ("greater", "__gt__"),
    "ge": ("greater_equal", "__ge__"),
    "eq": ("__eq__",),
    "ne": ("not_equal", "__ne__"),
    "bitwise_and": ("__and__",),
    "bitwise_or": ("__or__",),
    "bitwise_xor": ("__xor__",),
    "bitwise_not": ("__invert__",),
    "clamp": ("clip",),
    "split": ("split_with_sizes",),
    "view_as": ("reshape_as",),
    "log_sigmoid": ("logsigmoid",),
    "exp2": ("special_exp2",),
    "erf": ("special_erf",),
    "sigmoid": ("special_expit",),
}
FUNCTIONS.update({other: FUNCTIONS[name] for name, others in _OTHER_NAMES.items() for other in others})
