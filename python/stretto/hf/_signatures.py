"""Our forward functions take whatever arguments the installed transformers gives the stock ones."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from stretto._patching.obstacles import Obstacle


def parameters_of(stock: Callable[..., Any]) -> list[str]:
    """The names of a method's parameters, without `self` and `**kwargs`."""
    parameters = list(inspect.signature(stock).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(names, args, strict=False)), **kwargs}


def unknown_parameter(names: Sequence[str], known: Sequence[str]) -> Obstacle | None:
    """A newer transformers may have added one that changes the result, so it must not be ignored."""
    for name in names:
        if name not in known:
            return Obstacle(
                f"this version of transformers has an argument, `{name}`, that Stretto does not know",
                "Install a newer Stretto or an older transformers.",
            )
    return None
