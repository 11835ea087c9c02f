"""Runs an epilogue that divides its products, as one GEMM for each width."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stretto._ops.layer.merged_weights import split_rows
from stretto._tracing.epilogue import TracedEpilogue
from stretto._tracing.errors import unsupported


def _rows_of(weight: Any, wanted: set[range]) -> dict[range, Any]:
    """Views of a weight's rows. Those that do not overlap come from one split, whose gradient is one copy."""
    count = int(weight.shape[0])
    if wanted <= {range(count)}:
        return dict.fromkeys(wanted, weight)
    if not isinstance(weight, Tensor):
        raise unsupported(
            "An epilogue cannot divide the product of a quantized weight.",
            "Quantize each part, and pass them as several weights.",
        )
    bounds = sorted({0, count, *(each[0] for each in wanted), *(each[-1] + 1 for each in wanted)})
    ranges = list(itertools.starmap(range, itertools.pairwise(bounds)))
    if wanted <= set(ranges):
        return dict(zip(ranges, split_rows(weight, [len(each) for each in ranges]), strict=True))
    return {each: weight[each.start : each.stop : each.step] for each in wanted}


def run_in_pieces(
    traced: TracedEpilogue,
    weights: Sequence[Any],
    run: Callable[[TracedEpilogue, list[Any]], Sequence[Tensor]],
) -> list[Tensor]:
    """`run` takes a piece's epilogue and weights, and returns its results."""
    rows = [
        _rows_of(weight, {rows for piece in traced.pieces for own, rows in piece.products if own == position})
        for position, weight in enumerate(weights)
    ]
    results: dict[int, Tensor] = {}
    for piece in traced.pieces:
        found = run(piece.epilogue, [rows[position][own] for position, own in piece.products])
        for (position, repeats), result in zip(piece.results, found, strict=True):
            result = result if repeats == 1 else result[..., ::repeats].contiguous()
            shape = traced.results[position].shape
            results[position] = result if result.dim() == len(shape) else result.view(shape)
    return [results[position] for position in range(len(results))]
