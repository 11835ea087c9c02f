"""A fused result may have other strides than the one that it replaces, which only `view` can tell."""

from torch.fx import Node

from stretto._graph.nodes import RESHAPES, is_reshape_of, name_of
from stretto._graph.rewrite import is_ever_written

KEEP_STRIDES = {"transpose", "permute", "getitem", "chunk", "split", "unsqueeze", "to", *RESHAPES}


def escapes(node: Node) -> bool:
    """Whether code outside the graph gets it, or a view of it."""
    return any(
        user.op == "output" or (name_of(user) in KEEP_STRIDES and escapes(user)) for user in node.users
    )


def allow_other_strides(node: Node) -> None:
    """Elementwise operations pass strides on, so this goes as far as the next product."""
    seen, pending = {node}, [node]
    while pending:
        source = pending.pop()
        for user in {
            each for each in source.users if name_of(each) not in (None, "linear", "contiguous")
        } - seen:
            if (
                name_of(user) in ("view", "view_as")
                and is_reshape_of(user, source)
                and not is_ever_written([user])
            ):
                user.target = str(user.target).replace("view", "reshape")
            seen.add(user)
            pending.append(user)
