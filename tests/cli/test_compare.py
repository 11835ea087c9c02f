"""`stretto compare`. No test here reaches a model hub."""

import functools
import itertools
import json
import math
import re
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import stretto
from stretto._cli import batches, compare, differences, info, steps, timing
from stretto._patching.state import patch_of
from stretto.hf import _logit_forms
from tests.support.models import FAMILIES, gemma3, llama
from tests.support.slow import slow_but

SIZES = {"hidden_size": 64, "intermediate_size": 136, "vocab_size": 200, "num_hidden_layers": 2}
CONFIG = {"model_type": "llama", "num_attention_heads": 2, **SIZES}
SMALL = ["--device", "cpu", "--batch", "2", "--sequence", "9"]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(timing, "WINDOW_SECONDS", 1e-3)
    monkeypatch.setattr(timing, "ROUNDS", 2)
    # Garbage collection takes longer than these models' steps.
    monkeypatch.setattr(steps, "gc", types.SimpleNamespace(collect=lambda: None))


@pytest.fixture
def config(tmp_path):
    def write(encoding="utf-8", **changes):
        (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **changes}), encoding=encoding)
        return tmp_path / "config.json"

    return write


@pytest.fixture
def folder(tmp_path):
    llama(**SIZES).save_pretrained(tmp_path)
    return tmp_path


def numbers_after(label, output):
    line = re.search(rf"^ *{re.escape(label)}(.*)", output, re.MULTILINE)[1]
    return [float(each) for each in re.findall(r"(?<![\w.])-?(?:\d+\.?\d*(?:e[-+]\d+)?|nan)", line)]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "autocast"])
def test_compare_in_16_bits(run, config, operations, dtype):
    status, output, _ = run("compare", config(attention_dropout=0.5), *SMALL, "--dtype", dtype)
    assert status == 0 and "after_attention_backward" in operations
    for part in ("random weights", "2 x 9", "without torch.compile", "4 of 4 parts are fused", "GPU only"):
        assert part in output
    assert numbers_after("Loss:", output) == pytest.approx([math.log(200)] * 2, abs=0.2)
    rounding = torch.finfo(torch.float16 if dtype == "fp16" else torch.bfloat16).eps
    for row in ("Stretto from stock", "Stretto from fp32", "stock from fp32"):
        _, together, worst = numbers_after(row, output)[:3]
        assert rounding / 20 < together <= worst < 4 * rounding, row


@pytest.mark.parametrize("family", slow_but([llama, gemma3], FAMILIES), ids=lambda each: each.__name__)
def test_compare_cuts_every_family(run, tmp_path, family):
    family(**SIZES).save_pretrained(tmp_path)
    status, output, _ = run("compare", tmp_path, *SMALL, "--layers", 1)
    assert status == 0 and "1 of 2 layers" in output and "its own weights" in output
    assert re.search(r"model.layers.0 \(.*\): fused", output) and "layers.1" not in output
    assert numbers_after("Stretto from stock", output)[2] < 1e-4 and "from fp32" not in output


def test_compare_uses_a_folders_weights(run, tmp_path):
    model = llama(**{**SIZES, "initializer_range": 1.0})
    model.lm_head.weight.data.zero_()
    model.save_pretrained(tmp_path)
    output = run("compare", tmp_path, *SMALL)[1]
    assert numbers_after("Loss:", output) == pytest.approx([math.log(200)] * 2, abs=1e-5)


@pytest.mark.parametrize("factor", [1.5, math.nan])
def test_compare_shows_a_wrong_gradient(run, config, monkeypatch, factor):
    def wrong(x, weight, *rest, loss=_logit_forms.linear_cross_entropy, **options):
        weight = weight.view_as(weight)
        weight.register_hook(lambda gradient: gradient * factor)
        return loss(x, weight, *rest, **options)

    monkeypatch.setattr(_logit_forms, "linear_cross_entropy", wrong)
    status, output, _ = run("compare", config(), *SMALL)
    assert status == 3
    assert numbers_after("Stretto from stock", output)[2] == pytest.approx(factor - 1, nan_ok=True)
    assert "(lm_head.weight)" in output


def spoil(monkeypatch, name, factors):
    """Multiplies one gradient of the patched model by the next of `factors` in each step."""

    def step(model, *rest):
        outcome = steps.step(model, *rest)
        if any(part.fused for part in stretto.explain(model).parts):
            outcome.gradients[name] *= next(factors)
        return outcome

    monkeypatch.setattr(differences, "step", step)


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("options", "name", "factor", "complaint"),
    [
        ([], NORM, 1.05, f"the gradient of {NORM} errs by 5.0e-02"),
        (["--dtype", "bf16"], NORM, 1.3, f"the gradient of {NORM} errs by 3.0e-01"),
        (["--dtype", "bf16"], "lm_head.weight", 1.15, "all gradients together"),
        (["--dtype", "fp16"], NORM, math.inf, f"the gradient of {NORM} is not finite"),
        (["--dtype", "bf16", "--precision", "fp8"], NORM, 0.0, f"the gradient of {NORM} errs by 1.0e+00"),
    ],
)
def test_compare_fails_if_a_gradient_is_clearly_worse(
    run, config, monkeypatch, options, name, factor, complaint
):
    spoil(monkeypatch, name, itertools.repeat(factor))
    status, output, errors = run("compare", config(), *SMALL, *options)
    assert status == 3 and f"on 3 batches: {complaint}" in output and "clearly worse" in errors
    assert "Speed-up" in output


def test_compare_forgives_what_happens_on_one_batch_only(run, config, monkeypatch):
    spoil(monkeypatch, NORM, iter([2, 2, 1]))
    status, output, _ = run("compare", config(), *SMALL)
    assert status == 0 and "counts as chance" in output


def test_compare_does_not_blame_stretto_for_stocks_own_overflow(run, tmp_path):
    model = llama(**SIZES)
    model.lm_head.weight.data *= 1e6
    model.save_pretrained(tmp_path)
    status, output, _ = run("compare", tmp_path, *SMALL, "--dtype", "fp16")
    assert status == 0 and "not judged, because stock's own gradients are not finite" in output


@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_compare_in_a_low_precision(run, config, precision):
    options = ["--dtype", "bf16", "--precision", precision, "--recompute", "mlp", "--attention", "stock"]
    status, output, _ = run("compare", config(hidden_size=128, intermediate_size=256), *SMALL, *options)
    assert status == 0 and f"in {precision}" in output and "allowing for --precision" in output
    assert "recomputed" in output and "Attention is Stretto's" not in output
    ours, theirs = (numbers_after(f"{name} from fp32", output)[1] for name in ("Stretto", "stock"))
    assert 3 * theirs < ours < 0.2


def test_compare_does_not_judge_fp8_against_fp32(run, config):
    status, output, _ = run("compare", config(), *SMALL, "--precision", "fp8")
    assert status == 0 and "not judged, because --precision is judged only with a --dtype" in output


@pytest.mark.parametrize("layout", ["full", "padded", "packed"])
@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "LlamaForSequenceClassification", "LlamaModel"])
def test_compare_finds_a_checkpoints_task(run, tmp_path, operations, kind, layout):
    getattr(transformers, kind)(transformers.AutoConfig.for_model(**CONFIG)).save_pretrained(tmp_path)
    status, output, _ = run("compare", tmp_path, *SMALL, "--layout", layout)
    assert status == 0 and f"Task      {kind}," in output and "its own weights" in output
    assert "after_attention_backward" in operations and "not clearly worse" in output
    assert 0 < numbers_after("Stretto from stock", output)[2] < 1e-4


@pytest.mark.parametrize(
    ("task", "kind"), [("reward", "LlamaForSequenceClassification"), ("embedding", "LlamaModel")]
)
def test_compare_takes_the_task_as_an_option(run, config, task, kind):
    file = config(architectures=["LlamaForCausalLM"])
    status, output, _ = run("compare", file, *SMALL, "--task", task, "--dtype", "bf16", "--layout", "padded")
    assert status == 0 and f"Task      {kind}," in output and "not clearly worse" in output


@pytest.mark.parametrize("name", ["Llava", "Gemma3"])
def test_compare_takes_a_multimodal_model(run, tmp_path, name):
    text = {
        **CONFIG,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "model_type": "llama" if name == "Llava" else "gemma3_text",
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind = getattr(transformers, f"{name}ForConditionalGeneration")
    kind(
        kind.config_class(
            text_config=text,
            vision_config={**vision, "image_size": 28, "patch_size": 14},
            mm_tokens_per_image=4,
        )
    ).save_pretrained(tmp_path)
    status, output, errors = run("compare", tmp_path, *SMALL, "--layers", 1, "--layout", "padded")
    assert status == 0 and f"Task      {kind.__name__}," in output and "text only" in output, errors
    assert re.search(r"language_model.layers.0 \(.*\): fused", output) and "1 of 2 layers" in output
    assert 0 < numbers_after("Stretto from stock", output)[2] < 1e-4


def test_a_padded_batch_is_half_padding_without_labels():
    batch = batches.Recipe(4, 16, "padded", 200, 7, CPU).draw()
    is_token = batch.inputs["attention_mask"].bool()
    assert torch.equal(is_token, torch.arange(16) < torch.tensor([[14], [10], [6], [2]]))
    assert torch.equal(batch.labels != -100, is_token) and (batch.inputs["input_ids"][~is_token] == 7).all()


def test_a_packed_batch_restarts_its_positions_and_predicts_no_first_token():
    batch = batches.Recipe(2, 9, "packed", 200, 0, CPU).draw()
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 0, 0, 1, 0, 1], [0, 0, 1, 2, 3, 0, 0, 1, 2]]
    assert torch.equal(batch.labels == -100, batch.inputs["position_ids"] == 0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_compare_reads_a_config_however_it_was_saved(run, config, encoding):
    assert run("compare", config(encoding), *SMALL)[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_compare_gives_the_same_for_a_folder_that_was_edited_on_windows(run, folder, encoding):
    expected = numbers_after("Loss:", run("compare", folder, *SMALL)[1])
    for file in folder.glob("*config.json"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    status, output, errors = run("compare", folder, *SMALL)
    assert status == 0 and numbers_after("Loss:", output) == expected, errors


def test_compare_names_an_encoding_that_it_cannot_read(run, tmp_path):
    settings = json.dumps({**CONFIG, "_name_or_path": "Größe"}, ensure_ascii=False)
    (tmp_path / "config.json").write_text(settings, encoding="cp1252")
    status, _, errors = run("compare", tmp_path / "config.json")
    assert status == 2 and "is not utf-8 text" in errors and "Save it as UTF-8" in errors


@pytest.mark.filterwarnings("ignore::stretto.FusionWarning")
def test_compare_takes_a_model_that_is_unlike_llama(run, tmp_path):
    transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=101).save_pretrained(tmp_path)
    status, output, _ = run("compare", tmp_path / "config.json", *SMALL)
    assert status == 0 and "GPT2LMHeadModel: 2 of 2 parts are fused" in output


@pytest.mark.parametrize("kind", ["llama", "its-own"])
def test_compare_runs_no_code_of_the_models(run, folder, kind):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    settings = json.loads((folder / "config.json").read_text())
    settings["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    settings |= {"model_type": kind, "attn_implementation": "someone/attention"}
    (folder / "config.json").write_text(json.dumps(settings))
    for model in (folder, folder / "config.json"):
        status, output, errors = run("compare", model, *SMALL)
        if kind == "llama":
            assert status == 0 and "with sdpa attention" in output
        else:
            assert status == 2 and "never run" in errors
    assert not (folder / "ran").exists()


def limit_memory(monkeypatch, fits):
    """A step runs out of memory unless `fits(kind, tokens)`."""

    def step(model, task, batch, precision):
        kind = "Stretto" if patch_of(model) else "fp32" if model.dtype == torch.float32 else "stock"
        if not fits(kind, batch.labels.numel()):
            raise torch.OutOfMemoryError
        return steps.step(model, task, batch, precision)

    for module in (compare, differences):
        monkeypatch.setattr(module, "step", step)


@pytest.mark.parametrize(
    ("max_tokens", "wanted_status", "lines"),
    [
        ({"stock": 9}, 0, ["differences are for 1 x 9", "stock from fp32", "stock +out of", r"Stretto +\d"]),
        ({"fp32": 0}, 0, ["no comparison with fp32", "Stretto from stock", "Speed-up"]),
        ({"stock": 0, "Stretto": 0}, 1, ["not measured", "Stretto +out of memory", "smaller --batch"]),
    ],
    ids=["stock", "fp32", "both"],
)
def test_compare_survives_running_out_of_memory(run, config, monkeypatch, max_tokens, wanted_status, lines):
    limit_memory(monkeypatch, lambda kind, tokens: tokens <= max_tokens.get(kind, tokens))
    monkeypatch.setattr(differences, "_FEW_TOKENS", 9)
    status, output, _ = run("compare", config(), *SMALL, "--dtype", "bf16")
    assert status == wanted_status
    assert all(re.search(line, output) for line in lines), output


class Clock:
    """Time that passes only as the timed steps say."""

    def __init__(self, monkeypatch):
        self.now, self.calls = 0.0, []
        monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(timing, "release_memory", lambda: None)

    def work(self, name, seconds, failure=None):
        self.now += seconds if name in self.calls else 100
        self.calls.append(name)
        if failure is not None and self.calls.count(name) == 4:
            raise failure


def test_timing_leaves_out_the_first_call_and_interleaves(monkeypatch):
    clock = Clock(monkeypatch)
    costs = timing.measure_costs(
        {name: functools.partial(clock.work, name, len(name)) for name in ("a", "bb")}, CPU
    )
    assert costs == {"a": timing.Cost(1, 1, 1, None), "bb": timing.Cost(2, 2, 2, None)}
    timed = clock.calls[-2 * timing.ROUNDS :]
    assert all(first != second for first, second in zip(timed[::2], timed[1::2], strict=True))


def test_timing_drops_only_a_step_that_runs_out_of_memory(monkeypatch):
    def measure(failure):
        clock = Clock(monkeypatch)
        return timing.measure_costs(
            {"a": lambda: clock.work("a", 1, failure), "b": lambda: clock.work("b", 1)}, CPU
        )

    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    assert list(measure(too_large.value)) == ["b"]
    with pytest.raises(RuntimeError, match="another fault"):
        measure(RuntimeError("another fault"))


@pytest.mark.parametrize(("slowest", "verdict"), [(0.11, "2.00x\n"), (0.19, "2.00x, within the noise\n")])
def test_the_speed_up_and_the_saving(run, config, monkeypatch, slowest, verdict):
    costs = {
        "stock": timing.Cost(0.2, 0.18, 0.21, 4 << 30),
        "Stretto": timing.Cost(0.1, 0.09, slowest, 1 << 30),
    }
    monkeypatch.setattr(timing, "measure_costs", lambda *_: costs)
    output = run("compare", config(), *SMALL)[1]
    assert f"Speed-up over eager: {verdict}Memory saved: 3.00 GiB (75%)" in output


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, ["--batch", "0"], "--batch: '0' must be a whole number"),
        ({}, ["--layers", "1.5"], "--layers: '1.5' must be a whole number"),
        ({}, ["--sequence", "1"], "at least 2"),
        ({}, ["--sequence", "7", "--layout", "packed"], "is 7, but must be at least 8 with --layout packed"),
        ({"model_type": "qwen3_5_text"}, ["--layout", "packed"], "mixes packed documents"),
        ({}, ["--dtype", "int8"], "invalid choice"),
        ({}, ["--precision", "nvfp4"], "invalid choice"),
        ({"model_type": "vit"}, ["--task", "reward"], "cannot be built as a sequence classifier"),
        ({}, ["--device", "tpu"], "must be cpu, cuda or cuda:N"),
        ({}, ["--device", "cuda:99"], "Run `stretto info`"),
        ({}, ["--layers", "3"], "has only 2"),
        ({}, ["--batch", 2**24, "--sequence", 2**24], "tokens do not fit in memory"),
        ({"model_type": None}, [], 'no "model_type"'),
        ({"model_type": "lama"}, [], "'lama', which transformers"),
        ({"model_type": "vit"}, [], "cannot be built as a causal language model"),
        ({"hidden_act": "silly"}, [], "'silly' is unknown"),
        ({"hidden_size": "wide"}, [], "hidden_size"),
        ({"num_attention_heads": 4, "num_key_value_heads": 3}, [], "onfig"),
        ({"vocab_size": 2**36}, [], "Keep fewer --layers"),
    ],
)
def test_compare_names_a_bad_option_or_setting(run, config, changes, options, message):
    status, output, errors = run("compare", config(**changes), *SMALL, *options)
    assert (status, output) == (2, "") and message in errors


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("no such path", "does not exist"),
        ("not on the hub", "the hub did not supply it"),
        ("no config", "has no config.json"),
        ("not JSON", "is not a JSON config file"),
        ("no weights", "For random weights, name its config.json"),
        ("truncated weights", "cannot be loaded"),
        ("a missing weight", "1 are missing, such as model.norm.weight"),
        ("quantized", "is quantized"),
        ("old transformers", "a newer transformers than 4.57.0"),
    ],
)
def test_compare_names_what_is_wrong_with_a_model(run, folder, config, monkeypatch, problem, message):
    weights = folder / "model.safetensors"
    model = {"no such path": folder / "absent", "not on the hub": "no/model", "not JSON": weights}
    if problem in ("no config", "no weights"):
        (weights if problem == "no weights" else folder / "config.json").unlink()
    elif problem == "truncated weights":
        weights.write_bytes(weights.read_bytes()[:5000])
    elif problem == "a missing weight":
        kept = {
            name: each.clone() for name, each in load_file(weights).items() if name != "model.norm.weight"
        }
        save_file(kept, weights, {"format": "pt"})
    elif problem == "quantized":
        config(quantization_config={"quant_method": "gptq", "bits": 4})
    elif problem == "old transformers":
        monkeypatch.setattr(info, "_version_of", lambda package: "4.57.0")
    status, output, errors = run("compare", model.get(problem, folder), *SMALL)
    assert (status, output) == (2, "") and message in errors


# A model whose logits take nearly all the memory when unpatched: 1 GiB in bf16, and several times that in the
# loss.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 32768}
ON_GPU = ["--batch", "32", "--sequence", "512"]


@pytest.mark.gpu
def test_compare_on_a_gpu(run, config):
    status, output, _ = run("compare", config(**WIDE), *ON_GPU)
    assert status == 0 and f"bf16, on {torch.cuda.get_device_name(0)}" in output
    assert "4 of 4 parts are fused" in output and "ran stock" not in output
    ours, theirs = (numbers_after(f"{name} from fp32", output)[1] for name in ("Stretto", "stock"))
    assert 0 < ours <= 1.25 * theirs < 0.05
    assert numbers_after("Speed-up over eager:", output)[0] > 0
    assert numbers_after("Memory saved:", output)[0] > 2


@pytest.mark.gpu
def test_compare_on_a_gpu_too_small_for_the_baseline(run, config):
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 2.5 * 2**30
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties(0).total_memory)
    try:
        status, output, _ = run("compare", config(**WIDE), *ON_GPU)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert status == 0 and "The differences are for 1 x 256 tokens" in output
    assert re.search(r"stock +out of memory\n +Stretto +\d", output), output
