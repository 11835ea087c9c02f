"""A whole model's forward and backward pass, against torch.compile on each layer and head plus loss."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, LlamaConfig

import stretto
from bench.race import peak_gib, race, require_close
from bench.workloads import BATCH, LLAMAS, SEQUENCE

Loss = Callable[[Tensor], Tensor]


def build(name: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(
            LlamaConfig(**LLAMAS[name], use_cache=False), dtype=torch.bfloat16
        )


def own_loss(model: Any) -> Loss:
    return lambda ids: model(ids, labels=ids).loss


def compiled_loss(model: Any) -> Loss:
    for module in (*model.model.layers, model.model.norm):
        module.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def head_and_loss(hidden: Tensor, labels: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(hidden), labels, model.config.vocab_size)

    return lambda ids: head_and_loss(model.model(ids).last_hidden_state, ids)


def stepper(model: Any, loss_of: Loss, ids: Tensor) -> Callable[[], list[Tensor]]:
    """The step returns the loss and the gradients, and leaves none on the model."""

    def step() -> list[Tensor]:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            loss = loss_of(ids)
        loss.backward()
        found = [loss.detach(), *(parameter.grad for parameter in model.parameters())]
        model.zero_grad()
        return found

    return step


def measure(name: str) -> dict[str, Any]:
    eager = build(name)
    compiled, patched = copy.deepcopy(eager), stretto.patch(copy.deepcopy(eager))
    ids = torch.randint(eager.config.vocab_size, (BATCH, SEQUENCE), device="cuda")
    steps = {
        "eager": stepper(eager, own_loss(eager), ids),
        "compiled": stepper(compiled, compiled_loss(compiled), ids),
        "stretto": stepper(patched, own_loss(patched), ids),
    }
    # Two bf16 runs differ by a few percent in their gradients. The tests compare with fp64.
    pairs = zip(steps["stretto"](), steps["compiled"](), strict=True)
    errors = [
        require_close(f"{name}: loss or gradient {i}", *pair, 0.1 if i else 1e-3)
        for i, pair in enumerate(pairs)
    ]
    del pairs

    times = race({**steps, "compiled again": steps["compiled"]}, rounds=5)
    return {
        "workload": name,
        **{f"{contender} ms": times[contender] for contender in steps},
        "speed-up over compiled": times["compiled"] / times["stretto"],
        "noise": times["compiled"] / times["compiled again"],
        **{f"{contender} GiB": peak_gib(step) for contender, step in steps.items()},
        "largest gradient difference": max(errors),
    }


WORKLOADS = tuple(LLAMAS)
