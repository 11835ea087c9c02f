"""Sorts a model's parameters into those for Muon and those for AdamW."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from stretto.optim._matrices import Splits

# Their rows stand for tokens or labels, or their last axis for positions.
_NO_LINEAR_MAPS = (nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.ConvTranspose1d)
_HEAD_NAMES = ("lm_head", "head", "score", "classifier")
_STACKS = (nn.ModuleList, nn.Embedding)


class SortedGroup(dict[str, Any]):
    """An AdamW group that was made to go with Muon's rate, even if no matrix is trained."""


def _lies_in(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


def _holds_model(module: nn.Module) -> bool:
    return any(isinstance(each, _STACKS) for each in module.modules())


def _last_linear(module: nn.Module) -> nn.Module | None:
    return next((each for each in reversed([*module.modules()]) if isinstance(each, nn.Linear)), None)


def _linears_at_the_end(child: nn.Module) -> list[Any]:
    if isinstance(child, nn.Sequential | nn.ModuleList) and len(child) > 0:
        members = [child[-1]] if isinstance(child, nn.Sequential) else child
        return [linear for each in members for linear in _linears_at_the_end(each)]
    return [child] if isinstance(child, nn.Linear) else []


def _ends_of(owner: nn.Module, last_of_all: nn.Module | None) -> Iterator[nn.Module]:
    """Its heads and input projections: those that it declares or names so, and those that map to tokens."""
    declared = owner.get_output_embeddings() if hasattr(owner, "get_output_embeddings") else None  # type: ignore[operator]
    if declared is not None:
        yield declared
    for name, child in owner.named_children():
        is_head = name in _HEAD_NAMES or (name == "output" and last_of_all in _linears_at_the_end(child))
        is_input = "embed" in name and sum(each.dim() > 1 for each in child.parameters()) == 1
        if (is_head or is_input) and not _holds_model(child):
            yield child
    linears = [linear for child in owner.children() for linear in _linears_at_the_end(child)]
    tables = [each for each in owner.modules() if isinstance(each, nn.Embedding)] if linears else []
    widths = {table.embedding_dim for table in tables}
    sizes = {(table.num_embeddings, table.embedding_dim) for table in tables}
    for linear in linears if tables else ():
        is_like_a_table = (linear.out_features, linear.in_features) in sizes
        is_final = linear.in_features in widths and linear is _last_linear(owner)
        if linear.out_features not in widths and (is_final or is_like_a_table):
            yield linear


def _owners(module: nn.Module) -> Iterator[nn.Module]:
    """All modules but the members of a stack of layers, where no head is."""
    yield module
    if not isinstance(module, nn.ModuleList):
        for child in module.children():
            yield from _owners(child)


def _unfit_for_muon(model: nn.Module, adamw_for: Sequence[str]) -> set[int]:
    owners = {*_owners(model), *[each for each in model.modules() if _is_whole_model(each)]}
    last = _last_linear(model)
    heads = [head for owner in owners for head in _ends_of(owner, last)]
    heads += [each for each in model.modules() if isinstance(each, _NO_LINEAR_MAPS)]
    unfit = {id(parameter) for module in heads for parameter in module.parameters()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # A table may also be a bare parameter, or lie in a module of the user's own.
        is_table = "embed" in name.removesuffix(".weight").rstrip("0123456789.").rpartition(".")[2]
        # Experts' biases and norms are stacked vectors, and a matrix of one row is a vector too.
        is_vector = name.endswith("bias") or parameter.dim() < 2 or 1 in parameter.shape[-2:]
        if is_table or is_vector or parameter.dim() > 3 or any(_lies_in(name, part) for part in adamw_for):
            unfit.add(id(parameter))
    return unfit


def _is_whole_model(module: nn.Module) -> bool:
    """As in a list of models, whose members do have heads."""
    names, kinds = dict(module.named_children()), {type(child) for child in module.children()}
    has_head = hasattr(module, "get_output_embeddings") or any(name in names for name in _HEAD_NAMES)
    return has_head or {nn.Embedding, nn.ModuleList} <= kinds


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
    decaying = SortedGroup(adamw or {}, algorithm="adamw", params=[])
    vectors = SortedGroup(decaying, weight_decay=0.0, params=[])
    plain: dict[str, Any] = {"params": []}
    merged: dict[str, dict[str, Any]] = {
        part: {"splits": each, "params": []} for part, each in splits.items()
    }
    unfit = _unfit_for_muon(model, adamw_for)
    for name, parameter in model.named_parameters():
        group: dict[str, Any]
        if id(parameter) in unfit:
            group = vectors if parameter.dim() < 2 or name.endswith("bias") else decaying
        else:
            group = next((each for part, each in merged.items() if _lies_in(name, part)), plain)
        if parameter.requires_grad:
            group["params"].append((name, parameter))
    return [group for group in (plain, *merged.values(), decaying, vectors) if group["params"]]
