"""A quantized model as a folder that transformers and vLLM load."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME

from stretto._patching.methods import override
from stretto.hf._checkpoints.contents import contents_of, folded_expert_scales
from stretto.hf._checkpoints.files import CHECKSUMS, FOLDED_INDEX, FOLDED_SCALES, checksum_of
from stretto.hf._checkpoints.folders import replacing
from stretto.hf._quantized_modules import QuantizedWeight

_SHARD_SIZE = "5GB"  # A shard is in host memory while it is written.


def _write_shards(
    tensors: Mapping[str, Tensor], folder: Path, stem: str, max_shard_size: int | str
) -> dict[str, str]:
    """Returns each tensor's file."""
    # The library would keep all views of one stack in one shard.
    sizes = {name: torch.empty_like(each, device="meta") for name, each in sorted(tensors.items())}
    split = split_torch_state_dict_into_shards(
        sizes, filename_pattern=stem + "{suffix}.safetensors", max_shard_size=max_shard_size
    )
    for file, names in split.filename_to_tensors.items():
        shard = {name: tensors[name].to("cpu", copy=True).contiguous() for name in names}
        checksums = json.dumps({name: checksum_of(each) for name, each in shard.items()})
        try:
            save_file(shard, folder / file, {"format": "pt", CHECKSUMS: checksums})
        except SafetensorError as error:
            raise OSError(f"{file} could not be written: {error}") from error
        # safetensors makes a file private whatever the umask, which would lock a team out of it.
        (folder / file).chmod((folder / CONFIG_NAME).stat().st_mode)
    return dict(split.tensor_to_filename)


def _write_json(path: Path, contents: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(contents, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _write_index(path: Path, tensors: Mapping[str, Tensor], files: Mapping[str, str]) -> None:
    _write_json(
        path, {"metadata": {"total_size": sum(each.nbytes for each in tensors.values())}, "weight_map": files}
    )


def _write_weights(tensors: Mapping[str, Tensor], folder: Path, max_shard_size: int | str) -> None:
    if not (folded := folded_expert_scales(tensors)):
        files = _write_shards(tensors, folder, "model", max_shard_size)
        if len({*files.values()}) > 1:
            _write_index(folder / SAFE_WEIGHTS_INDEX_NAME, tensors, files)
        return
    # transformers gets an index of its own, which config.json names. It shares all files but the scales'.
    rest = {name: each for name, each in tensors.items() if name not in folded}
    shared = _write_shards(rest, folder, "model-weights", max_shard_size)
    usual = _write_shards({name: tensors[name] for name in folded}, folder, "model-scales", max_shard_size)
    _write_index(folder / SAFE_WEIGHTS_INDEX_NAME, tensors, shared | usual)
    (folder / FOLDED_SCALES).mkdir()
    own = _write_shards(folded, folder, f"{FOLDED_SCALES}/scales", max_shard_size)
    _write_index(folder / FOLDED_INDEX, rest | folded, shared | own)
    config = json.loads((folder / CONFIG_NAME).read_bytes())
    _write_json(folder / CONFIG_NAME, config | {"transformers_weights": FOLDED_INDEX})


def write_model(model: Any, folder: Path, max_shard_size: int | str = _SHARD_SIZE) -> None:
    """`folder` is an empty one."""
    tensors, settings = contents_of(model)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], model.dtype
    config.quantization_config = settings
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses settings that published models have, such as an unused temperature.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME, keys_to_pop=["compile_config"])
    _write_weights(tensors, folder, max_shard_size)


def save_pretrained(
    self: Any, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    """Writes a folder that Stretto, transformers and vLLM load. If it fails, the folder is as it was."""
    if getattr(self, "_hf_peft_config_loaded", False):  # Then transformers saves only the adapter.
        type(self).save_pretrained(self, save_directory, is_main_process, **options)
        return
    max_shard_size = options.pop("max_shard_size", None) or _SHARD_SIZE
    options.pop("safe_serialization", None)
    given, own = options.pop("state_dict", None) or {}, self.state_dict()
    if any(name not in own or each.data_ptr() != own[name].data_ptr() for name, each in given.items()):
        raise ValueError("`state_dict` is not the model's own. Call load_state_dict first, and leave it out.")
    if unknown := [name for name, value in options.items() if value]:
        raise TypeError(
            f"A quantized model's save_pretrained does not take `{unknown[0]}`. Leave it out. To upload the "
            "model, call push_to_hub."
        )
    if (folder := Path(save_directory).expanduser()).exists() and not folder.is_dir():
        raise NotADirectoryError(f"`save_directory` is {folder}, which is a file. Name a folder.")
    if self.should_save_on_this_rank(is_main_process):
        with replacing(folder) as new:
            write_model(self, new, max_shard_size)


def take_over_saving(module: nn.Module) -> None:
    """transformers' own method would write tensors that no reader knows."""
    if isinstance(module, PreTrainedModel) and any(
        isinstance(each, QuantizedWeight) for each in module.modules()
    ):
        override(module, save_pretrained)
