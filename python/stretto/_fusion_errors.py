"""How a patched model says that a part of it is not fused."""


class FusionWarning(UserWarning):
    """A part of a patched model is not fused, or not in the precision that was asked for."""


class FusionError(RuntimeError):
    """Takes the place of a `FusionWarning` in a model that was patched with `strict=True`."""
