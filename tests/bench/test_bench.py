"""Runs every section of the benchmarks on the CPU with tiny shapes, so that a typo costs no GPU time."""

import dataclasses
import functools
import json
import os
import pickle
import types
from xml.etree import ElementTree

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

import stretto
from bench import chart, tables
from bench.__main__ import main
from bench.harness import checks, cold_start, formulas
from bench.harness.sections import SECTIONS, module_of
from bench.harness.timing import benchmark
from bench.harness.workloads import Gemm
from bench.models import families, floor, random_models
from bench.ops.layer import unfused
from stretto._cli.steps import sharing_parameters
from tests.support.bench_cases import LLAMA, TINY, CpuHarness
from tests.support.slow import slow_but

QWEN3 = dataclasses.replace(LLAMA, family="qwen3")
FAMILIES = families.WORKLOADS  # `tiny_workloads` replaces that name while a test runs.
LATER_KERNELS = [
    "out_residual_norm",
    "gate_up_swiglu",
    "bias_residual",
    "swiglu_backward",
    "norm_backward (MLP)",
    "norm_backward (QKV)",
]


@pytest.fixture(autouse=True)
def tiny_workloads(monkeypatch):
    for section, workload in TINY.items():
        monkeypatch.setattr(module_of(section), "WORKLOADS", {"tiny": workload})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.json"


def run(path, *names, rounds=1):
    main(CpuHarness(), [*names, "--json", str(path), "--rounds", str(rounds)])
    return json.loads(path.read_text())


@pytest.mark.usefixtures("flex_trains_on_the_cpu")
@pytest.mark.parametrize("section", SECTIONS)
def test_each_section_prints_and_saves_its_rows(section, path, capsys, monkeypatch):
    # A new process takes seconds to import PyTorch, so the work is only pickled and unpickled here.
    monkeypatch.setattr(cold_start, "_in_new_process", lambda _, work: pickle.loads(pickle.dumps(work))())
    rows = run(path, section)[section]["tiny"]
    counts = {"gemm": 2, "kernels": 7, "linear": 3, "baselines": 3, "small": 2, "tiles": 7, "convergence": 6}
    counts |= {"batches": 3, "moe-packing": 3, "fp8-gemm": 2, "fp8-convergence": 4, "schedules": 8}
    counts |= {"encoders": 2}
    assert len(rows) == counts.get(section, 1)
    only_once = ("first-step", "first-token", "throughput", "convergence", "fp8-convergence")
    for row in rows:
        assert (row["card"], row["versions"]["torch"]) == ("no card", torch.__version__)
        assert row["rounds"] == (None if section in only_once else 1)
        assert ("noise" in row) == (section not in (*only_once, "latency"))
    printed = capsys.readouterr().out
    assert printed.count("geometric mean") == len(SECTIONS[section].summarised)
    tables.main([str(path)])
    assert capsys.readouterr().out.strip() == printed.strip()


def test_a_cold_start_is_in_a_new_process_with_a_cache_of_its_own():
    read_cache = functools.partial(os.getenv, "STRETTO_CACHE_DIR")
    assert cold_start._in_new_process("its own", read_cache) == "its own" != read_cache()


def test_qwen3():
    rows = module_of("kernels").measure(CpuHarness(), QWEN3)
    assert [row["kernel"] for row in rows] == ["qk_norm_rope", *LATER_KERNELS]
    assert module_of("step").measure(CpuHarness(), QWEN3)[0]["largest gradient difference"] > 0


@pytest.mark.parametrize("name", slow_but(["gemma3-1b", "llama-1b-lora", "llama-1b-autocast"], FAMILIES))
def test_every_family_and_way_to_fine_tune(name):
    workload = FAMILIES[name]
    tiny = dataclasses.replace(LLAMA, family=workload.model.family, options=workload.model.options)
    (row,) = families.measure(CpuHarness(), dataclasses.replace(workload, model=tiny))
    assert row["speed-up over compiled"] == row["compiled ms"] / row["stretto ms"]


def test_tiles_times_each_configuration_once():
    rows = module_of("tiles").measure(CpuHarness(), TINY["tiles"])
    assert [row["kernel"] for row in rows] == ["qkv_rope", *LATER_KERNELS]
    for row in rows:
        times = row["ms by configuration"]
        assert 2 <= len(times) <= 5
        assert row["default time over best"] == row["default ms"] / min(times.values())


@pytest.mark.parametrize(("kernel_ms", "calls_per_window"), [(0.02, 90), (1, 150)])
def test_tiles_shortens_only_the_windows_of_brief_kernels(kernel_ms, calls_per_window):
    timed = []

    class ScriptedHarness(CpuHarness):
        def milliseconds(self, work, calls):
            timed.append(calls)
            return kernel_ms * calls

    module_of("tiles").measure(ScriptedHarness(window_ms=150), TINY["tiles"])
    assert timed[-3:] == [calls_per_window] * 3


def test_a_benchmark_times_the_baseline_twice():
    timed = []

    class ScriptedHarness(CpuHarness):
        def milliseconds(self, work, calls):
            timed.append((work(), calls))
            return work() * calls

    times = benchmark(
        ScriptedHarness(rounds=3, window_ms=150), {"slow": lambda: 50, "fast": lambda: 2}, "slow"
    )
    assert (times.ms, times.noise, times.speed("fast", over="slow")) == ({"slow": 50, "fast": 2}, 1, 25)
    assert sorted(timed[-9:]) == [(2, 75)] * 3 + [(50, 3)] * 6


def test_a_failure_keeps_the_other_results_and_runs_merge(path, monkeypatch, capsys):
    gemm = module_of("gemm")
    # No TMA can take rows of 7 elements, so that product would be cuBLAS's.
    shapes = {"a": Gemm(8, 64, 64), "odd": Gemm(8, 64, 7), "b": Gemm(8, 64, 128)}
    monkeypatch.setattr(gemm, "WORKLOADS", shapes)
    with pytest.raises(SystemExit, match=r"not saved: gemm:odd$"):
        run(path, "gemm:a", "gemm:odd", "gemm:b")
    assert "cuBLAS would run in place" in capsys.readouterr().err
    results = run(path, "gemm:b", "mlp", rounds=2)
    assert list(results) == ["gemm", "mlp"]
    assert {name: rows[0]["rounds"] for name, rows in results["gemm"].items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["fast"], "no section 'fast'"), (["gemm:big"], "no workload 'big'"), (["--rounds", "0"], "at least 1")],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(CpuHarness(), arguments)
    assert message in capsys.readouterr().err


def test_a_foreign_file_is_not_overwritten(path):
    path.write_text('{"card": "some"}')
    with pytest.raises(SystemExit):
        run(path, "gemm")
    assert path.read_text() == '{"card": "some"}'


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_a_wrong_result_is_refused(wrong):
    with pytest.raises(AssertionError, match="result 1 differs"):
        checks.require_close("it", [torch.ones(3), torch.full((3,), wrong)], [torch.ones(3)] * 2, 0.05)


def test_a_model_that_is_partly_unpatched_is_refused():
    model = stretto.patch(random_models.build(CpuHarness(), LLAMA))
    model.model.layers[1].mlp.register_forward_hook(lambda *_: print(end=""))
    with pytest.raises(AssertionError, match="not fully fused"):
        checks.require_fused_model(model)


def test_liger_is_kept_from_the_other_candidates(monkeypatch):
    unpatched_rope, inside, uses = modeling_llama.apply_rotary_pos_emb, [], []
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", unpatched_rope)

    def rope(*arguments):
        uses.append(bool(inside))
        return unpatched_rope(*arguments)

    def apply(model):
        modeling_llama.apply_rotary_pos_emb = rope
        model.register_forward_pre_hook(lambda *_: inside.append(True))
        model.register_forward_hook(lambda *_: inside.clear())

    liger = types.SimpleNamespace(
        apply_liger_kernel_to_llama=apply,
        LigerFusedLinearCrossEntropyLoss=lambda: lambda w, x, y: module_of("loss").in_pytorch(x, w, y),
    )
    for section in map(module_of, ("step", "loss")):
        assert section.measure(CpuHarness(fake_liger=liger), LLAMA)[0]["liger ms"] > 0
        assert section.measure(CpuHarness(), LLAMA)[0]["liger ms"] == "not installed"
    assert set(uses) == {True}
    assert modeling_llama.apply_rotary_pos_emb is unpatched_rope


def test_the_copies_of_a_model_share_their_parameters():
    model = random_models.build(CpuHarness(), LLAMA)
    assert list(map(id, sharing_parameters(model).parameters())) == list(map(id, model.parameters()))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        layouts = [(each.shape, each.stride()) for each in args if isinstance(each, torch.Tensor)]
        self.seen.append((function.name(), layouts))
        return function(*args, **kwargs or {})


def test_the_floor_replays_the_products_and_attention_and_nothing_else():
    harness = CpuHarness()
    model = random_models.build(harness, LLAMA)
    with Calls() as step, floor.Recording() as recording:
        random_models.stepper(
            harness, model, random_models.own_loss(model), random_models.random_ids(harness, LLAMA)
        )()
    replay = recording.replayer("cpu")
    with Calls() as replayed:
        replay()
    assert replayed.seen == [call for call in step.seen if call[0].endswith("mm") or "attention" in call[0]]
    names = [name for name, _ in replayed.seen]
    assert names.count("aten::mm") == 3 * (7 * LLAMA.layers + 1)
    assert sum("attention" in name for name in names) == 2 * LLAMA.layers


def test_the_unfused_backward_passes_are_the_gradients():
    upstream, first, second = torch.randn(3, 5, 16).requires_grad_()
    gain = torch.randn(16, requires_grad=True)
    torch.testing.assert_close(
        unfused.swiglu_backward(upstream, first, second),
        torch.autograd.grad(formulas.swiglu(first, second), (first, second), upstream),
    )
    torch.testing.assert_close(
        unfused.norm_backward(upstream, first, gain, formulas.norm_scale(first), second),
        torch.autograd.grad((formulas.rms_norm(first, gain), first), (first, gain), (upstream, second)),
    )


def test_the_chart_is_reproducible_and_draws_what_there_is(path, tmp_path):
    def draw():
        chart.main([str(path), str(tmp_path / "chart.svg")])
        return (tmp_path / "chart.svg").read_text()

    def words():
        return " ".join(ElementTree.fromstring(draw()).itertext())

    speed = run(path, "gemm")["gemm"]["tiny"][0]["speed over cuBLAS"]
    assert draw() == draw()
    only_gemm = words()
    assert f"{speed:.2f}" in only_gemm and "no card" in only_gemm and "Floor" not in only_gemm
    run(path, "step", "fp8-step", "loss", "kernels", "polar")
    everything = words()
    assert "Floor" in everything and "swiglu_backward" in everything and "Liger" not in everything
    assert "zolotarev" in everything and "Stretto FP8" in everything
