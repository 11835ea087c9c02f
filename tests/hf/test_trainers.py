"""transformers' and TRL's trainers log the same figures and reach the same weights with a patched model."""

import contextlib
import copy
import gc
import importlib
import math
import pickle
import types

import pytest
import torch
import transformers

import stretto
from stretto._core.arguments import autocast_dtype
from tests.support.loss_cases import eager_logprobs, problem
from tests.support.models import gemma2, llama, mixtral, with_lora
from tests.support.slow import slow
from tests.support.trainer_runs import (
    CLOSE,
    all_fused,
    assert_same_losses_in_bf16,
    assert_same_run,
    figures,
    texts,
    tokenizer,
    trained,
)
from tests.support.training import (
    VOCABULARY,
    examples,
    isolated_trainers,
    tiny,
    trainer_options,
    watching_logits,
)

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")


@pytest.fixture(autouse=True)
def isolated():
    with isolated_trainers():
        yield


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def trainer_for(model, folder, data=None, compute_metrics=None, **changes):
    arguments = transformers.TrainingArguments(**trainer_options(folder, **changes))
    return transformers.Trainer(
        model,
        arguments,
        train_dataset=data or examples(16),
        eval_dataset=examples(5),
        compute_metrics=compute_metrics,
    )


def test_trainer_accumulates_evaluates_and_resumes(tmp_path, operations):
    def metrics(prediction):
        return {"square": (prediction.predictions**2).mean()}

    def run(model, name, **options):
        steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
        return trained(trainer_for(model, tmp_path / name, compute_metrics=metrics, **steps), **options)

    unpatched, patched = run(tiny(), "stock"), run(stretto.patch(tiny()), "patched")
    assert_same_run(patched, unpatched)
    assert sum("eval_square" in entry for entry in figures(patched)) == 2
    assert operations.count("cross_entropy_backward") == 8 and all_fused(patched.model)

    resumed = run(stretto.patch(tiny()), "resumed", resume_from_checkpoint=tmp_path / "patched/checkpoint-2")
    assert operations.count("cross_entropy_backward") == 12
    torch.testing.assert_close(figures(resumed)[:-1], figures(unpatched)[:-1], **CLOSE)
    torch.testing.assert_close(resumed.model.state_dict(), unpatched.model.state_dict(), **CLOSE)


def test_label_smoothing_never_computes_the_logits(tmp_path):
    pair = stretto.patch(tiny()), tiny()
    with watching_logits() as compute:
        assert_same_run(*(trained(trainer_for(each, tmp_path, label_smoothing_factor=0.1)) for each in pair))
    assert compute.call_count == 0 and all_fused(pair[0])


def test_logits_are_never_computed_under_bf16(device, tmp_path, operations):
    options = {"bf16": True, "use_cpu": device == "cpu"}
    with watching_logits() as compute:
        patched = trained(trainer_for(stretto.patch(tiny()), tmp_path, **options))
        patched.evaluate()
        assert compute.call_count == 0
        assert patched.predict(examples(3)).predictions.shape == (3, 24, VOCABULARY)
        assert compute.call_count == 1
    assert operations.count("cross_entropy_backward") == 8 and all_fused(patched.model)
    assert_same_losses_in_bf16(patched, trained(trainer_for(tiny(), tmp_path, **options)))


@pytest.mark.gpu
def test_peak_memory_under_bf16_has_no_room_for_logits(tmp_path):
    rows, length, vocabulary = 16, 2048, 32768
    data = examples(2 * rows, length, vocabulary)
    options = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 1, "max_steps": 2}

    def peak(logits):
        model = stretto.patch(tiny(llama, "cuda", vocab_size=vocabulary), logits=logits)
        trainer = trainer_for(model, tmp_path, data, bf16=True, use_cpu=False, **options)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trainer.train()
        return torch.cuda.max_memory_allocated() - before

    bf16_logits = rows * length * vocabulary * 2
    assert peak("lazy") < bf16_logits / 2
    assert peak("eager") > 3 * bf16_logits


def sft_trainer(trl, model, folder, peft_config=None, **changes):
    data = texts("prompt", "completion")
    arguments = trl.SFTConfig(**trainer_options(folder, **{"bf16": False, **changes}))
    torch.manual_seed(2)
    return trl.SFTTrainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        peft_config=peft_config,
    )


@pytest.mark.parametrize("case", ["plain", slow("softcap and dft"), "lora"])
def test_sft_trainer(trl, tmp_path, operations, case):
    def run(prepare):
        options = {"eval_strategy": "steps", "eval_steps": 4}
        if case == "softcap and dft":
            options["loss_type"] = "dft"
        if case == "lora":
            options["peft_config"] = pytest.importorskip("peft").LoraConfig(
                target_modules="all-linear", modules_to_save=["lm_head"], task_type="CAUSAL_LM"
            )
        model = prepare(tiny(gemma2 if "softcap" in case else llama))
        return trained(sft_trainer(trl, model, tmp_path, **options))

    patched = run(stretto.patch)
    assert operations.count("token_logprobs_backward") == 8 and all_fused(patched.model)
    assert operations.count("token_logprobs") == 8 + 2
    assert {"entropy", "mean_token_accuracy"} <= set(figures(patched)[0])
    assert_same_run(patched, run(lambda model: model))


def test_sft_trainer_adds_the_balancing_loss(trl, tmp_path, operations):
    patched, unpatched = (
        trained(sft_trainer(trl, each, tmp_path)) for each in (stretto.patch(tiny(mixtral)), tiny(mixtral))
    )
    assert operations.count("token_logprobs_backward") == 8 and all_fused(patched.model)
    assert figures(patched)[0]["aux_loss"] > 0
    assert_same_run(patched, unpatched)


def test_sft_trainer_runs_our_head_under_its_autocast(trl, tmp_path, monkeypatch):
    from stretto.hf import _trl

    dtypes = []

    def spy(hidden, *args, **options):
        dtypes.append(autocast_dtype(hidden))
        return stretto.token_logprobs(hidden, *args, **options)

    monkeypatch.setattr(_trl, "token_logprobs", spy)
    pair = stretto.patch(tiny()), tiny()
    assert_same_losses_in_bf16(*(trained(sft_trainer(trl, each, tmp_path, bf16=True)) for each in pair))
    assert dtypes == [torch.bfloat16] * 8
    assert all_fused(pair[0])


@pytest.fixture
def trl_as_on_a_gpu(trl, monkeypatch):
    """There TRL gives its head only the tokens that count."""
    monkeypatch.setattr("trl.trainer.utils._use_triton", lambda device: True)
    return trl


@pytest.mark.parametrize(
    ("family", "changes", "operation"),
    [
        (llama, {}, "cross_entropy"),
        slow(gemma2, {}, "cross_entropy"),
        slow(llama, {"bf16": True}, "cross_entropy"),
        slow(llama, {"loss_type": "dft"}, "token_logprobs"),
    ],
)
def test_sft_trainer_takes_three_gemms(trl_as_on_a_gpu, tmp_path, operations, family, changes, operation):
    pair = stretto.patch(tiny(family)), tiny(family)
    runs = [trained(sft_trainer(trl_as_on_a_gpu, each, tmp_path, **changes)) for each in pair]
    heads = [name for name in operations if name.startswith(("cross_entropy", "token_logprobs"))]
    assert heads == 8 * [operation, f"{operation}_backward"] and all_fused(pair[0])
    assert {"entropy", "mean_token_accuracy"} <= set(figures(runs[0])[0])
    (assert_same_losses_in_bf16 if "bf16" in changes else assert_same_run)(*runs)


@pytest.mark.parametrize(("tokens", "spread"), [(0, 0), (50, 0), (50, 1)])
@pytest.mark.parametrize("autocast", [False, True])
def test_sfts_scores_are_right_for_any_upstream_gradient(device, operations, tokens, spread, autocast):
    from stretto.hf._trl_sft import summed_scores

    x, w, target, bias = problem(device, torch.float32, (tokens,), bias=True, ignore_index=0)
    upstream = 0.3 + spread * torch.rand(tokens, device=device)
    with torch.autocast(device, torch.bfloat16, autocast):
        pair = (
            summed_scores(x, w, bias, target, 5.0).logprob,
            eager_logprobs(x, w, target, bias, softcap=5.0)[0],
        )
    for found, wanted in zip(
        *(torch.autograd.grad(each, (x, w, bias), upstream) for each in pair), strict=True
    ):
        assert (found - wanted).norm() <= (2e-2 if autocast else 1e-5) * wanted.norm()
    assert operations.count("token_logprobs") == spread


def test_dpo_trainer(trl, tmp_path, operations):
    def run(model):
        arguments = trl.DPOConfig(**trainer_options(tmp_path, bf16=False))
        data = texts("prompt", "chosen", "rejected")
        return trained(
            trl.DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer())
        )

    pytest.importorskip("peft")
    patched = run(stretto.patch(with_lora(tiny(), task_type="CAUSAL_LM")))
    assert operations.count("token_logprobs_backward") == 8 and all_fused(patched.model)
    assert "logits/chosen" in figures(patched)[0]
    assert_same_run(patched, run(with_lora(tiny(), task_type="CAUSAL_LM")))


def grpo_trainer(trl, model, folder):
    sampling = {"num_generations": 2, "max_completion_length": 3, "temperature": 0.8, "beta": 0.1}
    return trl.GRPOTrainer(
        model,
        lambda completion_ids, **_: [float(sum(each) % 5) for each in completion_ids],
        trl.GRPOConfig(**trainer_options(folder, bf16=False, gradient_accumulation_steps=1, **sampling)),
        train_dataset=texts("prompt"),
        processing_class=tokenizer(),
    )


def kto_trainer(trl, model, folder):
    data = texts("prompt", "completion").add_column("label", [True, False] * 8)
    arguments = trl.KTOConfig(**trainer_options(folder, bf16=False, gradient_accumulation_steps=1))
    return trl.KTOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer())


@pytest.mark.parametrize("trainer", [grpo_trainer, slow(kto_trainer)])
def test_grpo_and_kto(trl, tmp_path, operations, trainer):
    def run(prepare):
        return trained(trainer(trl, prepare(with_lora(tiny(), task_type="CAUSAL_LM")), tmp_path))

    pytest.importorskip("peft")
    patched = run(stretto.patch)
    assert operations.count("token_logprobs_backward") == 4 and all_fused(patched.model)
    assert all(entry["grad_norm"] > 0 for entry in figures(patched)[:-1])
    assert_same_run(patched, run(lambda model: model))


def dpo_with_a_loaded_reference(trl, model, folder, **changes):
    arguments = trl.DPOConfig(**trainer_options(folder, max_steps=1, **changes))
    data = texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(model, args=arguments, train_dataset=data, processing_class=tokenizer())


def saved_and_loaded(folder, family=llama):
    tiny(family, initializer_range=0.2).bfloat16().save_pretrained(folder / "start")
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "start")


@pytest.mark.parametrize(
    ("patched", "family", "precision", "changes"),
    [
        ("trainer", llama, None, {"bf16": False}),
        ("trainer", llama, "fp8", {"bf16": True}),
        slow("trainer", gemma2, None, {"bf16": False, "use_weighting": True}),
        ("model", llama, "fp8", {"bf16": False}),
        ("model", llama, "fp8", {"bf16": False, "precompute_ref_log_probs": True}),
    ],
)
def test_dpo_starts_with_no_reward(trl, device, tmp_path, operations, patched, family, precision, changes):
    model, options = saved_and_loaded(tmp_path, family), {"precision": precision, "strict": True}
    if patched == "model":
        stretto.patch(model, **options)
    trainer = dpo_with_a_loaded_reference(trl, model, tmp_path, use_cpu=device == "cpu", **changes)
    if patched == "trainer":
        assert stretto.patch(trainer, **options) is trainer
    first = figures(trained(trainer))[0]
    # Precomputed batches have other padding, so their log-probabilities are summed in another order.
    tolerance = 1e-6 if "precompute_ref_log_probs" in changes else 0
    assert abs(first["rewards/chosen"]) <= tolerance and abs(first["rewards/rejected"]) <= tolerance
    assert "use_weighting" in changes or first["loss"] == pytest.approx(math.log(2))
    assert operations.count("token_logprobs_backward") == 2 and all_fused(trainer)
    assert trainer.ref_model is None or all_fused(trainer.ref_model)


@pytest.mark.parametrize("trainer", [slow(grpo_trainer), kto_trainer])
def test_grpo_and_kto_start_with_no_divergence(trl, tmp_path, trainer):
    run = trained(stretto.patch(trainer(trl, saved_and_loaded(tmp_path), tmp_path), precision="fp8"))
    assert figures(run)[0]["kl"] == 0 and all_fused(run.ref_model)


def test_a_trainer_can_be_patched_and_unpatched(trl, tmp_path, operations):
    for make in (trainer_for, lambda *args: sft_trainer(trl, *args)):
        patched = stretto.patch(make(tiny(), tmp_path))
        assert all_fused(patched)
        assert_same_run(trained(patched), trained(make(tiny(), tmp_path)))
    assert operations.count("cross_entropy_backward") == operations.count("token_logprobs_backward") == 8
    operations.clear()
    trainer = dpo_with_a_loaded_reference(trl, saved_and_loaded(tmp_path), tmp_path, bf16=False)
    trained(stretto.unpatch(stretto.patch(trainer)))
    assert not operations


def test_a_trainer_that_a_patch_would_not_suit_is_left_as_it_was(trl, tmp_path):
    model = saved_and_loaded(tmp_path)
    wide = dpo_with_a_loaded_reference(trl, copy.deepcopy(model), tmp_path, bf16=False)
    wide.ref_model.double()
    precomputed = dpo_with_a_loaded_reference(trl, model, tmp_path, bf16=False, precompute_ref_log_probs=True)
    restarting = transformers.Trainer(
        args=transformers.TrainingArguments(**trainer_options(tmp_path)), model_init=lambda: tiny()
    )
    for trainer, error, message in (
        (wide, stretto.FusionError, "is torch.float64"),
        (precomputed, ValueError, "precompute_ref_log_probs=True.*before you create the trainer"),
        (restarting, ValueError, "inside `model_init`"),
    ):
        with pytest.raises(error, match=message):
            stretto.patch(trainer, strict=True)
        assert not any(part.fused for part in stretto.explain(trainer).parts)


def with_trls_head(trl, model, **settings):
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, **settings)
    return model.train()


def batch():
    return torch.utils.data.default_collate(examples(3))


def assert_same_scores(pair, **options):
    found, wanted = (dict(model(**batch(), fused_lm_head=True, **options)) for model in pair)
    torch.testing.assert_close(found, wanted, **CLOSE)


def head_of(model):
    return stretto.explain(model).parts[-1]


def test_trls_head_takes_the_balancing_loss_from_the_config(trl, operations):
    unpatched = tiny(mixtral, output_router_logits=True)
    pair = [with_trls_head(trl, model) for model in (stretto.patch(copy.deepcopy(unpatched)), unpatched)]
    assert_same_scores(pair)
    assert_same_scores(pair, router_aux_loss_coef=3.0, attention_mask=batch()["labels"] != -100)
    assert_same_scores(pair, output_router_logits=False)
    assert operations.count("token_logprobs") == 3


def test_every_field_of_trls_head(trl, operations):
    settings = {"temperature": 0.7, "outputs": ("log_probs", "entropy", "is_top1", "mean_logits")}
    pair = [with_trls_head(trl, model, **settings) for model in (stretto.patch(tiny()), tiny())]
    likeliest = pair[1](batch()["input_ids"]).logits.argmax(-1)
    assert_same_scores(pair)
    assert_same_scores(pair, shift_labels=likeliest.masked_fill(likeliest < 30, -100), num_items_in_batch=7)
    assert_same_scores(pair, shift_labels=torch.full_like(likeliest, -100))
    assert operations.count("token_logprobs") == 3
    torch.testing.assert_close(*(model(**batch()).loss for model in pair))
    assert operations.count("cross_entropy") == 1


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        (llama, {}, {"outputs": ("log_probs", "log_sum_sq_probs")}),
        (llama, {}, {"cast_lm_head_to_fp32": True}),
        (llama, {"unpadded_vocab_size": VOCABULARY + 3, "vocab_size": VOCABULARY + 40}, {}),
        (llama, {"logit_scale": 2.5}, {"outputs": ("log_probs", "mean_logits"), "temperature": 0.7}),
        (
            gemma2,
            {"logit_scale": 2.5, "final_logit_softcapping": 2.0},
            {"outputs": ("mean_logits", "entropy")},
        ),
    ],
)
def test_every_setting_of_trls_head(trl, operations, family, config, settings):
    unpatched = tiny(family, **config)
    pair = [
        with_trls_head(trl, each, **settings) for each in (stretto.patch(copy.deepcopy(unpatched)), unpatched)
    ]
    assert_same_scores(pair)
    for model in pair:
        model(**batch(), fused_lm_head=True).loss.backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in pair), **CLOSE)
    assert operations.count("token_logprobs") == 2 and all_fused(pair[0])


def test_what_only_trls_head_computes_stays_with_it(trl, operations):
    pair = [with_trls_head(trl, model) for model in (stretto.patch(tiny()), tiny())]
    with pytest.warns(stretto.FusionWarning, match="TRL passed score_ids. Turn off"):
        assert_same_scores(pair, score_ids=torch.full((3, 24, 2), 5))
    assert "token_logprobs" not in operations and "passed score_ids" in head_of(pair[0]).detail


@pytest.mark.parametrize("shift", [0.0, 1.0])
def test_a_newer_trl_with_another_argument_and_another_result(trl, monkeypatch, operations, shift):
    known = importlib.import_module("trl.kernels").ChunkedLogProbFunction

    class Newer:
        @staticmethod
        def forward(ctx, hidden, weight, bias, targets, temperature, chunk_size, outputs, shift=0.0): ...

        @staticmethod
        def apply(hidden, weight, bias, targets, temperature, chunk_size, outputs, shift=0.0):
            first, *rest = known.apply(
                hidden, weight, bias, targets, temperature, chunk_size, None, 1.0, outputs
            )
            return first + shift, None, *rest

    monkeypatch.setattr("trl.kernels.ChunkedLogProbFunction", Newer)
    model, hidden, targets = stretto.patch(tiny(), strict=True), torch.randn(5, 128), torch.arange(5)
    arguments = (hidden, model.lm_head.weight, None, targets, 1.0, 64, ("entropy",), shift)
    wanted = Newer.apply(*arguments)
    model.get_output_embeddings()
    with pytest.raises(stretto.FusionError, match="TRL passed shift") if shift else contextlib.nullcontext():
        torch.testing.assert_close(Newer.apply(*arguments), wanted, **CLOSE)
    assert operations.count("token_logprobs") == (0 if shift else 1)


def test_a_trl_whose_head_is_unknown_is_reported(trl, monkeypatch):
    model = with_trls_head(trl, stretto.patch(tiny()))
    monkeypatch.delattr("trl.kernels.ChunkedLogProbFunction")
    with pytest.warns(stretto.FusionWarning, match="this version of TRL"):
        assert not head_of(model.train()).fused


def test_an_unpatched_model_keeps_trls_own_head(trl, operations):
    patched, unpatched = stretto.patch(tiny()), with_trls_head(trl, tiny())
    patched.get_output_embeddings()
    unpatched(**batch(), fused_lm_head=True)
    assert not operations


def test_trls_head_twice_in_a_copy_and_after_unpatch(trl, operations):
    pair = [
        with_trls_head(trl, with_trls_head(trl, model), temperature=2.0)
        for model in (stretto.patch(tiny()), tiny())
    ]
    assert_same_scores(pair)
    assert operations.count("token_logprobs") == 1
    copies = [copy.deepcopy(model).train() for model in pair]
    for model in copies:
        model.lm_head.weight.data *= 2
    assert_same_scores(copies)
    stretto.unpatch(pair[0])
    assert_same_scores(pair)
    assert operations.count("token_logprobs") == 2
    assert head_of(copies[0]).fused and not head_of(pair[0]).fused


@pytest.mark.usefixtures("pickling")
def test_a_pickled_model_takes_trls_head_over(trl, operations):
    loaded = pickle.loads(pickle.dumps(stretto.patch(tiny())))
    assert_same_scores([with_trls_head(trl, model) for model in (loaded, tiny())])
    assert "token_logprobs" in operations


def test_eager_logits_can_be_chosen_after_a_trainer_wrapped_the_forward(tmp_path, operations):
    model = trained(trainer_for(stretto.patch(tiny()), tmp_path, bf16=True, max_steps=1)).model
    operations.clear()
    assert type(stretto.patch(model, logits="eager")(**batch()).logits) is torch.Tensor
    assert "cross_entropy" not in operations and not head_of(model).fused


def test_a_forward_that_was_reset_is_reported_and_can_be_patched_again(operations):
    model = stretto.patch(tiny())
    model.forward = types.MethodType(type(model).forward, model)
    assert not head_of(model).fused and "replaced since" in head_of(model).detail
    stretto.patch(model)(**batch())
    assert head_of(model).fused and "cross_entropy" in operations
