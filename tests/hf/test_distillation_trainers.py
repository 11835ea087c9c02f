"""TRL's distillation trainers log the same figures and reach the same weights with a patched student."""

import importlib

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import stretto
from tests.support.models import gemma2, llama, with_lora
from tests.support.slow import slow
from tests.support.trainer_runs import (
    CLOSE,
    all_fused,
    assert_same_losses_in_bf16,
    assert_same_run,
    figures,
    texts,
    trained,
)
from tests.support.training import VOCABULARY, isolated_trainers, tiny, trainer_options, watching_logits

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
SHORT = {"max_completion_length": 3}
TRAINERS = {
    "Distillation": ("trl", SHORT),
    "GKD": ("trl.experimental.gkd", {"max_new_tokens": 3, "lmbda": 0.5}),
    "GOLD": ("trl.experimental.gold", {**SHORT, "lmbda": 0.5}),
    "IWOPD": ("trl.experimental.iw_opd", {**SHORT, "distillation_objective": "jsd", "loss_top_k": 0}),
}


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    with isolated_trainers():
        yield


def conversations(kind):
    def turns(row):
        said = [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
        return {"prompt": said[:1]} if kind == "Distillation" else {"messages": said}

    return texts("prompt", "completion").map(turns, remove_columns=["prompt", "completion"])


def tokenizer():
    """GOLD needs one that works on bytes."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = ["<pad>", "<s>", "</s>", "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}", *alphabet][:VOCABULARY]
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(pieces)}, []))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def models(family=llama):
    """A student, and a wider teacher that differs enough to teach it."""
    return tiny(family), tiny(family, hidden_size=192, num_hidden_layers=1, initializer_range=0.1)


def trainer_of(kind, student, teacher, folder, **changes):
    name, options = TRAINERS[kind]
    module, words, data = importlib.import_module(name), tokenizer(), conversations(kind)
    words.chat_template = (
        "{% for turn in messages %}{{ '<s> ' + turn.content + '</s> ' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<s> ' }}{% endif %}"
    )
    # Some trainers load the teacher's tokenizer from where its config came from.
    teacher.config.name_or_path = str(folder / "teacher")
    words.save_pretrained(teacher.config.name_or_path)
    options = {"bf16": False, "eval_strategy": "steps", "eval_steps": 4, **options, **changes}
    return getattr(module, f"{kind}Trainer")(
        model=student,
        teacher_model=teacher,
        args=getattr(module, f"{kind}Config")(**trainer_options(folder, **options)),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=words,
    )


def run_both(kind, folder, patched, make=models, **changes):
    """Returns the patched run and the stock one."""
    student, teacher = make()
    if patched != "trainer":
        stretto.patch(student)
    if patched == "both":
        stretto.patch(teacher)
    ours = trainer_of(kind, student, teacher, folder, **changes)
    trained(stretto.patch(ours) if patched == "trainer" else ours)
    return ours, trained(trainer_of(kind, *make(), folder, **changes))


@pytest.mark.parametrize(
    ("kind", "patched", "family", "changes"),
    [
        slow("Distillation", "student", llama, {}),
        slow("Distillation", "both", gemma2, {"beta": 0.3, "temperature": 0.8}),
        slow("Distillation", "trainer", llama, {"beta": 0.0}),
        slow("GKD", "trainer", llama, {}),
        slow("GKD", "both", gemma2, {"beta": 0.0}),
        slow("GKD", "student", llama, {"beta": 1.0, "seq_kd": True}),
        slow("GOLD", "both", llama, {}),
        slow("GOLD", "trainer", gemma2, {"beta": 1.0}),
        slow("IWOPD", "both", llama, {}),
    ],
)
def test_the_same_run_without_logits(tmp_path, operations, kind, patched, family, changes):
    with watching_logits() as compute:
        ours, stock = run_both(kind, tmp_path, patched, lambda: models(family), **changes)
    assert operations.count("distillation_backward") == 8 < operations.count("distillation")
    assert compute.call_count == 0 and all_fused(ours)
    assert figures(stock)[0]["grad_norm"] > 0.1
    assert_same_run(ours, stock)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "changes"), [("Distillation", {}), ("GKD", {"lmbda": 0.0})])
def test_lora_under_autocast(tmp_path, operations, kind, changes):
    def make():
        student, teacher = models()
        return with_lora(student, task_type="CAUSAL_LM"), teacher.bfloat16()

    # With one candidate, rounding hardly changes what the student generates.
    greedy = {"top_k": 1} if kind == "Distillation" else {}
    assert_same_losses_in_bf16(*run_both(kind, tmp_path, "student", make, bf16=True, **changes, **greedy))
    assert operations.count("distillation_backward") == 8


@pytest.mark.slow
def test_a_teacher_with_another_kind_of_head_is_reported(tmp_path, operations):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def make():
        student, teacher = models()
        teacher.lm_head.__class__ = Doubling
        return student, teacher

    with pytest.warns(stretto.FusionWarning) as warned:
        assert_same_run(*run_both("GKD", tmp_path, "student", make, lmbda=0.0))
    assert "the teacher's lm_head is a" in str(warned[0].message)
    assert "distillation" not in operations


@pytest.mark.slow
def test_a_sparse_divergence_stays_with_trl(tmp_path, operations):
    with pytest.warns(stretto.FusionWarning, match="read the logits before a loss"):
        assert_same_run(*run_both("IWOPD", tmp_path, "both", loss_top_k=5))
    assert "distillation" not in operations


@pytest.mark.slow
def test_iw_opds_own_objective_takes_log_probabilities(tmp_path, operations):
    with watching_logits() as compute:
        assert_same_run(*run_both("IWOPD", tmp_path, "student", distillation_objective="iw_opd"))
    assert operations.count("token_logprobs_backward") == 8 and compute.call_count == 0


@pytest.mark.parametrize("kind", ["Distillation", "GKD"])
@pytest.mark.parametrize("has_labels", [True, False])
def test_one_batchs_loss_and_gradients(tmp_path, operations, kind, has_labels):
    ids = torch.randint(3, 100, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    counts = mask[:, 3:] * has_labels
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": F.pad(ids[:, 3:].where(counts > 0, -100), (3, 0), value=-100),
    }
    inputs |= {"prompt_ids": ids[:, :3], "prompt_mask": mask[:, :3]}
    inputs |= {"completion_ids": ids[:, 3:], "completion_mask": counts}

    def outcome(prepare):
        student, teacher = models()
        trainer = prepare(trainer_of(kind, student, teacher, tmp_path, beta=0.3))
        loss = trainer.compute_loss(student.train(), inputs)
        assert type(teacher(ids).logits) is torch.Tensor
        return loss, torch.autograd.grad(loss, list(student.parameters()))

    with watching_logits() as compute:
        found = outcome(stretto.patch)
    torch.testing.assert_close(found, outcome(lambda trainer: trainer), **CLOSE)
    assert operations.count("distillation_backward") == 1 and compute.call_count == 0
    assert (found[0] > 0) == has_labels
