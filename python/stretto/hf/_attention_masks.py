"""Turns the masks that transformers asks for into intervals of keys, so that none is built densely."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from stretto._patching.padding import Tokens
from stretto.hf._attention_choice import sdpa_is_equivalent
from stretto.hf._labels import has_label_outside, returns_hidden_states

MaskFunction = Callable[..., Any]
_NEVER_LEFT_OUT: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


def _no_dense_mask() -> Any:
    raise TypeError("These Intervals do not stand for a dense mask, so nothing can be computed with them.")


@dataclasses.dataclass(eq=False)
class Intervals:
    """A mask as arguments of `stretto.attention`. With boundaries, the batch counts as one long row.

    Code that treats it as a tensor gets the dense mask.
    """

    window: tuple[int | None, int | None] = (None, None)
    q_offset: int = 0
    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    # Builds the same mask densely, once, for the calls that go to PyTorch.
    for_sdpa: Callable[[], Tensor | None] = lambda: None
    # The same, also where `sdpa` needs no mask.
    dense: Callable[[], Any] = _no_dense_mask
    # In training on a padded batch, the positions that the layers must compute.
    tokens: Tokens | None = None

    ndim: ClassVar[int] = 4  # transformers takes a mask of two dimensions for one that only marks padding.

    def narrow(self, left: int | None, right: int | None) -> None:
        old_left, old_right = self.window
        self.window = _smaller(old_left, left), _smaller(old_right, right)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Attention moves what it needs to its own device."""
        has_dtype = any(isinstance(each, torch.dtype | Tensor) for each in (*args, *kwargs.values()))
        return self.dense().to(*args, **kwargs) if has_dtype else self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda each: each.dense(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_dense_mask(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.dense(), name)(*others)


_OPERATORS = "getitem invert and or xor eq ne lt gt add mul rand ror radd rsub rmul"
for _operator in _OPERATORS.split():
    setattr(Intervals, f"__{_operator}__", _on_dense_mask(f"__{_operator}__"))


def _smaller(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


def _captured_by(function: MaskFunction, factory: str) -> dict[str, Any] | None:
    """What a mask function has captured, if that factory of transformers made it."""
    if getattr(function, "__module__", None) != masking_utils.__name__:
        return None
    if not function.__qualname__.startswith(f"{factory}.<locals>."):
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _apply(function: MaskFunction, intervals: Intervals, documents: list[Tensor]) -> bool:
    """Narrows `intervals` by a mask function, and collects its documents. Returns whether it is known."""
    if function is masking_utils.causal_mask_function:
        intervals.narrow(None, 0)
    elif found := _captured_by(function, "and_masks"):
        return all(_apply(each, intervals, documents) for each in found["mask_functions"])
    elif found := _captured_by(function, "remap_positions_for_packed_sequence"):
        # Within a document the positions rise by one, so all distances stay as they are.
        return _apply(found["mask_function"], intervals, documents)
    elif found := _captured_by(function, "sliding_window_overlay"):
        intervals.narrow(found["sliding_window"] - 1, None)
    elif found := _captured_by(function, "sliding_window_bidirectional_overlay"):
        intervals.narrow(found["sliding_window"], found["sliding_window"])
    elif found := _captured_by(function, "packed_sequence_mask_function"):
        documents.append(found["packed_sequence_mask"])
    else:
        return function is masking_utils.bidirectional_mask_function
    return True


def window_of(function: MaskFunction) -> tuple[int | None, int | None] | None:
    """The window that a mask function amounts to, or None if it is more than a window."""
    intervals, documents = Intervals(), list[Tensor]()
    return intervals.window if _apply(function, intervals, documents) and not documents else None


def _document_boundaries(documents: Tensor) -> Tensor:
    """`documents` is [B, S], and numbers each token's document in rising order."""
    starts = documents.diff(prepend=documents[:, :1] - 1).flatten() != 0
    return torch.cat([starts, starts.new_ones(1)]).nonzero().flatten()


def _padding_boundaries(is_token: Tensor) -> Tensor | None:
    """The boundaries of the queries above those of the keys, or None unless each row's tokens are one run.

    The padding before each run becomes two sequences: its queries with no keys, and its keys with no queries.
    Queries after the run belong to it, because they see its keys, and may have labels.
    """
    length = is_token.shape[1]
    counts, firsts = is_token.sum(1), is_token.int().argmax(1)
    columns = torch.arange(length, device=is_token.device)
    if not torch.equal(is_token, (columns >= firsts[:, None]) & (columns < (firsts + counts)[:, None])):
        return None
    return _boundaries_of_runs(torch.full_like(counts, length), firsts, counts)


def _boundaries_of_runs(lengths: Tensor, firsts: Tensor, counts: Tensor) -> Tensor:
    """Each row has its own length, and a run of `counts` tokens from `firsts` on."""
    row_starts = lengths.cumsum(0) - lengths
    starts, ends = row_starts + firsts, row_starts + firsts + counts
    before = torch.cat([ends.new_zeros(1), ends[:-1]])
    of_queries, of_keys = [row_starts, starts, starts, row_starts + lengths], [before, before, starts, ends]
    return torch.stack([torch.stack(each, 1).flatten() for each in (of_queries, of_keys)])


def _tokens_of(
    is_token: Tensor, window: tuple[int | None, int | None], device: torch.device
) -> Tokens | None:
    """The last position of padding on the left is computed too, because it predicts the first token."""
    is_computed = is_token | F.pad(is_token[:, 1:], (0, 1))
    if not torch.is_grad_enabled() or returns_hidden_states() or has_label_outside(is_computed):
        return None

    def make_mask() -> Intervals:
        lengths, counts = is_computed.sum(1), is_token.sum(1)
        boundaries = _boundaries_of_runs(lengths, lengths - counts, counts)
        return Intervals(window, 0, *boundaries.to(device, non_blocking=True))

    return Tokens(is_computed, device, make_mask)


def _intervals_for(arguments: dict[str, Any]) -> Intervals | None:
    intervals, documents = Intervals(), list[Tensor]()
    if not _apply(arguments.get("mask_function", masking_utils.causal_mask_function), intervals, documents):
        return None
    queries, keys = arguments["q_length"], arguments["kv_length"]
    first_query, first_key = arguments.get("q_offset", 0), arguments.get("kv_offset", 0)
    if not isinstance(first_query, int) or not isinstance(first_key, int):
        return None  # A static cache keeps its position on the device.
    intervals.q_offset = first_query - first_key
    is_square = queries == keys and first_query == first_key == 0
    is_token = arguments.get("attention_mask")
    if documents:
        if len(documents) > 1 or is_token is not None or not is_square:
            return None
        intervals.cu_seqlens = _document_boundaries(documents[0])
        return intervals
    # A model that forbids leaving the mask out goes on to compute with it.
    if not (
        arguments.get("allow_is_causal_skip", True) or arguments.get("allow_is_bidirectional_skip", False)
    ):
        return None
    if is_token is None:
        return intervals
    # In cross-attention the padding is that of the keys alone, even where the lengths happen to be equal.
    is_self_attention = is_square and intervals.window != (None, None) and is_token.shape[1] == keys
    if not is_self_attention:
        return intervals if is_token.shape[1] >= first_key + keys and is_token.all() else None
    on_host = is_token.cpu()  # This waits for the device.
    if on_host.all():
        return intervals
    # Padding on the left has no sequence, so it must not be able to see what follows it.
    if intervals.window[1] != 0 and not on_host[:, 0].all():
        return None
    if (boundaries := _padding_boundaries(on_host)) is None:
        return None
    intervals.cu_seqlens, intervals.cu_seqlens_k = boundaries.to(is_token.device, non_blocking=True)
    intervals.tokens = _tokens_of(on_host.bool(), intervals.window, is_token.device)
    return intervals


@torch.compiler.disable
def _as_intervals_if_possible(arguments: dict[str, Any]) -> Intervals | Tensor | None:
    for_sdpa = functools.cache(lambda: masking_utils.sdpa_mask(**arguments))
    # Finding intervals reads values, which fake tensors and the capture of a CUDA graph cannot.
    intervals = None if is_tracing(torch.empty(0)) else _intervals_for(arguments)
    if intervals is None:
        return for_sdpa()
    is_plain = intervals.window == (None, 0) and intervals.cu_seqlens is None and intervals.q_offset == 0
    if is_plain and arguments["q_length"] == arguments["kv_length"] and for_sdpa() is None:
        return None  # Code that looks at the mask then sees what it does with `sdpa`.
    intervals.for_sdpa = for_sdpa
    intervals.dense = functools.cache(lambda: masking_utils.sdpa_mask(**arguments | _NEVER_LEFT_OUT))
    return intervals


def attention_mask(**arguments: Any) -> Intervals | Tensor | None:
    """For `AttentionMaskInterface`. What intervals cannot express gets the mask of `sdpa`."""
    if isinstance(prepared := arguments.get("attention_mask"), Intervals):
        return prepared
    if torch.compiler.is_compiling() and sdpa_is_equivalent(arguments["config"]):
        return masking_utils.sdpa_mask(**arguments)  # That keeps the graph whole.
    return _as_intervals_if_possible(arguments)
