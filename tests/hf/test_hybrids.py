"""A patched hybrid runs `stretto.recurrent` in training and generation, and keeps packed sequences apart."""

import copy
import warnings

import pytest
import torch
import transformers

import stretto
from tests.support.hybrid_runs import (
    CACHE,
    ROWS,
    assert_as_accurate,
    assert_close,
    each_alone,
    in_fp64,
    in_pieces,
    logits_of,
    packed,
    results,
)
from tests.support.hybrids import (
    DELTA_NETS,
    KDAS,
    MAMBAS,
    bamba,
    falcon_h1,
    glm5_next,
    granite,
    kimi_linear,
    mamba2,
    olmo_hybrid,
    qwen3_5,
)
from tests.support.models import tokens, with_lora
from tests.support.slow import slow, slow_but

pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
ALL = DELTA_NETS + MAMBAS + KDAS
# Their attention does not separate packed sequences by their positions.
IGNORE_POSITIONS = [glm5_next, granite] if transformers.__version__.startswith("5.17.") else [glm5_next]


def families(*quick, among=ALL):
    return pytest.mark.parametrize("family", slow_but(quick, among))


def each_kind(*quick):
    return families(*quick, among=[qwen3_5, bamba, kimi_linear])


def only_recurrences():
    return qwen3_5(layer_types=["linear_attention"] * 2)


def olmo_with_three_layers():
    """In transformers 5.17, each of its recurrent layers asks the cache about the last one."""
    layers = ["linear_attention", "linear_attention", "full_attention"]
    return olmo_hybrid(layer_types=layers, num_hidden_layers=3)


def ran(operations, model, run):
    """The first call also has Stretto compare the functions, so this counts the operations of a second."""
    run(model)
    operations.clear()
    return results(model, run), set(operations)


def assert_kept_apart(pair, rows, *names, **options):
    ids = tokens(shape=(len(rows), sum(rows[0])))
    found = results(pair[0], logits_of(ids, **packed(rows, "cpu", *names), **options))
    assert_close(found, results(in_fp64(pair[1]), each_alone(ids, rows)))


@families(qwen3_5, mamba2, kimi_linear)
def test_training(pair, family, operations):
    run = logits_of(tokens(shape=(2, 70)))
    found, names = ran(operations, pair[0], run)
    assert_close(found, results(in_fp64(pair[1]), run))
    assert {"recurrence_backward", "causal_conv_backward"} <= names
    assert ("gated_norm_backward" in names) == (family is not falcon_h1)  # By default it has no norm there.


@pytest.mark.parametrize("names", [("position_ids",), slow(("position_ids", "seq_idx"))], ids="+".join)
@families(qwen3_5, among=[each for each in ALL if each not in IGNORE_POSITIONS])
def test_packed_rows_equal_each_sequence_alone(pair, names):
    assert_kept_apart(pair, ROWS, *names)


@families(mamba2, among=[mamba2, qwen3_5, bamba, kimi_linear])
def test_the_output_of_a_flattening_collator(pair):
    ids = tokens(shape=(1, 78))
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
        [{"input_ids": each.tolist()} for each in ids[0].split(ROWS[0])]
    )
    del batch["labels"]
    found = results(pair[0], lambda model: model(**batch, use_cache=False).logits)
    assert_close(found, results(in_fp64(pair[1]), each_alone(ids, ROWS[:1])))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
@pytest.mark.parametrize(
    ("family", "use_cache"), [(mamba2, False), (mamba2, True), (only_recurrences, False)]
)
def test_boundaries_without_positions(pair, name, use_cache):
    """With a cache, a row of fewer tokens than the convolution has taps is padded."""
    for rows in (ROWS, ROWS[:1], [[2, 1], [1, 2]]):
        assert_kept_apart(pair, rows, name, use_cache=use_cache)


@pytest.mark.parametrize("family", [slow(qwen3_5)])
def test_boundaries_with_the_default_cache(pair):
    pair[0].set_attn_implementation("stretto")
    assert_kept_apart(pair, ROWS[:1], "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", use_cache=None)


@pytest.mark.parametrize("family", [slow(qwen3_5)])
def test_positions_separate_only_where_they_do_in_attention(pair):
    ids = tokens(shape=(2, 78))
    for options in ({"attention_mask": torch.ones_like(ids)}, {"use_cache": True}):
        run = logits_of(ids, **packed(ROWS, "cpu", "position_ids"), **options)
        assert_close(results(pair[0], run), results(pair[1], run))


@families(among=IGNORE_POSITIONS)
def test_positions_separate_nothing_in_a_model_whose_attention_ignores_them(pair):
    run = logits_of(tokens(shape=(2, 78)), **packed(ROWS, "cpu", "position_ids"))
    assert_close(results(pair[0], run), results(pair[1], run))


@pytest.mark.parametrize("family", [slow(mamba2)])
def test_flash_attention_goes_by_positions_even_with_a_cache(pair):
    pair[0].config._attn_implementation_internal = "flash_attention_2"
    assert_kept_apart(pair, ROWS[:1], "position_ids", use_cache=True, attention_mask=torch.ones(1, 78))


@pytest.mark.parametrize("family", [mamba2])
def test_bad_boundaries_raise(pair):
    ids = tokens(shape=(1, 78))
    with pytest.raises(ValueError, match="`seq_idx` has shape"):
        pair[0](ids, seq_idx=ids[:, :5], use_cache=False)
    for boundaries in ([0, 50, 20, 78], [0, 50, 90]):
        with pytest.raises(IndexError):
            pair[0](ids, cu_seq_lens_q=torch.tensor(boundaries), use_cache=False)


def generated(model, prompt, **options):
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    found = model.eval().generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    return {"logits": torch.stack(found.logits, 1)}


@families(mamba2, qwen3_5, among=[*ALL, olmo_with_three_layers])
def test_generating_from_a_left_padded_prompt(pair, operations):
    prompt, mask = tokens(shape=(2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    assert_close(*(generated(model, prompt, attention_mask=mask) for model in pair))
    operations.clear()
    generated(pair[0], prompt, attention_mask=mask)
    assert operations.count("recurrence") + operations.count("state_update") >= 4


@each_kind()
def test_a_left_padded_prompt_equals_the_bare_one(pair):
    prompt, mask = tokens(shape=(1, 9)), (torch.arange(9) >= 4).long()[None]
    bare = generated(pair[1], prompt[:, 4:], attention_mask=mask[:, 4:])
    assert_close(generated(pair[0], prompt, attention_mask=mask), bare)


@pytest.mark.parametrize("family", [slow(mamba2)])
def test_the_states_of_a_model_without_attention_suit_cuda_graphs(pair):
    def marks(model):
        (cache,) = [each for each in model.eval()(ids, use_cache=True).values() if hasattr(each, "layers")]
        states = [*cache.layers[0].conv_states.values(), *cache.layers[0].recurrent_states.values()]
        return [each._dynamo_static_input_type for each in states]

    ids = tokens(shape=(2, 9))
    assert marks(pair[0]) == marks(pair[1]) != []


@each_kind()
@torch.inference_mode()
def test_more_tokens_on_a_filled_cache_equal_one_long_call(pair):
    ids, cache = tokens(shape=(2, 30)), transformers.DynamicCache(config=pair[0].config)
    found = in_pieces(pair[0].eval(), cache, ids, [7, 16, 1, 1, 5])
    assert_close({"logits": found}, {"logits": logits_of(ids)(in_fp64(pair[1]).eval())})


@pytest.mark.parametrize("family", [slow(bamba)])
def test_training_on_a_filled_cache(pair):
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            in_pieces(model, cache, ids[:, :7], [7])
        return model(ids[:, 7:], **{CACHE: cache}).logits

    ids = tokens(shape=(2, 16))
    assert_close(*(results(model, run) for model in pair))


@each_kind()
@torch.no_grad()
def test_cropping_a_cache_gives_the_stock_result(pair):
    """Only newer releases of transformers keep the states to which the cache then returns."""
    ids, found = tokens(shape=(1, 20)), []
    for model in pair:
        cache = transformers.DynamicCache(config=model.eval().config)
        in_pieces(model, cache, ids[:, :9], [9])
        keeps_states = hasattr(cache, "get_recurrent_states_to_keep")
        cache.activate_past_recording(**{"recurrent_states_to_keep": 4} if keeps_states else {})
        drafted = in_pieces(model, cache, ids[:, 9:14], [5])
        cache.crop(-3)
        found.append({"drafted": drafted, "after": in_pieces(model, cache, ids[:, 14:], [1, 5])})
    assert_close(*found)


@pytest.mark.parametrize("use_reentrant", [False, True])
@each_kind()
def test_packing_under_gradient_checkpointing(pair, use_reentrant):
    """Checkpointing also turns off the cache that the configuration asks for."""
    pair[0].gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    assert_kept_apart(pair, ROWS, "position_ids", use_cache=None)


@pytest.mark.parametrize("family", [slow(qwen3_5)])
def test_packing_with_lora(family):
    stock = with_lora(family())
    patched, ids = stretto.patch(copy.deepcopy(stock)), tokens(shape=(2, 78))
    found = results(patched, logits_of(ids, **packed(ROWS, "cpu", "position_ids")))
    assert_close(found, results(stock.double(), each_alone(ids, ROWS)))


@each_kind()
def test_packing_under_autocast(pair):
    ids, cast = tokens(shape=(2, 78)), torch.autocast("cpu", torch.bfloat16)
    found = results(pair[0], cast(logits_of(ids, **packed(ROWS, "cpu", "position_ids"))))
    stock = results(pair[1], cast(each_alone(ids, ROWS)))
    assert_as_accurate(found, stock, results(in_fp64(pair[1]), each_alone(ids, ROWS)))


@pytest.mark.parametrize(
    ("names", "checkpoints"),
    [(("position_ids",), False), (("position_ids", "cu_seq_lens_q", "cu_seq_lens_k"), True)],
    ids=["positions", "boundaries and checkpoints"],
)
@each_kind()
def test_packing_under_torch_compile(pair, names, checkpoints):
    """With the `kernels` package, a checkpoint breaks the graph of a stock model too."""
    torch.compiler.reset()
    if checkpoints:
        pair[0].gradient_checkpointing_enable({"use_reentrant": False})
    pair[0].model.compile(backend="aot_eager", fullgraph=not checkpoints)
    for rows in (ROWS[:1], [[9, 4]]):
        assert_kept_apart(pair, rows, *names)


@pytest.mark.parametrize("family", [slow(mamba2)])
def test_packing_when_the_head_is_compiled_too(pair):
    torch.compiler.reset()
    warnings.filterwarnings("ignore", "Stretto leaves the head unfused")
    pair[0].compile(backend="aot_eager")
    for rows in (ROWS[:1], [[40, 38]], [[78]]):
        assert_kept_apart(pair, rows, "cu_seq_lens_q")
