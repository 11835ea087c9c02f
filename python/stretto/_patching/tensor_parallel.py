"""Lets a layer whose projections are split among ranks be one graph.

The graph is that of a twin, in which each such projection has this rank's part of the weight as a plain
tensor, and an all-reduce of its own. Projections that read one tensor then share their all-reduce.
"""

import inspect
import weakref
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.fx import Graph, Node

from stretto._graph.calls import in_graph
from stretto._graph.nodes import has_effects
from stretto._patching.module_copies import copy_tree
from stretto._patching.obstacles import Obstacle, has_hooks, has_own_forward

_PYTORCH, _TRANSFORMERS = "torch.distributed.tensor.", "transformers.distributed.tensor_parallel"
_HOOKED = Obstacle(
    "it is split by tensor parallelism, and on some rank it has a hook or a replaced forward",
    "Remove that, or move it to a whole layer.",
)
# A node of a graph can hold only a group's name.
_groups: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _summed(tensor: Tensor, group: str) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    if not (tensor.is_meta or isinstance(tensor, FakeTensor)):
        dist.all_reduce(total, group=_groups[group])
    return total


class _AllReduce(torch.autograd.Function):
    """Sums over the ranks in one of the two passes, and changes nothing in the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, is_forward: bool) -> Tensor:
        ctx.group, ctx.is_forward = group, is_forward
        return _summed(x, group) if is_forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.is_forward else _summed(gradient, ctx.group), None, None


@torch.compiler.allow_in_graph
@in_graph
def shared_by_ranks(x: Tensor, group: str) -> Any:
    return _AllReduce.apply(x, group, False)


@torch.compiler.allow_in_graph
@in_graph
def summed_over_ranks(x: Tensor, group: str) -> Any:
    return _AllReduce.apply(x, group, True)


class _Columns(nn.Linear):
    group: str

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(shared_by_ranks(x, self.group), self.weight, self.bias)


class _Rows(nn.Linear):
    group: str

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = summed_over_ranks(F.linear(x, self.weight), self.group)
        return total if self.bias is None else total + self.bias.to(total.dtype)


# By the weight's placement, and the layouts of the input and of the output.
_KINDS = {(Shard(0), Replicate(), Shard(-1)): _Columns, (Shard(1), Shard(-1), Replicate()): _Rows}
_STYLES = ("ColwiseParallel", "RowwiseParallel", "UnitColwiseParallel", "UnitRowwiseParallel")


def _closure(function: Any, home: str) -> dict[str, Any]:
    """The variables of a function that a library made. Neither library leaves its plan anywhere else."""
    if not (inspect.isfunction(function) and function.__globals__["__name__"].startswith(home)):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}


def _layouts(linear: Any) -> tuple[Any, Any] | None:
    """Those of its input and its output, if PyTorch or transformers has split it and gives plain tensors."""
    if theirs := _closure(vars(linear).get("forward"), _TRANSFORMERS):
        style: Any = theirs.get("self")
        is_plain = getattr(theirs.get("original_forward"), "__func__", None) is nn.Linear.forward
        if is_plain and type(style).__module__ == _TRANSFORMERS and type(style).__name__ in _STYLES:
            return (style.input_layouts, style.output_layouts) if style.use_local_output else None
        return None
    before, after = (
        [step for hook in hooks.values() if (step := _closure(hook, _PYTORCH).get(name))]
        for hooks, name in ((linear._forward_pre_hooks, "input_fn"), (linear._forward_hooks, "output_fn"))
    )
    steps = [getattr(getattr(each, "func", None), "__qualname__", "") for each in (*before, *after)]
    if len(before) != 1 or len(after) != 1 or any(each.partition(".")[0] not in _STYLES for each in steps):
        return None
    return (before[0].args[0][0], after[0].args[0][0]) if after[0].args[1] is True else None


def _kind_of(module: Any) -> Any:
    weight = module._parameters.get("weight")
    if type(module) is not nn.Linear or type(weight) is not DTensor:
        return None
    mesh, placement = weight.device_mesh, weight.placements[0]
    if mesh.size() != mesh.size(0) or type(placement) is not Shard or (layouts := _layouts(module)) is None:
        return None
    return _KINDS.get((Shard(placement.dim % 2), *layouts))


def _is_gradient_hook(hook: Any) -> bool:
    """transformers' hook on a norm inside attention only puts hooks on that norm's parameters."""
    return "is_already_hooked" in _closure(hook, _TRANSFORMERS)


def _localise(original: Any, twin: Any) -> None:
    kind = _kind_of(original)
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        vars(twin)[name] = {
            key: hook
            for key, hook in vars(original)[name].items()
            if not (_is_gradient_hook(hook) or (kind and _closure(hook, _PYTORCH)))
        }
    if kind is None:
        return
    group = original.weight.device_mesh.get_group(0)
    _groups[group.group_name] = group
    twin.__class__ = kind
    if _closure(vars(twin).get("forward"), _TRANSFORMERS):
        del vars(twin)["forward"]
    local = {name: each if each is None else each.to_local() for name, each in original._parameters.items()}
    vars(twin).update(group=group.group_name, _parameters=local)


def local_twin(module: nn.Module) -> Any:
    """It is the module itself if nothing in it is split. This needs no other rank."""
    return copy_tree(module, _localise) if any(map(_kind_of, module.modules())) else module


def agreed_twin(layer: nn.Module, can_be_fused: bool) -> Any:
    """The twin to call in place of a split layer, or an obstacle. Any other layer is returned as it is.

    The twin's collectives are not the layer's, so either all ranks call it or none does. A hook is often on
    one rank alone, so they have to ask each other, which waits for the GPU.
    """
    weight: Any = next((each.weight for each in layer.modules() if _kind_of(each)), None)
    if weight is None or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return layer
    twin = copy_tree(layer, _localise)
    is_changed = any(has_hooks(each) or has_own_forward(each) for each in list(twin.modules())[1:])
    is_whole = not any(isinstance(each, DTensor) for each in twin.parameters())
    doubts = torch.tensor([float(is_changed or not (can_be_fused and is_whole))], device=weight.device)
    dist.all_reduce(doubts, group=weight.device_mesh.get_group(0))
    if doubts.item():
        return _HOOKED if is_whole else layer
    for module in layer.modules():
        for hook in filter(_is_gradient_hook, module._forward_pre_hooks.values()):
            hook(module, ())
    return twin


def share_all_reduces(graph: Graph) -> None:
    """Gives projections of one tensor one input again, so that they can be fused with each other."""
    first: dict[Any, Node] = {}
    for node in list(graph.nodes):
        if has_effects(node):
            first.clear()
        elif node.target is shared_by_ranks and first.setdefault(node.args, node) is not node:
            node.replace_all_uses_with(first[node.args])
            graph.erase_node(node)
