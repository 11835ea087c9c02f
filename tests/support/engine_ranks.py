"""One rank of tests/serving/test_ranks.py. It serves each folder, and saves what it saw."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import stretto

PROMPTS = [[5, 6, 7], list(range(3, 73))]
OPTIONS = {"max_tokens": 5, "seed": 0}


def observe(folder):
    engine = stretto.Engine(folder, cache_bytes=1 << 20, speculate=2, group=dist.group.WORLD)
    seen = {"results": engine.generate(PROMPTS, **OPTIONS), "scores": engine.score(PROMPTS[1])}
    seen["bytes"] = sum(each.nbytes for each in engine._served.model.parameters())
    seen["report"] = engine.explain()
    try:
        engine.generate([[10**6]])
    except ValueError as error:
        seen["error"] = str(error)
    if dist.get_rank() == 0:
        seen["streamed"] = [
            token for part in engine.stream(PROMPTS[0], **OPTIONS) for token in part.token_ids
        ]
        engine.close()
    else:
        engine.follow()
    return seen


def outlive_the_last_rank(folder):
    engine, errors = stretto.Engine(folder, cache_bytes=1 << 20, group=dist.group.WORLD), []
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(0)
    for _ in range(2 if dist.get_rank() == 0 else 1):
        try:
            engine.generate(PROMPTS)
        except RuntimeError as error:
            errors.append(str(error))
    return errors


def main(output, rank, count, *folders):
    warnings.simplefilter("error", stretto.FusionWarning)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count)
    dist.init_process_group("gloo", f"file://{output}/store", rank=int(rank), world_size=int(count))
    seen = {Path(each).name: observe(each) for each in folders}
    torch.save(seen, Path(output, f"{rank}.pt"))
    torch.save(outlive_the_last_rank(folders[0]), Path(output, f"{rank}-errors.pt"))
    os._exit(0)  # The groups cannot be shut down in order without the last rank.


if __name__ == "__main__":
    main(*sys.argv[1:])
