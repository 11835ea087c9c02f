"""Finds out by running a model whether the engine can serve it, and what its cache looks like.

The engine packs requests into one row, and keeps nothing between steps but keys and values. That is right
only if tokens meet nowhere but in attention, and if `position_ids` alone say where a token is. So the probe's
attention passes on each token's own value, and its recurrences take each token as a sequence.
Then NaN in some rows must reach no other, and rows with the same token and position must agree.
"""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from stretto._native import MAX_POSITIONS
from stretto._patching.continuations import Scan
from stretto._patching.outside import current
from stretto._serving.attention import Call, UnsupportedError
from stretto._serving.cache import LayerShape, Layout
from stretto._serving.forward import Forward

_ROWS = 64
_TOLERANCE = 0.02  # A library's GEMM may round the same row differently in two places.


@dataclasses.dataclass(frozen=True)
class Structure:
    layout: Layout
    vocabulary: int
    max_length: int
    why_max_length: str
    # Whether its forward pass waits for the GPU, which no CUDA graph can.
    waits: bool


def length_limit(config: Any) -> tuple[int, str]:
    limit = getattr(config, "max_position_embeddings", None) or MAX_POSITIONS
    found = [(limit, "its config's `max_position_embeddings`")]
    tables = getattr(config, "rope_parameters", None) or {}
    for table in [tables] if "rope_type" in tables else filter(None, tables.values()):
        original = table.get("original_max_position_embeddings", limit)
        if table.get("rope_type") == "yarn":
            found[0] = max(found[0], (int(original * (table.get("factor") or 1)), "the reach of its YaRN"))
        elif table.get("rope_type") in ("longrope", "dynamic"):
            longest = original if table["rope_type"] == "longrope" else limit
            found.append((longest, "beyond which its RoPE changes with the longest sequence of a batch"))
    return min(reversed(found), key=lambda each: each[0])


def _poison_ends(_: Any, __: Any, embedded: Tensor) -> Tensor:
    poisoned = embedded.clone()
    poisoned[..., :: embedded.shape[-2] - 1, :] = torch.nan
    return poisoned


def _waits(run: Any) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(each.message) for each in caught)


class _Trial:
    """One pass over copies of a token, of which the first and the last are NaN."""

    def __init__(self, forward: Forward, tokens: Tensor, positions: Tensor | None) -> None:
        self._forward, self._rows = forward, len(tokens)
        self.layout = Layout([], [])
        self._seen: list[Tensor] = []
        inner = torch.arange(1, self._rows - 1, device=tokens.device)
        logits = forward(tokens, positions, inner, self._attend, self._carry)
        self.vocabulary = len(logits.weight)
        # The queries, the keys and the head's input, in the rows between the two.
        self.values = [each.flatten(1).float() for each in (*self._seen, logits.x)]

    def _attend(self, call: Call) -> Tensor:
        if len(call.q) != self._rows:
            raise UnsupportedError("it adds tokens of its own to the input")
        self.layout.layers.append(LayerShape(call.k.shape[1], call.k.shape[2], call.v.shape[2]))
        self._seen += [call.q[1:-1], call.k[1:-1]]
        return call.v.repeat_interleave(call.q.shape[1] // call.v.shape[1], 1).to(self._forward.dtype)

    def _carry(self, shape: tuple[int, ...], scan: Scan) -> Tensor:
        self.layout.states.append(shape)
        device = self._forward.device
        boundaries = torch.arange(self._rows + 1, dtype=torch.int32, device=device)
        return scan(torch.zeros(self._rows, *shape, dtype=torch.float32, device=device), boundaries)[0]


def _differ(first: Tensor, second: Tensor) -> bool:
    return bool(((first - second).norm(dim=-1) > _TOLERANCE * second.norm(dim=-1)).any())


def _run(model: Any, autocast: torch.dtype | None) -> Structure:
    forward = Forward(model, autocast)
    embedding = forward.twin.get_input_embeddings()
    embedding._forward_hooks = {**embedding._forward_hooks, -1: _poison_ends}
    max_length, why = length_limit(model.config.get_text_config())
    rising = torch.arange(min(_ROWS, max_length), device=forward.device)
    tokens = torch.full_like(rising, embedding.weight.shape[0] // 2)
    alike = _Trial(forward, tokens, torch.full_like(rising, max_length - 1))
    if any(each.isnan().any() for each in alike.values):
        raise UnsupportedError(
            "its tokens also meet outside attention and the recurrences that Stretto knows, or its weights "
            "hold NaN"
        )
    if any(_differ(each, each[0]) for each in alike.values):
        raise UnsupportedError("it does not take its positions from `position_ids` alone")
    if not any(alike.layout):
        raise UnsupportedError("none of its layers calls transformers' attention interface")
    if any(map(_differ, _Trial(forward, tokens, rising).values, _Trial(forward, tokens, None).values)):
        raise UnsupportedError("its own `position_ids` do not count from zero")
    waits = forward.device.type == "cuda" and _waits(lambda: _Trial(forward, tokens, rising))
    return Structure(alike.layout, alike.vocabulary, max_length, why, waits)


def structure_of(model: Any, autocast: torch.dtype | None) -> Structure:
    """Raises UnsupportedError with the reason if the model cannot be served."""
    if autocast is None and model.device.type == "cuda" and model.dtype == torch.float32:
        autocast = torch.bfloat16  # A trainer will run it so, and has no use for the slow kernels of fp32.
    # Otherwise the layers would be traced for the probe's rows, and then again for any number.
    current.varying_size = _ROWS
    try:
        return _run(model, autocast)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        first_line = str(error).partition("\n")[0]
        raise UnsupportedError(
            f"its forward pass does not run on packed tokens with paged attention ({first_line})"
        ) from error
    finally:
        current.varying_size = None
