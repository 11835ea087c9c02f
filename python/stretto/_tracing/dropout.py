"""Dropout, whose mask the kernels compute from a seed and each element's position."""

from typing import Any

import torch

from stretto._tracing.elementwise import overwrite
from stretto._tracing.errors import unsupported


def dropout(
    input: Any, p: float = 0.5, training: bool = True, inplace: bool = False, *, train: bool = True
) -> Any:
    """`train` is what `torch.dropout` calls `training`."""
    if isinstance(p, torch.Tensor) or not 0 <= p <= 1:
        raise unsupported(f"The probability of `dropout` is {p}.", "Pass a Python number from 0 to 1.")
    if p == 0 or not (training and train):
        return input
    result = input.keeping_heads(lambda flat: _dropped(flat, p))
    return overwrite(input, result) if inplace else result


def _dropped(value: Any, probability: float) -> Any:
    trace = value.trace
    if trace.hides_rows or not value.is_tile or not value.dtype.is_floating_point:
        raise unsupported(
            "`dropout` needs a floating value of the full shape [..., N], and cannot run in `moe`.",
            "Apply it before the call, or to the call's result.",
        )
    trace.use_positions("dropout", of_rows=True)
    # PyTorch's generator draws the seed, so that `manual_seed`, checkpointing and CUDA graphs all apply.
    seed = trace.value_of(torch.randint(2**63 - 1, (), device=trace.like.device))
    arguments = [value.number, trace.add_number(probability), seed.as_integer().exact()]
    arguments += [trace.append("row_index"), trace.append("column_index", value.width)]
    return trace.add(f"dropout {' '.join(map(str, arguments))}", value.traits, value.ndim, value.dtype)
