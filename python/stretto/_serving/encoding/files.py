"""Reads single files of a model, from its folder or from the hub. None of them is run."""

import json
import os
import pickle
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError, OfflineModeIsEnabled
from torch import Tensor


class Files:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)

    def path(self, file: str) -> Path | None:
        """Returns None only if the file is known not to exist, and raises OSError if that cannot be told."""
        if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
            raise ValueError(f"{self.name} names the file {file!r}, which is outside it. Save it again.")
        if os.path.isdir(self.name):
            return found if os.path.lexists(found := Path(self.name, file)) else None
        try:
            return Path(hf_hub_download(self.name, file))
        except LocalEntryNotFoundError as error:
            # A mirror may answer with a bare 404, and the cache remembers only the hub's own.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status == HTTPStatus.NOT_FOUND or try_to_load_from_cache(self.name, file) is not None:
                return None
            # transformers alone never fetches modules.json. Whatever did has fetched the other files too.
            if isinstance(error.__cause__, OfflineModeIsEnabled) and file != "modules.json":
                return None
            raise OSError(
                f"{file} of {self.name} is not in the cache, and the hub cannot be reached. Connect once, or "
                "name a folder."
            ) from error
        except EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise OSError(f"{self.name} is no folder, and the hub did not supply it: {error}") from error

    def json(self, file: str, kind: type = dict) -> Any:
        """Returns None if there is no such file."""
        if (path := self.path(file)) is None:
            return None
        try:
            found = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{file} of {self.name} is not valid JSON: {error}.") from None
        if not isinstance(found, kind):
            raise ValueError(
                f"{file} of {self.name} holds a {type(found).__name__}, but must hold a {kind.__name__}."
            )
        return found

    def weights(self, folder: str) -> dict[str, Tensor]:
        try:
            if (path := self.path(inside(folder, "model.safetensors"))) is not None:
                return safetensors.torch.load_file(path)
            if (path := self.path(inside(folder, "pytorch_model.bin"))) is not None:
                return torch.load(path, map_location="cpu", weights_only=True)
        except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ValueError(
                f"{path} is damaged, is a pointer of Git LFS, or holds more than tensors. Fetch it again, or "
                "save it with safetensors."
            ) from error
        raise ValueError(f"{folder} of {self.name} has neither model.safetensors nor pytorch_model.bin.")


def inside(folder: str, file: str) -> str:
    return str(PurePosixPath(folder, file))
