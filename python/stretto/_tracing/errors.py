"""Errors that point at the user's line."""

import traceback
from pathlib import Path

import torch

_LIBRARY_FOLDERS = (Path(__file__).parents[1], Path(torch.__file__).parent)


class EpilogueError(TypeError):
    """An epilogue did something that cannot run inside a kernel."""


def _users_line() -> str:
    if torch.compiler.is_dynamo_compiling():
        return ""  # torch.compile shows it by itself.
    for frame in reversed(traceback.extract_stack()):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f"\n  at {frame.filename}:{frame.lineno}: {frame.line}"
    return ""


def unsupported(problem: str, way_out: str) -> EpilogueError:
    return EpilogueError(f"{problem} {way_out}{_users_line()}")


def too_large(problem: str) -> ValueError:
    return ValueError(
        f"The epilogue {problem}, which is far past the limits in docs/limits.md. Move part of it out of the "
        f"epilogue.{_users_line()}"
    )
