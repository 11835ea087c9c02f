"""Whatever a user changes in a patched model is honoured, and the rest of the layer stays fused."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, DynamicCache
from transformers.models.granite import modeling_granite
from transformers.models.llama import modeling_llama
from transformers.models.olmo2 import modeling_olmo2

import stretto
from tests.support.models import assert_same_training, gemma2, mixtral, olmo2, qwen3, tokens
from tests.support.models import llama as small_llama

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2}
llama = functools.partial(small_llama, **SIZES)


@pytest.fixture
def family():
    return llama


@pytest.fixture
def called_pair(pair):
    """The patched model has a graph already, so only a guard can notice a change."""
    assert_same_training(*pair, tokens(shape=(2, 9)))
    return pair


def assert_same(pair, operations):
    operations.clear()
    assert_same_training(*pair, tokens(shape=(2, 9)))


def relu_mlp(self, x):
    return self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))


def rounding_norm(self, x):
    """Its cast is no mere rounding to the model's dtype."""
    unit = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
    return self.weight * unit.bfloat16().float()


CODE = {
    "no RoPE": (modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k)),
    "another rotation": (modeling_llama, "rotate_half", lambda x: x.roll(1, -1)),
    "another sign": (modeling_llama, "rotate_half", lambda x: torch.cat([x[..., 4:], -x[..., :4]], -1)),
    "a decorated MLP": (modeling_llama.LlamaMLP, "forward", torch.autocast("cpu", enabled=False)(relu_mlp)),
    "an MLP that is not to be traced": (modeling_llama.LlamaMLP, "forward", torch.compiler.disable(relu_mlp)),
    "no norm": (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: self.weight * x),
    "a borrowed norm": (modeling_llama.LlamaRMSNorm, "forward", modeling_olmo2.Olmo2RMSNorm.forward),
    "another activation": (F, "silu", functools.wraps(F.silu)(lambda x, inplace=False: x.tanh())),
    "another F.linear": (F, "linear", lambda x, weight, bias=None: (x @ weight.T).sin()),
    "another method of tensors": (torch.Tensor, "pow", lambda x, _: x.abs()),
    "another __call__": (modeling_llama.LlamaMLP, "__call__", relu_mlp),
    "reloaded code": (modeling_llama.LlamaMLP.forward, "__code__", relu_mlp.__code__),
    "another rsqrt": (torch, "rsqrt", torch.sqrt),
    "another linear": (nn.Linear, "forward", lambda self, x: 2 * F.linear(x, self.weight)),
}


@pytest.mark.parametrize("change", CODE)
def test_a_change_of_code_for_the_whole_process(called_pair, monkeypatch, operations, change):
    monkeypatch.setattr(*CODE[change])
    assert_same(called_pair, operations)
    assert "attention_backward" in operations and len({*operations}) > 4


def test_a_decorator_of_pytorchs_on_the_forward_of_the_head(called_pair, monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", torch.no_grad()(nn.Linear.forward))
    ids = torch.randint(3, called_pair[1].config.vocab_size, (2, 9))
    assert [model(ids, labels=ids).loss.requires_grad for model in called_pair] == [False, False]


def test_a_cast_to_a_narrower_dtype_is_kept(called_pair, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", rounding_norm)
    x = torch.randn(64, 32)
    torch.testing.assert_close(*(model.model.norm(x) for model in called_pair), rtol=0, atol=0)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halved(modeling_llama.LlamaDecoderLayer):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) / 2


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def as_granite(layer):
    layer.__class__, layer.residual_multiplier = modeling_granite.GraniteDecoderLayer, 0.5


def after(path, function):
    return lambda layer: layer.get_submodule(path).register_forward_hook(lambda _, args, out: function(out))


def with_a_tensor_hook(out):
    out.register_hook(lambda gradient: 3 * gradient)
    return out


def scaled_without_gradients(out):
    with torch.no_grad():
        out *= 2
    return out


LAYERS = {
    "a subclass of Linear": lambda layer: setattr(layer.mlp.up_proj, "__class__", Doubled),
    "a subclass of the layer": lambda layer: setattr(layer, "__class__", Halved),
    "the class of another model": as_granite,
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "another eps": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
    "another scale": lambda layer: setattr(layer.self_attn, "scaling", 0.9),
    "a forward on the instance": lambda layer: setattr(layer.input_layernorm, "forward", torch.tanh),
    "a hook": after("mlp", lambda out: out * 3),
    "a hook that detaches": after("self_attn.k_proj", torch.Tensor.detach),
    "a hook that works in place": after("mlp.gate_proj", lambda out: out.clamp_(max=0.1)),
    "a hook that writes to a view": after("self_attn.v_proj", lambda out: out[:, :3].zero_() is None or None),
    "a hook under no_grad": after("mlp.up_proj", scaled_without_gradients),
    "a custom backward": after("mlp.up_proj", Reversed.apply),
    "a hook on a tensor": after("mlp.up_proj", with_a_tensor_hook),
    "a backward hook": lambda layer: layer.mlp.register_full_backward_hook(
        lambda _, into, __: (into[0] * 3,)
    ),
    "a hook before": lambda layer: layer.mlp.down_proj.register_forward_pre_hook(lambda _, args: -args[0]),
    "weight norm": lambda layer: nn.utils.parametrizations.weight_norm(layer.self_attn.o_proj),
}


@pytest.mark.parametrize("change", LAYERS)
def test_a_change_to_one_layer(called_pair, operations, change):
    for model in called_pair:
        LAYERS[change](model.model.layers[0])
    assert_same(called_pair, operations)
    assert operations.count("before_attention") + operations.count("after_attention") >= 3


def test_weights_that_are_cast_or_frozen_later(called_pair, operations):
    for model in called_pair:
        model.model.layers[0].mlp.up_proj.requires_grad_(False)
    assert_same(called_pair, operations)
    ids = tokens(shape=(2, 9))
    found, wanted = (model.half()(ids).logits + 0 for model in called_pair)
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.02)


def test_a_hook_on_all_modules(called_pair, operations):
    def hook(module, args, out):
        return out * 2 if isinstance(module, nn.Linear) else None

    with nn.modules.module.register_module_forward_hook(hook):
        assert_same(called_pair, operations)


def test_a_method_that_a_forward_calls(monkeypatch, operations):
    unpatched = gemma2(**SIZES)
    pair = stretto.patch(copy.deepcopy(unpatched)), unpatched
    assert_same(pair, operations)
    monkeypatch.setattr(type(unpatched.model.norm), "_norm", lambda self, x: x.tanh())
    assert_same(pair, operations)


def test_a_head_norm_that_differs(operations):
    unpatched = qwen3(**SIZES, head_dim=8)
    unpatched.model.layers[0].self_attn.k_norm.variance_epsilon = 0.5
    unpatched.model.layers[1].self_attn.k_norm = nn.Identity()
    assert_same((stretto.patch(copy.deepcopy(unpatched)), unpatched), operations)
    assert operations.count("before_attention") == 2


def test_a_hook_that_keeps_activations_fires_once_with_real_tensors(called_pair, operations):
    seen = [], []
    for model, kept in zip(called_pair, seen, strict=True):
        model.model.layers[0].mlp.register_forward_hook(lambda _, args, out, kept=kept: kept.append(out))
    for _ in range(2):
        assert_same(called_pair, operations)
    report = str(stretto.explain(called_pair[0]))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert len(seen[0]) == 2 and operations.count("before_attention") == 2
    assert "mlp has a hook, and it changes Python state" in report and "0.mlp (gated MLP): fused" in report


def test_a_layer_is_whole_again_once_the_hook_is_gone(called_pair, operations):
    with called_pair[0].model.layers[0].mlp.register_forward_hook(lambda *_: print(end="")):
        assert_same(called_pair, operations)
        assert operations.count("after_attention") == 1
    assert_same(called_pair, operations)
    assert operations.count("after_attention") == 2


def test_a_number_that_changes_in_every_step_stops_causing_traces(called_pair, operations):
    strength = {}
    for model in called_pair:
        after("mlp", lambda out: out * strength["now"])(model.model.layers[0])
    for step in range(11):
        strength["now"] = 1 + step / 8
        assert_same(called_pair, operations)
    assert sum(called_pair[0].model.layers[0]._stretto.traces.values()) <= 10


def test_an_error_of_the_call_is_the_models_own_and_leaves_no_trace(pair, operations):
    layer = pair[0].model.layers[0]
    with pytest.raises(RuntimeError, match="must match the size"):
        layer(torch.ones(1, 5, 32), position_embeddings=(torch.ones(1, 5, 4),) * 2)
    layer(torch.ones(1, 5, 32), position_embeddings=(torch.ones(1, 5, 8),) * 2)
    assert operations.count("after_attention") == 1


@pytest.mark.parametrize("offloads", [False, True])
def test_the_hooks_of_a_device_map(pair, operations, offloads):
    hooks = pytest.importorskip("accelerate.hooks")
    model, ids = copy.deepcopy(pair[1]).eval(), tokens(shape=(2, 9))
    names = ["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"]
    hooks.attach_align_device_hook_on_blocks(
        model,
        dict.fromkeys(["", *names], "cpu"),
        {name: offloads and name in ("model.layers.1", "lm_head") for name in ["", *names]},
        weights_map=pair[1].state_dict(),
    )
    with torch.no_grad():
        found, wanted = (each(ids, labels=ids) for each in (stretto.patch(model), pair[1]))
    torch.testing.assert_close(
        (found.loss, found.logits + 0), (wanted.loss, wanted.logits), rtol=1e-4, atol=1e-4
    )
    assert operations.count("after_attention") == 2 - offloads and "cross_entropy" in operations


def test_a_backward_pass_sees_the_python_state_of_its_own_time(called_pair):
    class Scaled(Reversed):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * Scaled.factor

    ids, gradients = tokens(shape=(2, 9)), []
    for model in called_pair:
        after("mlp", Scaled.apply)(model.model.layers[0])
        Scaled.factor = 1.0
        loss = model(ids, labels=ids).loss
        Scaled.factor = 5.0
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_attention_without_gradients_keeps_those_of_the_residual():
    unpatched, ids = olmo2(**SIZES), tokens(shape=(2, 9))
    pair = stretto.patch(copy.deepcopy(unpatched)), unpatched
    for model in pair:
        attention = model.model.layers[0].self_attn
        attention.forward = torch.no_grad()(attention.forward)
        model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(
        *(model.model.embed_tokens.weight.grad for model in pair), rtol=1e-4, atol=1e-4
    )


def test_the_weights_of_a_registered_attention_reach_hooks_and_outputs(monkeypatch, operations):
    def own(*args, **kwargs):
        return modeling_llama.eager_attention_forward(*args, **kwargs)

    monkeypatch.setitem(AttentionInterface._global_mapping, "own", own)
    unpatched, ids = llama(attn_implementation="own"), tokens(shape=(2, 9))
    pair = stretto.patch(copy.deepcopy(unpatched)), unpatched
    torch.testing.assert_close(*(model(ids, output_attentions=True).attentions for model in pair))
    assert operations.count("after_attention") == 2
    for model in pair:
        after("self_attn", lambda out: (out[0] * out[1].square().mean(), None))(model.model.layers[0])
    assert_same(pair, operations)


def test_a_layer_reads_and_writes_the_real_cache(pair):
    class Cache(DynamicCache):
        factor = 1.0

    def hook(_, args, kwargs, out):
        (cache,) = (each for each in kwargs.values() if isinstance(each, Cache))
        cache.seen = True
        return out[0] * cache.factor, None

    ids = tokens(shape=(2, 9))
    for model in pair:
        model.model.layers[0].self_attn.register_forward_hook(hook, with_kwargs=True)
    for changes in ({}, {"factor": 3.0}):
        caches = [Cache(), Cache()]
        for cache in caches:
            vars(cache).update(changes)
        found, wanted = (
            model(ids, past_key_values=each).logits + 0 for model, each in zip(pair, caches, strict=True)
        )
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
        assert caches[0].seen


def test_a_checkpoint_runs_again_as_it_ran_first(pair):
    ids, gradients = tokens(shape=(2, 9)), []
    for model in pair:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with model.model.layers[0].mlp.register_forward_hook(lambda *_: print(end="")):
            first = model(ids, labels=ids, use_cache=False).loss
        loss = first + model(ids, labels=ids, use_cache=False, output_attentions=True).loss
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_layer_is_fused_again_once_dynamo_is_back(operations):
    model = stretto.patch(llama(intermediate_size=56))
    with torch.compiler.set_stance("force_eager"):
        model(tokens())
    model(tokens())
    assert operations.count("after_attention") == 2


@pytest.mark.parametrize(
    "silu", [lambda x, inplace=False: x.tanh(), lambda x, inplace=False, silu=F.silu: 2 * silu(x)]
)
def test_experts_honour_another_activation_for_the_whole_process(monkeypatch, operations, silu):
    unpatched = mixtral(**SIZES)
    pair = stretto.patch(copy.deepcopy(unpatched)), unpatched
    assert_same(pair, operations)
    monkeypatch.setattr(F, "silu", functools.wraps(F.silu)(silu))
    assert_same(pair, operations)
    assert operations.count("attention_backward") == 2
