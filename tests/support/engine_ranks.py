"""One rank of tests/serving/test_ranks.py. It serves each folder, and saves what it saw."""

import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import stretto
from tests.support.serving import served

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


def under_fsdp2():
    """Each rank has another length. Returns its log-probabilities, and those of training."""
    model = served(dtype=torch.float32)
    engine, policy = stretto.Engine(model), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for each in (*model.model.layers, model):
        fully_shard(each, mp_policy=policy)
    (result,) = engine.generate(PROMPTS[0], 2 + dist.get_rank())
    ids = torch.tensor([PROMPTS[0] + result.token_ids])
    logprobs = model(ids[:, :-1], use_cache=False).logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])
    return result.logprobs, logprobs.flatten()[2:].tolist()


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
    seen["fsdp2"] = under_fsdp2()
    torch.save(seen, Path(output, f"{rank}.pt"))
    torch.save(outlive_the_last_rank(folders[0]), Path(output, f"{rank}-errors.pt"))
    os._exit(0)  # The groups cannot be shut down in order without the last rank.


if __name__ == "__main__":
    main(*sys.argv[1:])
