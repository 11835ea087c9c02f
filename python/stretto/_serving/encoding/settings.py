"""One JSON file of sentence-transformers, each of whose keys must be either taken or refused."""

import reprlib
from collections.abc import Collection
from typing import Any, NoReturn

from stretto._serving.encoding.files import Files


class Settings:
    def __init__(self, files: Files, file: str, values: dict[str, Any] | None = None) -> None:
        self._where = f"{file} of {files.name}"
        found = files.json(file) if values is None else values
        self.exists = found is not None
        self._values = {key: value for key, value in (found or {}).items() if value is not None}

    def take(self, key: str, kind: Any, default: Any = None) -> Any:
        value = self._values.pop(key, default)
        is_flag_for_number = kind is int and isinstance(value, bool)
        if value is not None and (not isinstance(value, kind) or is_flag_for_number):
            name = getattr(kind, "__name__", kind)
            self.fail(f"`{key}` is {reprlib.repr(value)}, but must be of type {name}")
        return value

    def size(self, key: str, is_needed: bool = False) -> Any:
        value = self.take(key, int)
        if is_needed if value is None else value < 1:
            self.fail(f"`{key}` is {value}, but must be a positive integer")
        return value

    def choose(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """Without a default, the key may also be absent."""
        value = self._values.pop(key, default)
        if value is not None and value not in list(allowed):
            self.refuse(key, value)
        return value

    def skip(self, *keys: str) -> None:
        """For keys that have no effect on the results."""
        for key in keys:
            self._values.pop(key, None)

    def finish(self) -> None:
        for key, value in self._values.items():
            if value not in ({}, []):
                self.refuse(key, value)

    def refuse(self, key: str, value: Any) -> NoReturn:
        shown = repr(value) if len(repr(value)) < 200 else reprlib.repr(value)
        raise ValueError(
            f"In {self._where}, `{key}` is {shown}, which Engine does not implement. Run this model with "
            "sentence-transformers."
        )

    def fail(self, fault: str) -> NoReturn:
        raise ValueError(f"In {self._where}, {fault}. Correct the file, or save the model again.")
