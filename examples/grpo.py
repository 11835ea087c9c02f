"""Trains a chat model with GRPO to answer sums with just the number. Its rollouts come from `stretto.Engine`.

python examples/grpo.py [MODEL] [--steps N]
"""

import argparse
import random
from typing import Any

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

import stretto


def sums(count: int) -> Dataset:
    generator = random.Random(0)
    pairs = [(generator.randrange(20), generator.randrange(20)) for _ in range(count)]
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
            for a, b in pairs
        ]
    )


def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float | None]:
    """A right answer earns one, and each character costs a little."""
    texts = [completion[0]["content"] for completion in completions]
    return [(wanted in text) - len(text) / 100 for text, wanted in zip(texts, answer, strict=True)]


def trainer_for(model: Any, tokenizer: Any, **changes: Any) -> GRPOTrainer:
    engine = stretto.Engine(
        model
    )  # It patches the model, and reads whatever weights that has at each rollout.
    with torch.autocast(model.device.type, torch.bfloat16):
        print(engine.explain())
    options = {
        "learning_rate": 1e-5,
        "max_completion_length": 16,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": model.device.type != "cuda",
    }
    return GRPOTrainer(
        model,
        reward,
        GRPOConfig(**{**options, **changes}),
        train_dataset=sums(256),
        processing_class=tokenizer,
        rollout_func=engine.rollout,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    # The weights are fp32, so that small updates are not rounded away. The trainer computes in bf16.
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    trainer_for(model, AutoTokenizer.from_pretrained(arguments.model), max_steps=arguments.steps).train()


if __name__ == "__main__":
    main()
