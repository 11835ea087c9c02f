"""A quantized model computes what the original would with rounded weights, and behaves like it."""

import collections
import copy
import io
import itertools
import re
import weakref

import pytest
import torch
import transformers
from torch import nn

import stretto
from stretto._ops.quantize import files
from stretto.hf import _rounding
from stretto.hf._quantized_files import contents_of
from tests.support.formats import FORMATS, Emulating, error_of, rounded
from tests.support.models import FAMILIES, MIXTURES, llama, mixtral, qwen2, qwen3_moe, tokens, with_lora

BF16 = torch.bfloat16
SHAPE = (2, 9)


def is_quantized(name):
    return ".layers." in name and name.endswith(("_proj.weight", "_proj"))


def with_rounded_weights(model, format):
    duplicate = copy.deepcopy(model).eval().requires_grad_(False)
    groups = collections.defaultdict(list)  # In NVFP4 each group has one outer scale.
    for name, parameter in duplicate.named_parameters():
        if is_quantized(name):
            groups[re.sub(r"\.[kv]_proj", ".q_proj", name).replace(".up_proj", ".gate_proj")].append(
                parameter
            )
    for group in groups.values():
        if format == "nvfp4":
            values = stretto.quantize(torch.cat(group).float(), format, search=True).dequantize()
        else:
            values = torch.cat([rounded(each, format) for each in group])
        for parameter, own in zip(group, values.split([len(each) for each in group]), strict=True):
            parameter.copy_(own)
    return duplicate


def assert_same_logits(found, wanted, exactly=False):
    ids = tokens(found.device, SHAPE)
    tolerance = 0 if exactly else 2e-4
    torch.testing.assert_close(found(ids).logits, wanted(ids).logits, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("family", "format"),
    [*((family, "nvfp4") for family in FAMILIES + MIXTURES), (qwen3_moe, "fp8"), (qwen3_moe, "mxfp8")],
)
def test_every_family(device, operations, family, format):
    model = family(device)
    unpatched = with_rounded_weights(model, format)
    assert stretto.quantize_model(model, format) is model
    operations.clear()
    assert_same_logits(model, unpatched)
    assert len(operations) == 10  # Each layer has attention's four and one more.
    kept = [name for name, _ in unpatched.named_parameters() if not is_quantized(name)]
    assert [name for name, _ in model.named_parameters()] == kept


@pytest.mark.parametrize(
    ("family", "changes"),
    [(llama, {"mlp_bias": True}), (llama, {"hidden_act": "relu"}), (mixtral, {"hidden_act": "relu"})],
)
def test_biases_and_other_activations(family, changes):
    model = family(**changes)
    unpatched = with_rounded_weights(model, "nvfp4")
    assert_same_logits(stretto.quantize_model(model), unpatched)


@pytest.mark.parametrize("precision", [None, *FORMATS])
def test_in_bf16_and_with_rounded_activations(device, precision):
    model, ids, format = qwen2(device, BF16), tokens(device), precision or "nvfp4"
    unpatched = with_rounded_weights(copy.deepcopy(model).double(), format)
    exact, found = (
        unpatched(ids).logits,
        stretto.quantize_model(model, format, precision=precision)(ids).logits,
    )
    if precision is None:
        assert error_of(found, exact) < 1.25 * error_of(unpatched.to(BF16)(ids).logits, exact)
    else:
        with Emulating(
            precision, lambda weight: weight is not unpatched.lm_head.weight, rounds_weights=False
        ):
            assert 0.75 < error_of(found, exact) / error_of(unpatched(ids).logits, exact) < 1.25


@pytest.mark.parametrize("family", [llama, mixtral])
def test_generate(device, family):
    model, ids = family(device), tokens(device, SHAPE)
    wanted = with_rounded_weights(model, "nvfp4").generate(ids, max_new_tokens=4, do_sample=False)
    assert torch.equal(stretto.quantize_model(model).generate(ids, max_new_tokens=4, do_sample=False), wanted)


@pytest.mark.parametrize("patched", [False, True])
def test_the_originals_are_freed(device, patched):
    model = qwen3_moe(device, BF16)
    if patched:
        stretto.patch(model)(tokens(device, SHAPE))
    weights = {
        weakref.ref(each): each.nbytes for name, each in model.named_parameters() if is_quantized(name)
    }
    before = model.get_memory_footprint()
    stretto.quantize_model(model)
    assert all(each() is None for each in weights)
    assert before - model.get_memory_footprint() == pytest.approx(sum(weights.values()) * 11.5 / 16, rel=0.01)


def test_tied_weights(tmp_path):
    def tied():
        model = llama(tie_word_embeddings=True, vocab_size=256)
        first, second = (layer.self_attn for layer in model.model.layers)
        second.k_proj.weight, second.q_proj.weight = first.k_proj.weight, model.lm_head.weight
        return model

    model = tied()
    embeddings = model.lm_head.weight.clone()
    stretto.save(stretto.quantize_model(model), tmp_path / "model")
    for each in (model, stretto.load_into(tied(), tmp_path / "model")):
        first, second = (layer.self_attn for layer in each.model.layers)
        assert first.k_proj.weight is second.k_proj.weight
        assert each.lm_head.weight is each.model.embed_tokens.weight
        assert torch.equal(each.lm_head.weight, embeddings)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.usefixtures("pickling")
def test_casts_moves_and_copies(device, format):
    model = stretto.quantize_model(qwen3_moe(), format)
    parts = {name: each.clone() for name, each in model.named_buffers() if ".layers." in name}
    stored = io.BytesIO()
    torch.save(model, stored)
    assert_same_logits(torch.load(io.BytesIO(stored.getvalue()), weights_only=False), model, exactly=True)
    other = stretto.quantize_model(qwen3_moe(), format)
    other.load_state_dict(model.state_dict())
    assert_same_logits(other, model, exactly=True)

    moved = copy.deepcopy(model).half().to(device, BF16)
    assert moved(tokens(device, SHAPE)).logits.dtype == BF16 and model.dtype == torch.float32
    for name, part in parts.items():
        torch.testing.assert_close(moved.get_buffer(name), part.to(device), rtol=0, atol=0)


def test_hooks_that_are_added_later_fire():
    model, seen = stretto.quantize_model(llama()), []
    duplicate, mlp = copy.deepcopy(model), model.model.layers[0].mlp
    for module in (mlp.up_proj, model.model.layers[1].mlp.act_fn):
        module.register_forward_hook(lambda module, *_: seen.append(module))
    assert_same_logits(model, duplicate)
    assert len(seen) == 2


@pytest.mark.parametrize("patches_first", [False, True])
def test_with_patch(operations, patches_first):
    model, ids = qwen3_moe(), tokens(shape=SHAPE)
    unpatched = with_rounded_weights(model, "nvfp4")
    for change in (stretto.quantize_model, stretto.patch)[:: -1 if patches_first else 1]:
        change(model)
    torch.testing.assert_close(model(ids, labels=ids).loss, unpatched(ids, labels=ids).loss)
    assert "cross_entropy" in operations
    report = str(stretto.explain(model))
    assert "fused, on the CPU back end; its nvfp4 weights are dequantized for each pass" in report
    assert (
        "model.layers.0 to model.layers.1 (quantized GEMMs): fused, with weights in nvfp4, on the CPU"
        in report
    )
    assert_same_logits(stretto.unpatch(model), unpatched)


def test_explain_on_a_gpu():
    model = stretto.quantize_model(
        qwen3_moe(dtype=BF16, intermediate_size=512, moe_intermediate_size=128), "fp8", precision="fp8"
    )
    assert (
        stretto.explain(model.to("meta")).parts[-1].detail
        == "with weights in fp8 and activations in fp8, on the GPU"
    )


@pytest.mark.parametrize(
    ("format", "precision", "inner", "decoded"),
    [
        ("nvfp4", None, 128, ""),
        ("nvfp4", "nvfp4", 128, ""),
        ("nvfp4", None, 96, "down_proj,experts"),
        ("fp8", None, 128, "all weights,all weights"),
        ("mxfp8", "mxfp8", 128, "all weights,all weights"),
    ],
)
def test_explain_names_the_weights_that_every_call_dequantizes(format, precision, inner, decoded):
    model = qwen3_moe("meta", BF16, intermediate_size=inner, moe_intermediate_size=inner)
    parts = stretto.explain(stretto.quantize_model(model, format, precision=precision)).parts
    notes = [f"; every call decodes {each} into scratch memory" for each in decoded.split(",") if each]
    assert [part.detail.partition("on the GPU")[2] for part in parts[-2:]] == (notes or ["", ""])
    assert [part.detail for part in parts[:4]] == ["because stretto.patch has not been called"] * 4


def test_explain_follows_a_cast():
    model = stretto.quantize_model(llama("meta", BF16, intermediate_size=128))
    assert "because the operands are float32" in stretto.explain(model.float()).parts[-1].detail
    assert stretto.explain(model.half()).parts[-1].detail.endswith("on the GPU")


def test_torch_compile():
    torch.compiler.reset()
    model, ids = stretto.quantize_model(qwen3_moe(attention_bias=True)), tokens(shape=SHAPE)
    wanted = model(ids).logits
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(model(ids, use_cache=False).logits, wanted)


@pytest.mark.parametrize(("format", "precision"), [("nvfp4", None), ("fp8", "fp8")])
def test_saving_and_loading(device, tmp_path, format, precision):
    path, original = tmp_path / "model.safetensors", qwen3_moe(device, BF16, tie_word_embeddings=True)
    model = stretto.quantize_model(original, format, precision=precision)
    stretto.save(model, path)
    assert path.stat().st_size < 1.02 * model.get_memory_footprint()
    with torch.device("meta"):
        outline = type(model)(model.config)
    assert_same_logits(stretto.load_into(outline, path, device=device), model, exactly=True)
    assert_same_logits(
        stretto.load_into(qwen3_moe(device, tie_word_embeddings=True), path), model, exactly=True
    )
    assert stretto.load(path)["model.layers.1.mlp.experts.down_proj"].format == format


def outline_of(model):
    with torch.device("meta"):
        return type(model)(model.config)


def emptied(model, leftover):
    """As `to_empty` leaves it, if the memory of its tables last held `leftover`."""
    model = outline_of(model).to_empty(device="cpu")
    for table in model.model.rotary_emb.buffers():
        table[:] = leftover
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda model: model,
        outline_of,
        lambda model: emptied(model, 0),
        lambda model: emptied(model, llama().model.rotary_emb.inv_freq),
    ],
    ids=["in memory", "on meta", "empty", "in the saved model's memory"],
)
def test_a_loaded_model_keeps_its_own_rope(tmp_path, build):
    def made(**changes):
        torch.manual_seed(0)
        return llama(**changes)

    longer = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    stretto.save(stretto.quantize_model(made()), tmp_path / "model")
    loaded = stretto.load_into(build(made(**longer)), tmp_path / "model")
    assert_same_logits(loaded, stretto.quantize_model(made(**longer)), exactly=True)


def test_leftover_memory_never_brings_in_the_files_rope(tmp_path):
    longer = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    path, saved, wanted = tmp_path / "model", stretto.quantize_model(llama()), llama(**longer)
    theirs, ours = (each.model.rotary_emb.inv_freq for each in (saved, wanted))
    half_right = emptied(wanted, ours)
    half_right.model.rotary_emb.inv_freq[:] = theirs
    files.write(contents_of(saved)._replace(configs={}), path)  # As an earlier release saved it.
    for model in (emptied(wanted, theirs), half_right):
        with pytest.raises(ValueError, match="is the file's but does not follow from its configuration"):
            stretto.load_into(model, path)
    assert torch.equal(stretto.load_into(emptied(wanted, ours), path).model.rotary_emb.inv_freq, ours)
    stretto.save(saved, path)
    assert torch.equal(stretto.load_into(half_right, path).model.rotary_emb.inv_freq, ours)


def test_tables_that_were_changed_by_hand(tmp_path):
    path, saved, longer = tmp_path / "model", llama(), llama()
    saved.model.rotary_emb.inv_freq /= 2
    longer.model.rotary_emb.inv_freq /= 4
    stretto.save(stretto.quantize_model(saved), path)
    table = saved.model.rotary_emb.inv_freq
    assert torch.equal(stretto.load_into(outline_of(saved), path).model.rotary_emb.inv_freq, table)
    assert torch.equal(stretto.load_into(longer, path).model.rotary_emb.inv_freq, table / 2)
    with pytest.raises(ValueError, match="neither its configuration nor the file gives"):
        stretto.load_into(emptied(saved, table / 3), path)


def test_the_configurations_are_saved(tmp_path):
    model, path = stretto.quantize_model(llama()), tmp_path / "model"
    model.generation_config.eos_token_id = [2, 7]
    model.generation_config.compile_config = transformers.CompileConfig()
    stretto.save(model, path)
    outline = outline_of(model)
    outline.config.use_cache, outline.generation_config.pad_token_id = False, 5
    loaded = stretto.load_into(outline, path).generation_config
    assert (loaded.eos_token_id, loaded.pad_token_id) == ([2, 7], 5)
    chosen = llama(use_cache=False)
    chosen.generation_config.eos_token_id = 9
    assert stretto.load_into(chosen, path).generation_config.eos_token_id == 9
    with pytest.raises(ValueError, match="its hidden_act is 'gelu' and not 'silu'"):
        stretto.load_into(llama(hidden_act="gelu"), path)
    path.write_bytes(path.read_bytes().replace(b"[2,7]", b"[2,8]"))
    with pytest.raises(ValueError, match="configuration does not match its checksum"):
        stretto.load(path)


def test_what_cannot_be_saved_or_loaded(tmp_path):
    path, model = tmp_path / "model.safetensors", stretto.quantize_model(llama())
    with pytest.raises(ValueError, match="has no quantized weights"):
        stretto.save(llama(), path)
    stretto.save(model, path)
    other = llama(intermediate_size=64)
    unpatched = copy.deepcopy(other)
    with pytest.raises(ValueError, match=r"Only it has model.layers.0.mlp.down_proj.weight \[256, 64\]"):
        stretto.load_into(other, path)
    assert_same_logits(other, unpatched, exactly=True)


def failing_after(count, function):
    calls = itertools.count()

    def call(*arguments):
        if next(calls) == count:
            raise torch.OutOfMemoryError
        return function(*arguments)

    return call


def test_running_out_of_memory_halfway_changes_nothing(device, tmp_path, monkeypatch):
    stretto.save(stretto.quantize_model(llama()), tmp_path / "model")
    model = llama(device)
    unpatched, before = copy.deepcopy(model), list(model.modules())
    with monkeypatch.context() as patched:
        patched.setattr(_rounding, "searched", failing_after(5, _rounding.searched))
        patched.setattr(stretto.Quantized, "to", failing_after(9, stretto.Quantized.to))
        with pytest.raises(torch.OutOfMemoryError):
            stretto.quantize_model(model)
        with pytest.raises(torch.OutOfMemoryError):
            stretto.load_into(model, tmp_path / "model")
    assert list(model.modules()) == before
    assert_same_logits(model, unpatched, exactly=True)


@pytest.mark.gpu
def test_the_gpu_needs_no_room_for_all_quantized_weights_beside_the_originals():
    model = llama("cuda", BF16, num_hidden_layers=8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stretto.quantize_model(model, "fp8")
    parts = list(model.model.layers.buffers())
    assert all(each.is_cuda for each in parts)
    assert torch.cuda.max_memory_allocated() - before < sum(each.nbytes for each in parts) / 4


def hooked():
    model = llama()
    model.model.layers[1].mlp.down_proj.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (llama, {"format": "int4"}, "`format` is 'int4'"),
        (llama, {"precision": "bf16"}, "`precision` is 'bf16'"),
        (hooked, {}, r"model.layers.1.mlp.down_proj has a hook"),
        (lambda: mixtral().double(), {}, "is torch.float64.* in bfloat16, float16 or float32"),
        (lambda: with_lora(llama(), target_modules=["up_proj"]), {}, "Merge adapters first"),
        (lambda: stretto.quantize_model(llama()), {}, "quantized already"),
        (lambda: nn.Sequential(nn.Linear(16, 16)), {}, "has no Llama"),
    ],
)
def test_a_refusal_changes_nothing(build, options, message):
    model = build()
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        stretto.quantize_model(model, **options)
    assert list(model.modules()) == before
