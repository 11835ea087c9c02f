"""What a patched module remembers, and how it tells the user when it is not fused."""

import dataclasses
import warnings
from collections import Counter
from typing import Any

import torch
from torch import nn

from stretto._fusion_errors import FusionError, FusionWarning
from stretto._graph.options import Options as GraphOptions
from stretto._patching.budget import Budget
from stretto._patching.methods import bind, forward_slot
from stretto._patching.obstacles import Obstacle, has_own_forward
from stretto._patching.target import Target
from stretto._patching.wrappers import reaches

ATTRIBUTE = "_stretto"
Mode = tuple[bool, torch.dtype | None]  # Whether gradients are enabled, and the dtype of autocast.
_warned: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `stretto.patch`."""

    precision: str | None = None
    lazy_logits: bool = True
    recomputes_mlp: bool = False
    strict: bool = False
    replaces_sdpa: bool = True
    skips_padding: bool = True
    memory_budget: int | None = None
    # A token's result must not depend on its batch. It is no argument: an exact engine turns it on.
    is_exact: bool = False
    # A pass without gradients need not round as training does. An engine that embeds or reranks turns it on.
    is_for_inference: bool = False


# torch.compile runs this while it traces, and leaves it out of the graph.
@torch.compiler.assume_constant_result
def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, FusionWarning, stacklevel=2)
        _warned.add(message)


def report(problem: str, remedy: str, strict: bool) -> None:
    if strict:
        raise FusionError(f"{problem}. {remedy} To go on as it is, patch without strict=True.")
    _warn_once(f"{problem}. {remedy}")


class Failures(dict[Any, Obstacle]):
    """Why calls of each kind could not be captured. A model's layers share it, so that only one tries."""

    # A layer has run a padded batch in a way that may let the padding affect the tokens, even where no
    # gradient would show that, as through the capacity of experts. No layer then skips it.
    may_mix_tokens = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Failures, ()


@dataclasses.dataclass
class Patch:
    target: Target
    options: Options = Options()
    # Why our forward is not installed, if it is not.
    obstacle: Obstacle | None = None
    failures: Failures = dataclasses.field(default_factory=Failures)
    # For a layer under a memory budget: that, and the layer's index among those that share it.
    budget: tuple[Budget, int] | None = None
    # It belongs to a twin on the meta device, which reports nothing and runs none of the user's code.
    is_rehearsed: bool = False
    # Why the last call ran stock, if it did.
    last_fallback: str | None = None
    rehearsed_modes: set[Mode] = dataclasses.field(default_factory=set)
    # For a traced module: its `Capture`, the `FusedGraph` of its last call, and its traces by kind of call.
    capture: Any = None
    graph: Any = None
    traces: Counter[Any] = dataclasses.field(default_factory=Counter)
    # Why its latest calls with gradients ran as written, by the address of their input.
    obstacles_by_input: dict[Any, Obstacle] = dataclasses.field(default_factory=dict)
    # Whether a gradient has reached the padding of its result. It is None until a step has shown that.
    padding_is_used: bool | None = None

    @property
    def precision(self) -> str | None:
        return self.options.precision if self.target.has_layer_gemms else None

    @property
    def recomputes_mlp(self) -> bool:
        return self.options.recomputes_mlp and self.target.has_layer_gemms

    @property
    def graph_options(self) -> GraphOptions:
        return GraphOptions(
            self.precision,
            self.recomputes_mlp,
            has_head=self.target.has_head,
            is_exact=self.options.is_exact,
            is_for_inference=self.options.is_for_inference,
        )

    @property
    def compiled_options(self) -> GraphOptions:
        """A graph of torch.compile cannot choose in each call, so under a budget it always recomputes."""
        has_budget = self.options.memory_budget is not None and self.target.has_layer_gemms
        return self.graph_options._replace(recomputes_mlp=True) if has_budget else self.graph_options

    def change_options(self, options: Options) -> None:
        """Also forgets the graphs and the rehearsals that the old options led to."""
        self.options, self.capture, self.graph, self.padding_is_used = options, None, None, None
        self.traces.clear()
        self.rehearsed_modes.clear()

    def report(self, obstacle: Obstacle) -> None:
        """Warns once for each reason, or raises. Without a remedy, only a lost precision is worth that."""
        remedy = obstacle.remedy or (
            self.precision and "Patch without `precision` if all GEMMs must round alike."
        )
        if not remedy or self.is_rehearsed or self.target.is_part:
            return
        if self.target.is_traced:
            missed = "" if self.precision is None else f", and not all of it in {self.precision}"
            problem = f"Stretto fuses {self.target.noun} only part by part{missed}"
        else:
            missed = "" if self.precision is None else f" and not in {self.precision}"
            problem = f"Stretto leaves {self.target.noun} unfused{missed}"
        report(f"{problem}, because {obstacle.reason}", remedy, self.options.strict)

    def falls_back(self, obstacle: Obstacle | None) -> bool:
        """Reports why this call cannot be fused, if it cannot, and notes that for `explain`."""
        # With a lasting obstacle, our forward is still called if someone wrapped it before that arose.
        if self.obstacle is None:
            self.note(obstacle)
        return obstacle is not None or self.obstacle is not None

    def note(self, obstacle: Obstacle | None) -> None:
        if obstacle is not None:
            self.report(obstacle)
        if not torch.compiler.is_compiling():
            self.last_fallback = None if obstacle is None else obstacle.reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Patch, (self.target, self.options, self.obstacle, self.failures, self.budget)


def patch_of(module: nn.Module) -> Patch | None:
    # Wrappers such as PEFT's would pass `getattr` on to the module inside.
    found: Patch | None = module.__dict__.get(ATTRIBUTE)
    return found


def precision_of(module: nn.Module) -> str | None:
    patch = patch_of(module)
    return None if patch is None else patch.precision


def forward_obstacle(module: nn.Module, target: Target) -> Obstacle | None:
    """Why our forward cannot be installed. It may be there already, below a trainer's wrappers."""
    if (
        target.forward is None
        or not has_own_forward(module, forward_slot(module))
        or reaches(module, target.forward)
    ):
        return None
    return Obstacle("its forward had been replaced already", "Call stretto.patch before anything wraps it.")


def install_forward(module: nn.Module, patch: Patch) -> None:
    slot = forward_slot(module)
    if patch.target.forward is not None and patch.obstacle is None and not has_own_forward(module, slot):
        bind(module, slot, patch.target.forward)


def install(module: nn.Module, patch: Patch) -> None:
    patch.obstacle = patch.obstacle or forward_obstacle(module, patch.target)
    vars(module)[ATTRIBUTE] = patch
    install_forward(module, patch)
