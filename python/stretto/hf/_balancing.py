"""The loss that evens out the experts' load. It is the model's own function, on its own routers' logits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stretto.hf._families import FAMILIES

ROUTER_LOGITS = "output_router_logits"


def balancing_loss(model: Any, router_logits: Sequence[Tensor], mask: Tensor | None) -> Tensor:
    (source,) = [family.source for family in FAMILIES if isinstance(model, family.causal_lm)]
    return source.load_balancing_loss_func(router_logits, model.num_experts, model.num_experts_per_tok, mask)
