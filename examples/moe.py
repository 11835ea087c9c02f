"""Trains a small mixture of experts whose experts are divided among the ranks.

torchrun --nproc-per-node 2 examples/moe.py           # CPUs over gloo, or a GPU each over NCCL
torchrun --nproc-per-node 8 examples/moe.py --time    # then times one large layer with each transport
"""

import argparse
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import stretto

LAYERS, BATCH = 2, 512
SIZES: dict[str, Any] = {"hidden": 64, "intermediate": 128, "experts": 8, "top_k": 2}
# The benchmark's first shape, with its tokens on every rank.
TIMED: dict[str, Any] = {"tokens": 16384, "hidden": 2048, "intermediate": 768, "experts": 128, "top_k": 8}


class SparseLayer(nn.Module):
    """Every rank has the whole router, and its own share of the experts."""

    def __init__(self, context: stretto.MoEContext, rank: int) -> None:
        super().__init__()
        self.context = context
        width, inner, experts = SIZES["hidden"], SIZES["intermediate"], SIZES["experts"]
        self.router = nn.Linear(width, experts, bias=False)
        # Drawing all experts gives the same model on any number of ranks. A large model would not.
        w13, w2 = (
            torch.randn(experts, 2 * inner, width) / width**0.5,
            torch.randn(experts, width, inner) / inner,
        )
        self.w13, self.w2 = (nn.Parameter(each.chunk(context.plan.ranks)[rank].clone()) for each in (w13, w2))

    def forward(self, x: Tensor) -> Tensor:
        normalised = F.rms_norm(x, x.shape[-1:])
        logits, ids = self.router(normalised).topk(SIZES["top_k"])
        return x + stretto.moe(normalised, ids, logits.softmax(-1), self.w13, self.w2, context=self.context)


def train(group: dist.ProcessGroup | None, device: torch.device, steps: int) -> list[float]:
    """Learns to add a sine. Returns the losses on the batches of all ranks together."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    plan = stretto.plan_moe(tokens=BATCH // ranks, ranks=ranks, layers=LAYERS, dtype=dtype, **SIZES)
    context = stretto.MoEContext(plan, group, device=device)
    if rank == 0:
        print(context)
    torch.manual_seed(0)
    layers = [SparseLayer(context, rank) for _ in range(LAYERS)]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=3.0, momentum=0.9)

    losses = []
    for _ in range(steps):
        x = torch.randn(BATCH, SIZES["hidden"]).chunk(ranks)[rank].to(device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            # An expert's gradient is already the sum over every rank's tokens. So the mean over ranks
            # is taken here, in the loss, and only what all ranks hold is summed below.
            loss = F.mse_loss(model(x), x + x.sin()) / ranks
        optimizer.zero_grad()
        loss.backward()
        if group is not None:
            gradients = [layer.router.weight.grad for layer in layers]
            for shared in (loss.detach(), *(each for each in gradients if each is not None)):
                dist.all_reduce(shared, group=group)
        optimizer.step()
        losses.append(loss.item())
    return losses


def time_layer(group: dist.ProcessGroup, device: torch.device, transport: str) -> str:
    """Forward and backward, as the slowest rank sees it."""
    sizes = TIMED if device.type == "cuda" else {"tokens": BATCH, **SIZES}
    plan = stretto.plan_moe(ranks=group.size(), layers=2, most_load=1.25, **sizes)
    context = stretto.MoEContext(plan, group, device=device, transport=transport)
    tokens, width, inner, own = (
        plan.tokens,
        sizes["hidden"],
        sizes["intermediate"],
        plan.experts // plan.ranks,
    )
    torch.manual_seed(group.rank())

    def leaf(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=device, dtype=torch.bfloat16) * scale).requires_grad_()

    x, scores, dy = leaf(tokens, width), leaf(tokens, plan.top_k), leaf(tokens, width).detach()
    w13, w2 = leaf(own, 2 * inner, width, scale=width**-0.5), leaf(own, width, inner, scale=inner**-0.5)
    ids = torch.randn(tokens, plan.experts, device=device).topk(plan.top_k).indices
    calls, windows = 20 if device.type == "cuda" else 1, []
    for _ in range(6):
        dist.barrier(group)
        start = time.perf_counter()
        for _ in range(calls):
            y = stretto.moe(x, ids, scores, w13, w2, context=context)
            gradients = torch.autograd.grad(y, (x, scores, w13, w2), dy)
        stretto.check()
        windows.append((time.perf_counter() - start) / calls * 1e3)
    slowest = torch.tensor(statistics.median(windows[1:]), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    norms = ", ".join(f"{each.norm(dtype=torch.float32):.4g}" for each in (y, *gradients))
    return (
        f"{context.transport or 'one rank'}: {slowest:.3f} ms for {sizes}; norms of y and gradients {norms}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--time", action="store_true", help="also time one layer with each transport")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 examples/moe.py")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")
    group: Any = dist.group.WORLD

    lines = [
        f"step {step}: loss {loss:.6f}" for step, loss in enumerate(train(group, device, arguments.steps))
    ]
    lines = lines[::10]
    if arguments.time:
        # "auto" takes peer memory where that is possible. The context above says why, if it is not.
        lines += [time_layer(group, device, transport) for transport in ("auto", "all_to_all")]
    if group.rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
