"""What the tests of trainers and of several ranks share. Nothing here needs a network."""

import contextlib
import gc
import os
from unittest import mock

import torch

from stretto.hf._logit_values import HeadCall
from tests.support.models import llama

VOCABULARY = 136


def tiny(family=llama, *place, **changes):
    """A tiny model, with the same weights on every call."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    return family(*place, **{**sizes, "vocab_size": VOCABULARY, **changes})


def examples(count, length=24, vocabulary=VOCABULARY):
    """Training examples with different numbers of labels, so that a mean of means would give a wrong loss."""
    ids = torch.randint(3, vocabulary, (count, length), generator=torch.Generator().manual_seed(1))
    prompts = 1 + 5 * torch.arange(count)[:, None] % (length - 2)
    labels = ids.masked_fill(torch.arange(length) < prompts, -100)
    return [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)]


def trainer_options(folder, **changes):
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
    # Unlike Adam, SGD without clipping shows a gradient that is wrong by a factor.
    optimizer = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 1e9}
    return {"output_dir": str(folder), "use_cpu": True, **quiet, **sizes, **optimizer, **changes}


@contextlib.contextmanager
def isolated_trainers():
    """Trainers report their use to the Hub, and leave settings in the environment and in a singleton."""
    import accelerate

    offline = mock.patch.multiple(
        "huggingface_hub.constants", HF_HUB_OFFLINE=True, HF_HUB_DISABLE_TELEMETRY=True
    )
    # They also collect garbage several times, which would visit all that earlier tests have left.
    gc.freeze()
    with offline, mock.patch.dict(os.environ):
        yield
    gc.unfreeze()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@contextlib.contextmanager
def watching_logits():
    """Gives a mock whose `call_count` is how often lazy logits have been computed."""
    with mock.patch.object(HeadCall, "product", autospec=True, side_effect=HeadCall.product) as compute:
        yield compute
