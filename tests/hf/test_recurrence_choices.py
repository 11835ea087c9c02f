"""Stretto's recurrence runs only where it computes the model's own, and `explain` says whose runs."""

import copy
import inspect
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import activations
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5 as source

import stretto
from stretto._core.kernel_listing import recording
from stretto._patching.equivalence import Fingerprint, computes_the_same
from stretto._patching.recurrences import reached_from
from tests.support.hybrid_runs import (
    CACHE,
    ROWS,
    assert_close,
    each_alone,
    in_fp64,
    logits_of,
    packed,
    results,
)
from tests.support.hybrids import (
    bamba,
    falcon_h1,
    kimi_linear,
    mamba2,
    qwen3_5,
)
from tests.support.models import small_model, tokens
from tests.support.slow import slow, slow_but

pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
SCAN, CONVOLUTION = "torch_chunk_gated_delta_rule", "causal_conv1d_fn"


@pytest.fixture
def family():
    return lambda: qwen3_5(layer_types=["linear_attention"], num_hidden_layers=1)


def undecorated(name):
    return next(each for each in reached_from([getattr(source, name)]) if each.__globals__ is vars(source))


def sentence_on(model, word):
    return [each for each in stretto.explain(model).recurrences if word in each][-1]


def assert_same(pair):
    run = logits_of(tokens(shape=(2, 9)))
    assert_close(*(results(model, run) for model in pair))


def run_packed(model):
    return logits_of(tokens(shape=(2, 78)), **packed(ROWS, "cpu", "position_ids"))(model)


CHANGES = {
    "a helper": (source, "l2norm", lambda x, dim, eps: x.tanh()),
    "a function of PyTorch": (F, "conv1d", lambda *args, conv=F.conv1d, **kwargs: 2 * conv(*args, **kwargs)),
    "a method of tensors": (torch.Tensor, "cumsum", lambda x, dim: 2 * torch.cumsum(x, dim)),
    "an activation": (activations.SiLUActivation, "forward", lambda _, x: x.tanh()),
}


@pytest.mark.parametrize("change", slow_but(["a helper"], CHANGES))
def test_a_later_change_inside_a_function_is_honoured(pair, monkeypatch, change):
    assert_same(pair)
    monkeypatch.setattr(*CHANGES[change])
    assert_same(pair)
    assert "has code that is not transformers' own" in str(stretto.explain(pair[0]))


@pytest.mark.slow
def test_a_wrapped_recurrence_is_honoured_and_keeps_sequences_apart(pair, monkeypatch):
    stock = getattr(source, SCAN)
    monkeypatch.setattr(source, SCAN, lambda *args, **kwargs: (stock(*args, **kwargs)[0].tanh(), None))
    ids = tokens(shape=(2, 78))
    found = results(pair[0], logits_of(ids, **packed(ROWS, "cpu", "position_ids")))
    assert_close(found, results(in_fp64(pair[1]), each_alone(ids, ROWS)))


def proposed(function, kernel, **arguments):
    defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    del defaults["kwargs"]
    return computes_the_same(function, Fingerprint(function, []), kernel, defaults | arguments)


def test_a_name_only_proposes_a_function():
    scan, like = undecorated(SCAN), torch.empty(1, 1, 1, 1)
    tensors = {
        "query": like,
        "key": like,
        "value": like,
        "g": like[0],
        "beta": like[0],
        "initial_state": like,
    }
    changes = [
        lambda arguments: {"beta": arguments["beta"].clamp(max=1)},
        lambda arguments: {"g": arguments["g"].detach() + 0 * arguments["g"]},
        lambda arguments: {"initial_state": arguments["initial_state"] * 0.99},
    ]
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, **tensors}
    assert proposed(scan, "chunk_gated_delta_rule", **options)
    for change in changes:

        def changed(change=change, **kwargs):
            return scan(**kwargs | change(kwargs))

        changed.__signature__ = inspect.signature(scan)
        assert not proposed(changed, "chunk_gated_delta_rule", **options)


@pytest.mark.slow
def test_an_option_that_stretto_lacks_keeps_the_models_function():
    stock = qwen3_5(hidden_act="gelu", layer_types=["linear_attention"], num_hidden_layers=1)
    patched = stretto.patch(copy.deepcopy(stock))
    assert_same((patched, stock))
    assert "the model's own, because it computes something else" in sentence_on(patched, "conv1d")
    with pytest.warns(stretto.FusionWarning, match="does not keep packed sequences apart.*causal_conv1d_fn"):
        run_packed(patched)


@pytest.mark.parametrize("name", [CONVOLUTION, slow(SCAN)])
def test_packing_warns_of_a_replaced_function(pair, monkeypatch, name):
    monkeypatch.setattr(source, name, undecorated(name))
    with pytest.warns(stretto.FusionWarning, match="does not keep packed sequences apart.*replaced"):
        run_packed(pair[0])


def test_packing_warns_of_a_function_that_was_replaced_before_the_patch(family, monkeypatch):
    monkeypatch.setattr(source, SCAN, undecorated(SCAN))
    with pytest.raises(stretto.FusionError, match=r"packed sequences apart.*replaced before"):
        run_packed(stretto.patch(family(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", [CONVOLUTION, SCAN])
def test_packing_warns_of_a_replaced_function_under_torch_compile(pair, monkeypatch, name):
    torch.compiler.reset()
    monkeypatch.setattr(source, name, undecorated(name))
    pair[0].model.compile(backend="eager")
    with pytest.warns(stretto.FusionWarning, match="does not keep packed sequences apart.*replaced"):
        run_packed(pair[0])


@pytest.mark.slow
def test_packing_warns_of_a_recurrence_without_a_substitute():
    model = stretto.patch(small_model("Lfm2", num_hidden_layers=2, layer_types=["conv", "full_attention"]))
    logits_of(tokens(shape=(2, 78)), position_ids=torch.arange(78)[None], use_cache=False)(model)
    with pytest.warns(
        stretto.FusionWarning, match="packed sequences apart.*no substitute for that of Lfm2Model"
    ):
        run_packed(model)
    assert "forward" not in vars(stretto.unpatch(model).model)


def test_a_backbone_that_was_wrapped_before_the_patch_keeps_sequences_apart(family):
    stock, calls, ids = family(), [], tokens(shape=(2, 78))
    model = copy.deepcopy(stock)
    inner = model.model.forward

    def wrapper(*args, **kwargs):
        calls.append(1)
        return inner(*args, **kwargs)

    model.model.forward = wrapper
    found = results(
        stretto.patch(stretto.patch(model)), logits_of(ids, **packed(ROWS, "cpu", "position_ids"))
    )
    assert_close(found, results(in_fp64(stock), each_alone(ids, ROWS)))
    assert calls == [1] and stretto.unpatch(model).model.forward is wrapper


@pytest.mark.slow
def test_a_strict_model_raises_instead(family, monkeypatch):
    model = stretto.patch(family(), strict=True)
    monkeypatch.setattr(source, "l2norm", lambda x, dim, eps: x.tanh())
    with pytest.raises(stretto.FusionError, match="does not keep packed sequences apart"):
        run_packed(model)


@pytest.mark.slow
@pytest.mark.parametrize("family", [falcon_h1])
def test_a_hook_that_logs_fires_and_only_inside_a_mixer_costs_the_packing(pair):
    warnings.filterwarnings("ignore", "Stretto fuses a layer only part by part")
    ids, seen, mixer = tokens(shape=(2, 78)), [], pair[0].model.layers[0].mamba
    mixer.register_forward_hook(lambda *_: seen.append("mixer"))
    found = results(pair[0], logits_of(ids, **packed(ROWS, "cpu", "position_ids")))
    assert_close(found, results(in_fp64(pair[1]), each_alone(ids, ROWS)))
    mixer.in_proj.register_forward_hook(lambda *_: seen.append("projection"))
    with pytest.warns(stretto.FusionWarning, match="packed sequences apart.*runs as written"):
        run_packed(pair[0])
    assert seen == ["mixer", "projection", "mixer"]


@pytest.mark.parametrize("family", [slow(mamba2)])
def test_an_unpatched_model_is_stock_again(pair, operations):
    run = logits_of(tokens(shape=(2, 78)), **packed(ROWS, "cpu", "position_ids"))
    run(pair[0])
    stretto.unpatch(pair[0])
    operations.clear()
    assert torch.equal(*map(run, pair)) and not operations


@pytest.mark.parametrize("family", [slow(qwen3_5), slow(bamba), slow(kimi_linear)])
def test_explain_on_the_cpu(family):
    assert str(stretto.explain(stretto.patch(family()))).count("` is Stretto's, on the CPU back end.") == 2


def as_on_a_gpu(family, dtype=torch.bfloat16, size=128):
    with torch.device("meta"):
        return stretto.patch(family("meta", dtype, size=size))


@pytest.mark.parametrize(
    ("dtype", "size", "sentence"),
    [
        (torch.bfloat16, 128, "is Stretto's, on the GPU"),
        slow(torch.float16, 128, "general path, as the values are float16"),
        slow(torch.bfloat16, 256, "general path, as the key size 256"),
    ],
)
@pytest.mark.parametrize("family", [qwen3_5, slow(bamba), slow(kimi_linear)])
def test_a_gpu_keeps_the_models_own_function_unless_there_is_a_tuned_kernel(family, dtype, size, sentence):
    found = sentence_on(as_on_a_gpu(family, dtype, size), "chunk")
    assert sentence in found and ("is the model's own" in found) == ("general" in sentence)


@pytest.mark.parametrize("family", [qwen3_5, slow(bamba), slow(kimi_linear)])
def test_a_gpu_has_strettos_convolution_where_that_is_tuned(family):
    assert "is Stretto's, on the GPU" in sentence_on(as_on_a_gpu(family), "conv1d")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "step"),
    [(qwen3_5, "recurrent_step"), (bamba, "update_state"), (kimi_linear, "recurrent_step")],
)
def test_a_gpu_decodes_with_the_tuned_step(family, step):
    model = as_on_a_gpu(family).eval()
    (layer,) = [each for each in model.model.layers[:1] if each._stretto.target.has_scan]
    cache = transformers.DynamicCache(config=model.config)
    for length in (9, 1):
        x = torch.empty(2, length, model.config.hidden_size, dtype=torch.bfloat16, device="meta")
        with torch.no_grad(), recording() as launches:
            layer(x, position_embeddings=None, **{CACHE: cache})
    names = " ".join(each.name for each in launches)
    assert step in names and "token_loop" not in names


@pytest.mark.slow
def test_an_installed_kernel_runs_only_where_strettos_is_not_tuned(monkeypatch, operations):
    def kernel(q, k, v, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens=None):
        raise AssertionError("the package's kernel was called")

    rules = types.SimpleNamespace(gated_delta_rule=types.SimpleNamespace(chunk_gated_delta_rule=kernel))
    monkeypatch.setitem(sys.modules, "fast_scans", types.SimpleNamespace(ops=rules))
    choose = hub_kernels.use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fast_scans")
    decorated = choose(undecorated(SCAN))
    assert kernel in [*reached_from([decorated])]
    monkeypatch.setattr(source, SCAN, decorated)
    run_packed(stretto.patch(qwen3_5()))
    assert "recurrence" in operations and "is Stretto's" in sentence_on(as_on_a_gpu(qwen3_5), "chunk")
    assert "is the model's own" in sentence_on(as_on_a_gpu(qwen3_5, torch.float16), "chunk")
