"""Swaps the weights of a model's decoder layers for quantized ones."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn
from transformers.integrations import moe as stock_experts

from stretto._patching.obstacles import has_hooks, has_own_forward, module_obstacle
from stretto.hf._checkpoints.writing import take_over_saving
from stretto.hf._experts_obstacles import experts_obstacle
from stretto.hf._quantized_modules import QuantizedExperts, QuantizedLinear, QuantizedMLP, QuantizedWeight

# Quantizing swaps modules, so it must know all the code that uses them. These classes' names start alike.
_FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma2", "Gemma3", "Olmo2")
_ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
_EXPERTS = "mlp.experts"


class Family(NamedTuple):
    """The classes that transformers has for one architecture. It may lack an MLP or experts."""

    layer: Any
    mlp: Any
    experts: Any

    def is_sparse(self, layer: Any) -> bool:
        return self.experts is not None and not isinstance(layer.mlp, (self.mlp or (), QuantizedMLP))

    def paths_in(self, layer: Any) -> tuple[str, ...]:
        """Those of the modules whose weights are quantized."""
        return (*_ATTENTION, *((_EXPERTS,) if self.is_sparse(layer) else _MLP))


def _family(name: str) -> Family:
    folder = name.replace("Moe", "_moe").lower()
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    return Family(*[getattr(source, name + part, None) for part in ("DecoderLayer", "MLP", "Experts")])


class Site(NamedTuple):
    """Where a module with weights to quantize is. It does not hold the module, which can thus be freed."""

    layer: nn.Module
    layer_name: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.layer_name}.{self.path}".lstrip(".")

    @property
    def weight_names(self) -> tuple[str, ...]:
        return ("gate_up_proj", "down_proj") if self.path == _EXPERTS else ("weight",)

    @property
    def module(self) -> Any:
        return self.layer.get_submodule(self.path)


def layers_in(model: nn.Module) -> list[tuple[str, Any, Family]]:
    families = list(map(_family, _FAMILIES))
    return [
        (name, module, family)
        for name, module in model.named_modules()
        for family in families
        if isinstance(module, family.layer)
    ]


def _experts_obstacle(name: str, experts: Any, family: Family) -> str | None:
    if type(experts) is not family.experts:
        return f"{name} is a {type(experts).__name__}, not a {family.experts.__name__}"
    if has_hooks(experts) or has_own_forward(experts):
        return f"{name} has a hook or a replaced forward"
    is_usual_gate = getattr(experts._apply_gate, "__func__", None) is stock_experts._default_apply_gate
    if experts.is_transposed or experts.has_bias or not is_usual_gate:
        return f"{name} has biases, transposed weights or a gate of its own"
    obstacle = experts_obstacle(experts)
    return obstacle and f"{name} cannot run on stretto.moe, as {obstacle.reason}"


def _obstacle(site: Site, family: Family) -> str | None:
    try:
        module = site.module
    except AttributeError:
        return f"it has no {site.name}"
    if site.path == _EXPERTS:
        return _experts_obstacle(site.name, module, family)
    obstacle = module_obstacle(site.name, module, nn.Linear)
    return obstacle and obstacle.reason


def sites_in(model: nn.Module) -> list[Site]:
    """Raises unless every one of them can be converted."""
    kind, sites = type(model).__name__, []
    if any(isinstance(module, QuantizedWeight) for module in model.modules()):
        raise ValueError(f"`model` is a {kind} that is quantized already. Start from a new one.")
    for name, layer, family in layers_in(model):
        for path in family.paths_in(layer):
            sites.append(Site(layer, name, path))
            if (obstacle := _obstacle(sites[-1], family)) is not None:
                raise ValueError(
                    f"`model` cannot be quantized, because {obstacle}. It must have stock modules in "
                    "bfloat16, float16 or float32. Merge adapters first, load it without offloading, and "
                    "add hooks afterwards."
                )
    if not sites:
        raise ValueError(
            f"`model` is a {kind}, which has no {', '.join(_FAMILIES[:-1])} or {_FAMILIES[-1]} layer. "
            "Use stretto.quantize and stretto.linear for its weights."
        )
    return sites


def _refuse_save_pretrained(*_: Any, **__: Any) -> NoReturn:
    """Pickled models hold this as their `save_pretrained`."""
    raise NotImplementedError(
        "This model comes from the pickle of an earlier release. Use stretto.save(model, path), or call "
        "stretto.quantize_model on its original."
    )


def convert(model: nn.Module, sites: list[Site], quantized: Callable[[str, Tensor], QuantizedWeight]) -> None:
    """`quantized` is given each weight and its name. If it raises, the model is as it was."""
    done: dict[int, QuantizedWeight] = {}  # Tied weights stay tied.
    for site in sites:
        for attribute in site.weight_names:
            weight = getattr(site.module, attribute)
            if id(weight) not in done:
                done[id(weight)] = quantized(f"{site.name}.{attribute}", weight)

    for site in sites:
        stock = site.module
        if isinstance(stock, QuantizedLinear | QuantizedExperts):
            continue  # Two layers share its parent.
        module = QuantizedExperts(stock) if site.path == _EXPERTS else QuantizedLinear(stock)
        for attribute in site.weight_names:
            setattr(module, attribute, done[id(getattr(stock, attribute))])
        site.layer.set_submodule(site.path, module)
    finish_conversion(model)


def finish_conversion(model: nn.Module) -> None:
    """For a model whose quantized modules are in place."""
    for _, layer, family in layers_in(model):
        is_stock = not family.is_sparse(layer) and module_obstacle("mlp", layer.mlp, family.mlp) is None
        if is_stock and isinstance(layer.mlp.down_proj, QuantizedLinear):
            layer.mlp = QuantizedMLP(layer.mlp)
    for module in model.modules():
        take_over_saving(module)
    model.requires_grad_(False).eval()
