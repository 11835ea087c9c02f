"""What users do around QLoRA: trainers, saving and merging adapters, generating, and `explain`."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import stretto
from bench.harness.checks import require_fused_model
from bench.models import qlora
from bench.models.random_models import build
from stretto._patching.state import patch_of
from stretto.hf._explaining import rehearse_decoder
from tests.hf.test_trainers import figures, grpo_trainer, sft_trainer, texts, tokenizer, trained
from tests.support.bench_cases import LLAMA, CpuHarness
from tests.support.models import assert_same_training, llama, loss_and_gradients
from tests.support.qlora import (
    BF16,
    adapted,
    dequantized_twin,
    ids_on,
    qlora_pair,
    quantized,
    watching_dequantized,
)
from tests.support.slow import slow
from tests.support.training import isolated_trainers, tiny, trainer_options

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
CLOSE = {"rtol": 1e-4, "atol": 2e-5}
FORMATS = ["nvfp4", slow("nf4-double")]


@pytest.fixture
def trl():
    with isolated_trainers():
        yield pytest.importorskip("trl")


def base_pair(format):
    plain = tiny()
    model = quantized(plain, format)
    return model, dequantized_twin(plain, model, torch.float32)


def lora_config():
    return peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")


def assert_same_run(found, wanted):
    assert sum("loss" in entry for entry in figures(wanted)) == 4
    torch.testing.assert_close(figures(found), figures(wanted), **CLOSE)
    adapters = [peft.get_peft_model_state_dict(each.model) for each in (found, wanted)]
    assert all(each.any() for each in adapters[1].values())
    torch.testing.assert_close(*adapters, **CLOSE)


@pytest.mark.parametrize("format", FORMATS)
def test_sft_trainer(trl, tmp_path, operations, format):
    model, twin = base_pair(format)
    found = trained(sft_trainer(trl, stretto.patch(model), tmp_path, lora_config()))
    assert operations.count("after_attention_backward") == 16
    assert_same_run(found, trained(sft_trainer(trl, twin, tmp_path, lora_config())))


@pytest.mark.slow
def test_a_trainer_in_bf16_resumes_from_its_checkpoint(trl, tmp_path, operations):
    def trainer():
        model = peft.prepare_model_for_kbit_training(quantized(tiny(llama, "cpu", BF16), "nvfp4"))
        options = {"bf16": True, "save_strategy": "steps", "save_steps": 2}
        return sft_trainer(trl, stretto.patch(model), tmp_path, lora_config(), **options)

    whole, resumed = trained(trainer()), trainer()
    assert operations.count("after_attention_backward") == 16
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(*(peft.get_peft_model_state_dict(each.model) for each in (resumed, whole)))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "nf4"])
@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_trainers_whose_reference_is_the_model_without_its_adapter(trl, tmp_path, operations, kind, format):
    def run(model):
        if kind == "grpo":
            return trained(grpo_trainer(trl, model, tmp_path))
        arguments = trl.DPOConfig(**trainer_options(tmp_path, bf16=False))
        data = texts("prompt", "chosen", "rejected")
        return trained(
            trl.DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer())
        )

    model, twin = qlora_pair(format, task_type="CAUSAL_LM")
    found = run(model)
    assert operations.count("after_attention_backward") == (16 if kind == "dpo" else 8)
    assert_same_run(found, run(twin))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_an_adapter_loads_onto_the_quantized_and_the_unquantized_model(tmp_path, format):
    (model, twin), ids = qlora_pair(format), ids_on()
    model.save_pretrained(tmp_path)
    again, plain = (peft.PeftModel.from_pretrained(each, tmp_path) for each in base_pair(format))
    with torch.no_grad():
        wanted = twin(ids).logits
        torch.testing.assert_close(stretto.patch(again)(ids).logits, wanted, **CLOSE)
        torch.testing.assert_close(plain.merge_and_unload()(ids).logits, wanted, **CLOSE)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
def test_merging_into_our_weights_is_refused(method, safe_merge):
    model = adapted(quantized(tiny(), "nvfp4"))
    before, modules = copy.deepcopy(model.state_dict()), list(model.modules())
    with pytest.raises(AttributeError, match=r"A weight in nvfp4 cannot be changed.*merge it there"):
        getattr(model, method)(safe_merge=safe_merge)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(model.modules()) == modules and not model.get_model_status().merged_adapters


def test_unloading_gives_the_quantized_model_back():
    base, ids = quantized(tiny(), "nvfp4"), ids_on(shape=(1, 5))
    wanted = base(ids).logits
    assert torch.equal(adapted(base).unload().eval()(ids).logits, wanted)


@pytest.mark.slow
def test_peft_merges_into_bitsandbytes_and_the_graph_follows():
    (model, _), ids = qlora_pair("nf4-double"), ids_on()
    with torch.no_grad():
        before = model(ids).logits
        with pytest.warns(UserWarning, match="rounding"):
            merged = model.merge_and_unload()
        found = merged(ids).logits
        torch.testing.assert_close(
            found, dequantized_twin(tiny(), merged, torch.float32)(ids).logits, **CLOSE
        )
    assert not torch.equal(found, before)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_generate_and_the_engine_use_the_adapter(format):
    model, twin = (each.eval() for each in qlora_pair(format))
    prompt, options = ids_on(shape=(1, 140)), {"max_new_tokens": 4, "do_sample": False}
    wanted = twin.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    with watching_dequantized() as watch:
        found = model.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    torch.testing.assert_close(found.logits, wanted.logits, **CLOSE)
    # Only the prompt is worth dequantizing for. On the CPU, bitsandbytes' own kernels are never used.
    assert len(watch.storages) == (14 if format == "nvfp4" else 56)

    engine = stretto.Engine(model, cache_bytes=1 << 22)
    (completion,) = engine.generate(prompt.tolist(), max_tokens=4, temperature=0)
    assert completion.token_ids == wanted.sequences[0, 140:].tolist()
    assert "quantized weights" in engine.explain()
    assert_same_training(model, twin, ids_on())


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "fp8", "nf4"])
def test_the_engine_follows_the_training_pass_in_bf16(device, format):
    model, _ = qlora_pair(format, llama, device, BF16)
    prompt, engine = ids_on(shape=(140,)).tolist(), stretto.Engine(model, cache_bytes=1 << 22)
    (completion,) = engine.generate([prompt], max_tokens=8, seed=0, ignore_eos=True)
    ids, found = (
        torch.tensor([prompt + completion.token_ids], device=device),
        torch.tensor(completion.logprobs),
    )

    def distance():
        scores = model.eval()(ids).logits[0, 139:-1].float().log_softmax(-1)
        return (scores.gather(1, ids[0, 140:, None]).flatten().cpu() - found).abs().max()

    with model.disable_adapter():
        without_adapter = distance()
    assert distance() < 0.05 < without_adapter


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "nf4-double"])
def test_layers_share_their_graphs(format):
    model, _ = qlora_pair(format, changes={"num_hidden_layers": 3})
    model.eval().generate(ids_on(shape=(1, 5)), max_new_tokens=3)
    model.train()(ids_on())
    assert not patch_of(model.get_decoder().layers[2]).traces


@pytest.mark.slow
def test_decoding_runs_the_kernels_of_the_unpatched_model_and_fused_norms(operations):
    model, ids = quantized(tiny(), "nvfp4"), ids_on(shape=(2, 1))
    operations.clear()
    wanted, products = model(ids).logits, operations.count("linear")
    operations.clear()
    torch.testing.assert_close(stretto.patch(model, strict=True)(ids).logits, wanted, **CLOSE)
    assert operations.count("linear") == products == 10 and operations.count("rms_norm") == 5


@pytest.mark.slow
def test_a_graph_for_any_length_still_leaves_few_tokens_to_the_decoding_kernels():
    model = stretto.patch(quantized(tiny(), "nvfp4"))
    for length, count in ((130, 14), (150, 14), (128, 0), (129, 14), (7, 0)):
        with watching_dequantized() as watch:
            model(ids_on(shape=(1, length)), use_cache=False)
        assert len(watch.storages) == count


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "nf4-double"])
def test_copies_and_pickles(pickling, operations, format):
    model, twin = qlora_pair(format)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_training(each, twin, ids_on())
    assert operations.count("after_attention_backward") == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "options"), [("nvfp4", {}), ("nf4-double", {"bnb_4bit_quant_storage": torch.float32})]
)
def test_fsdp2_on_one_rank(tmp_path, operations, format, options):
    plain = tiny()
    model = quantized(plain, format, **options)
    twin, model = adapted(dequantized_twin(plain, model, torch.float32)), stretto.patch(adapted(model))
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for each in (*model.get_decoder().layers, model):
            fully_shard(each, mesh=dist.init_device_mesh("cpu", (1,)))
        found = tree_map_only(DTensor, DTensor.full_tensor, loss_and_gradients(model, ids_on()))
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(found, loss_and_gradients(twin, ids_on()), **CLOSE)
    assert operations.count("after_attention_backward") == 2


@pytest.mark.slow
def test_a_device_map_with_hooks(operations):
    accelerate = pytest.importorskip("accelerate")
    model, twin = base_pair("nf4")
    accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    assert_same_training(stretto.patch(adapted(model)), adapted(twin), ids_on())
    assert operations.count("after_attention_backward") == 2


@pytest.mark.parametrize("format", FORMATS)
def test_explain(format):
    report = str(stretto.explain(qlora_pair(format)[0]))
    assert "layers.1 (norms, projections, RoPE, gated MLP, residuals): fused, on the CPU back end" in report
    assert f"; its {format.partition('-')[0]} weights are dequantized for each pass" in report


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_a_gpu_runs_the_kernels_of_lora_and_one_more_for_each_weight(format):
    def kernels_of(model):
        adapted = peft.get_peft_model(model, lora_config())
        require_fused_model(stretto.patch(adapted))
        return [each.name for each in rehearse_decoder(adapted, {}, (8, 2048), True, True)[1]]

    shape = dataclasses.replace(qlora.WORKLOADS[f"llama-8b-8-layers-{format}"].model, layers=1)
    plain, ours = (build(CpuHarness("meta"), shape) for _ in range(2))
    found = kernels_of(stretto.quantize_model(ours, format))
    assert [each for each in found if each != "stretto_dequantize"] == kernels_of(plain)
    assert found.count("stretto_dequantize") == 7


@pytest.mark.slow
def test_the_benchmark_on_bitsandbytes(monkeypatch):
    pytest.importorskip("bitsandbytes")
    workload = qlora.Workload(LLAMA, "nf4")
    (row,) = qlora.measure(CpuHarness(), workload)
    assert row["largest gradient difference"] == 0 and row["qlora weights GiB"] < row["bf16 weights GiB"]
    monkeypatch.setattr(CpuHarness, "bitsandbytes", lambda _: None)
    assert qlora.measure(CpuHarness(), workload) == [{"qlora ms": "bitsandbytes is not installed"}]
