"""One rank's share of a model that transformers has divided, as an ordinary model with all-reduces as hooks.

transformers loads the shards, but wraps each divided module in code that no layer could be fused through.
"""

import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed.configuration_utils import DistributedConfig

from stretto._patching.module_copies import copy_tree
from stretto._serving.attention import UnsupportedError
from stretto.hf._experts import is_experts

# These are transformers' names for the ways to divide a module.
_REPEATED = "unit_colwise"
_BY_OUTPUTS = ("colwise", _REPEATED, "packed_colwise")
_BY_INPUTS = ("rowwise",)
# The inputs and outputs of these are whole, so a rank may as well have all their weights.
_WHOLE = (
    *("colwise_gather_output", "colwise_rep", "rowwise_split_input", "rowwise_rep", "embedding_rowwise"),
    *("embedding_colwise", "replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "ep_router"),
)


def outline_of(name: Any) -> Any:
    """The model on the meta device."""
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, attn_implementation="eager", trust_remote_code=False)


def style_of(name: str, plan: dict[str, str]) -> str | None:
    return plan.get(name) or plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))


def _require_divisible(what: str, count: int, ranks: int) -> None:
    if count % ranks:
        raise ValueError(
            f"The model has {count} {what}, which {ranks} ranks cannot share. Use a divisor of that."
        )


def _divides_heads(outline: Any) -> bool:
    return any(
        key.endswith(("q_proj", "q_b_proj")) and each in _BY_OUTPUTS for key, each in outline.tp_plan.items()
    )


def _key_heads(outline: Any) -> int:
    config = outline.config.get_text_config()
    count: int = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return count


def key_heads_on_a_rank(outline: Any, ranks: int) -> int:
    """If there are fewer than ranks, each is repeated on several."""
    return (
        max(_key_heads(outline) // ranks, 1) if ranks > 1 and _divides_heads(outline) else _key_heads(outline)
    )


def division_of(outline: Any, ranks: int) -> Any:
    """Heads and the MLP's width are divided by the model's own plan, and whole experts go to each rank."""
    if not hasattr(DistributedConfig, "ep_size"):
        raise ValueError("This transformers cannot load a model's shares as Stretto needs them. Upgrade it.")
    if not outline.tp_plan:
        raise ValueError(
            f"transformers has no plan to divide a {type(outline).__name__}. Serve it on one device."
        )
    changes = {}
    if _divides_heads(outline):
        _require_divisible("heads", outline.config.get_text_config().num_attention_heads, ranks)
        if _key_heads(outline) < ranks and ranks % _key_heads(outline) == 0:
            changes = {key: _REPEATED for key in outline.tp_plan if key.endswith(("k_proj", "v_proj"))}
        else:
            _require_divisible("key heads", _key_heads(outline), ranks)
    experts: Any = next(filter(is_experts, outline.modules()), None)
    if experts is None or not outline.ep_plan:
        return DistributedConfig(tp_size=ranks, tp_plan=changes or None)
    _require_divisible("experts", len(experts.down_proj), ranks)
    return DistributedConfig(tp_size=ranks, tp_plan=changes or None, ep_size=ranks)


def bytes_on_a_rank(outline: Any, ranks: int) -> int:
    """Those of the weights in its share."""
    plan = {**outline.tp_plan, **(division_of(outline, ranks).tp_plan or {})} if ranks > 1 else {}
    sizes: dict[Tensor, int] = {}
    for name, module in outline.named_modules():
        style, parts = style_of(name, plan), 1
        if (is_experts(module) and outline.ep_plan) or (
            isinstance(module, nn.Linear) and style in (*_BY_OUTPUTS, *_BY_INPUTS)
        ):
            parts = min(ranks, _key_heads(outline)) if style == _REPEATED else ranks
        sizes |= {each: each.nbytes // parts for each in module.parameters(recurse=False)}
    return sum(sizes.values())


@torch.compiler.allow_in_graph
def _summed(partial: Tensor) -> Tensor:
    total = partial.clone(memory_format=torch.contiguous_format)
    if not (partial.is_meta or type(partial) is not Tensor):
        dist.all_reduce(total)
    return total


def _sum_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return _summed(output)


def _own_routes(experts: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """An id that equals the number of experts switches a route off."""
    x, ids, *rest = args
    count = experts.down_proj.shape[0]
    own = ids - experts.first_expert
    return x, own.where((own >= 0) & (own < count), count), *rest


def _add_hook(module: nn.Module, kind: str, hook: Any) -> None:
    """The copy shares its dictionaries with the original."""
    vars(module)[kind] = {-2: hook, **vars(module)[kind]}


def _localize(name: str, module: Any, style: str | None, gathered: dict[Tensor, nn.Parameter]) -> None:
    shards = {key: each for key, each in module._parameters.items() if isinstance(each, DTensor)}
    by_experts = (
        bool(shards)
        and is_experts(module)
        and all(each.placements[-1].is_shard(0) for each in shards.values())
    )
    is_divided = by_experts or (isinstance(module, nn.Linear) and style in (*_BY_OUTPUTS, *_BY_INPUTS))
    is_whole = style in _WHOLE or isinstance(module, nn.Embedding) or (style is None and not shards)
    if not (is_divided or is_whole):
        raise UnsupportedError(f"transformers divides {name} as {style!r}, which Stretto does not know")
    if style is not None or shards:
        vars(module).pop("forward", None)
        vars(module)["_forward_pre_hooks"] = {}
    for key, shard in shards.items():
        if is_whole and shard not in gathered:
            gathered[shard] = nn.Parameter(shard.full_tensor(), requires_grad=False)
        module._parameters[key] = (
            gathered[shard] if is_whole else nn.Parameter(shard.to_local(), requires_grad=False)
        )
    if by_experts:
        module.num_experts = len(module.down_proj)
        module.first_expert = dist.get_rank() * module.num_experts
        _add_hook(module, "_forward_pre_hooks", _own_routes)
    elif is_divided:
        module.out_features, module.in_features = module.weight.shape
    if style in _BY_INPUTS and dist.get_rank() > 0:
        module._parameters["bias"] = None
    if by_experts or style in _BY_INPUTS:
        _add_hook(module, "_forward_hooks", _sum_output)


def share_of(model: Any) -> Any:
    """Every rank must call it. `model` stays as it is."""
    meshes = {each.device_mesh.size() for each in model.parameters() if isinstance(each, DTensor)}
    if meshes != {dist.get_world_size()} or getattr(model, "tp_size", None) != dist.get_world_size():
        raise UnsupportedError(
            f"it is not divided among the {dist.get_world_size()} ranks of `group`. Pass its name or its "
            "folder, so that each rank loads its own share"
        )
    plan = {**model.tp_plan, **(model.ep_plan or {})}
    share = copy_tree(model, lambda original, copy: vars(copy).update(_parameters=dict(original._parameters)))
    gathered: dict[Tensor, nn.Parameter] = {}
    with torch.no_grad():
        for name, module in share.named_modules():
            _localize(name, module, style_of(name, plan), gathered)
    return share
