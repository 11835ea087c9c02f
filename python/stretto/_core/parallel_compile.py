"""Compiles many kernels at once. NVRTC parses under one lock in each process, so threads gain little."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from subprocess import DEVNULL

from stretto import _native
from stretto._core import compile_worker

# Each takes over 200 MB, and every rank of a job may start as many.
_MAX_PROCESSES = 8


def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_PROCESSES))


_background = _pool()
# A second request would hold a thread of the pool while it waited for the first.
_started: dict[tuple[str, int], Future[None]] = {}


def _compile(source: str, architecture: int) -> None:
    def in_another_process() -> None:
        arguments = [_native.__file__, str(Path(_native.nvrtc_path()).parent), str(architecture)]
        command = [sys.executable, "-I", "-S", compile_worker.__file__, *arguments]
        # A pipe would stay open in a process that is forked meanwhile, such as a worker of a DataLoader.
        with contextlib.suppress(OSError), tempfile.TemporaryFile() as text:
            text.write(source.encode())
            text.seek(0)
            subprocess.run(command, stdin=text, stdout=DEVNULL, stderr=DEVNULL, check=False)

    # A frozen application's executable is not an interpreter.
    has_interpreter = bool(sys.executable) and not getattr(sys, "frozen", False)
    # If the other process fails, this one compiles the kernel, and raises any error.
    _native.compile(source, architecture, in_another_process if has_interpreter else None)


def compile_sources(sources: Iterable[tuple[str, int]]) -> None:
    """Compiles each source for the architecture that comes with it. They start in the order given."""
    with _pool() as pool:
        list(pool.map(lambda each: _compile(*each), dict.fromkeys(sources)))


def compile_in_background(sources: Iterable[tuple[str, int]]) -> None:
    """A launch then waits for its kernel if that has been started, and otherwise compiles it by itself."""
    for each in sources:
        if each not in _started:
            _started[each] = _background.submit(_compile, *each)
