"""`stretto.patch(model, precision=...)`: as accurate as an emulation, and the same however it is run."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F

import stretto
from stretto._patching import capture, rehearsal
from tests.support.accuracy import DRAWS, randn, weight
from tests.support.devices import cases
from tests.support.formats import TRAINING, Emulating, assert_errors_alike, error_of
from tests.support.models import (
    FAMILIES,
    gemma2,
    llama,
    loss_and_gradients,
    mixtral,
    olmo2,
    qwen3,
    qwen3_moe,
    tokens,
    with_lora,
)

BF16 = torch.bfloat16
SHAPE = (2, 67)
EVEN = {"intermediate_size": 256}
ODD = {"hidden_size": 200, "intermediate_size": 136, "head_dim": 40}
BIASES = {"attention_bias": True, "mlp_bias": True}
# Each token goes to every expert, so that no rounding can change a route.
MIXTURES = {mixtral: {"num_local_experts": 2}, qwen3_moe: {"num_experts": 2}}


def is_in_a_layer(weight):
    """Whether `precision` applies to a weight. It does not to the LM head, routers and adapters."""
    return len(weight) != 1001 and min(weight.shape) > 16


def assert_as_accurate_as_emulated(unpatched, precision, operations, around=contextlib.nullcontext):
    batches = [tokens(unpatched.device, SHAPE) for _ in range(DRAWS)]

    def on_all_batches(model, *around):
        steps = [loss_and_gradients(model, ids, *around) for ids in batches]
        return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}

    wide = copy.deepcopy(unpatched).double()
    wide.set_experts_implementation("eager")
    exact, emulated = on_all_batches(wide), on_all_batches(wide, lambda: Emulating(precision, is_in_a_layer))
    found = on_all_batches(stretto.patch(unpatched, precision=precision), around)
    torch.testing.assert_close(found.pop("loss"), exact.pop("loss"), rtol=1e-2, atol=0)
    assert_errors_alike(found, emulated, exact)
    assert operations.count(f"before_attention_backward:{precision}") == 2 * DRAWS
    unrounded = {name.removesuffix("_backward") for name in operations if not name.endswith(precision)}
    assert unrounded - {"attention"} == {"cross_entropy", "rms_norm"}


@cases(
    "family, precision, changes",
    both=[(qwen3_moe, "fp8", EVEN)],
    slow_on_gpu=[(llama, "fp8", ODD | BIASES), (gemma2, "fp8", EVEN), (qwen3_moe, "mxfp8", EVEN)],
    cpu=[(olmo2, "fp8", EVEN)],
    slow_on_cpu=[
        *[(family, "fp8", {}) for family in (*FAMILIES, *MIXTURES)],
        (llama, "mxfp8", ODD | BIASES),
        (mixtral, "mxfp8", {}),
    ],
)
def test_every_family(device, operations, family, precision, changes):
    unpatched = family(device, BF16, **MIXTURES.get(family, {}), **changes)
    assert_as_accurate_as_emulated(unpatched, precision, operations)


@cases("dtype", slow_on_gpu=[torch.float32], slow_on_cpu=[torch.float16])
def test_autocast_and_fp16(device, operations, dtype):
    def autocast():
        return torch.autocast(device, BF16, enabled=dtype == torch.float32)

    assert_as_accurate_as_emulated(llama(device, dtype, **EVEN), "fp8", operations, autocast)


@cases("precision", slow_on_gpu=["fp8"], slow_on_cpu=["mxfp8"])
def test_lora(device, operations, precision):
    assert_as_accurate_as_emulated(with_lora(llama(device, BF16, **EVEN)), precision, operations)


def assert_identical(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.fixture
def repeatable_attention():
    """The fast kernels' backward passes add with atomics."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        yield


@cases(
    "family, precision", both=[(qwen3_moe, "fp8")], cpu=[(llama, "fp8")], slow_on_cpu=[(qwen3_moe, "mxfp8")]
)
def test_checkpointing_and_recomputing_change_no_bit(device, repeatable_attention, family, precision):
    model, ids = stretto.patch(family(device, BF16, **EVEN), precision=precision), tokens(device, (1, 17))
    wanted = loss_and_gradients(model, ids)
    for reentrant in (False, True):
        duplicate = copy.deepcopy(model)
        duplicate.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_identical(loss_and_gradients(duplicate, ids), wanted)
    duplicate = stretto.patch(copy.deepcopy(model), precision=precision, recompute="mlp")
    assert_identical(loss_and_gradients(duplicate, ids), wanted)


def test_a_step_sees_the_weights_that_the_optimizer_left(device, repeatable_attention):
    model, ids = stretto.patch(qwen3_moe(device, BF16), precision="fp8"), tokens(device, (1, 15))
    first = loss_and_gradients(model, ids)["loss"]
    torch.optim.AdamW(model.parameters(), 1e-2, fused=True).step()
    fresh = qwen3_moe(device, BF16)
    fresh.load_state_dict(model.state_dict())
    found = loss_and_gradients(model, ids)
    assert_identical(found, loss_and_gradients(stretto.patch(fresh, precision="fp8"), ids))
    assert found["loss"] < first - 1


def test_frozen_weights_change_no_other_gradient(device, repeatable_attention):
    model, ids = stretto.patch(qwen3_moe(device, BF16, **EVEN), precision="fp8"), tokens(device, SHAPE)
    wanted = loss_and_gradients(model, ids)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("k_proj", "gate_proj", "down_proj")))
    found = loss_and_gradients(model, ids)
    assert len(found) == len(wanted) - 5
    for name, gradient in found.items():
        assert error_of(gradient, wanted[name]) < 0.01, name


@pytest.mark.parametrize("count", [1, 15, 17, pytest.param(5743, marks=pytest.mark.slow)])
def test_the_halves_with_any_number_of_tokens(device, count):
    def layer(x, gain, w_q, w_k, w_v, *others, precision):
        q, k, v, residual = stretto.before_attention(x, gain, w_q, w_k, w_v, *tables, precision=precision)
        mixed = (q + k + v).flatten(1)
        return stretto.after_attention(mixed, residual, others[0], gain, *others[1:], precision=precision)

    def reference(x, gain, w_q, w_k, w_v, w_out, w_gate, w_up, w_down):
        n = F.rms_norm(x, (128,), gain, 1e-6)
        h = x + F.linear(F.linear(n, w_q) + F.linear(n, w_k) + F.linear(n, w_v), w_out)
        n = F.rms_norm(h, (128,), gain, 1e-6)
        return h + F.linear(F.silu(F.linear(n, w_gate)) * F.linear(n, w_up), w_down)

    tables = torch.ones(64, device=device), torch.zeros(64, device=device)
    x, gain = (
        randn(count, 128, dtype=BF16, device=device),
        randn(128, dtype=BF16, device=device, scale=0.1, shift=1),
    )
    arguments = [x, gain, *(weight(128, 128, BF16, device) for _ in range(7))]
    wide, dy = [each.detach().double().requires_grad_() for each in arguments], torch.randn_like(x)
    with Emulating("fp8"):
        emulated = reference(*wide)
    ours, theirs, exact = (
        [y, *torch.autograd.grad(y, leaves, dy.to(y.dtype))]
        for y, leaves in (
            (layer(*arguments, precision="fp8"), arguments),
            (emulated, wide),
            (reference(*wide), wide),
        )
    )
    for position, wanted in enumerate(exact):
        # One token's errors are a small sample.
        slack = 1.6 if count == 1 else 1.25
        assert 1 / slack < error_of(ours[position], wanted) / error_of(theirs[position], wanted) < slack, (
            position
        )
    with pytest.raises(ValueError, match='must be "fp8", "mxfp8" or None'):
        layer(*arguments, precision="nvfp4")


def test_patching_again_copying_and_unpatching(operations):
    unpatched, ids = qwen3_moe(), tokens(shape=(1, 5))
    model = copy.deepcopy(unpatched)
    for precision in ("fp8", "mxfp8", None):
        stretto.patch(model, precision=precision)
        for each in (model, copy.deepcopy(model)):
            operations.clear()
            each(ids)
            suffix = f":{precision}" if precision else ""
            names = {name + suffix for name in ("before_attention", "after_attention", "linear", "moe")}
            assert set(operations) == {*names, "attention", "rms_norm"}
        assert_identical(model.state_dict(), unpatched.state_dict())
    assert_identical(
        stretto.unpatch(stretto.patch(model, precision="fp8"))(ids).logits, unpatched(ids).logits
    )
    with pytest.raises(ValueError, match=r"`precision` is 'nvfp4'.*stretto\.quantize_model"):
        stretto.patch(model, precision="nvfp4")


def test_explain_tells_what_is_in_the_precision_and_what_is_not():
    model = stretto.patch(qwen3_moe(attn_implementation="eager"), precision="fp8")
    assert [part.detail.startswith("in fp8, ") for part in stretto.explain(model).parts] == [True] * 3 + [
        False
    ] * 2
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: print(end=""))
    hooked, *_ = stretto.explain(model).parts
    assert not hooked.fused and "up_proj has a hook" in hooked.detail
    assert hooked.detail.endswith("so it is not in fp8")


@pytest.mark.parametrize("precision", TRAINING)
def test_explain_on_a_gpu(precision):
    model = qwen3_moe("meta", BF16, moe_intermediate_size=128, **EVEN)
    parts = stretto.explain(stretto.patch(model, precision=precision)).parts
    where, router = f"in {precision}, on the GPU", "; PyTorch multiplies 1 product(s) in their own dtype"
    assert [part.detail for part in parts[:3]] == [where, where + router, where]


def test_a_new_precision_is_precompiled(monkeypatch):
    sources = []
    monkeypatch.setattr(rehearsal, "needs_kernels", lambda tensor: True)
    monkeypatch.setattr(rehearsal, "_rehearsed_calls", {})
    capture._capture_for.cache_clear()
    monkeypatch.setattr(
        rehearsal, "start_compiling", lambda found: sources.append({each.source for each in found})
    )
    model = qwen3("cpu", BF16, num_hidden_layers=1, **EVEN)
    for precision in (None, "fp8"):
        stretto.patch(model, precision=precision)(tokens(shape=(1, 5)))
    *_, layer, _, layer_in_fp8 = sources
    assert layer_in_fp8 - layer


def test_torch_compile(device, repeatable_attention, operations):
    torch.compiler.reset()
    model, ids = (
        stretto.patch(qwen3_moe(device, BF16, use_cache=False), precision="fp8"),
        tokens(device, (1, 17)),
    )
    wanted = loss_and_gradients(model, ids)
    eager_operations = sorted(operations)
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    operations.clear()
    found = loss_and_gradients(model, ids)
    assert sorted(operations) == eager_operations
    assert max(error_of(found[name], each) for name, each in wanted.items()) < 0.02
