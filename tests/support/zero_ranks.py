"""One rank of test_deepspeed.py, for torchrun. It trains each case and saves what it saw."""

import datetime
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_model

import stretto
from tests.support.models import gemma2, mixtral, with_lora
from tests.support.ranks import STEPS, share_of_batch, watching
from tests.support.training import tiny

# The model and the stage. Loading in partitions replaces `F.linear` for good, so those cases come last.
CASES = {
    "stage 2": (tiny, 2),
    "stage 3": (tiny, 3),
    "stage 3, patched last": (tiny, 3),
    "stage 3, patched after two steps": (tiny, 3),
    "stage 3, own loss": (tiny, 3),
    "stage 3, experts": (lambda: tiny(mixtral), 3),
    "stage 3, lora": (lambda: with_lora(tiny()), 3),
    "stage 3, trl": (tiny, 3),
    "stage 3, loaded in partitions": (tiny, 3),
    "stage 3, loaded in partitions, tied and checkpointed": (lambda: tiny(gemma2), 3),
}


def config_of(stage):
    # By default weights as small as these would stay gathered.
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {**zero, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6},
        "zero_allow_untested_optimizer": True,
    }


def loaded_in_partitions(model):
    from transformers import AutoModelForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        save_model(model, f"{folder}/model.safetensors", metadata={"format": "pt"})
        _in_force = HfDeepSpeedConfig(config_of(3))
        return AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation=model.config._attn_implementation
        )


def loss_of(name, engine, batch, items):
    if "own loss" not in name:
        options = {"fused_lm_head": True} if "trl" in name else {}
        return engine(**batch, num_items_in_batch=items, use_cache=False, **options).loss
    logits = engine(batch["input_ids"], use_cache=False).logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="sum") / items


def observe(deepspeed, name):
    build, stage = CASES[name]
    model = loaded_in_partitions(build()) if "partitions" in name else build()
    if "checkpointed" in name:
        model.gradient_checkpointing_enable()
    if "patched" not in name:
        stretto.patch(model)
    if "trl" in name:
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
    trained = {key: each for key, each in model.train().named_parameters() if each.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0.05)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config_of(stage))[0]
    if "patched last" in name:
        stretto.patch(model)
    steps, rank, ranks = [], dist.get_rank(), dist.get_world_size()
    with watching() as seen, warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", stretto.FusionWarning)
        for step in range(STEPS):
            if step == 2 and "after two steps" in name:
                stretto.patch(model)
            loss = loss_of(name, engine, *share_of_batch(step, "cpu", rank, ranks))
            engine.backward(loss * ranks)
            found = {key: deepspeed.utils.safe_get_full_grad(each).clone() for key, each in trained.items()}
            dist.all_reduce(total := loss.detach().clone())
            steps.append({"loss": total, **found})
            engine.step()
    seen["results"] = {key: torch.stack([step[key] for step in steps]) for key in steps[0]}
    seen["warnings"] = [str(each.message) for each in warned if each.category is stretto.FusionWarning]
    seen["gathered"] = sum(each.numel() for each in model.parameters())
    seen["report"] = str(stretto.explain(model)) if rank == 0 else None
    engine.destroy()
    return seen


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    import deepspeed

    # Otherwise it compiles collectives of its own.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    seen = {name: observe(deepspeed, name) for name in CASES}
    torch.save(seen, Path(folder, f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
