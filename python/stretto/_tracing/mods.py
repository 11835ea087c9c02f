"""Traces attention's `score_mod` and `mask_mod`: epilogues of single values that can also index tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto._core.saving_hooks import without_saving_hooks
from stretto._tracing import integers
from stretto._tracing.errors import EpilogueError, unsupported
from stretto._tracing.mod_tables import Part, Vector, apply, is_vector, trace_in
from stretto._tracing.proxy import IN_PLACE, OPERATORS, Proxy, name_of
from stretto._tracing.trace import Input, Trace
from stretto._tracing.traced import TRAINED
from stretto._tracing.vocabulary import FUNCTIONS, Function

_MAX_RANK = 4
_POSITIONS = ("batch", "head", "query", "key")
# These functions of the vocabulary work along an axis or on a shape.
_ALONG_AN_AXIS = (
    "sum mean amax amin logsumexp softmax log_softmax rms_norm layer_norm norm linalg_norm "
    "linalg_vector_norm normalize var std gather take_along_dim chunk split narrow repeat_interleave glu "
    "dropout unsqueeze squeeze view reshape view_as unflatten flatten"
)
_NOT_ELEMENTWISE = {FUNCTIONS[name] for name in _ALONG_AN_AXIS.split()}
_WAYS_OUT = {
    **dict.fromkeys(
        ("gather", "index_select", "take", "take_along_dim"), "Index the tensor, as in `table[i]`."
    ),
    **dict.fromkeys(
        ("__index__", "int", "float", "item", "tolist"),
        "Its values exist only inside the kernel. Use PyTorch's functions, and index tensors, not lists.",
    ),
    "dropout": "Pass `dropout_p` to the call.",
}
_ANY_OTHER = "Compute a table before the call and index it, or use the functions of docs/attention-mods.md."


class TracedMod(NamedTuple):
    program: str
    tables: list[Tensor]
    numbers: list[float]
    integers: list[int]


class ModProxy(Proxy):
    trace: ModTrace  # type: ignore[assignment]

    @staticmethod
    def unknown(name: str) -> EpilogueError:
        return unsupported(f"`{name}` cannot run in a mod.", _WAYS_OUT.get(name, _ANY_OTHER))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name == "__getitem__":
            table, index = args
            return Part(trace_in(index), table)[index]
        if name in IN_PLACE and args and not isinstance(args[0], ModProxy | Vector):
            raise trace_in([args, list(kwargs.values())]).refuse_write()
        if function is torch.rsub:  # Under torch.compile, this is how `1 - x` arrives.
            return _rsub(*args, **kwargs)
        if function is Tensor.where:
            return ModProxy.where(*args, **kwargs)
        if function is torch.nn.functional.embedding:
            return _embedding(*args, **kwargs)
        if any(map(is_vector, (*args, *kwargs.values()))) and name not in ("to", "type_as"):
            return apply(name, *args, **kwargs)
        if name == "unsqueeze":
            return ModProxy.unsqueeze(*args, **kwargs)
        if name in FUNCTIONS and not ModTrace.is_elementwise(name):
            raise cls.unknown(name)
        return super().__torch_function__(function, types, args, kwargs)

    def where(self, condition: Any, other: Any) -> Any:
        return _with_vectors("where")(condition, self, other)

    def unsqueeze(self, dim: int) -> Any:
        return Vector(self.trace, [self])

    def __getitem__(self, index: Any) -> Any:
        entries = index if isinstance(index, tuple) else (index,)
        added = [each for each in entries if each is not Ellipsis]
        if len(added) > 1 or any(each is not None for each in added):
            raise unsupported("A single value of a mod is indexed.", "Leave out the index.")
        return self.unsqueeze(0) if added else self

    def new_full(self, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:  # type: ignore[override]
        if isinstance(size, int) or len(size) > 0:
            raise unsupported(f"A mod makes a tensor of size {size} from a value.", "Give it the shape ().")
        return FUNCTIONS["full_like"](
            self.trace.add("constant 0", 0, 0, torch.float32), fill_value, dtype=dtype or self.dtype
        )

    def new_zeros(self, size: Sequence[int], **options: Any) -> Any:  # type: ignore[override]
        return self.new_full(size, 0, **options)

    def new_ones(self, size: Sequence[int], **options: Any) -> Any:  # type: ignore[override]
        return self.new_full(size, 1, **options)

    def __bool__(self) -> NoReturn:
        raise unsupported(
            "A mod cannot branch on a position or a score, as they exist only inside the kernel.",
            "Write `&`, `|` and `~` for `and`, `or` and `not`, torch.where for `if`, "
            "and torch.minimum for `min`.",
        )


def _rsub(input: Any, other: Any, **options: Any) -> Any:
    return _with_vectors("sub")(other, input, **options)


def _embedding(
    input: Any, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, *others: Any, **options: Any
) -> Any:
    scales_gradients = options.get("scale_grad_by_freq") or (len(others) > 1 and others[1])
    if padding_idx is not None or max_norm is not None or scales_gradients:
        raise unsupported("An embedding in a mod has no options.", "Index its `weight`.")
    return Part(input.trace, weight)[input]


def _with_vectors(name: str, is_reflected: bool = False) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        if not ModTrace.is_elementwise(name):
            raise ModProxy.unknown(name)
        args = args[::-1] if is_reflected else args
        has_vector = any(map(is_vector, (*args, *kwargs.values())))
        return apply(name, *args, **kwargs) if has_vector else FUNCTIONS[name](*args, **kwargs)

    return method


def _add_methods() -> None:
    for name in FUNCTIONS.keys() - {"where", "unsqueeze", "to", "type_as"}:
        setattr(ModProxy, name, _with_vectors(name))
    for name in OPERATORS:
        setattr(ModProxy, f"__r{name}__", _with_vectors(f"__{name}__", is_reflected=True))


class ModTrace(Trace):
    """Its values have no dimensions, and its operands are the tensors that it indexes."""

    has_typed_integers = True
    value_type: Any
    unknown = staticmethod(ModProxy.unknown)
    dispatch = staticmethod(ModProxy.__torch_function__)

    def __init__(self, like: Tensor) -> None:
        super().__init__(ModProxy, Input((1,), torch.float32, False), like)
        self.tables: list[Tensor] = []
        self._table_numbers: list[tuple[Tensor, int]] = []
        self._shared_lines: dict[Any, Any] | None = None
        self._refusal: EpilogueError | None = None

    @staticmethod
    def is_elementwise(name: str) -> bool:
        return FUNCTIONS[name] not in _NOT_ELEMENTWISE

    def parameters(self, has_score: bool) -> list[Any]:
        """The proxies to call a mod with."""
        score = [self.add("score", TRAINED * self.had_gradients, 0, torch.float32)] if has_score else []
        return [*score, *[self._whole(integers.typed(self, name)) for name in _POSITIONS]]

    def refuse_write(self) -> EpilogueError:
        """`finish` raises this error again, because PyTorch's `+=` swallows it and adds out of place."""
        self._refusal = unsupported("A mod cannot write a value into a tensor.", "Write `a = a + b`.")
        return self._refusal

    def whole_number(self, value: int) -> Any:
        return self._whole(integers.of_number(self, value))

    def whole_constant(self, value: int) -> Any:
        return self._whole(integers.constant(self, value))

    def _whole(self, integer: integers.Integer) -> Any:
        return self.add_integer(integer, 0, 0, torch.int64)

    @contextlib.contextmanager
    def sharing_numbers(self) -> Iterator[None]:
        """Lets the elements of a vector share one argument for each Python number."""
        self._shared_lines = {}
        try:
            yield
        finally:
            self._shared_lines = None

    def _once(self, key: Any, add: Callable[[], Any]) -> Any:
        if self._shared_lines is None:
            return add()
        if key not in self._shared_lines:
            self._shared_lines[key] = add()
        return self._shared_lines[key]

    def add_number(self, value: float) -> int:
        return self._once(repr(float(value)), lambda: Trace.add_number(self, value))

    def add_integer_number(self, value: int) -> integers.Integer:
        return self._once(value, lambda: Trace.add_integer_number(self, value))

    def add_operand(self, tensor: Tensor, name: str) -> Any:
        with self._as_when_called():  # Later reads get this value too.
            value = self.load(tensor, []) if tensor.dim() == 0 else single(Part(self, tensor))
        vars(value).update(source=tensor, _is_param=isinstance(tensor, torch.nn.Parameter))
        value.is_aliased = True
        return value

    def load(self, tensor: Tensor, indices: Sequence[Any]) -> Any:
        """The proxy for one element of `tensor`."""
        place = " ".join(
            map(str, [self._number_of(tensor), *[each.as_integer().exact() for each in indices]])
        )
        if not integers.is_integer(tensor.dtype):
            return self.add(f"load {place}", TRAINED * tensor.requires_grad, 0, tensor.dtype)
        limits = torch.iinfo(tensor.dtype)
        return self.add_integer(
            integers.typed(self, f"integer_load {place}", limits.min, limits.max), 0, 0, tensor.dtype
        )

    def _number_of(self, tensor: Tensor) -> int:
        for known, number in self._table_numbers:
            if known is tensor:
                return number
        if tensor.dim() > _MAX_RANK:
            raise unsupported(
                f"A mod indexes a tensor of shape {list(tensor.shape)}, but may have {_MAX_RANK} dimensions.",
                "Flatten two of them, and compute that index.",
            )
        self.watch(tensor)
        with self._as_when_called():
            self.tables.append(self._converted(tensor, "a tensor in the mod"))
        self._table_numbers.append((tensor, len(self.tables) - 1))
        return len(self.tables) - 1

    def finish(self, name: str, result: Any) -> TracedMod:
        """Ends the trace of the mod `name`, which has returned `result`."""
        try:
            if self._refusal is not None:
                raise self._refusal
            if isinstance(result, bool | int | float):
                dtype = torch.bool if isinstance(result, bool) else torch.float32
                result = self.wrap(self.add_number(result), 0, 0, dtype)
            value = single(result) if isinstance(result, Vector) else self.value_of(result)
            if (value.dtype == torch.bool) != (name == "mask_mod"):
                raise unsupported(
                    f"It returns {value.dtype}.",
                    "A `mask_mod` must return a comparison, and a `score_mod` a score.",
                )
            last = f"return {value.number}"  # This may add lines.
            program = "\n".join([*self.lines, last])
            self.check_unchanged()
        finally:
            self.close()
        return TracedMod(program, self.tables, self.numbers, self.integers)


def single(vector: Vector) -> Any:
    if tuple(vector.shape) != (1,):
        raise unsupported(
            f"A mod has a value of shape {list(vector.shape)} where it needs a single one.",
            "Give an index for each dimension, as in `table[h, q_idx]`, or reduce it with `sum`.",
        )
    return vector.values[0]


@contextlib.contextmanager
def naming_errors(name: str) -> Iterator[None]:
    try:
        yield
    except EpilogueError as error:
        raise EpilogueError(f"`{name}` cannot be traced. {error}").with_traceback(
            error.__traceback__
        ) from None


class _IndexingFirst(TorchFunctionMode):
    """Comes before the mode of torch.export, which would read the value of an index without dimensions."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and trace_in(args[1]) is not None:
            return ModProxy.__torch_function__(function, types, args)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def _modes_for_tracing() -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        modes.enter_context(without_saving_hooks())
        if torch.compiler.is_exporting():
            modes.enter_context(_IndexingFirst())
        if torch.is_inference_mode_enabled():
            # A tensor that the mod makes then has a version, which shows if it changes after its use.
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def trace_mod(name: str, mod: Callable[..., Any], like: Tensor) -> TracedMod:
    """`name` is "score_mod" or "mask_mod", and `like` is any tensor on the call's device."""
    trace = ModTrace(like)
    try:
        with naming_errors(name), _modes_for_tracing():
            return trace.finish(name, mod(*trace.parameters(name == "score_mod")))
    finally:
        trace.close()


_add_methods()
