"""Writes checkpoints as other projects do, from random codes and scales, with nothing of Stretto's."""

import json
import math

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import small_model

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
SMALL = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}


def gpt_oss(*place, **changes):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64, "sliding_window": 24}
    return small_model("GptOss", *place, **{**sizes, "swiglu_limit": 0.5, **changes})


def spread(scales, block, shape):
    for axis, side in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(side, axis).narrow(axis, 0, shape[axis])
    return scales.double()


def _between(low, high, *shape):
    return low + (high - low) * torch.rand(shape)


def _nibbles(shape):
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def _eight_bits(shape, block):
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    grid = [math.ceil(size / side) for size, side in zip(shape[-2:], block, strict=True)]
    scales = _between(2e-4, 8e-4, *shape[:-2], *grid)
    return codes, scales, codes.double() * spread(scales, block, shape)


def _nvfp4(shape):
    """Every matrix has an outer scale of its own."""
    (packed, values), outer = _nibbles(shape), _between(5e-5, 1e-4)
    scales = _between(20, 448, shape[0], shape[1] // 16).to(E4M3)
    return packed, scales, outer, values * spread(scales.float(), (1, 16), shape) * outer.double()


def fine_grained(name, shape):
    codes, scales, values = _eight_bits(shape, (128, 128))
    return {name: codes, f"{name}_scale_inv": scales}, values


def per_tensor(name, shape):
    codes, scales, values = _eight_bits(shape, shape)
    static = {name.replace(".weight", ".input_scale"): torch.tensor(0.1)}
    return {name: codes, f"{name}_scale": scales.reshape(()), **static}, values


def modelopt(name, shape):
    packed, scales, outer, values = _nvfp4(shape)
    static = {name.replace(".weight", ".input_scale"): torch.tensor(0.1)}
    return {name: packed, f"{name}_scale": scales, f"{name}_scale_2": outer, **static}, values


def compressed(name, shape):
    packed, scales, outer, values = _nvfp4(shape)
    return {
        f"{name}_packed": packed,
        f"{name}_scale": scales,
        f"{name}_global_scale": 1 / outer[None],
    }, values


def mxfp4(name, shape, lowest=118):
    """For GPT-OSS, whose model holds the transposes."""
    experts, columns, rows = shape
    packed, values = _nibbles((experts, rows, columns))
    scales = torch.randint(118, 123, (experts, rows, columns // 32), dtype=torch.uint8)
    scales[-1, 1, 0], scales[0, 0, 0], packed[0, 0, :16], values[0, 0, :32] = lowest, 0, 0x80, 0
    values *= spread(2.0 ** (scales.double() - 127), (1, 32), values.shape)
    return {f"{name}_blocks": packed.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, values.mT


_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
SETTINGS = {
    fine_grained: {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    per_tensor: {"quant_method": "fp8", "activation_scheme": "static"},
    modelopt: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    compressed: {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _NVFP4}},
    },
    mxfp4: {"quant_method": "mxfp4"},
}


def is_projection(name, tensor):
    return ".layers." in name and tensor.dim() == 2 and name.endswith(".weight") and ".gate." not in name


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def shard(folder, count=3):
    """Neighbouring names go to different files, so a weight's codes and scales are apart."""
    tensors = load_file(folder / "model.safetensors")
    files = {
        name: f"model-{1 + i % count:05}-of-{count:05}.safetensors" for i, name in enumerate(sorted(tensors))
    }
    for file in {*files.values()}:
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "model.safetensors").unlink()


def publish(model, folder, layout, chosen=is_projection, save=None, **options):
    """Returns the fp64 model that the checkpoint in `folder` stands for."""
    model.save_pretrained(folder, **save or {})
    plain, stored = load_file(folder / "model.safetensors"), {}
    for name, tensor in list(plain.items()):
        if tensor.dim() == 3 if layout is mxfp4 else chosen(name, tensor):
            parts, plain[name] = layout(name, tensor.shape, **options)
            stored |= parts
        else:
            stored[name] = tensor
    save_file({name: each.contiguous() for name, each in plain.items()}, folder / "model.safetensors")
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, **eager)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    change_config(folder, quantization_config=SETTINGS[layout])
    return reference.requires_grad_(False)


def assert_close_logits(model, reference, tolerance=2e-5):
    """By norm, and by the worst element."""
    ids = torch.randint(model.get_input_embeddings().num_embeddings, (2, 9))
    with torch.no_grad():
        found = model(ids.to(model.device)).logits.double().cpu()
        wanted = reference(ids.to(reference.device)).logits.double().cpu()
    assert (found - wanted).norm() <= tolerance * wanted.norm()
    assert (found - wanted).abs().max() <= 2 * tolerance * wanted.abs().max()


def formats_in(model):
    return {each.format for each in model.modules() if type(each).__name__ == "QuantizedWeight"}


def files_in(folder):
    return {str(each.relative_to(folder)): each.is_file() and each.read_bytes() for each in folder.rglob("*")}
