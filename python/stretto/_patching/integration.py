"""What patching and explaining must know about a kind of model. `hf` overrides it for transformers."""

from torch import nn
from torch.nn.parameter import is_lazy

from stretto._patching.fsdp import Sharded
from stretto._patching.layers import WHOLE_MODEL
from stretto._patching.obstacles import Obstacle
from stretto._patching.parts import Part
from stretto._patching.state import Options, Patch, patch_of
from stretto._patching.target import Target

Targets = list[tuple[str, nn.Module, Target]]


class Integration:
    """For code of the user's own. It is captured whole, so that its head is fused with its loss."""

    knows_layers = False

    def targets_in(self, model: nn.Module) -> Targets:
        has_weights = any(is_lazy(each) or each.dim() == 2 for each in model.parameters())
        return [("", model, WHOLE_MODEL)] if has_weights and model._modules else []

    def settles(self, module: nn.Module, patch: Patch) -> bool:
        """Whether more than the module decides if a planned patch works. It reports any obstacle."""
        return False

    def finish_patch(self, model: nn.Module, options: Options) -> None:
        return

    def finish_unpatch(self, module: nn.Module) -> None:
        return

    def patch_in_force(self, module: nn.Module) -> tuple[Patch, Target, Obstacle | None] | None:
        """With the target that calls now reach, or why they reach none."""
        patch = patch_of(module)
        return None if patch is None else (patch, patch.target, patch.obstacle)

    def rehearsed_patches(self, model: nn.Module, sharded: Sharded) -> dict[str, Patch]:
        """The patches of a twin on the meta device after one call, by the names of their modules."""
        return {}

    def further_parts(self, model: nn.Module) -> list[Part]:
        return []

    def attention_of(self, model: nn.Module) -> str | None:
        return None
