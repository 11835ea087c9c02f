"""In an exact model, a token's log-probability depends only on the earlier tokens of its sequence."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import stretto
from stretto._core.kernel_listing import Kernels
from stretto._core.runtime import exactly
from stretto._graph import exact
from stretto.hf._exactness import make_exact, why_not_exact
from stretto.hf._explaining import rehearse_decoder
from tests.support import models
from tests.support.architectures import tiny_model
from tests.support.devices import cases
from tests.support.models import gemma2, gemma3, llama, mixtral, qwen3, qwen3_moe, small_model, with_lora
from tests.support.planned_kernels import assert_clean_mainloops, compiled, meta
from tests.support.slow import slow_but

BF16 = torch.bfloat16


def gpt_oss(*place, **changes):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 3, "intermediate_size": 72, "head_dim": 64}
    model = small_model("GptOss", *place, **{**sizes, "sliding_window": 24, **changes})
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_(std=0.1)
    return model


def deepseek_v3(*place, **changes):
    """Its first layer is dense."""
    experts = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    heads = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64, "num_key_value_heads": 4}
    sizes = {"moe_intermediate_size": 72, "kv_lora_rank": 32, "q_lora_rank": 48, "first_k_dense_replace": 1}
    return small_model("DeepseekV3", *place, **{**experts, **heads, **sizes, **changes})


FAMILIES = [llama, qwen3, gemma2, gemma3, mixtral, qwen3_moe, gpt_oss, deepseek_v3]
NO_FUSED_MULTIPLY_ADDS = "// stretto: bit-exact\n"


def exact_model(model, **options):
    make_exact(stretto.patch(model, **options))
    return model


def with_adapters(model, **options):
    """The rank is no multiple of 8. PEFT would take the names of an MLP's projections for the experts."""
    linears = {name.rpartition(".")[2] for name, each in model.named_modules() if type(each) is nn.Linear}
    has_experts = any(name.endswith("experts") for name, _ in model.named_modules())
    left_out = {"lm_head", *(("gate_proj", "up_proj", "down_proj") if has_experts else ())}
    return with_lora(model, **{"r": 6, "target_modules": sorted(linears - left_out), **options})


def labels_for(ids):
    """A label follows from its token alone, so that it is the same in every batch."""
    return ids * 7 % 1001


def scores(model, ids, **inputs):
    hidden = model.get_decoder()(input_ids=ids, use_cache=False, **inputs).last_hidden_state
    weight = model.get_output_embeddings().weight
    softcap = getattr(model.config, "final_logit_softcapping", None)
    return stretto.token_logprobs(hidden, weight, labels_for(ids), softcap=softcap).logprob


def padded(sequences, side):
    pad = functools.partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return pad(sequences), pad([torch.ones_like(each) for each in sequences])


def assert_exact(model, lengths=(37, 70, 1, 12)):
    assert why_not_exact(model) == []
    sequences = [models.tokens(model.device, (length,)) for length in lengths]
    positions = torch.cat([torch.arange(length) for length in lengths]).to(model.device)

    def in_padded_batch(side):
        ids, mask = padded(sequences, side)
        return scores(model, ids, attention_mask=mask)[mask == 1]

    with torch.no_grad():
        model.eval()
        alone = torch.cat([scores(model, each[None])[0] for each in sequences])
        found = {
            "padded on the left": in_padded_batch("left"),
            "padded on the right": in_padded_batch("right"),
            "packed": scores(model, torch.cat(sequences)[None], position_ids=positions[None])[0],
            "a prefix": scores(model, sequences[0][None, :19])[0],
            "one token": scores(model, sequences[0][None, :1])[0],
        }
    ids, mask = padded(sequences, "left")
    logits = model.train()(input_ids=ids, attention_mask=mask).logits
    trained = logits.float().log_softmax(-1).gather(-1, labels_for(ids)[..., None])
    found["in training"] = trained[mask == 1].flatten()
    assert trained.requires_grad and alone.isfinite().all()
    differing = {name: int((each != alone[: len(each)]).sum()) for name, each in found.items()}
    assert differing == dict.fromkeys(found, 0)


@cases("family", both=[qwen3_moe], slow_on_cpu=[each for each in FAMILIES if each is not qwen3_moe])
def test_a_sequence_keeps_its_bits_in_any_batch(device, family):
    assert_exact(exact_model(family(device, BF16)))


@pytest.mark.slow
@pytest.mark.hopper
@pytest.mark.parametrize("family", FAMILIES)
def test_so_it_does_on_a_gpu_with_many_tiles_and_after_tuning(family):
    model = exact_model(family("cuda", BF16, hidden_size=1024))
    with stretto.autotune():
        scores(model, models.tokens("cuda", (4, 512)))
    assert_exact(model, lengths=[300, 512, 1, 129])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_so_it_does_with_lora(device, family):
    assert_exact(exact_model(with_adapters(family(device, BF16))))


@pytest.mark.slow
@pytest.mark.parametrize("family", [qwen3, deepseek_v3])
def test_so_it_does_with_fp32_weights_under_autocast(device, family):
    with torch.autocast(device, BF16):
        assert_exact(exact_model(family(device)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_so_it_does_in_other_dtypes_on_the_cpu(dtype):
    assert_exact(exact_model(gpt_oss("cpu", dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp8", "mxfp8"])
def test_so_it_does_in_low_precision(device, precision):
    sizes = {"intermediate_size": 512, "moe_intermediate_size": 128}
    assert_exact(exact_model(qwen3_moe(device, BF16, **sizes), precision=precision))


@pytest.mark.slow
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_so_it_does_with_checkpointing_and_recomputation(device, use_reentrant):
    model = exact_model(qwen3_moe(device, BF16), recompute="mlp")
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_exact(model)


def test_an_exact_model_trains_as_the_stock_one_does():
    """Its router has a sigmoid, and its adapters are outside the halves of the layer."""
    stock = with_adapters(deepseek_v3(num_hidden_layers=1, first_k_dense_replace=0))
    stock.get_decoder().layers[0].mlp.gate.requires_grad_()
    models.assert_same_training(exact_model(copy.deepcopy(stock)), stock, models.tokens(), use_cache=False)


@pytest.mark.parametrize(("ours", "theirs"), [(exact.sigmoid, torch.sigmoid), (exact.silu, F.silu)])
def test_activations_have_one_result_in_any_layout(ours, theirs):
    x = torch.cat([3 * torch.randn(2000), torch.tensor([0.0, -200.0, 200.0])]).requires_grad_()
    found, wanted = ((y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (ours, theirs))
    torch.testing.assert_close(found, wanted)
    assert torch.equal(ours(torch.stack([x, x], 1)[:, 0]), found[0])
    assert torch.equal(torch.cat([ours(each) for each in x.split(7)]), found[0])


@pytest.mark.parametrize("how", ["keyword", "position", "embeddings", "given", "cached"])
def test_a_padded_batch_gets_positions_from_its_mask(how):
    class SeenError(Exception):
        pass

    def stop(module, args, kwargs):
        raise SeenError(kwargs.get("position_ids", args[-1]).tolist())

    backbone = exact_model(llama(num_hidden_layers=1)).model
    backbone.rotary_emb.register_forward_pre_hook(stop, with_kwargs=True)
    mask, wanted = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 0]]), [[0, 0, 0, 1], [0, 1, 2, 2]]
    ids = torch.ones_like(mask)
    args, kwargs, wanted = {
        "keyword": ((), {"input_ids": ids, "attention_mask": mask}, wanted),
        "position": ((ids, mask, None), {}, wanted),
        "embeddings": ((), {"inputs_embeds": torch.ones(2, 4, 256), "attention_mask": mask.bool()}, wanted),
        "given": ((ids, mask), {"position_ids": 5 * ids}, (5 * ids).tolist()),
        "cached": ((ids[:, 3:], mask), {}, [[1], [2]]),
    }[how]
    with pytest.raises(SeenError) as seen:
        backbone(*args, **kwargs)
    assert seen.value.args == (wanted,)


def test_it_needs_a_patch_and_unpatch_undoes_it():
    model = gpt_oss(num_hidden_layers=1)
    before = [set(vars(each)) for each in model.modules()]
    assert why_not_exact(model) == ["The model is not patched."]
    with pytest.raises(ValueError, match="not patched"):
        make_exact(model)
    assert why_not_exact(stretto.patch(model)) == ["The model has not been made exact."]
    for _ in range(2):
        make_exact(model)
        assert model.config._attn_implementation == "stretto"
    stretto.unpatch(model)
    assert model.config._attn_implementation == "eager"
    assert [set(vars(each)) for each in model.modules()] == before


@pytest.mark.slow
def test_a_pickle_is_exact_too(pickling):
    model = pickle.loads(pickle.dumps(exact_model(gpt_oss(num_hidden_layers=1))))
    assert why_not_exact(model) == []
    assert stretto.unpatch(model).config._attn_implementation == "eager"


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(1, 256, 256))

    def forward(self, x):
        return (x - x.mean(1, keepdim=True)) @ self.weights


def assert_reasons(model, *wanted):
    found = why_not_exact(model)
    assert len(found) == len(wanted) and all(any(each in one for one in found) for each in wanted), found


@pytest.mark.filterwarnings("ignore::stretto.FusionWarning")
def test_each_obstacle_gets_a_sentence():
    AttentionInterface.register("their_own", sdpa_attention_forward)
    model = llama(attention_dropout=0.1, attn_implementation="their_own").eval()
    model.model.layers[0].mlp, model.model.extra, calls = Mixing(), nn.Linear(4, 4), []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert_reasons(
        exact_model(model),
        "`model.layers.0` has dropout",
        "`model.layers.0` has an operation that is left to PyTorch (`mean`)",
        "`model.layers.0` has a product that is left to PyTorch (`matmul`)",
        "`model.layers.1` runs stock, because mlp has a hook",
        '`model` has the attention implementation "their_own"',
        "`model.extra` lies outside the layers",
    )
    assert not calls and not model.training


def test_rope_that_depends_on_the_length_gets_one():
    """It reads the positions, so the model cannot be traced on meta tensors."""
    model = llama(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert_reasons(exact_model(model), '`model.rotary_emb` has "dynamic" RoPE', "cannot be checked until")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::stretto.FusionWarning")
@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda: with_lora(llama(), lora_dropout=0.1), ["layers.0` (and 1 more) has dropout"]),
        (lambda: with_lora(llama(), target_modules=["lm_head"]), ["lm_head` has a LoRA adapter"]),
        (lambda: with_lora(mixtral(), target_parameters=["experts.down_proj"]), ["runs stock"]),
        (lambda: stretto.quantize_model(llama("cpu", BF16)), ["has quantized weights"]),
        (lambda: tiny_model("qwen3_next"), ["has a recurrence", '"linear_attention"']),
        (lambda: llama("meta"), ["because the operands are float32", "cannot use Stretto's tuned attention"]),
    ],
    ids=["LoRA's dropout", "LoRA on the head", "LoRA on experts", "quantized", "recurrent", "fp32 on a GPU"],
)
def test_so_does_each_rarer_obstacle(build, wanted):
    assert_reasons(exact_model(build()), *wanted)


def planned(model, shape, trains):
    """Without the copies that lengthen RoPE's tables to whole tiles, or attention on the dense mask."""
    _, launches = rehearse_decoder(model, {}, shape, trains, trains)
    return [each for each in launches if each.name not in ("stretto_map_copy", "stretto_attention_general")]


def wide(family):
    heads = {"head_dim": 128} if family in (llama, mixtral) else {}
    with torch.device("meta"):
        model = family("meta", BF16, hidden_size=2048, intermediate_size=8192, **heads)
    return exact_model(with_adapters(model).to("meta") if family in (llama, deepseek_v3) else model)


@pytest.mark.parametrize("family", slow_but([qwen3], FAMILIES))
def test_a_gpu_sums_a_row_in_the_same_kernel_in_every_pass(family):
    """Other GEMMs may differ in what they store and in their tiles, which changes no value."""
    model = wide(family)
    assert why_not_exact(model) == []
    training = planned(model, (2, 256), True)
    assert any("Over::Row" in each.source for each in training)
    assert all(each.source.startswith(NO_FUSED_MULTIPLY_ADDS) for each in training)
    for shape, trains in [((1, 1), False), ((8, 2001), True)]:
        for found, wanted in zip(planned(model, shape, trains), training, strict=True):
            assert found.name == wanted.name
            assert found.source == wanted.source or not (trains or "Over::Row" in wanted.source)


def test_only_an_exact_call_keeps_a_plain_product_off_cublas():
    x, weight = meta(5, 64), meta(32, 64)
    usual = stretto.kernels(stretto.linear, x, weight)
    found = stretto.kernels(exactly, stretto.linear, x, weight)
    assert [each.kind for each in usual.forward + found.forward] == ["library", "gemm"]
    assert found.backward == usual.backward


@pytest.mark.slow
@pytest.mark.parametrize("family", [qwen3, deepseek_v3])
def test_the_exact_kernels_compile_cleanly(family):
    assert_clean_mainloops(compiled(Kernels(list(set(planned(wide(family), (2, 256), True))), [])))
