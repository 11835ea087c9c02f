"""A script that steps Muon on four CPU ranks in each layout, and saves each rank's results."""

import copy
import datetime
import itertools
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from stretto._core import runtime
from stretto.optim import Muon, parameter_groups

RANKS, STEPS = 4, 2
LAYOUTS = ["ddp", "fsdp on two", "fsdp", "hybrid", "columns"]
SHORT_OF_MEMORY = ["ddp", "fsdp", "hybrid"]
# Some of these shapes leave a rank without rows, and one part of `merged` straddles two ranks.
SHAPES = {"merged": (22, 16), "experts": (3, 16, 24), "few": (2, 16), "gain": (16,)}
SHAPES |= {f"square{number}": (16, 16) for number in range(5)}
MATRICES = 2 + 3 + 1 + 5


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        for name, shape in SHAPES.items():
            setattr(self, name, nn.Parameter(torch.randn(shape)))

    def forward(self, seeds):
        def weights(seed, like):
            return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))

        terms = [(each.sin() * weights(seed, each)).sum() for seed in seeds for each in self.parameters()]
        return sum(terms) / len(seeds)


def optimizer_for(model, **options):
    return Muon(parameter_groups(model, splits={"merged": (14, 8)}), 0.05, **options)


def train(model, optimizer, rank=0, ranks=1):
    for step in range(STEPS):
        optimizer.zero_grad()
        model(list(range(4 * step, 4 * step + 4))[rank::ranks]).backward()
        optimizer.step()


def train_split_by_columns(mesh):
    """A layout that is neither DDP's nor FSDP2's."""
    whole, model = Model(), Model()
    for name, parameter in whole.named_parameters():
        setattr(model, name, nn.Parameter(distribute_tensor(parameter.detach(), mesh, [Shard(-1)])))
    optimizer = optimizer_for(model)
    for step in range(STEPS):
        whole.load_state_dict({name: each.full_tensor() for name, each in model.state_dict().items()})
        gradients = torch.autograd.grad(whole(range(4 * step, 4 * step + 4)), list(whole.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = distribute_tensor(gradient, mesh)
        optimizer.step()
    return model, optimizer


def train_in(layout, line, grid):
    if layout == "columns":
        return train_split_by_columns(line)
    model, rank, ranks = Model(), dist.get_rank(), RANKS
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp on two":
        torch.distributed.fsdp.fully_shard(model, mesh=grid["shards"])
        rank, ranks = rank % 2, 2
    else:
        torch.distributed.fsdp.fully_shard(model, mesh=line if layout == "fsdp" else grid)
    # With no workspace the matrices cannot be batched, so the step has several buckets.
    optimizer = optimizer_for(model, process_group=dist.group.WORLD, workspace_bytes=0)
    train(model, optimizer, rank, ranks)
    return model, optimizer


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def results(model, optimizer):
    states = [optimizer.state[each] for each in model.parameters()]
    buffers = [state.get("momentum_buffer", state.get("exp_avg")) for state in states]
    return [whole(each) for each in (*model.parameters(), *buffers)]


def matrices_orthogonalised(calls):
    total = 0
    for _, _, arguments in (call.args for call in calls):
        parts = arguments.get("splits") or len(arguments["split_rows"])
        for stack in arguments.get("gradients", arguments.get("updates", [])):
            total += parts * stack.shape[:-2].numel() if stack.numel() else 0
    return total


def steps_short_of_memory(model, optimizer):
    """Rank 1 fails each of its allocations in turn, until a step needs no more than it is allowed.

    Returns each failed step's error, and whether that step left this rank as it was.
    """

    def held():
        states = [each for state in optimizer.state.values() for each in state.values()]
        tensors = [*model.parameters(), *states]
        return [(each.to_local() if hasattr(each, "to_local") else each).detach() for each in tensors]

    def failing(*arguments):
        if dist.get_rank() == 1 and next(countdown) == 0:
            raise torch.OutOfMemoryError
        return allocate(*arguments)

    before, allocate, outcomes = copy.deepcopy(held()), runtime.allocate, []
    with mock.patch.object(runtime, "allocate", failing):
        for allowed in itertools.count():
            countdown = itertools.count(allowed, -1)
            try:
                optimizer.step()
            except RuntimeError as error:
                outcomes.append((repr(error), all(map(torch.equal, held(), before))))
            else:
                return outcomes, not all(map(torch.equal, held(), before))


def main(rank, folder):
    store, timeout = dist.FileStore(str(folder / "store"), RANKS), datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    line = init_device_mesh("cpu", (RANKS,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    seen = {}
    for layout in LAYOUTS:
        model, optimizer = train_in(layout, line, grid)
        found = copy.deepcopy(results(model, optimizer))
        with mock.patch.object(runtime, "launch", wraps=runtime.launch) as launch:
            optimizer.step()
        seen[layout] = (found, matrices_orthogonalised(launch.call_args_list))
        if layout in SHORT_OF_MEMORY:
            seen[layout, "short of memory"] = steps_short_of_memory(model, optimizer)
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks do not have to import PyTorch again.
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), RANKS, start_method="fork")
