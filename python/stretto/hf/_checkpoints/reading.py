"""Builds a model from a quantized checkpoint, whose full weights never exist.

transformers loads the plain tensors, and gets a view of a single zero in the place of each quantized weight.
The modules that hold those views are then swapped for quantized ones.
"""

import collections
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from stretto._core.precision import DTYPES_BY_NAME, FLOATING
from stretto._ops.quantize.quantize import checked_block
from stretto._quantized import Quantized
from stretto.hf._checkpoints.experts import QuantizedExpertsWithGate, has_usual_gate, stacks_of
from stretto.hf._checkpoints.files import Checkpoint, Source
from stretto.hf._checkpoints.names import ExpertPart, Names, Place, expert_part
from stretto.hf._checkpoints.schemes import Scheme
from stretto.hf._checkpoints.weights import quantized_weights, take_weight
from stretto.hf._experts import is_experts
from stretto.hf._experts_obstacles import experts_obstacle
from stretto.hf._quantized_modules import QuantizedExperts, QuantizedLinear, QuantizedWeight
from stretto.hf._quantizing import finish_conversion

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_REFUSED_OPTIONS = {
    "device_map": 'Pass `device`, such as device="cuda".',
    "torch_dtype": "Pass `dtype`.",
    "trust_remote_code": "It never runs a model's own code.",
    "config": "Pass the settings to change by their names.",
    "quantization_config": "Call stretto.quantize_model on the result.",
    **dict.fromkeys(("distributed_config", "tp_plan"), "It loads a model onto one device."),
}
# These are for rounding activations or the cache with fixed scales, or say what the shapes say.
_UNUSED = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale"),
    *("k_scale", "v_scale", "q_scale", "k_bias", "v_bias", "weight_shape"),
)
_SIGNS_OF_CODES = ("qweight", "weight_packed", "weight_scale", "absmax", "SCB", "scale", "_proj.weight")


def _outline(
    source: Source, dtype: torch.dtype | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The unquantized model on the meta device, and the options that are not its config's."""
    config, rest = AutoConfig.from_pretrained(
        source.name, trust_remote_code=False, return_unused_kwargs=True, **source.hub, **options
    )
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    vars(config).pop("transformers_weights", None)
    dtype = dtype or (config.dtype if config.dtype in FLOATING else torch.bfloat16)
    chosen = {
        name: options[name] for name in ("attn_implementation", "experts_implementation") if name in options
    }
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False, **chosen)
    return outline, {name: each for name, each in rest.items() if name in options} | chosen | {"dtype": dtype}


class _Reader:
    """Sorts a checkpoint's tensors into those that stay quantized and those that transformers loads."""

    def __init__(
        self, checkpoint: Checkpoint, outline: Any, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._checkpoint, self._outline, self._dtype, self._device = checkpoint, outline, dtype, device
        self._names = Names(outline)
        self.plain: dict[str, Tensor] = {}
        self.quantized: dict[str, dict[str, Quantized]] = {}  # By module, and then by attribute.

    def read(self) -> None:
        by_module: dict[str, dict[str, Place]] = collections.defaultdict(dict)
        for stored in quantized_weights(self._checkpoint):
            if (place := self._names.in_model(stored)) is not None:
                by_module[place.name.rpartition(".")[0]][stored] = place
        for path, found in by_module.items():
            self._read_module(path, found)
        with_codes = {stored.rpartition(".")[0] for found in by_module.values() for stored in found}
        for stored in self._checkpoint.names():
            self._read_plain(stored, stored.rpartition(".")[0] in with_codes)

    def _read_plain(self, stored: str, is_beside_codes: bool) -> None:
        """What the model has no place for is left, such as a layer for speculation."""
        # transformers' patterns for experts also match names that only start with "weight".
        is_extra = is_beside_codes and stored.rpartition(".")[2].startswith("weight_")
        if not is_extra and (place := self._names.in_model(stored)) is not None:
            tensor = self.plain[stored] = self._checkpoint.take(stored)
            if place.dtype.is_floating_point and tensor.element_size() == 1:
                raise self._checkpoint.unread(stored, f" as {tensor.dtype}")
        elif is_beside_codes and not stored.endswith(_UNUSED):
            # Whatever else comes with a weight, such as AWQ's scales of the input, changes its meaning.
            is_harmless = stored.endswith("zero_point") and not self._checkpoint.take(stored).float().any()
            if not is_harmless:
                raise self._checkpoint.unread(stored)

    def _take(self, stored: str, shape: tuple[int, ...] | None = None) -> Quantized:
        weight = take_weight(self._checkpoint, stored, self._dtype)
        if shape is not None and weight.shape != shape:
            symptom = f"has shape {list(weight.shape)}, where config.json calls for {list(shape)}"
            raise self._checkpoint.damaged(stored, symptom)
        return weight

    def _read_module(self, path: str, found: dict[str, Place]) -> None:
        module, weights = self._outline.get_submodule(path), None
        steps = {step for place in found.values() for step in place.steps}
        if is_experts(module):
            weights = self._take_experts(path, module, found, steps)
        elif type(module) is nn.Linear and module is not self._outline.get_output_embeddings() and not steps:
            weights = {"weight": self._take(next(iter(found)), tuple(module.weight.shape))}
        if weights is None:
            return self._dequantize(path, module, list(found), bool(steps))
        self.quantized[path] = {attribute: each.to(self._device) for attribute, each in weights.items()}
        for attribute in weights:
            shape = getattr(module, attribute).shape
            self.plain[f"{path}.{attribute}"] = torch.zeros((), dtype=self._dtype, device="cpu").expand(shape)

    def _take_experts(
        self, path: str, stock: Any, found: dict[str, Place], steps: set[str]
    ) -> dict[str, Quantized] | None:
        """None if `stretto.moe` cannot run them, or transformers would reorder their elements."""
        if not stock.has_gate or experts_obstacle(stock) is not None:
            return None
        count, width, inner = (stock.down_proj.mT if stock.is_transposed else stock.down_proj).shape
        parts = {part: stored for stored in found if (part := expert_part(stored)) is not None}
        if parts and stock.is_concatenated and steps <= {"MergeModulelist", "Concatenate"}:
            shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
            wanted = [ExpertPart(expert, role) for expert in range(count) for role in shapes]
            if odd := sorted({*wanted} ^ parts.keys()):
                fault = "one too many" if odd[0] in parts else "missing"
                symptom = f"has {count} experts, but the quantized {odd[0].role} of expert {odd[0].expert}"
                raise self._checkpoint.damaged(path, f"{symptom} is {fault}")
            return stacks_of(stock, {part: self._take(parts[part], shapes[part.role]) for part in wanted})
        stacks = {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}
        attributes = {stored: place.name.rpartition(".")[2] for stored, place in found.items()}
        is_by_rows = not stock.is_transposed or all(f"{each}_blocks" in self._checkpoint for each in found)
        if (
            sorted(attributes.values()) != sorted(stacks)
            or not is_by_rows
            or steps - {"Force16BytesAlignment"}
        ):
            return None
        return {attribute: self._take(stored, stacks[attribute]) for stored, attribute in attributes.items()}

    def _dequantize(self, path: str, module: nn.Module, found: list[str], is_rearranged: bool) -> None:
        """For a head, a router, embeddings, and whatever transformers must rearrange."""
        if is_experts(module) or is_rearranged:
            warnings.warn(
                f"Stretto cannot run this model's {path.rpartition('.')[2]} from quantized weights, so they "
                f"take the memory of {self._dtype}.",
                stacklevel=1,
            )
        for stored in found:
            is_transposed = f"{stored}_blocks" in self._checkpoint and getattr(module, "is_transposed", False)
            values = self._take(stored).dequantize()
            self.plain[stored] = values.mT.contiguous() if is_transposed else values


def _precision_for(weights: dict[str, Quantized], precision: str | None) -> str | None:
    """FP8 checkpoints are made for FP8 activations, without which each call would dequantize the weights."""
    if precision != "auto":
        return precision
    usual = "fp8", checked_block("fp8", None), "cuda"
    return (
        "fp8"
        if all((each.format, each.block, each.device.type) == usual for each in weights.values())
        else None
    )


def _swap_modules(model: Any, quantized: dict[str, dict[str, Quantized]], precision: str | None) -> None:
    for path, weights in quantized.items():
        stock = model.get_submodule(path)
        kind: Any = QuantizedLinear
        if is_experts(stock):
            kind = QuantizedExperts if has_usual_gate(stock) else QuantizedExpertsWithGate
        module = kind(stock)
        for attribute, weight in weights.items():
            setattr(module, attribute, QuantizedWeight(weight, _precision_for(weights, precision)))
        model.set_submodule(path, module)
    finish_conversion(model)


def _open(source: Source, scheme: Scheme) -> Checkpoint:
    checkpoint = Checkpoint(source, scheme)
    if not scheme.is_read:
        names = sorted(checkpoint.listed())
        telling = (name for sign in _SIGNS_OF_CODES for name in names if name.endswith(sign))
        raise checkpoint.unread(next(telling, "its weights"))
    checkpoint.open()
    return checkpoint


def _read_quantized(
    source: Source,
    scheme: Scheme,
    dtype: torch.dtype | None,
    device: torch.device,
    precision: str | None,
    options: dict[str, Any],
) -> Any:
    outline, options = _outline(source, dtype, options)
    checkpoint = _open(source, scheme)
    reader = _Reader(checkpoint, outline, options["dtype"], device)
    reader.read()
    model, report = type(outline).from_pretrained(
        None,
        config=outline.config,
        state_dict=reader.plain,
        ignore_mismatched_sizes=True,  # They are reported below.
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise checkpoint.damaged(missing[0], "is missing")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise checkpoint.damaged(name, f"has shape {list(found)}, where config.json calls for {list(wanted)}")
    model.name_or_path = model.config.name_or_path = source.name
    if "generation_config" not in options and (settings := source.settings_in(GENERATION_CONFIG_NAME)):
        model.generation_config = GenerationConfig.from_dict(settings)
    if reader.quantized:
        _swap_modules(model, reader.quantized, precision)
    return model, report


def read_model(
    name: str, dtype: Any, device: torch.device, precision: str | None, options: dict[str, Any]
) -> Any:
    """`dtype` may be a dtype, its name, "auto" or None."""
    chosen = DTYPES_BY_NAME.get(dtype) if isinstance(dtype, str) else dtype
    if chosen not in FLOATING and dtype not in (None, "auto"):
        raise ValueError(f'`dtype` is {dtype!r}, but must be bfloat16, float16, float32 or "auto".')
    wants_report = options.pop("output_loading_info", False)
    for option, remedy in _REFUSED_OPTIONS.items():
        if options.pop(option, None):
            raise TypeError(f"stretto.from_pretrained does not take `{option}`. {remedy}")
    source = Source(name, {key: each for key, each in options.items() if key in _HUB_OPTIONS})
    if (scheme := source.scheme()) is not None:
        rest = {key: each for key, each in options.items() if key not in _HUB_OPTIONS}
        model, report = _read_quantized(source, scheme, chosen, device, precision, rest)
    elif precision in ("auto", None):
        options |= {"dtype": chosen or "auto", "trust_remote_code": False, "output_loading_info": True}
        loaded: Any = AutoModelForCausalLM.from_pretrained(name, **options)
        model, report = loaded
    else:
        raise ValueError(
            f"`precision` is {precision!r}, but {name} is not quantized. Give it to stretto.patch or "
            "stretto.quantize_model."
        )
    return (model.to(device), report) if wants_report else model.to(device)
