"""Divides a trace whose values have several widths into pieces, each of which is one GEMM's epilogue.

Taking some columns of an elementwise result is the same as taking those columns of its arguments. So each
result's columns are followed back to the products and the operands, whose rows or columns are then chosen
before the call. Results of one width share a piece.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stretto._tracing.errors import EpilogueError, unsupported
from stretto._tracing.trace import Input, Trace

_OPERANDS = ("number", "per_row", "per_column", "tile")
_REDUCTIONS = (
    "sum",
    "mean",
    "amax",
    "amin",
    "logsumexp",
    "norm",
    "variance",
    "standard_deviation",
    "integer_amax",
    "integer_sum",
)
_ALONG_AN_AXIS = (
    "softmax",
    "log_softmax",
    "rms_norm",
    "layer_norm",
    "normalize",
    "rotate_half",
    "rotate_pairs",
)
_PICKS = ("pick", "integer_pick")
_MOVES = ("slice", "stretch", "per_head")
# How many of a line's last words are not the numbers of other lines.
_PARAMETERS = {
    **dict.fromkeys((*_REDUCTIONS, *_ALONG_AN_AXIS, *_MOVES), 1),
    "constant": 1,
    "integer_operand": 1,
    "integer_wrapped": 1,
    "integer_sum": 3,
    "slice": 2,
}


class _Columns(NamedTuple):
    """The columns of a line that a piece reads, each `repeats` times in a row.

    If that makes fewer than the piece's width, the whole sequence repeats.
    """

    indices: range
    repeats: int = 1


class _Line(NamedTuple):
    name: str
    arguments: list[int]
    parameters: list[str]
    rest: str  # The expressions of a custom operation.
    width: int  # Of the row that the line works on, where that matters.
    has_columns: bool
    # The width of the rows that it is reduced from, or zero.
    reduced_width: int
    # If it holds one value for each head, the head size. A kernel repeats that value across the head.
    repeats: int

    @property
    def axis(self) -> str:
        """Either "row", "column" or a head size, or else empty."""
        if self.name in _PICKS:
            return "row"
        return self.parameters[-1] if self.name in _REDUCTIONS or self.name in _ALONG_AN_AXIS else ""


class Piece(NamedTuple):
    trace: Trace  # It has the lines and the operands.
    products: list[tuple[int, range]]  # For each accumulator, a product and which columns of it.
    # For each result, its position among all, its line here, and how often each of its columns is repeated.
    results: list[tuple[int, int, int]]


def _parsed(trace: Trace) -> list[_Line]:
    lines: list[_Line] = []
    for number, text in enumerate(trace.lines):
        head, tab, rest = text.partition("\t")
        name, *words = head.split(" ")
        count = len(words) - _PARAMETERS.get(name, 0)
        arguments = [int(each) for each in words[:count]]
        used = [lines[each] for each in arguments]
        line = _Line(
            name,
            arguments,
            words[count:],
            tab + rest,
            int(trace.line_widths.get(number, trace.columns)),
            name in ("accumulator", "per_column", "tile", "column_index")
            or any(each.has_columns for each in used),
            max((each.reduced_width for each in used), default=0),
            max((each.repeats for each in used), default=1),
        )
        if line.axis == "row" and name not in _ALONG_AN_AXIS:
            line = line._replace(has_columns=False, reduced_width=line.width, repeats=1)
        elif name in ("per_head", "stretch"):
            line = line._replace(repeats=int(words[-1]) if name == "per_head" else 1)
        elif name == "with_gradient":
            line = line._replace(has_columns=used[0].has_columns)
        lines.append(line)
    return lines


def _not_whole(line: _Line) -> EpilogueError:
    if line.name in ("with_gradient", "upstream"):
        return unsupported(
            "An autograd.Function must work on values of one width, and its result cannot be divided again.",
            "Divide the product first, and apply the function to each part.",
        )
    what = "heads" if line.axis.isdigit() else f"rows of {line.width}"
    return unsupported(
        f"`{line.name}` needs whole {what}, but the result that it feeds is computed from other columns.",
        "Divide the product first and treat each part alone, or return the value and finish after the call.",
    )


def _cannot_repeat() -> EpilogueError:
    return unsupported(
        "An epilogue can repeat the columns of an operand, but not those of a product or a part of a repeat.",
        "Compute the narrower value before the call, and pass it as an operand.",
    )


def _within(columns: _Columns, width: int) -> _Columns:
    """Columns past a line's width are those of its repeats, as after `repeat_heads`."""
    indices = columns.indices
    shift = indices[0] // width * width
    if indices[-1] < shift + width:
        return columns._replace(indices=range(indices.start - shift, indices.stop - shift, indices.step))
    if indices[0] - shift >= indices.step or width % indices.step or len(indices) % (width // indices.step):
        raise _cannot_repeat()
    return columns._replace(indices=range(indices[0] - shift, width, indices.step))


def _before_move(line: _Line, columns: _Columns) -> _Columns:
    """The columns of its argument that a slice, a stretch or a value for each head comes from."""
    (indices, repeats), factor = _within(columns, line.width), int(line.parameters[-1])
    if line.name == "slice":
        first = int(line.parameters[0]) + indices.start * factor
        step = indices.step * factor
        return _Columns(range(first, first + len(indices) * step, step), repeats)
    is_adjacent = indices.step == 1 or len(indices) == 1
    if line.name == "per_head":
        if not is_adjacent or repeats != factor:
            raise unsupported(
                "A value for each head can only be returned, or be applied to the heads that it came from.",
                "Return it, and finish after the call.",
            )
        return _Columns(range(indices[0] * factor, (indices[-1] + 1) * factor))
    if not is_adjacent or indices[0] % factor or len(indices) % factor:
        raise _cannot_repeat()
    return _Columns(range(indices[0] // factor, (indices[-1] + 1) // factor), repeats * factor)


def _of_arguments(line: _Line, columns: _Columns | None, width: int) -> _Columns | None:
    """The columns that a line reads from its arguments, in a piece of this width."""
    if line.axis == "row" or (line.name in ("with_gradient", "upstream") and line.width != 0):
        whole = _Columns(range(width))
        if line.width != width or (columns is not None and columns != whole):
            raise _not_whole(line)
        return whole
    if columns is not None and line.axis.isdigit():
        size, indices = int(line.axis), columns.indices
        if columns.repeats != 1 or indices.step != 1 or indices[0] % size or len(indices) % size:
            raise _not_whole(line)
    return _before_move(line, columns) if columns is not None and line.name in _MOVES else columns


class _Builder:
    """Writes one piece, with a copy of each line for each choice of its columns that is read."""

    def __init__(self, whole: Trace, lines: list[_Line], width: int) -> None:
        self._whole, self._lines, self._width = whole, lines, width
        self._accumulators = [number for number, line in enumerate(lines) if line.name == "accumulator"]
        self._operands = [number for number, line in enumerate(lines) if line.name in _OPERANDS]
        trace = Trace(whole.value_type, Input((*whole.lead, width), whole.dtype, False), whole.like)
        self.piece = Piece(trace, [], [])
        self.copies: dict[int, dict[_Columns | None, int]] = {}

    def _key(self, number: int, columns: _Columns | None) -> _Columns | None:
        return columns if self._lines[number].has_columns else None

    def build(self, results: Sequence[tuple[int, int]]) -> Piece:
        """`results` has the position and the line of each. A program may be too deep for recursion."""
        wanted = [(position, number, self._lines[number].repeats) for position, number in results]
        keys = [
            self._key(number, _Columns(range(self._width // repeats), repeats))
            for _, number, repeats in wanted
        ]
        for (_, number, _), key in zip(wanted, keys, strict=True):
            self.copies.setdefault(number, {})[key] = -1
        for number in range(len(self._lines) - 1, -1, -1):
            for columns in self.copies.get(number, ()):
                read = _of_arguments(self._lines[number], columns, self._width)
                for argument in self._lines[number].arguments:
                    self.copies.setdefault(argument, {})[self._key(argument, read)] = -1
        for number, copies in sorted(self.copies.items()):
            for columns in sorted(copies, key=lambda each: 0 if each is None else each.indices[0]):
                copies[columns] = self._write(number, columns)
        for (position, number, repeats), key in zip(wanted, keys, strict=True):
            self.piece.results.append((position, self.copies[number][key], repeats))
        return self.piece

    def _write(self, number: int, columns: _Columns | None) -> int:
        line = self._lines[number]
        if line.name in _OPERANDS:
            return self._write_operand(self._operands.index(number), columns)
        if columns is not None and line.name in ("accumulator", "column_index"):
            indices = _within(columns, line.width).indices
            if len(indices) != self._width:
                raise _cannot_repeat()
            return self._write_source(number, indices)
        read = _of_arguments(line, columns, self._width)
        arguments = [self.copies[each][self._key(each, read)] for each in line.arguments]
        if line.name in _MOVES:
            return arguments[0]
        return self.piece.trace.append(
            " ".join([line.name, *map(str, arguments), *line.parameters]) + line.rest
        )

    def _write_source(self, number: int, indices: range) -> int:
        append = self.piece.trace.append
        if self._lines[number].name == "accumulator":
            self.piece.products.append((self._accumulators.index(number), indices))
            return append("accumulator")
        scaled = append(f"mul {append('column_index')} {append(f'constant {indices.step}')}")
        return append(f"add {scaled} {append(f'constant {indices.start}')}") if indices.start else scaled

    def _write_operand(self, position: int, columns: _Columns | None) -> int:
        tensor, trace = self._whole.operands[position], self.piece.trace
        if tensor is None:
            return trace.add_number(self._whole.numbers[self._whole.flags.count("n", 0, position)])
        if columns is not None:
            indices, repeats = _within(columns, int(tensor.shape[-1]))
            if len(indices) != tensor.shape[-1]:
                tensor = tensor[..., indices.start : indices.stop : indices.step]
            if repeats > 1:
                tensor = tensor.repeat_interleave(repeats, -1)
            elif indices.step > 1:
                tensor = tensor.contiguous()  # A fused GEMM takes only contiguous rows.
        number: int = trace.add_operand(tensor, "a tensor in the epilogue").number
        return number


def divided(trace: Trace, results: Sequence[tuple[int, int]]) -> list[Piece]:
    """`results` has each one's line, and its width, which is zero if it has no columns."""
    lines = _parsed(trace)
    widths = [width * lines[number].repeats or lines[number].reduced_width for number, width in results]
    first = next((width for width in widths if width), int(trace.columns))
    by_width: dict[int, list[tuple[int, int]]] = {}
    for position, (width, (number, _)) in enumerate(zip(widths, results, strict=True)):
        by_width.setdefault(int(width or first), []).append((position, number))

    pieces, functions = [], set[int]()
    for width, own in by_width.items():
        builder = _Builder(trace, lines, width)
        pieces.append(builder.build(own))
        if not builder.piece.products:
            raise unsupported(
                f"An epilogue returned a value of width {width} that comes from no product of that width.",
                "Compute it outside the call.",
            )
        # A backward pass that the user wrote need not be linear, so it must see its whole gradient at once.
        for number in builder.copies:
            if lines[number].name == "with_gradient":
                if number in functions:
                    raise _not_whole(lines[number])
                functions.add(number)
    return pieces
