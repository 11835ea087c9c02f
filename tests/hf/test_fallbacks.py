"""A patched model always warns when it loses its fusion or its precision."""

import copy
import functools
import types
import warnings

import pytest
import torch
from torch import nn

import stretto
from stretto._patching import capture, rehearsal
from tests.support.models import llama, mixtral, tokens, with_lora
from tests.support.training import tiny

pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")


def step(model, **options):
    ids = tokens() % 100
    return model(ids, **{"labels": ids, **options}).loss


def messages_of(call):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        call()
    return [str(each.message) for each in seen if each.category is stretto.FusionWarning]


def hook_every_mlp(model):
    return [layer.mlp.register_forward_hook(lambda *_: print(end="")) for layer in model.model.layers]


# Each case has a change to the model, the arguments of its call, and what the warning must say.
LOSSES = {
    "a hook": (
        hook_every_mlp,
        {},
        "a layer only part by part, and not all of it in fp8, because mlp has a hook",
    ),
    "DoRA": (
        functools.partial(with_lora, use_dora=True),
        {},
        "not all of it in fp8, because it changes Python state",
    ),
    "another loss": (
        lambda model: setattr(model, "loss_function", lambda logits, **_: logits.mean()),
        {},
        "the head unfused, because `mean` read the logits before a loss .* Take `cross_entropy`",
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_each_reason_is_given_once_with_the_way_out(loss):
    change, options, message = LOSSES[loss]
    model = stretto.patch(tiny(attn_implementation="eager"), precision="fp8")
    change(model)
    with pytest.warns(stretto.FusionWarning, match=message) as seen:
        step(model, **options)
    assert sum(each.category is stretto.FusionWarning for each in seen) == 1
    assert messages_of(lambda: step(model.train(), **options)) == []


@pytest.mark.parametrize("loss", LOSSES)
def test_a_strict_model_raises_at_every_call(loss):
    change, options, message = LOSSES[loss]
    model = stretto.patch(tiny(attn_implementation="eager"), precision="fp8", strict=True)
    step(model)
    change(model)
    for each in (model, model, copy.deepcopy(model)):
        with pytest.raises(stretto.FusionError, match=message):
            step(each, **options)


@pytest.mark.parametrize("family", [llama, mixtral])
@pytest.mark.parametrize("logits", ["lazy", "eager"])
def test_ordinary_use_loses_nothing(family, logits, operations):
    model = stretto.patch(with_lora(tiny(family), target_modules=["q_proj"]), logits=logits, strict=True)
    step(model.train()).backward()
    model.generate(tokens()[:1, :5] % 100, max_new_tokens=2, pad_token_id=0)
    step(model.eval())
    assert operations.count("before_attention") == 8


def test_a_strict_patch_that_fails_changes_nothing():
    model = tiny().double()
    before = [set(vars(each)) for each in model.modules()]
    with pytest.raises(stretto.FusionError, match=r"q_proj\.weight is torch\.float64"):
        stretto.patch(model, strict=True)
    assert [set(vars(each)) for each in model.modules()] == before
    # Without `strict`, a reason that is gone by the first call causes no warning.
    step(stretto.patch(model).float())


def test_what_can_never_be_fused_is_reported_by_patch():
    model = tiny()
    model.model.layers[0].forward = functools.partial(model.model.layers[0].forward)
    for each, message in (
        (model, "its forward had been replaced"),
        (nn.Linear(2, 2), "found nothing to fuse"),
    ):
        with pytest.raises(stretto.FusionError, match=message):
            stretto.patch(each, strict=True)
        with pytest.warns(stretto.FusionWarning, match=message):
            stretto.patch(each)


def test_a_forward_that_is_replaced_later_is_reported_when_training_starts():
    model = stretto.patch(tiny())
    model.forward = types.MethodType(type(model).forward, model)
    with pytest.warns(stretto.FusionWarning, match="the head unfused, because its forward has been replaced"):
        model.train()


def with_a_global(inner):
    return eval("lambda *args, **kwargs: inner(*args, **kwargs)", {"inner": inner, "__name__": "script"})


WRAPPERS = [
    lambda inner: lambda *args, **kwargs: inner(*args, **kwargs),
    lambda inner: lambda *args, inner=inner, **kwargs: inner(*args, **kwargs),
    lambda inner: functools.partial(lambda call, *args, **kwargs: call(*args, **kwargs), inner),
    functools.partial,
    with_a_global,
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_that_calls_our_forward_is_no_loss(wrap, operations):
    model = stretto.patch(tiny(), strict=True)
    for each in (model, model.model.layers[0]):
        each.forward = wrap(each.forward)
    step(stretto.patch(model, precision="fp8", strict=True).train())
    assert operations.count("after_attention:fp8") == 2 and "cross_entropy" in operations


def test_a_compiled_layer_keeps_its_precision_across_a_graph_break(operations):
    model = stretto.patch(tiny(), precision="fp8")
    hook_every_mlp(model)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend="eager")
    with pytest.warns(stretto.FusionWarning, match="mlp has a hook"):
        step(model, use_cache=False)
    assert operations.count("before_attention:fp8") == 2


def test_the_general_path_is_reported_unless_it_was_asked_for(monkeypatch):
    """Dry runs plan for Hopper, whose tuned GEMM has no fp32."""
    monkeypatch.setattr(rehearsal, "needs_kernels", lambda tensor: True)
    monkeypatch.setattr(rehearsal, "start_compiling", lambda kernels: None)
    monkeypatch.setattr(rehearsal, "_rehearsed_calls", {})
    capture._capture_for.cache_clear()
    strict = stretto.patch(tiny(), strict=True)
    for _ in range(2):
        with pytest.raises(
            stretto.FusionError, match=r"general path, because the operands are float32.*bf16"
        ):
            step(strict)
    with stretto.general_path():
        step(strict)
    for precision in (None, "fp8", "mxfp8"):
        step(stretto.patch(tiny().bfloat16(), precision=precision, strict=True))
    assert len(messages_of(lambda: step(stretto.patch(tiny())))) == 2  # For the layers and for the head.


def test_strict_must_be_a_bool():
    with pytest.raises(TypeError, match="`strict` is 'no'"):
        stretto.patch(tiny(), strict="no")
