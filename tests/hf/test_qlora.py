"""LoRA on quantized weights: the gradients, what is fused, and what is kept for the backward pass."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import nn

import stretto
from stretto._patching.rehearsal import in_mode
from tests.support.accuracy import assert_as_accurate
from tests.support.models import (
    FAMILIES,
    assert_same_training,
    gemma3,
    llama,
    loss_and_gradients,
    mixtral,
    olmo2,
    qwen3,
    qwen3_moe,
    small_model,
)
from tests.support.qlora import (
    BF16,
    adapted,
    dequantized_twin,
    ids_on,
    qlora_pair,
    quantized,
    saved_bytes,
    saved_sizes,
    watching_dequantized,
)
from tests.support.slow import slow
from tests.support.training import tiny

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def assert_fused_and_same(pair, operations, **options):
    operations.clear()
    assert_same_training(*pair, ids_on(), **options)
    assert operations.count("before_attention_backward") == operations.count("after_attention_backward") == 2


def all_gradients(model, ids, around=contextlib.nullcontext):
    found = loss_and_gradients(model, ids, around)
    return torch.cat([each.flatten().double() for name, each in found.items() if name != "loss"])


@pytest.mark.parametrize(
    ("format", "way"),
    [
        ("nvfp4", "plain"),
        slow("fp8", "autocast"),
        ("nf4-double", "prepared, autocast"),
        slow("nf4", "prepared"),
        slow("nvfp4", "prepared, autocast"),
        slow("mxfp8", "plain"),
        slow("nf4", "plain"),
        slow("nf4", "autocast"),
        slow("nf4", "fp32 products, autocast"),
        slow("nf4-double", "plain"),
        slow("fp4", "plain"),
    ],
)
def test_gradients_in_bf16_against_fp64(device, operations, format, way):
    plain = tiny(llama, device, BF16)
    model = quantized(plain, format, **({"bnb_4bit_compute_dtype": torch.float32} if "fp32" in way else {}))
    exact, eager = (adapted(dequantized_twin(plain, model, each)) for each in (torch.float64, BF16))
    if "prepared" in way:
        model = peft.prepare_model_for_kbit_training(model)
    model, around = adapted(model), functools.partial(torch.autocast, device, BF16, "autocast" in way)
    if way == "prepared":
        # Attention and the head are then in fp32, which is slow on a GPU.
        around = stretto.general_path
    stretto.patch(model)
    batches = ids_on(device, (2, 3, 47))
    found = [
        torch.stack([all_gradients(each, ids, context) for ids in batches])
        for each, context in ((model, around), (eager, around), (exact, contextlib.nullcontext))
    ]
    assert_as_accurate(*found, BF16, by_draw=True)
    assert operations.count("before_attention_backward") == operations.count("after_attention_backward") == 4


@pytest.mark.parametrize("format", ["nvfp4", slow("fp8")])
def test_the_bits_are_those_of_lora_on_the_dequantized_weights(device, format):
    model, twin = qlora_pair(format, llama, device, BF16)
    found, wanted = (loss_and_gradients(each, ids_on(device)) for each in (model, stretto.patch(twin)))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "way"),
    [
        ("nvfp4", "plain"),
        slow("nvfp4", "checkpoint"),
        slow("nf4-double", "plain"),
        slow("nvfp4", "reentrant"),
        slow("nvfp4", "recompute"),
        slow("fp8", "fp8"),
        slow("nf4", "checkpoint"),
    ],
)
def test_no_dequantized_weight_is_kept(device, format, way):
    model, _ = qlora_pair(format, llama, device, BF16)
    if way in ("checkpoint", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
    elif way != "plain":
        stretto.patch(model, **({"recompute": "mlp"} if way == "recompute" else {"precision": "fp8"}))
    ids = ids_on(device)
    with watching_dequantized() as watch:
        output = model(ids, labels=ids)
        assert len(watch.storages) == 14 and watch.alive == 0
        output.loss.backward()
    assert len(watch.storages) == (42 if way in ("checkpoint", "reentrant") else 28)
    assert watch.most_alive == 4 and watch.alive == 0


def test_the_backward_pass_keeps_no_copy_of_one_either():
    model, twin = qlora_pair("nvfp4", dtype=BF16)
    ids, weights = ids_on(), [each for name, each in twin.named_parameters() if "base_layer" in name]
    ours, plain = (
        saved_bytes(functools.partial(each, ids, labels=ids)) for each in (model, stretto.patch(twin))
    )
    assert ours == plain - sum(each.nbytes for each in weights)


@pytest.mark.parametrize("recompute", ["mlp", slow(None)])
def test_products_outside_the_halves_keep_none(operations, recompute):
    """Nothing follows the last product, and the two before it are an MLP."""
    bnb = pytest.importorskip("bitsandbytes")
    kinds = [functools.partial(bnb.nn.LinearNF4, compute_dtype=torch.float32), nn.Linear]
    model, twin = (
        nn.Sequential(each(64, 128), nn.GELU(), each(128, 64), each(64, 32)).to("cpu") for each in kinds
    )
    twin = dequantized_twin(twin, model, torch.float64)
    x = torch.randn(5, 64, requires_grad=True)
    with watching_dequantized() as watch:
        y = stretto.patch(model, recompute=recompute)(x)
        assert len(watch.storages) == 3 and watch.alive == 0
    found, wanted = (
        torch.autograd.grad(result.square().sum(), [x, each[0].bias, each[3].bias])
        for each, result in ((model, y), (twin, twin(x.double())))
    )
    torch.testing.assert_close(found, wanted, check_dtype=False)
    assert operations.count("linear_backward") == 1


def test_a_change_between_the_passes_is_still_noticed():
    model, ids = qlora_pair("nvfp4", dtype=BF16)[0], ids_on()
    loss = model(ids, labels=ids).loss
    with torch.no_grad():
        model.get_decoder().layers[0].mlp.up_proj.lora_B["default"].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "nf4-double"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(operations, family, format):
    assert_fused_and_same(qlora_pair(format, family), operations)


@pytest.mark.slow
@pytest.mark.parametrize("family", [gemma3, olmo2, qwen3])
@pytest.mark.parametrize(
    ("format", "way"), [("nvfp4", "plain"), ("nf4", "plain"), ("nf4", "prepared"), ("nf4", "GPU")]
)
def test_casts_around_the_products_hide_no_half(operations, family, format, way):
    """PEFT leaves out its own casts only under the autocast of a GPU."""
    model = quantized(tiny(family, "cpu", BF16), format)
    model = adapted(
        model if way == "plain" else peft.prepare_model_for_kbit_training(model), lora_dropout=0.1
    )
    with in_mode((True, BF16 if way == "GPU" else None)):
        around = functools.partial(torch.autocast, "cpu", BF16, way == "GPU")
        loss_and_gradients(stretto.patch(model), ids_on(), around)
    assert operations.count("before_attention_backward") == operations.count("after_attention_backward") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Phi3", {"pad_token_id": 0, "eos_token_id": 1}),
        ("Qwen3_5", {"layer_types": ["full_attention"] * 2, "head_dim": 64}),
        (
            "DeepseekV3",
            {"num_key_value_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 64, "first_k_dense_replace": 2},
        ),
    ],
)
def test_other_architectures_keep_no_weight(name, sizes):
    """Their weights are merged, or some rule would copy them."""
    family = functools.partial(small_model, name)
    model, twin = qlora_pair("nf4", family, changes=sizes, target_modules=["o_proj"])
    assert_same_training(model, twin, ids_on())
    # What is saved for a few tokens is mostly what does not grow with them.
    ids = ids_on(shape=(1, 2))
    with watching_dequantized() as watch:
        saved, _output = saved_sizes(functools.partial(model.get_decoder(), ids, use_cache=False))
    assert watch.alive == 0 and max(saved) < min(watch.sizes)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "nf4"])
def test_patching_first_and_adapting_some_projections(operations, format):
    plain = tiny(llama, attention_bias=True, mlp_bias=True)
    model = quantized(stretto.patch(copy.deepcopy(plain)), format)
    pair = stretto.patch(model) if format == "nf4" else model, dequantized_twin(plain, model, torch.float32)
    options = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["norm"], "bias": "all"}
    assert_fused_and_same([adapted(each, **options) for each in pair], operations)


@contextlib.contextmanager
def same_draws():
    torch.manual_seed(5)
    yield


@pytest.mark.slow
@pytest.mark.parametrize(("format", "is_reentrant"), [("nvfp4", True), ("nvfp4", False), ("nf4", True)])
def test_dropout_under_checkpointing_with_few_tokens(operations, format, is_reentrant):
    """Both runs of a layer must be fused, or on a GPU they would draw other masks."""
    model, twin = qlora_pair(format, lora_dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same_training(model, twin, ids_on(shape=(2, 9)), around=same_draws, use_cache=False)
    assert operations.count("after_attention") == 4


@pytest.mark.parametrize(
    ("family", "format"), [(mixtral, "nvfp4"), slow(qwen3_moe, "fp8"), slow(mixtral, "nf4")]
)
def test_gradients_pass_through_experts(operations, family, format):
    model, twin = qlora_pair(format, family, target_modules=ATTENTION)
    assert_same_training(model, twin, ids_on())
    assert operations.count("before_attention_backward") == 2 and "moe_backward" in operations
    assert all(part.fused for part in stretto.explain(model).parts)


@pytest.mark.slow
@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "lm_head"]], ids=str)
def test_a_quantized_head(operations, targets):
    plain, ids = tiny(), ids_on()
    model = quantized(plain, "nf4-double", llm_int8_skip_modules=[])
    assert type(model.lm_head).__name__ == "Linear4bit"
    model, twin = (
        adapted(each, target_modules=targets)
        for each in (model, dequantized_twin(plain, model, torch.float32))
    )
    assert_fused_and_same((stretto.patch(model), twin), operations)
    assert operations.count("cross_entropy_backward") == 1
    with watching_dequantized() as watch:
        loss = model(ids, labels=ids).loss
    assert loss.requires_grad and len(watch.storages) >= 15 and watch.alive == 0
    assert all(part.fused for part in stretto.explain(model).parts)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "nf4-double"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_torch_compile_keeps_none(format, backend):
    torch.compiler.reset()
    (model, twin), ids = qlora_pair(format, changes={"num_hidden_layers": 1}), ids_on()
    run = functools.partial(model, ids, labels=ids, use_cache=False)
    eager = saved_bytes(run)
    model.get_decoder().layers[0].compile(fullgraph=True, backend=backend)
    assert_same_training(model, twin, ids, use_cache=False)
    weights = sum(each.nbytes for name, each in twin.named_parameters() if "base_layer" in name)
    # Here the codes are saved too, and have a seventh of the size.
    assert saved_bytes(run) < eager + weights / 5


@pytest.mark.slow
@pytest.mark.parametrize(("family", "format"), [(llama, "nvfp4"), (llama, "nf4-double"), (mixtral, "fp8")])
def test_padding_is_skipped(operations, family, format):
    model, twin = qlora_pair(format, family, target_modules=ATTENTION)
    ids, mask = ids_on(), torch.arange(47) < torch.tensor([[47], [20], [5]])
    arguments = {"attention_mask": mask.long(), "labels": ids.where(mask, -100), "use_cache": False}
    for _ in range(2):
        assert_same_training(model, twin, ids, **arguments)
    assert operations.count("repad_backward") == 2
    with watching_dequantized() as watch:
        output = model(ids, **arguments)
    assert output.loss.requires_grad and watch.storages and watch.alive == 0


def test_an_unpatched_model_trains_too():
    model, twin = qlora_pair("nvfp4")
    assert_same_training(stretto.unpatch(model), twin, ids_on())


@pytest.mark.slow
def test_rounded_activations_keep_their_kernels(operations):
    model, ids = adapted(quantized(tiny(llama, "cpu", BF16), "fp8", precision="fp8")), ids_on()
    wanted = all_gradients(model, ids)
    operations.clear()
    found = all_gradients(stretto.patch(model), ids)
    assert operations.count("linear:fp8") == 14 and (found - wanted).norm() < 0.3 * wanted.norm()
    assert "rounds its activations" in str(stretto.explain(model))


@pytest.mark.slow
def test_dora_on_bitsandbytes_runs_as_written():
    stock = adapted(quantized(tiny(), "nf4"), use_dora=True)
    with pytest.warns(stretto.FusionWarning, match="q_proj has a variant of LoRA on a 4-bit weight"):
        assert_same_training(stretto.patch(copy.deepcopy(stock)), stock, ids_on())


@pytest.mark.slow
def test_a_hook_that_logs(operations):
    pair, seen = qlora_pair("nf4"), []
    pair[0].get_decoder().layers[0].self_attn.q_proj.base_layer.register_forward_hook(
        lambda _, __, output: seen.append(output)
    )
    with pytest.warns(stretto.FusionWarning, match="has a hook"):
        assert_same_training(*pair, ids_on())
    assert len(seen) == 1 and operations.count("after_attention_backward") == 1


@pytest.mark.parametrize("name", ["o_proj", "mlp"])
def test_a_quantized_module_cannot_be_saved_whole(name):
    model = stretto.quantize_model(llama(num_hidden_layers=1)).requires_grad_()
    with pytest.raises(ValueError, match="leave it out of `modules_to_save`"):
        adapted(model, target_modules=["q_proj"], modules_to_save=[name])
