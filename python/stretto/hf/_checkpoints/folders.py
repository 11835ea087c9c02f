"""Replaces the model in a folder, and leaves its other files alone."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformers.utils import CONFIG_NAME

from stretto._core.signals import signals_deferred
from stretto._ops.quantize.files import sync
from stretto.hf._checkpoints.files import FOLDED_INDEX, FOLDED_SCALES, MODELOPT_NAME

# An earlier model's files, which a reader could take for the new one's.
_STALE = re.compile(r"model(-weights|-scales)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_STALE_NAMES = (MODELOPT_NAME, FOLDED_SCALES, FOLDED_INDEX)


def _exchange(folder: Path, new: Path, old: Path) -> None:
    """The config leaves first and arrives last, so that no reader accepts a folder that is half exchanged."""
    arriving = sorted((each.name for each in new.iterdir()), key=lambda name: name == CONFIG_NAME)
    present = [each.name for each in folder.iterdir()]
    leaving = [name for name in present if name in (*arriving, *_STALE_NAMES) or _STALE.fullmatch(name)]
    leaving.sort(key=lambda name: name != CONFIG_NAME)
    with contextlib.ExitStack() as undoing:
        for names, source, target in ((leaving, folder, old), (arriving, new, folder)):
            for name in names:
                os.replace(source / name, target / name)
                undoing.callback(os.replace, target / name, source / name)
        undoing.pop_all()


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write to. Its files go to `folder` if the block ends without an error.

    It lies inside `folder`, which may be a mount point.
    """
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=folder))
    new, old, is_done = work / "new", work / "old", False
    try:
        new.mkdir()
        old.mkdir()
        yield new
        for each in new.rglob("*"):
            sync(each)
        with signals_deferred(fatal_ones_too=True):
            _exchange(folder, new, old)
            is_done = True
            with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
                sync(folder)
            shutil.rmtree(work, ignore_errors=True)
    finally:
        # Old files that could not even be moved back are kept.
        if not is_done and not (old.exists() and any(old.iterdir())):
            shutil.rmtree(work, ignore_errors=True)
            if is_new:
                with contextlib.suppress(OSError):
                    folder.rmdir()
