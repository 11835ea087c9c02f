"""Turns the MODEL argument into a model. Code that comes with a model is never run."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig
from transformers import __version__ as transformers_version

from stretto._cli.errors import CommandError, is_out_of_memory, summary_of
from stretto._cli.tasks import TASKS, Task

_LARGEST_CONFIG_BYTES = 16 << 20
_KINDS = "MODEL must be a hub name, a model's folder or a config file."


@dataclasses.dataclass(frozen=True)
class Source:
    name: str
    config: Any
    has_weights: bool
    all_layers: int | None  # The number of layers before --layers dropped any.
    task: Task
    builder: Any  # The auto class that makes the model.


@contextlib.contextmanager
def _explained(failure: str, remedy: str = "") -> Iterator[None]:
    """Turns any exception into a `CommandError`.

    transformers, the hub client and safetensors raise many kinds of exception for a bad file.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, UnicodeDecodeError):
            cause = f"byte {error.start} is not {error.encoding} text"
            raise CommandError(f"{failure}: {cause}. Save it as UTF-8.") from error
        if is_out_of_memory(error):
            raise CommandError(f"{failure}: it does not fit in memory. Keep fewer --layers.") from error
        raise CommandError(f"{failure}: {summary_of(error)} {remedy}".rstrip()) from error


def _settings_in(file: Path) -> Any:
    with _explained(f"{file} is not a JSON config file", _KINDS), file.open("rb") as stream:
        return json.loads(stream.read(_LARGEST_CONFIG_BYTES))


def _settings_of(name: str) -> Any:
    if os.path.isdir(name):
        if not os.path.exists(file := Path(name, "config.json")):
            raise CommandError(
                f"The folder {name} has no config.json. Name one that a whole model was saved to, or for an "
                "adapter, its base model."
            )
        return _settings_in(file)
    if os.path.exists(name):
        return _settings_in(Path(name))
    if not name or name.startswith(("/", ".", "~")) or name.endswith((".json", "/")) or name.count("/") > 1:
        raise CommandError(f"{name!r} does not exist. {_KINDS}")
    with _explained(f"{name!r} is no file or folder, and the hub did not supply it"):
        return PreTrainedConfig.get_config_dict(name)[0]


def _config_from(name: str, settings: Any) -> Any:
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise CommandError(f'{name} has no "model_type", so it is not the config of a transformers model.')
    if kind not in CONFIG_MAPPING:
        reason = (
            "It needs code of its own, which is never run." if "auto_map" in settings else "Try a newer one."
        )
        raise CommandError(
            f"{name} has model_type {kind!r}, which transformers {transformers_version} lacks. {reason}"
        )
    with _explained(f"The config of {name} is not valid"):
        return CONFIG_MAPPING[kind].from_dict(settings)


def _builders_for(config: Any, task: Task) -> list[tuple[Any, bool]]:
    """The task's auto classes that know the config, and whether each builds the class that it names."""
    found = []
    for builder in [getattr(transformers, each) for each in task.builders]:
        if (built := builder._model_mapping.get(type(config), None)) is not None:
            names = {each.__name__ for each in (built if isinstance(built, tuple | list) else [built])}
            found.append((builder, not names.isdisjoint(config.architectures or ())))
    return found


def _task_and_builder(name: str, config: Any, task: str | None) -> tuple[Task, Any]:
    """The config's own architecture comes first. Without one, the model is taken for a language model."""
    usual = TASKS[task or "language"]
    with _explained(f"{name} cannot be built"):
        for each in TASKS.values() if task is None else [usual]:
            for builder, is_named in _builders_for(config, each):
                if is_named:
                    return each, builder
        builders = _builders_for(config, usual)
    if not builders:
        raise CommandError(
            f"{name} cannot be built as {usual.noun}, because transformers has none of type "
            f"{config.model_type!r}. Name another model or --task."
        )
    return usual, builders[0][0]


def find(name: str, layers: int | None, task: str | None = "language") -> Source:
    """Reads a model's config without its weights, and keeps only the first `layers` layers.

    If `task` is None, the config's `architectures` tell it.
    """
    config = _config_from(name, _settings_of(name))
    has_weights, text = os.path.isdir(name) or not os.path.exists(name), config.get_text_config()
    if has_weights and getattr(config, "quantization_config", None):
        raise CommandError(
            f"{name} is quantized, but this command needs full weights. Name the model it came from."
        )
    all_layers = getattr(text, "num_hidden_layers", None)
    if layers is not None and all_layers is not None:
        if layers > all_layers:
            raise CommandError(f"--layers is {layers}, but {name} has only {all_layers}.")
        text.num_hidden_layers = layers
        if getattr(text, "layer_types", None):
            text.layer_types = text.layer_types[:layers]
    return Source(name, config, has_weights, all_layers, *_task_and_builder(name, config, task))


def device_named(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and not gpus):
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", "cuda" if name is None else name)
    if match is None:
        raise CommandError(f"--device is {name!r}, but must be cpu, cuda or cuda:N.")
    if (index := int(match[1] or 0)) >= gpus:
        raise CommandError(f"--device is {name}, but PyTorch sees {gpus} GPUs. Run `stretto info`.")
    return torch.device("cuda", index)


def _random_model(source: Source, device: torch.device, **options: Any) -> Any:
    with _explained(f"{source.name} cannot be built as {source.task.noun}"), device:
        return source.builder.from_config(source.config, trust_remote_code=False, **options)


def outline(source: Source, dtype: torch.dtype) -> Any:
    """The model on the meta device, which can be inspected before any weights are fetched."""
    return _random_model(source, torch.device("meta"), dtype=dtype, attn_implementation="eager")


def attention_for(model: Any) -> str:
    """The attention implementation to use.

    The config's own choice is ignored, because it could name a hub repository, whose code would then run.
    """
    return "sdpa" if getattr(model, "_supports_sdpa", True) else "eager"


def load(source: Source, attention: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Loads the model in evaluation mode, so that dropout makes no difference between two runs."""
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": attention}
    if not source.has_weights:
        return _random_model(source, device, **options).eval()
    # Without this, transformers would read the config files again, and it accepts only UTF-8 without a BOM.
    options["generation_config"] = GenerationConfig()
    remedy = "For random weights, name its config.json."
    with _explained(f"The weights of {source.name} cannot be loaded", remedy):
        loaded: Any = source.builder.from_pretrained(
            source.name, config=source.config, trust_remote_code=False, output_loading_info=True, **options
        )
        model, missing = loaded[0], sorted(loaded[1]["missing_keys"])
        if missing:
            raise ValueError(f"{len(missing)} are missing, such as {missing[0]}")
        return model.to(device).eval()
