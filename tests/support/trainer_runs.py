"""Data for TRL's trainers, and comparisons of two trainers' runs."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import stretto
from tests.support.training import VOCABULARY, examples

CLOSE = {"rtol": 1e-4, "atol": 2e-5}
TIMINGS = ("runtime", "second", "flos", "time")


def figures(trainer):
    return [
        {name: float(value) for name, value in entry.items() if not any(part in name for part in TIMINGS)}
        for entry in trainer.state.log_history
    ]


def assert_same_run(found, wanted):
    assert sum("loss" in entry for entry in figures(wanted)) == 4
    torch.testing.assert_close(figures(found), figures(wanted), **CLOSE)
    torch.testing.assert_close(found.model.state_dict(), wanted.model.state_dict(), **CLOSE)


def assert_same_losses_in_bf16(found, wanted):
    losses = [[entry["loss"] for entry in figures(each) if "loss" in entry] for each in (found, wanted)]
    assert len(losses[1]) == 4
    assert losses[0] == pytest.approx(losses[1], rel=2**-8)


def all_fused(model):
    return all(part.fused and "stock" not in part.detail for part in stretto.explain(model).parts)


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(3, VOCABULARY))]
    plain = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    plain.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def texts(*columns):
    """Of unequal lengths, so batches are padded."""
    import datasets

    def text(row, column):
        words = examples(16)[row]["input_ids"][8 * column :][: 2 + (row + column) % 7]
        return "".join(f" w{word}" for word in words.tolist()) + " "

    return datasets.Dataset.from_dict(
        {name: [text(row, column) for row in range(16)] for column, name in enumerate(columns)}
    )
