"""Compiles an attention kernel for Hopper with given tables, which needs no GPU."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from stretto._core import kernel_listing
from stretto._core.runtime import settings
from stretto._ops.attention.attention import attention
from stretto._schedule.kernels import HEAD_SIZES, Kernel, Table

# The options of `attention` that stand for each class of cost.
OPTIONS: dict[str, dict[str, float]] = {"none": {}, "light": {"softcap": 30.0}, "heavy": {"dropout_p": 0.1}}


@contextlib.contextmanager
def using_tables(name: str) -> Iterator[None]:
    """Inside, and on all threads, attention runs the tables of that name."""
    before, settings.attention_schedule = settings.attention_schedule, name
    try:
        yield
    finally:
        settings.attention_schedule = before


def planned(kernel: Kernel, name: str) -> kernel_listing.Kernel:
    """The kernel in bf16, with its tables of that name."""
    head, value = HEAD_SIZES[kernel.heads]
    tensors = [
        torch.empty(1, 1, 256, size, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for size in (head, head, value)
    ]
    with using_tables(name):
        passes = kernel_listing.kernels(attention, *tensors, architecture=90, **OPTIONS[kernel.cost])
    (found,) = (each for each in getattr(passes, kernel.direction) if each.kind == "attention")
    return found


def written_out(kernel: Kernel, tables: Sequence[Table]) -> str:
    """What stands for the name of tables that the library need not have. Simulate them before they run."""
    return ";".join([kernel.direction, *(part for table in tables for part in table)])
