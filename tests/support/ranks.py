"""One rank of test_distributed.py, for torchrun. It trains each case and saves what it saw."""

import contextlib
import datetime
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import stretto
from stretto._core import runtime
from tests.support.models import gemma2, llama, mixtral, qwen3, with_lora
from tests.support.operations import label_of
from tests.support.training import examples, tiny, trainer_options, watching_logits

STEPS, ROWS = 4, 4
BF16 = torch.bfloat16


def ddp(**options):
    return lambda model, mesh: DistributedDataParallel(model, **options)


def fsdp(group=lambda model: [], *, narrow=False, **group_options):
    """Makes each layer an FSDP2 unit, and the modules that `group` returns one more."""

    def wrap(model, mesh):
        inner = MixedPrecisionPolicy(BF16, torch.float32, BF16) if narrow else MixedPrecisionPolicy()
        for layer in model.get_decoder().layers:
            fully_shard(layer, mesh=mesh, mp_policy=inner)
        if group(model):
            fully_shard(group(model), mesh=mesh, mp_policy=inner, **group_options)
        outer = MixedPrecisionPolicy(inner.param_dtype, inner.reduce_dtype)
        return fully_shard(model, mesh=mesh, mp_policy=outer)

    return wrap


def changed_in_place(model, mesh):
    """Modifies each unit's output in place. That must not drop the hook that gathers its weights again."""
    for unit in (*model.model.layers, model.model.norm, model.lm_head, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    for unit in (*model.model.layers, model.model.norm):
        unit.register_forward_hook(lambda module, inputs, output: output.mul_(1))
    return model


def root_that_reshards(model, mesh):
    fully_shard(model.lm_head, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def alone(model):
    return [model.lm_head]


def with_norm(model):
    return [model.get_decoder().norm, model.lm_head]


def with_norm_and_embeddings(model):
    return [*with_norm(model), model.get_input_embeddings()]


def tensor_parallel(model, mesh):
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(model.model.layers[0].mlp, mesh, plan)
    return parallelize_module(model, mesh, {"lm_head": ColwiseParallel(output_layouts=Replicate())})


def split_layers(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def split_with_a_hook_on_one_rank(model, mesh):
    if dist.get_rank() == 0:
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    return split_layers(model, mesh)


def split_and_sharded(model, mesh):
    grid = init_device_mesh(mesh.device_type, (1, mesh.size()), mesh_dim_names=("shards", "parts"))
    return fsdp()(split_layers(model, grid["parts"]), grid["shards"])


def checkpointed(wrap):
    def enable_and_wrap(model, mesh):
        model.gradient_checkpointing_enable()
        return wrap(model, mesh)

    return enable_and_wrap


def patched_last(wrap):
    def shard_and_patch(model, mesh):
        model.gradient_checkpointing_enable()
        return stretto.patch(wrap(stretto.unpatch(model), mesh), strict=mesh.device_type == "cpu")

    return shard_and_patch


def loaded_in_shards(model, mesh, size="fsdp_size"):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as folder:
        # `save_pretrained` would write on the first rank alone.
        model.config.save_pretrained(folder)
        save_model(model, f"{folder}/model.safetensors", metadata={"format": "pt"})
        shards = DistributedConfig(**{size: mesh.size()})
        loaded = AutoModelForCausalLM.from_pretrained(
            folder, distributed_config=shards, attn_implementation=model.config._attn_implementation
        )
    return stretto.patch(
        loaded.to(mesh.device_type), strict=mesh.device_type == "cpu" and size == "fsdp_size"
    )


def split_by_transformers(model, mesh):
    return loaded_in_shards(model, mesh, "tp_size")


def two_heads(family=llama, **changes):
    return tiny(family, num_key_value_heads=2, **changes)


def lora():
    return with_lora(tiny(), target_modules=["q_proj", "down_proj", "lm_head"])


CASES = {
    "ddp": (tiny, ddp()),
    "ddp that finds unused parameters": (lambda: tiny(gemma2), ddp(find_unused_parameters=True)),
    "ddp with a static graph": (tiny, ddp(static_graph=True)),
    "head in the root": (tiny, fsdp()),
    "head alone": (tiny, fsdp(alone)),
    "head with the norm": (tiny, fsdp(with_norm)),
    "outputs changed in place": (tiny, changed_in_place),
    "a root that reshards": (tiny, root_that_reshards),
    "as accelerate ties it": (
        lambda: tiny(gemma2),
        fsdp(with_norm_and_embeddings, reshard_after_forward=False),
    ),
    "lora on a head alone": (lora, fsdp(alone)),
    "bf16": (tiny, fsdp(with_norm, narrow=True)),
    "bf16, stock": (tiny, fsdp(with_norm, narrow=True)),
    "fp8": (tiny, fsdp(with_norm)),
    "patched after sharding": (tiny, patched_last(fsdp(with_norm, reshard_after_forward=False))),
    "loaded in shards": (tiny, loaded_in_shards),
    "loaded in shards, tied": (lambda: tiny(gemma2), loaded_in_shards),
    "trl": (tiny, fsdp(with_norm)),
    "tensor parallel": (tiny, tensor_parallel),
}


def experts_alone(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer.mlp.experts, mesh=mesh)
    return fsdp()(model, mesh)


# The balancing loss of a whole batch is not the mean over its ranks' parts, so these cases train without one.
MIXTURE_CASES = {
    "experts, ddp": (lambda: tiny(mixtral), ddp()),
    "experts in their layer": (lambda: tiny(mixtral), fsdp()),
    "experts alone": (lambda: tiny(mixtral), experts_alone),
}
CASES |= MIXTURE_CASES
# Every rank of these gets the whole batch. A launch of their own runs them, which CI leaves out.
SPLIT_CASES = {
    "split": (lambda: two_heads(attention_bias=True, mlp_bias=True), split_layers),
    "split and checkpointed": (lambda: two_heads(gemma2), checkpointed(split_layers)),
    "split and sharded": (two_heads, split_and_sharded),
    "split with a hook": (two_heads, checkpointed(split_with_a_hook_on_one_rank)),
    "split by transformers": (two_heads, split_by_transformers),
    "split by transformers, with head norms": (lambda: two_heads(qwen3), split_by_transformers),
}


def whole_batch(step):
    return torch.utils.data.default_collate(examples(STEPS * ROWS)[step::STEPS])


def share_of_batch(step, device, rank, ranks):
    """Also returns how many labels all ranks have."""
    batch = whole_batch(step)
    own = {name: each[rank::ranks].to(device) for name, each in batch.items()}
    return own, int((batch["labels"][:, 1:] != -100).sum())


def _whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def train(model, device="cpu", rank=0, ranks=1, **options):
    """Trains for a few steps. Returns the losses and gradients, stacked by step, and the last output."""
    steps = []
    for step in range(STEPS):
        own, items = share_of_batch(step, device, rank, ranks)
        model.zero_grad()
        output = model(**own, num_items_in_batch=items, use_cache=False, **options)
        loss = output.loss.detach().clone()
        output.loss.mul_(ranks).backward()  # In place, as Trainer does it.
        if ranks > 1:
            dist.all_reduce(loss)
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        gradients = {name.removeprefix("module."): _whole(each.grad) for name, each in trained.items()}
        steps.append({"loss": loss.cpu(), **gradients})
        torch.optim.SGD(trained.values(), lr=0.05, foreach=False).step()
    return {name: torch.stack([step[name] for step in steps]) for name in steps[0]}, output


@contextlib.contextmanager
def watching():
    """Yields a dictionary that afterwards has the operations that ran and how often logits were computed."""
    seen = {}
    with mock.patch.object(runtime, "launch", wraps=runtime.launch) as launch, watching_logits() as compute:
        yield seen
    calls = [call.args for call in launch.call_args_list]
    seen["operations"] = [label_of(name, arguments) for name, first, arguments in calls if not first.is_meta]
    seen["reads"] = compute.call_count


def observe_trainer(device, folder):
    """Runs Trainer, which by default calls accelerate's `.float()` inside a DDP that clones every output."""
    from transformers import Trainer, TrainingArguments

    losses = []
    with watching() as seen:
        for model in (stretto.patch(tiny()), tiny()):
            arguments = TrainingArguments(**trainer_options(folder, bf16=True, use_cpu=device == "cpu"))
            trainer = Trainer(model, arguments, train_dataset=examples(32))
            trainer.train()
            losses.append([entry["loss"] for entry in trainer.state.log_history[:-1]])
    return {
        **seen,
        "losses": losses,
        "ranks": dist.get_world_size(),
        "wrapper": type(trainer.model_wrapped).__name__,
    }


def observe_fsdp1(device):
    """Trains under FSDP1 with and without `use_orig_params`. Returns the losses, weights and reports."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def run(use_orig_params):
        model = stretto.patch(tiny(gemma2).to(device))
        layers = ModuleWrapPolicy({type(model.model.layers[0])})
        place = torch.device(device) if device == "cpu" else torch.cuda.current_device()
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=layers, use_orig_params=use_orig_params, device_id=place
        )
        reports, losses = [str(stretto.explain(model))], []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step in range(STEPS):
            own, items = share_of_batch(step, device, rank, ranks)
            loss = model(**own, num_items_in_batch=items, use_cache=False).loss
            (loss * ranks).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        dist.all_reduce(totals := torch.stack(losses))
        with FullyShardedDataParallel.summon_full_params(model):
            weights = {name: _whole(each) for name, each in model.named_parameters()}
        return totals.cpu(), weights, [*reports, str(stretto.explain(model))]

    with watching() as seen:
        runs = [run(mode) for mode in (False, True)]
    return {**seen, "runs": runs}


def observe(name, mesh):
    build, wrap = (CASES | SPLIT_CASES)[name]
    device, options = mesh.device_type, {}
    model = build().to(device)
    if "stock" not in name:
        stretto.patch(model, precision="fp8" if name == "fp8" else None)
    if name == "trl":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
        options["fused_lm_head"] = True
    model = wrap(model, mesh).train()
    share = (0, 1) if name in ("tensor parallel", *SPLIT_CASES) else (dist.get_rank(), dist.get_world_size())
    # Only one rank calls `explain`, so the test would hang if that ran a collective.
    reports = [str(stretto.explain(model))] if dist.get_rank() == 0 else []
    with watching() as seen:
        seen["results"], output = train(model, device, *share, **options)
    seen["reports"] = [*reports, str(stretto.explain(model))]
    if name != "trl":
        seen["late logits"] = _whole(output.logits + 0)
        with torch.no_grad():
            batch = {key: each.to(device) for key, each in whole_batch(0).items()}
            seen["prompt logits"] = _whole(model(**batch).logits + 0)
    return seen


def main(device, folder, *names):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=datetime.timedelta(minutes=5))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    others = {"trainer": lambda: observe_trainer(device, folder), "fsdp1": lambda: observe_fsdp1(device)}
    seen = {name: others[name]() if name in others else observe(name, mesh) for name in names}
    torch.save(seen, Path(folder, f"{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
