"""`experts_implementation="stretto"`, on any experts module that transformers' interface describes."""

import copy
import importlib
import re
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import use_experts_implementation

import stretto
from tests.support.accuracy import compare, randn
from tests.support.models import assert_same_training, mixtral, small_model, tokens
from tests.support.moe_cases import problem, reference, vectors_for

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def registered():
    stretto.register_experts()


def clamped(gate, up):
    gate = gate.clamp(max=1.5)
    return (up.clamp(-1.5, 1.5) + 1) * gate * torch.sigmoid(1.7 * gate)


def experts_on(w13, w2, b13=None, b2=None, gate=None, **flags):
    @use_experts_implementation(has_bias=b13 is not None, **flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.gate_up_proj, self.down_proj = (
                each.mT.contiguous() if flags.get("is_transposed") else each for each in (w13, w2)
            )
            self.gate_up_proj_bias, self.down_proj_bias, self.act_fn = b13, b2, nn.SiLU()

    if gate is not None:
        Experts._apply_gate = gate
    return Experts(types.SimpleNamespace(_experts_implementation="stretto"))


@pytest.mark.parametrize(("is_transposed", "has_extras"), [(False, False), (True, True)])
def test_biases_transposed_weights_and_a_gate_of_its_own(device, operations, is_transposed, has_extras):
    arguments = problem(device, BF16)
    arguments += vectors_for(arguments[4])[: 2 * has_extras]
    gate = (lambda _, gate_up: clamped(*gate_up.chunk(2, dim=-1))) if has_extras else None

    def ours(x, ids, scores, *weights):
        return experts_on(*weights, gate=gate, is_transposed=is_transposed)(x, ids, scores)

    compare(
        ours, lambda *given: reference(*given, activation=clamped if has_extras else None), arguments, BF16
    )
    assert operations.count("moe") == 1


def test_the_result_has_the_dtype_of_x():
    x, ids, scores, *weights = problem("cpu", torch.float32)
    assert experts_on(*(each.bfloat16() for each in weights))(x, ids, scores).dtype == torch.float32
    with torch.autocast("cpu", BF16):
        assert experts_on(*weights)(x, ids, scores).dtype == torch.float32


REFUSED = {
    "cannot be traced (it takes chunks of its input, but `is_concatenated` is false": {
        "is_concatenated": False
    },
    "cannot be traced (it slices its input": {"gate": lambda _, both: both[..., ::2]},
    "not the even or the odd columns": {"is_concatenated": False, "gate": lambda _, both: both[..., 2::2]},
    "cannot be traced (it takes 2 chunks along dimension 0": {"gate": lambda _, both: both.chunk(2)[0]},
    "cannot be traced (`cumsum`": {"gate": lambda _, both: torch.cumsum(both.chunk(2, -1)[0], 0)},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_served_is_refused(reason):
    x, ids, scores, *weights = problem("cpu", BF16)
    experts = experts_on(*weights, **REFUSED[reason])
    with pytest.raises(ValueError, match=re.escape(reason) + ".*set_experts_implementation"):
        experts(x, ids, scores)
    (part,) = stretto.explain(experts).parts
    assert not part.fused and reason in part.detail and "raises an error" in part.detail


def test_a_norm_after_each_expert_is_refused():
    x, ids, scores, *weights = problem("cpu", BF16)
    try:
        experts = experts_on(*weights, has_post_expert_norm=True)
    except TypeError:
        pytest.skip("this transformers has no such norms")
    with pytest.raises(ValueError, match="a norm of its own after each expert"):
        experts(x, ids, scores)


def test_a_gate_with_a_parameter_trains_it_and_compiles():
    x, ids, scores, *weights = problem("cpu", torch.float32)

    def gate(self, both):
        first, second = both.chunk(2, -1)
        return F.silu(first * self.slope) * second

    experts = experts_on(*weights, gate=gate)
    experts.slope = slope = nn.Parameter(torch.rand(40))
    wanted = reference(x, ids, scores, *weights, activation=lambda g, u: F.silu(g * slope) * u)
    torch.compiler.reset()
    found = torch.compile(experts, fullgraph=True, backend="eager")(x, ids, scores)
    gradients = [torch.autograd.grad(each.sum(), slope) for each in (found, wanted)]
    torch.testing.assert_close((found, gradients[0]), (wanted, gradients[1]), rtol=1e-4, atol=1e-4)


def test_a_family_that_patch_does_not_know(tmp_path, operations):
    unpatched = small_model(
        "Olmoe", num_experts=4, num_experts_per_tok=2, intermediate_size=72, eos_token_id=2
    )
    unpatched.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="stretto").train()
    assert_same_training(model, unpatched, tokens(), output_router_logits=True)
    assert operations == ["moe"] * 2 + ["moe_backward"] * 2
    assert "layers.1.mlp.experts (experts): fused" in str(stretto.explain(model))
    model.save_pretrained(tmp_path)
    assert "stretto" not in (tmp_path / "config.json").read_text()


STOCK_EXPERTS = {
    "gpt_oss": ("GptOss", {"intermediate_size": 40, "num_local_experts": 4}),
    "nemotron_h": ("NemotronH", {"moe_intermediate_size": 40, "n_routed_experts": 4}),
}


@pytest.mark.parametrize("kind", STOCK_EXPERTS)
@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_interleaved_experts_and_those_without_a_gate(device, operations, kind, way):
    prefix, sizes = STOCK_EXPERTS[kind]
    modeling = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    ours, theirs = (
        getattr(modeling, f"{prefix}Experts")(AutoConfig.for_model(kind, hidden_size=72, **sizes))
        for _ in range(2)
    )
    ours.config._experts_implementation, theirs.config._experts_implementation = "stretto", "eager"
    x, ids, scores, *_ = problem(device, BF16)
    # These are large enough for the clamps of GPT-OSS to matter.
    weights = {
        name: randn(*each.shape, dtype=BF16, device=device, scale=0.5)
        for name, each in ours.named_parameters()
    }

    def calling(module):
        return lambda weights, *routed: torch.func.functional_call(module, weights, routed)

    torch.compiler.reset()
    run = (
        torch.compile(calling(ours), fullgraph=True, backend="eager") if way == "compiled" else calling(ours)
    )
    compare(run, calling(theirs), [weights, x, ids.clamp(0, 3), scores], BF16)
    assert operations.count("moe") == 1


def test_it_can_be_switched_on_and_off_with_or_without_patch(operations):
    unpatched, ids = mixtral(), tokens(shape=(2, 9))
    model = copy.deepcopy(unpatched)
    model.set_experts_implementation("stretto")
    for change in (stretto.patch, stretto.unpatch):
        assert_same_training(change(model), unpatched, ids)
        assert all(part.fused for part in stretto.explain(model).parts if part.work == "experts")
    model.set_experts_implementation("grouped_mm")
    model(ids)
    assert operations.count("moe") == 4 and not any(part.fused for part in stretto.explain(model).parts)
