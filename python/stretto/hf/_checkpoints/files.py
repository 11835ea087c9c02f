"""The files of a quantized checkpoint, in a folder or on the hub."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from stretto.hf._checkpoints.schemes import Scheme, scheme_of

MODELOPT_NAME = "hf_quant_config.json"
FOLDED_SCALES, FOLDED_INDEX = "expert-scales-for-transformers", "transformers.safetensors.index.json"
CHECKSUMS = "stretto.tensors.crc32"  # In the metadata of a file that Stretto wrote.


def checksum_of(tensor: Tensor) -> str:
    return f"{zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data):08x}"


class Source:
    """A folder or a hub name. `hub` has the options of a download, such as `revision`."""

    def __init__(self, name: str, hub: Mapping[str, Any]) -> None:
        self.name, self.hub = name, hub

    def path_of(self, file: str) -> Path | None:
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub)
        return None if found is None else Path(found)

    def settings_in(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.path_of(file)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: it is no JSON object ({error}). Copy it again.") from error

    def scheme(self) -> Scheme | None:
        """None if the weights are not quantized."""
        config = self.settings_in(CONFIG_NAME)
        found = [each.get("quantization_config") for each in (config, config.get("text_config") or {})]
        if not (settings := found[0] or found[1] or self.settings_in(MODELOPT_NAME)):
            return None
        try:
            return scheme_of(settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self.name} is damaged: its quantization settings cannot be read ({error!r}). Copy "
                "it again."
            ) from error


class Checkpoint:
    """Its tensors by name, each of which is taken once."""

    def __init__(self, source: Source, scheme: Scheme) -> None:
        self._source, self.scheme = source, scheme
        self._files: dict[str, Any] = {}
        self._checksums: dict[str, str] = {}
        # As in transformers, a single file comes before an index.
        is_single = source.path_of(SAFE_WEIGHTS_NAME) is not None
        self._index: Any = {} if is_single else source.settings_in(SAFE_WEIGHTS_INDEX_NAME).get("weight_map")
        if not is_single and not (isinstance(self._index, dict) and self._index):
            raise FileNotFoundError(
                f"{source.name} is in the scheme {scheme.name!r}, but has neither {SAFE_WEIGHTS_NAME} nor a "
                f"{SAFE_WEIGHTS_INDEX_NAME} that lists its tensors. Copy it again, whole."
            )

    def listed(self) -> list[str]:
        """The names of its tensors, for which at most one file of weights is fetched."""
        if not self._index:
            self.open()
        return list(self._index or self._files)

    def open(self) -> None:
        first_of = {str(file): name for name, file in reversed(self._index.items())}
        for file, first in sorted(first_of.items()) or [(SAFE_WEIGHTS_NAME, "every tensor")]:
            if Path(file).is_absolute() or ".." in Path(file).parts:
                raise self.damaged(first, f"is listed in {file}, which is outside the folder")
            if (path := self._source.path_of(file)) is None:
                raise self.damaged(first, f"is in {file}, which is missing")
            try:
                opened = safe_open(path, "pt")
                self._checksums |= json.loads((opened.metadata() or {}).get(CHECKSUMS, "{}"))
            except (SafetensorError, TypeError, ValueError) as error:
                symptom = f"is in {file}, which is cut short or not a safetensors file ({error})"
                raise self.damaged(first, symptom) from error
            self._files |= {name: opened for name in opened.keys() if self._index.get(name, file) == file}  # noqa: SIM118
        if lost := sorted(self._index.keys() - self._files.keys()):
            raise self.damaged(lost[0], f"is not in {self._index[lost[0]]}, where the index has it")

    def names(self) -> list[str]:
        """Those that have not been taken."""
        return list(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def dtype_of(self, name: str) -> str:
        """As safetensors spells it, such as BF16."""
        return str(self._files[name].get_slice(name).get_dtype())

    def take(self, name: str) -> Tensor:
        if name not in self._files:
            raise self.damaged(name, "is missing")
        # The library maps the file, which may later change under a tensor that is no copy.
        tensor: Tensor = self._files.pop(name).get_tensor(name).clone()
        if name in self._checksums and checksum_of(tensor) != self._checksums[name]:
            raise self.damaged(name, "does not match its checksum")
        return tensor

    def damaged(self, tensor: str, symptom: str) -> ValueError:
        return ValueError(
            f"{self._source.name}, in the scheme {self.scheme.name!r}, is damaged: {tensor} {symptom}. Copy "
            "or download it again."
        )

    def unread(self, tensor: str, detail: str = "") -> ValueError:
        return ValueError(
            f"{self._source.name} has {tensor}{detail} in the scheme {self.scheme.name!r}, which Stretto "
            "does not read. It reads FP8, MXFP8, NVFP4 and MXFP4. Load this one with transformers, or run "
            "`stretto quantize` on the model that it came from."
        )
