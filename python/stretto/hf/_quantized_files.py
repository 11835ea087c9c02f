"""A quantized model as the contents of a file, and back."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stretto._ops.quantize.files import Contents
from stretto._quantized import Quantized
from stretto.hf._quantized_modules import QuantizedWeight
from stretto.hf._quantizing import convert, layers_in, sites_in
from stretto.hf._saved_configs import check_config, configs_of, generation_config_for, has_same_rope

_MOST_NAMED = 3


def _plain_slots(model: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """Where each parameter and buffer is held. Even those that a state dict omits: meta models lack them."""
    return {
        f"{prefix}.{name}".lstrip("."): (holder, name)
        for prefix, module in model.named_modules()
        if not isinstance(module, QuantizedWeight)
        for holder in (module._parameters, module._buffers)
        for name, tensor in holder.items()
        if tensor is not None
    }


def _under_first_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied tensor is stored once."""
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first[id(tensor)] == name}


def _plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {path: holder[name] for path, (holder, name) in _plain_slots(model).items()}


def contents_of(model: nn.Module) -> Contents:
    weights = {name: each for name, each in model.named_modules() if isinstance(each, QuantizedWeight)}
    if not weights:
        raise ValueError(
            f"This {type(model).__name__} has no quantized weights. Call stretto.quantize_model first, or "
            "save it as usual."
        )
    usual = {f"{name}.{path}" for name, layer, family in layers_in(model) for path in family.paths_in(layer)}
    found = {
        name.rpartition(".")[0]
        for name, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, QuantizedWeight)
    }
    if isinstance(model, PreTrainedModel) and (
        odd := sorted(usual ^ {each.removesuffix(".base_layer") for each in found})
    ):
        raise ValueError(
            f"stretto.load_into could not read this {type(model).__name__}, whose {odd[0]} is not as "
            "quantize_model leaves it. Use save_pretrained."
        )
    return Contents(
        {**_under_first_names(_plain_tensors(model)), **{name: each.value for name, each in weights.items()}},
        {name: each.precision for name, each in weights.items() if each.precision is not None},
        configs_of(model),
    )


def _check_fit(contents: Contents, plain: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    def described(name: str, tensor: Tensor | Quantized, is_quantized: bool) -> str:
        return f"{name} {list(tensor.shape)}" + (" (quantized)" if is_quantized else "")

    def some(found: set[str]) -> str:
        more = f" and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
        return ", ".join(sorted(found)[:_MOST_NAMED]) + more or "nothing"

    stored = {described(name, each, isinstance(each, Quantized)) for name, each in contents.tensors.items()}
    needed = {described(name, each, name in weights) for name, each in (plain | weights).items()}
    if stored != needed:
        raise ValueError(
            f"`model` is not like the one in the file. Only it has {some(needed - stored)}, and only the "
            f"file has {some(stored - needed)}. Build it from the same configuration."
        )


def _own_tables(model: nn.Module, contents: Contents) -> dict[str, Tensor]:
    """The model's buffers that follow from its configuration, such as RoPE's, where the file's differ."""
    tables, is_same_rope = {}, has_same_rope(model, contents.configs)
    for path, table in _tables_in(model):
        stored = contents.tensors.get(path)
        if not isinstance(stored, Tensor):
            continue
        chosen = _chosen_table(path, table, stored, is_same_rope)
        if chosen is not stored and not _is_rounding_of(stored, chosen):
            tables[path] = chosen
    return tables


class _Table(NamedTuple):
    rebuilt: Callable[[], Tensor]  # Gives it as the configuration does.
    held: Tensor | None  # As the model has it, if that looks like a table.
    is_filled: bool  # Whether `held` is known not to be leftover memory.


def _tables_in(model: nn.Module) -> Iterator[tuple[str, _Table]]:
    for prefix, module in model.named_modules():
        names = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
        if not names or not hasattr(module, "config") or any(True for _ in module.parameters()):
            continue
        with torch.device("cpu"):
            rebuilt = type(module)(module.config)
        held = {name: each.cpu() for name in names if _holds_frequencies(each := getattr(module, name))}
        # After `to_empty`, a buffer may hold the table of a model that was freed. So a table that was changed
        # counts only beside one that fits the configuration, such as `original_inv_freq`, and only in a
        # module
        # that transformers has initialised, which it does not do on the meta device.
        is_filled = getattr(module, "_is_hf_initialized", False) and any(
            _is_rounding_of(each, getattr(rebuilt, name)) for name, each in held.items()
        )
        for name in names:
            yield (
                f"{prefix}.{name}".lstrip("."),
                _Table(functools.partial(getattr, rebuilt, name), held.get(name), is_filled),
            )


def _chosen_table(path: str, table: _Table, stored: Tensor, is_same_rope: bool | None) -> Tensor:
    """`is_same_rope` is None if the file holds no configuration."""
    if table.held is None:
        return stored if is_same_rope else table.rebuilt()
    if table.is_filled:
        return table.held
    if _is_rounding_of(table.held, table.rebuilt()):  # Leftover memory may hold a coarser rounding.
        return stored if is_same_rope else table.rebuilt()
    is_stored = _is_rounding_of(stored, table.held)
    if is_stored and is_same_rope is not None:
        return stored if is_same_rope else table.rebuilt()
    origin = (
        "is the file's but does not follow from its configuration"
        if is_stored
        else "neither its configuration nor the file gives"
    )
    raise ValueError(
        f"`model` has a table {path} that {origin}. "
        "If you changed it, do so after loading. If it comes from `to_empty`, leave that out."
    )


def _holds_frequencies(table: Tensor) -> bool:
    """Not so on the meta device, and seldom after `to_empty`."""
    return (
        not table.is_meta
        and table.dim() == 1
        and bool((table > 0).all() & (table.diff() < 0).all() & (table <= 1).all())
    )


def _is_rounding_of(stored: Tensor, own: Tensor) -> bool:
    """Either model may have been cast, and devices compute a table's last bits differently."""
    if not stored.is_floating_point() or not own.is_floating_point():
        return torch.equal(stored, own)
    coarser = max(torch.finfo(stored.dtype), torch.finfo(own.dtype), key=lambda each: each.eps)
    return torch.allclose(
        stored.double(), own.double(), rtol=max(coarser.eps, 1e-6), atol=coarser.tiny * coarser.eps
    )


def fill_model(model: nn.Module, contents: Contents, device: torch.device | None) -> None:
    sites, plain = sites_in(model), _plain_tensors(model)
    weights = {
        f"{site.name}.{name}": getattr(site.module, name) for site in sites for name in site.weight_names
    }
    plain = _under_first_names({name: tensor for name, tensor in plain.items() if name not in weights})
    _check_fit(contents, plain, _under_first_names(weights))
    check_config(model, contents.configs)
    generation_config = generation_config_for(model, contents.configs)
    contents.tensors.update(_own_tables(model, contents))
    del weights

    def loaded(name: str, old: Tensor) -> Any:
        return contents.tensors.pop(name).to(device or ("cpu" if old.is_meta else old.device))

    # Any move may run out of memory, so all come before the first change to the model.
    new = {
        id(old): nn.Parameter(loaded(name, old), False)
        if isinstance(old, nn.Parameter)
        else loaded(name, old)
        for name, old in plain.items()
    }
    convert(model, sites, lambda name, old: QuantizedWeight(loaded(name, old), contents.precisions.get(name)))
    for holder, name in _plain_slots(model).values():
        holder[name] = new[id(holder[name])]
    if generation_config is not None:
        model.generation_config = generation_config  # type: ignore[assignment]
