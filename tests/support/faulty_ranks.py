"""A script in which two data-parallel ranks share one GPU, and one has a fault that only the GPU sees."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import stretto
from stretto.optim import Muon
from tests.support.optimizers import snapshot

RANKS, TOKENS, WIDTH, EXPERTS = 2, 32, 64, 4
FAULTS = ["label", "expert"]
OPTIMIZERS = {
    "foreach": torch.optim.AdamW,
    "fused": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "muon": Muon,
    "shared muon": lambda parameters: Muon(parameters, process_group=dist.group.WORLD),
}


def run(fault, make_optimizer):
    """Returns the error, the state before the faulty step, that after it, and that after one more."""
    torch.manual_seed(0)
    shapes = [(WIDTH, WIDTH), (EXPERTS, 2 * WIDTH, WIDTH), (EXPERTS, WIDTH, WIDTH), (256, WIDTH)]
    weights = [nn.Parameter(torch.randn(shape, device="cuda").bfloat16() / 8) for shape in shapes]
    optimizer = make_optimizer(weights)
    torch.manual_seed(dist.get_rank())
    x, scores = torch.randn(TOKENS, WIDTH, device="cuda").bfloat16(), torch.rand(TOKENS, 1, device="cuda")
    good = {
        "expert": torch.randint(EXPERTS, (TOKENS, 1), device="cuda"),
        "label": torch.randint(256, (TOKENS,), device="cuda"),
    }
    bad = {**good, fault: good[fault].clone()}
    if dist.get_rank() == 1:
        bad[fault][5] = 999

    def step(batch, cycles=0):
        optimizer.zero_grad()
        torch.cuda._sleep(cycles)
        hidden = stretto.moe(x @ weights[0].T, batch["expert"], scores, *weights[1:3])
        stretto.linear_cross_entropy(hidden, weights[3], batch["label"]).backward()
        for each in weights:
            dist.all_reduce(each.grad)
        optimizer.step()

    for _ in range(2):
        step(good, 1)
    before, error = snapshot(optimizer), None
    try:
        step(bad, 5 * 10**8)
        stretto.check()
    except (IndexError, RuntimeError) as raised:
        error = repr(raised)
    after = snapshot(optimizer)
    step(good)
    stretto.check()
    return error, before, after, snapshot(optimizer)


def main(rank, folder):
    store, timeout = dist.FileStore(str(folder / "store"), RANKS), datetime.timedelta(minutes=1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    seen = {(fault, name): run(fault, make) for fault in FAULTS for name, make in OPTIMIZERS.items()}
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), RANKS)
