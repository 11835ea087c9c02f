"""The errors that end a command with a message and no traceback."""

import torch

# Only PyTorch's GPU allocator has an exception of its own.
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "ALLOC_FAILED")


class CommandError(Exception):
    """Says what is wrong with the user's input, and what to do about it."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def summary_of(error: BaseException) -> str:
    """Its first paragraph, as one sentence on one line."""
    paragraph = " ".join(str(error).strip().partition("\n\n")[0].split())
    return (paragraph or type(error).__name__).rstrip(".") + "."
