"""Finds out what a function returns for any length, by calling it on tensors of one or two sets of sizes."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

# A second length lies in another chunk than the first, which exposes a result that is padded to whole chunks.
_BEYOND_A_CHUNK = 257


class Results(NamedTuple):
    """All of it can be the argument of a node. Tensors are counted as `tensors_in` lists them."""

    is_tuple: bool
    # None, or a dtype and a shape. A size is a number, or the tensor and the axis whose size it has.
    values: tuple[Any, ...]
    written: tuple[int, ...]  # The tensors that the function changes in place.


def tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    """Those that have a floating dtype."""
    return [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and not _is_index(each)]


def _is_index(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.maybe_as_int() is None


def _sets_of_sizes(leaves: list[Any], step: int) -> list[dict[Any, int]]:
    """The sizes of the call that is being traced, and larger ones that all differ if any size varies."""
    sizes: list[Any] = [
        size for each in leaves for size in (each.shape if isinstance(each, Tensor) else [each])
    ]
    nodes = [each.node for each in sizes if varies(each)]
    first = {
        each: int(node.shape_env.backed_var_to_val[each]) for node in nodes for each in node.expr.free_symbols
    }
    second = {
        symbol: first[symbol] + step + at for at, symbol in enumerate(sorted(first, key=first.__getitem__))
    }
    return [first, second] if first else [first]


def _probe(function: Callable[..., Any], args: Any, kwargs: Any, sizes: dict[Any, int]) -> Any:
    """Returns the tensors that the function was given, and its result."""

    def number(size: Any) -> int:
        return int(size.node.expr.subs(sizes)) if isinstance(size, torch.SymInt) else int(size)

    def like(tensor: Tensor) -> Tensor:
        order = sorted(range(tensor.dim()), key=lambda axis: -hint(tensor.stride(axis)))
        shape = [number(each) for each in tensor.shape]
        made = torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)
        return made.zero_()

    args, kwargs = tree_map_only(Tensor, like, (args, kwargs))
    args, kwargs = tree_map_only(torch.SymInt, number, (args, kwargs))
    return tensors_in(args, kwargs), function(*args, **kwargs)


def hint(size: Any) -> int:
    return int(size.node.hint if hasattr(size, "node") else size)


def _size_from(found: list[int], given: list[list[Tensor]], tensors: list[Tensor]) -> Any:
    """Explains the size that one axis of a result had in each probe."""
    if len({*found}) == 1:
        return found[0]
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            if varies(size) and [each[index].shape[axis] for each in given] == found:
                return index, axis
    raise ValueError("a result has a size that no argument has")


def _results_from(probes: list[Any], tensors: list[Tensor]) -> Results:
    given, returned = (list(each) for each in zip(*probes, strict=True))
    is_tuple = type(returned[0]) is tuple
    values: list[Any] = []
    for found in zip(*(each if is_tuple else (each,) for each in returned), strict=True):
        if all(each is None for each in found):
            values.append(None)
        else:
            sizes = zip(*(each.shape for each in found), strict=True)
            values.append((found[0].dtype, tuple(_size_from([*each], given, tensors) for each in sizes)))
    everything = [*given[0], *tensors_in(returned[0], {})]
    if len({StorageWeakRef(each.untyped_storage()) for each in everything}) < len(everything):
        raise ValueError("a result shares its memory, which the pass over the graph would not know")
    # Filling a tensor with zeros was its first change.
    return Results(
        is_tuple, tuple(values), tuple(at for at, each in enumerate(given[0]) if each._version > 1)
    )


def results_of(function: Callable[..., Any], args: Any, kwargs: Any, is_kernel: bool) -> Results | None:
    """For Dynamo's fake arguments. Returns None unless the function returns new tensors of known sizes.

    A kernel of another package needs real memory. Any other function is given fake tensors.
    """
    # Made-up indices, such as the boundaries of packed sequences, could lead a kernel out of bounds.
    absent = {name: None for name, each in kwargs.items() if is_kernel and _is_index(each)}
    leaves = tree_leaves((args, kwargs := kwargs | absent))
    if is_kernel and any(map(_is_index, leaves)):
        return None
    try:
        sets = _sets_of_sizes(leaves, 1 if is_kernel else _BEYOND_A_CHUNK)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            contextlib.nullcontext() if is_kernel else FakeTensorMode(),
        ):
            probes = [_probe(function, args, kwargs, each) for each in sets]
            results = _results_from(probes, tensors_in(args, kwargs))
    except Exception:  # The function is then traced, or runs as written and raises its own error.
        return None
    count = sum(each is not None for each in results.values)
    # With boundaries there would be a final state for each sequence, and not for each row.
    return results if count == 1 or (count > 1 and not absent) else None
