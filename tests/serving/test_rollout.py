"""In GRPO under TRL, the rollout's log-probabilities and the training pass's differ by exactly zero."""

import pytest
import torch

import stretto
from stretto._serving import rollout
from tests.support.models import gemma2, llama, mixtral, with_lora
from tests.support.serving import byte_tokenizer, served
from tests.support.slow import slow
from tests.support.training import isolated_trainers

pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("error::stretto.FusionWarning")
SIZES = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5, "max_steps": 3}


@pytest.fixture
def trainer_for(tmp_path):
    from examples import grpo

    def build(model, **changes):
        return grpo.trainer_for(model, byte_tokenizer(), output_dir=str(tmp_path), **{**SIZES, **changes})

    with isolated_trainers():
        yield build


@pytest.mark.parametrize(
    ("family", "dtype", "has_lora", "changes"),
    [
        (llama, torch.float32, False, {"temperature": 0.7, "top_p": 0.9}),
        (llama, torch.bfloat16, True, {"bf16": False, "gradient_checkpointing": False}),
        slow(gemma2, torch.bfloat16, False, {"temperature": 1.2}),
        slow(mixtral, torch.bfloat16, False, {}),
        slow(mixtral, torch.float32, False, {}),
    ],
)
def test_the_two_log_probabilities_are_equal(device, trainer_for, family, dtype, has_lora, changes):
    model = served(family, device, dtype)
    trainer = trainer_for(
        with_lora(model, task_type="CAUSAL_LM") if has_lora else model, learning_rate=0.01, **changes
    )
    compute_loss, score, scores, gaps, paddings = (
        trainer.compute_loss,
        trainer._get_per_token_logps_and_entropies,
        [],
        [],
        [],
    )

    def noting_scores(*args, **kwargs):
        scores.append(score(*args, **kwargs))
        return scores[-1]

    def noting_gaps(model, inputs, **kwargs):
        loss = compute_loss(model, inputs, **kwargs)
        gaps.append((scores[-1][0] - inputs["sampling_per_token_logps"])[inputs["completion_mask"].bool()])
        paddings.append(not inputs["prompt_mask"].all())
        return loss

    trainer._get_per_token_logps_and_entropies, trainer.compute_loss = noting_scores, noting_gaps
    before = [each.clone() for each in model.parameters()]
    trainer.train()
    assert len(gaps) == 3 and any(paddings) and torch.cat(gaps).abs().max() == 0
    assert not all(map(torch.equal, before, model.parameters()))
    assert trainer.rollout_func.__self__.statistics()["pages"] == 0


def test_a_rollout_follows_the_trainer(trainer_for):
    trainer = trainer_for(served(), generation_kwargs={"max_new_tokens": 3}, top_k=5)
    first, second = (trainer.rollout_func(["a b", "a b", "c"], trainer) for _ in range(2))
    assert first["prompt_ids"] == trainer._tokenize_prompts(["a b", "a b", "c"])[0]
    assert first["completion_ids"][0] != first["completion_ids"][1] and first != second
    assert [len(each) for each in first["logprobs"]] == [3, 3, 3]
    options = [rollout.options_of(trainer, 0)]
    trainer.state.global_step += 1
    options.append(rollout.options_of(trainer, 0))
    trainer.accelerator.state.process_index += 1
    options.append(rollout.options_of(trainer, 0))
    assert len({each.seed for each in options}) == 3 and options[0].top_k == 5

    with pytest.raises(ValueError, match="would be stale"):
        stretto.Engine(served()).rollout(["a"], trainer)
    with pytest.raises(ValueError, match="part of type 'image'"):
        trainer.rollout_func([[{"role": "user", "content": [{"type": "image"}]}]], trainer)
    trainer.args.generation_kwargs = {"num_beams": 2}
    with pytest.raises(ValueError, match="`generation_kwargs` has 'num_beams'"):
        trainer.rollout_func(["a"], trainer)
