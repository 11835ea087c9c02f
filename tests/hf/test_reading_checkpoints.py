"""Other projects' quantized checkpoints load with their own values, or are refused by name."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from torch import nn

import stretto
from stretto._serving.loading import load_model
from stretto.hf._checkpoints import reading
from tests.support.checkpoints import (
    SETTINGS,
    SMALL,
    assert_close_logits,
    change_config,
    change_tensors,
    compressed,
    fine_grained,
    formats_in,
    gpt_oss,
    is_projection,
    modelopt,
    mxfp4,
    per_tensor,
    publish,
    shard,
)
from tests.support.models import llama, mixtral, qwen2, qwen3_moe, small_model, tokens
from tests.support.serving import byte_tokenizer, prompts_of, stock_logprobs

BF16 = torch.bfloat16
UP = "model.layers.1.mlp.up_proj.weight"
slow = pytest.mark.slow


def small(family, *place, **changes):
    """An expert's gate ends in the middle of a block of FP8."""
    inner = {"moe_intermediate_size": 192} if family is qwen3_moe else {}
    return family(*place, **{**SMALL, **inner, **changes})


@pytest.mark.parametrize(
    ("family", "layout", "format"),
    [
        (qwen2, fine_grained, "fp8"),
        (qwen3_moe, fine_grained, "fp8"),
        (mixtral, per_tensor, "fp8"),
        (qwen3_moe, modelopt, "nvfp4"),
        (mixtral, compressed, "nvfp4"),
        (gpt_oss, mxfp4, "nvfp4"),
    ],
)
def test_each_layout(device, tmp_path, family, layout, format):
    reference = publish(small(family, tie_word_embeddings=family is qwen2), tmp_path, layout)
    shard(tmp_path)
    model = stretto.from_pretrained(tmp_path, device=device, precision=None)
    assert formats_in(model) == {format} and model.name_or_path == str(tmp_path)
    assert {each.device.type for each in (*model.parameters(), *model.buffers())} == {device}
    assert_close_logits(model, reference)


def test_the_codes_are_kept_and_no_full_weight_is_made(tmp_path, monkeypatch):
    publish(small(qwen3_moe), tmp_path, modelopt)
    stored, sizes = {}, []
    change_tensors(tmp_path, stored.update)

    def swap(model, *rest, swap=reading._swap_modules):
        weights = [each for name, each in model.named_parameters() if "_proj" in name]
        sizes.extend(each.untyped_storage().nbytes() for each in weights)
        swap(model, *rest)

    monkeypatch.setattr(reading, "_swap_modules", swap)
    layer = stretto.from_pretrained(tmp_path, dtype="bfloat16").model.layers[1]
    assert len(sizes) == 13 and max(sizes) == 2 and layer.input_layernorm.weight.dtype == BF16
    weight, name = layer.mlp.experts.gate_up_proj, "model.layers.1.mlp.experts.3.up_proj.weight"
    assert torch.equal(weight.codes[3, 192:], stored[name])
    assert torch.equal(weight.scales[3, 192:], stored[f"{name}_scale"].view(torch.uint8))


@pytest.mark.parametrize(("lowest", "format"), [(105, "nvfp4"), (104, "mxfp8")])
def test_mxfp4_is_exact_however_far_apart_its_scales_are(device, tmp_path, lowest, format):
    reference = publish(small(gpt_oss, num_hidden_layers=1), tmp_path, mxfp4, lowest=lowest)
    model = stretto.from_pretrained(tmp_path, device=device)
    assert formats_in(model) == {format}
    for name in ("gate_up_proj", "down_proj"):
        found, wanted = (getattr(each.model.layers[0].mlp.experts, name) for each in (model, reference))
        assert torch.equal(found.value.dequantize().double().cpu(), wanted.mT)
    assert_close_logits(model, reference)


def test_gate_and_up_keep_their_own_global_scales_under_a_clamp(tmp_path):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    reference = publish(small(mixtral, **sizes), tmp_path, modelopt)

    def clamped(self, both):
        gate, up = both.chunk(2, dim=-1)
        return self.act_fn(gate) * up.clamp(-0.3, 0.3)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(type(reference.model.layers[0].mlp.experts), "_apply_gate", clamped)
        reference.set_experts_implementation("batched_mm")  # The eager code does not call the gate.
        assert_close_logits(stretto.from_pretrained(tmp_path), reference)


def test_stacked_experts_a_quantized_head_and_a_layer_left_out(tmp_path):
    def chosen(name, tensor):
        is_left_out = "layers.0.mlp.up_proj" in name or "layers.1.self_attn" in name
        return (
            name == "lm_head.weight" or tensor.dim() == 3 or (is_projection(name, tensor) and not is_left_out)
        )

    reference = publish(small(qwen3_moe), tmp_path, fine_grained, chosen, {"save_original_format": False})
    model = stretto.from_pretrained(tmp_path)
    assert type(model.lm_head) is type(model.model.layers[0].mlp.up_proj) is nn.Linear
    assert model.model.layers[1].mlp.experts.down_proj.format == "fp8"
    assert_close_logits(model, reference)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Phi3", {"pad_token_id": 0, "eos_token_id": 1}),
        pytest.param(
            "DeepseekV3",
            {"num_key_value_heads": 2, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1}
            | {"topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "q_lora_rank": 64},
            marks=slow,
        ),
    ],
)
def test_an_architecture_that_quantize_model_does_not_know(tmp_path, name, changes):
    reference = publish(small_model(name, **{**SMALL, **changes}), tmp_path, fine_grained)
    model = stretto.from_pretrained(tmp_path)
    assert_close_logits(model, reference)
    assert "with weights in fp8" in str(stretto.explain(model))
    with pytest.raises(ValueError, match="Use save_pretrained"):
        stretto.save(model, tmp_path / "file")
    model.save_pretrained(tmp_path / "again")
    assert_close_logits(stretto.from_pretrained(tmp_path / "again"), model, 0)


def test_experts_that_cannot_stay_quantized_are_dequantized(tmp_path):
    def chosen(name, _):
        return name.endswith("experts.down_proj")

    reference = publish(small(qwen3_moe), tmp_path, fine_grained, chosen, {"save_original_format": False})
    with pytest.warns(UserWarning, match="cannot run this model's experts from quantized weights"):
        assert_close_logits(stretto.from_pretrained(tmp_path), reference)


def test_older_modelopt_settings_and_the_generation_config(tmp_path):
    model = small(llama)
    model.generation_config.eos_token_id = [2, 7]
    reference = publish(model, tmp_path, modelopt)
    change_config(tmp_path, quantization_config=None)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings), "utf-8-sig")
    model = stretto.from_pretrained(tmp_path, attn_implementation="eager", use_cache=False)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert model.generation_config.eos_token_id == [2, 7]
    assert_close_logits(model, reference)


def test_a_hub_name_and_a_revision(tmp_path):
    """The hub's cache is filled by hand."""
    repository, commit = tmp_path / "models--someone--model", "0" * 40
    reference = publish(small(llama), repository / "snapshots" / commit, compressed)
    shard(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    model = stretto.from_pretrained("someone/model", revision="v2", cache_dir=tmp_path, local_files_only=True)
    assert model.config.name_or_path == "someone/model"
    assert_close_logits(model, reference)


@pytest.mark.parametrize(
    ("family", "layout"), [(gpt_oss, mxfp4), pytest.param(qwen3_moe, modelopt, marks=slow)]
)
def test_patch(device, operations, tmp_path, family, layout):
    reference, ids = publish(small(family), tmp_path, layout), tokens(shape=(2, 9))
    model = stretto.patch(stretto.from_pretrained(tmp_path, device=device))
    loss = model(ids.to(device), labels=ids.to(device)).loss
    assert loss.item() == pytest.approx(reference(ids, labels=ids).loss.item(), rel=1e-5)
    assert ("before_attention" in operations) or family is not gpt_oss
    assert "cross_entropy" in operations and "with weights in nvfp4" in str(stretto.explain(model))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (llama, compressed),
        pytest.param(gpt_oss, mxfp4, marks=slow),
        pytest.param(qwen3_moe, modelopt, marks=slow),
        pytest.param(llama, fine_grained, marks=slow),
    ],
)
def test_the_engine_takes_the_folder(device, tmp_path, family, layout):
    if (device == "cuda") != torch.cuda.is_available():
        pytest.skip("the engine chooses the device")
    # Every expert is chosen, so that no rounding changes a route.
    routes = {"num_experts_per_tok": 4 if family is gpt_oss else 5}
    reference = publish(small(family, "cpu", BF16, eos_token_id=None, **routes), tmp_path, layout)
    byte_tokenizer().save_pretrained(tmp_path)
    engine = stretto.Engine(tmp_path)
    assert "quantized" in engine.explain().partition("Not exact")[2]
    prompts = prompts_of(5, 70)
    for prompt, result in zip(prompts, engine.generate(prompts, 4, seed=0, ignore_eos=True), strict=True):
        wanted = stock_logprobs(reference, prompt + result.token_ids)[-4:]
        assert result.logprobs == pytest.approx(wanted, abs=0.3 if layout is fine_grained else 0.1)


@pytest.mark.hopper
@pytest.mark.parametrize(("family", "layout"), [(llama, fine_grained), (llama, modelopt), (gpt_oss, mxfp4)])
def test_the_defaults_on_a_gpu(tmp_path, family, layout):
    """FP8 reaches the tensor cores with scales that are no powers of two, and 4 bits reach the GEMV."""
    one_route = {"num_experts_per_tok": 4} if family is gpt_oss else {}
    reference = publish(family("cpu", BF16, intermediate_size=512, **one_route), tmp_path, layout)
    model = stretto.from_pretrained(tmp_path, device="cuda")
    report = str(stretto.explain(model))
    assert "scratch" not in report and ("activations in fp8" in report) == (layout is fine_grained)
    assert_close_logits(model, reference, 0.12 if layout is fine_grained else 0.03)


def test_a_plain_checkpoint_loads_as_usual(tmp_path):
    original = small(llama).eval()
    original.save_pretrained(tmp_path)
    only_the_cache = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(only_the_cache))
    model = stretto.from_pretrained(tmp_path)
    assert not formats_in(model)
    assert_close_logits(model, original, 0)
    with pytest.raises(ValueError, match=r"`precision` is 'fp8', but .* is not quantized"):
        stretto.from_pretrained(tmp_path, precision="fp8")
    with pytest.raises(TypeError, match=r"does not take `device_map`\. Pass `device`"):
        stretto.from_pretrained(tmp_path, device_map="auto")
    with pytest.raises(ValueError, match="`dtype` is 'int8'"):
        stretto.from_pretrained(tmp_path, dtype="int8")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folders = {
        layout: tmp_path_factory.mktemp("published") for layout in (fine_grained, modelopt, compressed)
    }
    for layout, folder in folders.items():
        publish(small(qwen3_moe, mlp_only_layers=[1], num_experts=2), folder, layout)
    return folders


def without(*parts):
    return lambda tensors: [
        tensors.pop(name) for name in list(tensors) if any(each in name for each in parts)
    ]


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name)).contiguous()})


def with_byte(value):
    return lambda tensor: tensor.view(torch.uint8).index_fill(0, torch.tensor(3), value).view(tensor.dtype)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        (fine_grained, without(f"{UP}_scale_inv"), f"'fp8', is damaged: {UP}_scale_inv is missing"),
        (fine_grained, changed(f"{UP}_scale_inv", lambda x: x[:1]), rf"{UP}_scale_inv has shape \[1, 1\]"),
        (fine_grained, changed(f"{UP}_scale_inv", lambda x: x / 0), f"{UP}_scale_inv has a scale that is"),
        (fine_grained, changed(UP, with_byte(0x7F)), f"{UP} holds NaN"),
        (fine_grained, changed(UP, lambda x: x[:190]), rf"{UP} has shape \[190, 128\], where config.json"),
        (
            fine_grained,
            changed(UP, lambda x: x.to(torch.float8_e5m2)),
            f"{UP} as torch.float8_e5m2 .* not read",
        ),
        (fine_grained, changed(UP, lambda x: x.float()), f"{UP} as torch.float32 .* 'fp8'"),
        (fine_grained, without("model.norm"), "'fp8', is damaged: model.norm.weight is missing"),
        (fine_grained, changed("model.norm.weight", lambda x: x[:5]), r"model.norm.weight has shape \[5\]"),
        (fine_grained, changed("model.norm.weight", lambda x: x.to(torch.int8)), "norm.weight as torch.int8"),
        (fine_grained, without(UP), f"{UP} is missing"),
        (fine_grained, without("experts.1.up_proj"), "the quantized up of expert 1 is missing"),
        (modelopt, without(f"{UP}_scale_2"), f"'ModelOpt NVFP4', is damaged: {UP}_scale_2 is missing"),
        (modelopt, changed(f"{UP}_scale", with_byte(0x80)), f"{UP}_scale has a scale that is negative"),
        (
            modelopt,
            changed(UP[:-6] + "pre_quant_scale", lambda _: torch.ones(128)),
            "up_proj.pre_quant_scale",
        ),
        (compressed, changed(f"{UP}_global_scale", lambda x: 0 * x), rf"{UP}_global_scale is \[0.0\]"),
        (compressed, changed(f"{UP}_scale", lambda x: x[:, :4]), rf"{UP}_scale has shape \[192, 4\]"),
        (compressed, changed(f"{UP}_zero_point", lambda _: torch.ones(1)), f"{UP}_zero_point in the scheme"),
        (compressed, changed(f"{UP}_packed", lambda x: x.view(torch.int32)), "as torch.int32 .*nvfp4-pack"),
    ],
)
def test_a_damaged_tensor_is_named(published, tmp_path, layout, change, message):
    shutil.copytree(published[layout], tmp_path, dirs_exist_ok=True)
    change_tensors(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        stretto.from_pretrained(tmp_path)


def test_damaged_files(published, tmp_path):
    shutil.copytree(published[compressed], tmp_path, dirs_exist_ok=True)
    shard(tmp_path)
    file, index = tmp_path / "model-00002-of-00003.safetensors", tmp_path / "model.safetensors.index.json"
    damaged = r"nvfp4-pack-quantized', is damaged: model\.\S+ is"
    for contents, message in [
        ((tmp_path / "model-00001-of-00003.safetensors").read_bytes(), f"{damaged} not in {file.name}"),
        (file.read_bytes()[:-1], f"{damaged} in {file.name}, which is cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "not a safetensors file"),
        (None, f"{damaged} in {file.name}, which is missing"),
    ]:
        file.write_bytes(contents) if contents else file.unlink()
        with pytest.raises(ValueError, match=message):
            stretto.from_pretrained(tmp_path)
    index.write_text(index.read_text()[:100])
    with pytest.raises(ValueError, match=r"index\.json is damaged"):
        stretto.from_pretrained(tmp_path)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=r"has neither model\.safetensors nor"):
        stretto.from_pretrained(tmp_path)


def test_ranks_cannot_share_one(published):
    with pytest.raises(ValueError, match="in the scheme 'fp8', which ranks cannot share"):
        load_model(published[fine_grained], division=object())


def test_other_schemes_are_named(published, tmp_path):
    shutil.copytree(published[compressed], tmp_path, dirs_exist_ok=True)
    integers = copy.deepcopy(SETTINGS[compressed]) | {"format": "pack-quantized"}
    integers["config_groups"]["group_0"]["weights"]["type"] = "int"
    for settings, name in [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt W4A8_AWQ"),
        (integers, "compressed-tensors pack-quantized"),
        (SETTINGS[compressed] | {"transform_config": {"config_groups": {}}}, ".* with transforms"),
    ]:
        change_config(tmp_path, quantization_config=settings)
        for load in (stretto.from_pretrained, stretto.Engine):
            with pytest.raises(ValueError, match=rf"has model\.layers\.0\.\S+ in the scheme '{name}', which"):
                load(tmp_path)


@pytest.mark.parametrize(
    "preset",
    [
        "NVFP4A16",
        "FP8_BLOCK",
        *(pytest.param(each, marks=slow) for each in ("FP8_DYNAMIC", "MXFP4A16", "MXFP8A16")),
    ],
)
def test_what_compressed_tensors_writes(tmp_path, preset):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama(intermediate_size=384)
    reference = copy.deepcopy(model).double()
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            arguments, weight = module.quantization_scheme.weights, module.weight.data
            rows, columns = module.weight_scale.shape
            largest = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)).abs().amax((1, 3))
            outer = generate_gparam(weight.min(), weight.max()) if preset == "NVFP4A16" else None
            scales, zeros = calculate_qparams(-largest, largest, arguments, outer)
            module.weight_scale.data = scales
            if outer is not None:
                module.weight_global_scale.data = outer
            rounded = quantization.fake_quantize(weight, scales, zeros, arguments, global_scale=outer)
            reference.get_submodule(name).weight.data = rounded.double()
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_close_logits(stretto.from_pretrained(tmp_path), reference)


def test_what_transformers_writes_and_reads_as_fp8(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.FineGrainedFP8Config()
    convert = Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert
    qwen3_moe(intermediate_size=384, moe_intermediate_size=128, num_experts=2).save_pretrained(tmp_path)
    change_tensors(
        tmp_path,
        lambda tensors: [
            tensors.update(convert({name: [each]}))
            for name, each in list(tensors.items())
            if is_projection(name, each)
        ],
    )
    change_config(tmp_path, quantization_config=config.to_dict())
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantizing)
    model = stretto.from_pretrained(tmp_path)
    assert formats_in(model) == {"fp8"}
    assert_close_logits(model, theirs)


def test_mxfp4_as_transformers_reads_it(tmp_path):
    publish(small(gpt_oss), tmp_path, mxfp4)
    dequantizing = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=dequantizing)
    assert_close_logits(stretto.from_pretrained(tmp_path), theirs.float())
