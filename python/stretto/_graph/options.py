"""How a graph is to be fused."""

from typing import NamedTuple


class Options(NamedTuple):
    precision: str | None = None
    recomputes_mlp: bool = False
    # Inductor gets the graph next. It does as well on a lone norm, and better than Stretto's general path.
    is_for_inductor: bool = False
    # The graph is a whole model, so its last product is the head, which keeps its precision.
    has_head: bool = False
    # Whether a call of `scaled_dot_product_attention` may go to Stretto's attention.
    takes_attention: bool = False
    # A token's result must depend neither on the rest of its batch nor on whether gradients are recorded.
    is_exact: bool = False
    # A pass without gradients need not round as training does.
    is_for_inference: bool = False
