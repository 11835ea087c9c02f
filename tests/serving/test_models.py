"""Each model is either served right, or refused with the reason."""

import copy
import warnings

import pytest
import torch
import transformers

import stretto
from stretto._core import kernel_listing
from stretto._patching.install import patches_in
from stretto._serving import cache
from stretto._serving.forward import Forward
from stretto._serving.runner import Runner
from stretto.hf._exactness import make_exact
from tests.support import hybrids
from tests.support.architectures import CLASSES, tiny_model
from tests.support.models import llama, mistral, mixtral
from tests.support.serving import VOCABULARY, byte_tokenizer, prompts_of, served, stock_logprobs
from tests.support.slow import slow_but

SERVED = ["gpt2", "gpt_oss", "granite", "deepseek_v3", "lfm2"]
REFUSED = {
    "mamba": "meet outside attention",
    "bloom": "does not run on packed tokens|attention interface",
    "kosmos-2.5": "do not count from zero",
    "llama4_text": "mask is not a causal one",
}


def assert_generates_as_stock(engine, stock, tolerance=2e-4):
    """The second prompt's prefill is divided, and the third takes its first page from the cache."""
    engine._loop.configure(step_tokens=50)
    first, second = ([3 + token % 120 for token in each] for each in prompts_of(5, 70))
    prompts = [first, second, second[:66]]
    for prompt, result in zip(prompts, engine.generate(prompts, 4, seed=0, ignore_eos=True), strict=True):
        assert result.logprobs == pytest.approx(
            stock_logprobs(stock, prompt + result.token_ids)[-4:], abs=tolerance
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", slow_but([*SERVED[:3], "mamba", "kosmos-2.5"], CLASSES))
def test_an_architecture(model_type, record_property):
    if (model := tiny_model(model_type)) is None:
        pytest.skip("it does not run at a tiny size")
    if model_type == "lfm2":
        model = type(model)(
            type(model.config)(**model.config.to_dict() | {"layer_types": ["conv", "full_attention"]})
        )
    # At their default size the weights are so small that attention hardly matters.
    for parameter in model.parameters():
        parameter.data *= 4 if parameter.dim() > 1 and parameter.std() < 0.05 else 1
    stock_logprobs(model, [3, 4, 5])  # Some keep tensors of their last pass, which must not need gradients.
    stock = copy.deepcopy(model).eval()
    stock.set_attn_implementation("eager")
    try:
        engine = stretto.Engine(model)
    except (ValueError, TypeError) as error:
        record_property("refused", str(error))
        assert model_type not in SERVED and not patches_in(model)
        with pytest.raises(
            type(error), match=REFUSED.get(model_type, "cannot serve|must be a causal language model")
        ):
            raise
    else:
        assert model_type not in REFUSED
        assert_generates_as_stock(engine, stock)


@pytest.mark.parametrize(
    "family",
    slow_but([hybrids.qwen3_5, hybrids.bamba], [*hybrids.DELTA_NETS, *hybrids.MAMBAS, hybrids.kimi_linear]),
)
def test_a_hybrid_keeps_a_state_for_each_request(device, family):
    model = family(device).eval()
    if family is hybrids.mamba2 and transformers.__version__.startswith("5.17"):
        pytest.skip("its head does not pass the boundaries on")
    engine = stretto.Engine(copy.deepcopy(model), frozen=True)
    engine._loop.configure(
        step_requests=2, pads_small_steps=device == "cpu" or engine._loop.settings.pads_small_steps
    )
    assert_generates_as_stock(engine, model)
    # A new request gets a single token in a place that another has used.
    (result,) = engine.generate([9], 3, seed=0, ignore_eos=True)
    assert result.logprobs == pytest.approx(stock_logprobs(model, [9, *result.token_ids]), abs=2e-4)
    assert engine.statistics()["reused_tokens"] == 0


def test_a_hybrid_is_preempted_but_does_not_speculate():
    model, prompts = hybrids.qwen3_5(), prompts_of(62, 63)
    small, options = stretto.Engine(model, cache_bytes=2 * 64 * 2 * 16 * 4), {"seed": 0, "ignore_eos": True}
    for prompt, result in zip(prompts, small.generate(prompts, 5, **options), strict=True):
        assert result.logprobs == pytest.approx(small.score(prompt + result.token_ids)[-5:], abs=1e-5)
    assert small.statistics()["preemptions"] == 1
    with pytest.raises(ValueError, match="`speculate` is 2, but a model with recurrences"):
        stretto.Engine(model, speculate=2)


def test_on_hopper_a_step_has_only_tuned_kernels():
    model = served(llama, "meta")
    make_exact(stretto.patch(model))
    runner, sizes = Runner(Forward(model, None), is_exact=True), (8, 8, 8, 9, 8, 8, 8 * 64, 8)
    runner.use(
        cache.allocate(
            cache.Layout([cache.LayerShape(1, 64, 64)] * 2, []), 9, 0, torch.bfloat16, model.device
        )
    )
    with kernel_listing.recording() as kernels:
        runner(torch.zeros(sum(sizes), dtype=torch.int32), sizes, True)
    assert [each for each in kernels if each.obstacle or each.kind == "library"] == []
    assert sum(each.kind == "attention" for each in kernels) == 2


def test_a_window_is_the_same_in_decoding(device):
    model = served(mistral, device, torch.float32, sliding_window=7)
    assert_generates_as_stock(stretto.Engine(copy.deepcopy(model)), model)


@pytest.mark.parametrize("family", slow_but([llama], [llama, mixtral]))
def test_a_quantized_model(device, family):
    model = stretto.quantize_model(served(family, device).eval())
    engine = stretto.Engine(copy.deepcopy(model))
    assert "quantized" in engine.explain().partition("\nNot exact")[2]
    assert_generates_as_stock(engine, model, tolerance=0.05)


def test_a_folder_brings_its_tokenizer_and_keeps_its_cache(tmp_path):
    model, tokenizer = served(device="cuda" if torch.cuda.is_available() else "cpu"), byte_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    engine, prompt = (
        stretto.Engine(tmp_path, cache_bytes=1 << 18),
        "A prompt that is longer than one page. " * 2,
    )
    wanted = stretto.Engine(model, tokenizer).generate(prompt, 5, seed=0)
    assert engine.generate(prompt, 5, seed=0) == engine.generate(prompt, 5, seed=0) == wanted
    assert engine.statistics()["reused_tokens"] == 64


def test_a_folder_without_a_head_is_refused(tmp_path):
    served().model.save_pretrained(tmp_path)
    transformers.AutoConfig.from_pretrained(tmp_path, architectures=["LlamaForCausalLM"]).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match=r"lacks 1 weights of LlamaForCausalLM, such as lm_head.weight"):
        stretto.Engine(tmp_path, byte_tokenizer())


def ignoring_positions(model):
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args[:1], {"position_ids": torch.arange(args[0].shape[1])[None]}),
        with_kwargs=True,
    )


def mixing_tokens(model):
    model.model.norm.register_forward_hook(lambda _, __, output: output + 0 * output.roll(1, 1))


def shifting_logits(model):
    model.lm_head.register_forward_hook(lambda _, __, output: output + torch.arange(VOCABULARY))


def wrapping_forward(model):
    forward = model.forward
    model.forward = lambda **inputs: forward(**inputs)


def shifting_the_output(model):
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits + 1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (ignoring_positions, "`position_ids`"),
        (mixing_tokens, "outside attention"),
        (shifting_logits, "its logits"),
        (shifting_the_output, "its logits"),
        (wrapping_forward, "test_models has replaced its forward"),
    ],
)
def test_a_model_is_judged_by_what_it_computes(change, reason):
    change(model := served())
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(ValueError, match=f"cannot serve Llama.*{reason}"),
    ):
        stretto.Engine(model)


def test_adapters_that_depend_on_the_whole_prompt_are_refused():
    peft = pytest.importorskip("peft")
    tuned = peft.get_peft_model(
        served(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="adapter 'default' depends on the prompt"):
        stretto.Engine(tuned)
    engine = stretto.Engine(model := served())
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2]))
    for call in (engine.explain, lambda: engine.generate([1])):
        with pytest.raises(ValueError, match=r"no longer serve.*adapter 'default' depends on the prompt"):
            call()


@pytest.mark.gpu
def test_a_model_that_moves_to_the_gpu_gets_graphs():
    engine = stretto.Engine(model := served())
    model.cuda()
    assert len(engine.generate([1, 2], 5)[0].token_ids) == 5 and "CUDA graphs: on" in engine.explain()


def test_rope_that_depends_on_the_batch_is_never_reached():
    factors = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32, "factor": 4.0, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 100, **factors}
    model = served(dtype=torch.float32, rope_parameters=rope, max_position_embeddings=400)
    with pytest.raises(
        ValueError, match="`max_length` is 101, but the model takes at most 100 tokens, beyond which"
    ):
        stretto.Engine(model, max_length=101)
    assert "up to 100 tokens" in stretto.Engine(model).explain()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"model_or_name": torch.nn.Linear(2, 2)},
            TypeError,
            "is a Linear, but must be a causal language model",
        ),
        ({"tokenizer": 3}, TypeError, "`tokenizer` is a int"),
        ({"max_length": 0}, ValueError, "`max_length` is 0"),
        ({"cache_bytes": -1}, ValueError, "`cache_bytes` is -1"),
        ({"cache_dtype": "int4"}, ValueError, "`cache_dtype` is 'int4'"),
        ({"exact": "no"}, TypeError, "`exact` is 'no'"),
        ({"speculate": -1}, ValueError, "`speculate` is -1"),
        ({"draft": "name"}, ValueError, "`speculate` is 0"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        stretto.Engine(**{"model_or_name": served(), **options})


@pytest.mark.slow
def test_a_pretrained_model():
    from tests.support.real_checkpoint import NAME
    from tests.support.serving import training_logprobs

    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    except OSError:
        pytest.skip(f"{NAME} cannot be fetched")
    engine, chat = (
        stretto.Engine(model, NAME),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    (result,) = engine.generate([chat], 20, temperature=0)
    assert (result.text, result.finish_reason) == ("The capital of France is Paris.", "stop")
    ids = engine.tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert result.logprobs == training_logprobs(model, ids + result.token_ids)[len(ids) - 1 :]
