"""Sorts a model's parameters into those for Muon and those for AdamW."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from stretto.optim._matrices import Splits

# Their rows stand for tokens or labels, or their last axis for positions.
_NO_LINEAR_MAPS = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.ConvTranspose1d)
_HEAD_NAMES = ("lm_head", "head", "score", "classifier")


def _lies_in(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


def _unfit_for_muon(model: nn.Module, adamw_for: Sequence[str]) -> set[int]:
    unfit = set()
    for module in model.modules():
        head = module.get_output_embeddings() if hasattr(module, "get_output_embeddings") else None  # type: ignore[operator]
        for owner in (head, module if isinstance(module, _NO_LINEAR_MAPS) else None):
            unfit |= set() if owner is None else {id(each) for each in owner.parameters()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        is_named = any(_lies_in(name, part) for part in (*_HEAD_NAMES, *adamw_for))
        # Experts' biases and norms are stacked vectors, and a matrix of one row is a vector too.
        is_vector = name.endswith("bias") or parameter.dim() < 2 or 1 in parameter.shape[-2:]
        if is_named or is_vector or parameter.dim() > 3 or "embed" in name:
            unfit.add(id(parameter))
    return unfit


def parameter_groups(
    model: nn.Module,
    *,
    adamw: Mapping[str, Any] | None = None,
    adamw_for: Sequence[str] = (),
    splits: Mapping[str, Splits] | None = None,
) -> list[dict[str, Any]]:
    """Groups for `Muon`, with their parameters' names. Frozen parameters are left out.

    Hidden matrices and experts get Muon. Embeddings, heads and convolutions get AdamW, and vectors get AdamW
    without weight decay. A name below matches whole parts of a parameter's dotted name.

    Args:
        model: any module, also one under DDP or FSDP2.
        adamw: options of the AdamW groups, such as `{"lr": 3e-4, "betas": (0.9, 0.95)}`.
        adamw_for: further names that get AdamW.
        splits: names of merged weights, such as `{"gate_up_proj": 2}`, each with Muon's `splits`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be a torch.nn.Module, but is {type(model).__name__}.")
    splits, names = splits or {}, [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for argument, parts in (("adamw_for", adamw_for), ("splits", splits)):
        for part in parts:
            if isinstance(parts, str) or not any(_lies_in(name, part) for name in names):
                raise ValueError(
                    f"`{argument}` is {parts!r}, but {part!r} is no part of a parameter's name. "
                    "List names from model.named_parameters()."
                )
    decaying = {**(adamw or {}), "algorithm": "adamw", "params": []}
    vectors = {**decaying, "weight_decay": 0.0, "params": []}
    plain: dict[str, Any] = {"params": []}
    merged: dict[str, dict[str, Any]] = {
        part: {"splits": each, "params": []} for part, each in splits.items()
    }
    unfit = _unfit_for_muon(model, adamw_for)
    for name, parameter in model.named_parameters():
        if id(parameter) in unfit:
            group = vectors if parameter.dim() < 2 or name.endswith("bias") else decaying
        else:
            group = next((each for part, each in merged.items() if _lies_in(name, part)), plain)
        if parameter.requires_grad:
            group["params"].append((name, parameter))
    return [group for group in (plain, *merged.values(), decaying, vectors) if group["params"]]
