"""A benchmark harness that runs on the CPU, and tiny workloads for it."""

import contextlib
import dataclasses
import time

import torch
from torch.nn.attention import SDPBackend

from bench.harness.harness import Harness
from bench.harness.sections import SECTIONS
from bench.harness.workloads import Gemm, Mixture, Model
from bench.models import architectures, batches, encoders, families, qlora, small
from bench.ops.attention import attention, masks, mods, paged, proposals, schedules
from bench.ops.linear import beside_nccl, latency, nvfp4
from bench.ops.muon import convergence, polar
from bench.ops.recurrent import calls
from bench.serving import decode, throughput
from examples import attention_variants, demo, nanogpt
from stretto._schedule.kernels import Kernel

LLAMA = Model(
    width=64,
    mlp_width=256,
    heads=2,
    kv_heads=1,
    head_size=64,
    batch=2,
    sequence=8,
    layers=2,
    vocabulary=96,
    tied=True,
)

MIXTURE = Mixture(tokens=32, width=64, inner_width=32, experts=4, top_k=2)
TRAINING = convergence.Workload(
    dataclasses.replace(demo.CPU, width=64, layers=1, batch=1, length=8), 2, 1, demo.__doc__
)
TINY = {
    **dict.fromkeys(SECTIONS, LLAMA),
    **dict.fromkeys(("moe", "moe-ranks", "moe-packing"), MIXTURE),
    "attention": attention.Workload(2, 24, 4, 2, 16),
    "attention-mods": mods.Workload(attention_variants.relative_bias, 1, 24, 2, 16),
    "attention-masks": mods.Workload(masks.causal_alone, 1, 24, 2, 16),
    "paged": paged.Workload(2, 128, 4, 2, 16, layers=2),
    "schedules": schedules.Workload("64", "heavy", length=24, heads=2),
    "proposals": proposals.Workload(Kernel("forward", "64"), 1, (proposals.Shape(1, 2, 1, 24, True),)),
    "recurrent": calls.Workload(calls.gated_delta_net, 1, 12, 1, 2, 8, 16),
    "distillation": (LLAMA, 0.5),
    "batches": batches.Workload(LLAMA, ((5, 11),), (8, 3)),
    "families": families.Workload(LLAMA, autocast=True),
    "qlora": qlora.Workload(dataclasses.replace(LLAMA, layers=1), "nvfp4"),
    "architectures": architectures.Workload(
        "phi3",
        {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2},
        batch=2,
        sequence=8,
    ),
    "backend": nanogpt.TINY,
    "encoders": encoders.Workload(
        "bert",
        {"vocab_size": 200, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 1},
        length=16,
        batch=2,
        rows=2,
        texts=12,
    ),
    "polar": polar.Workload(2, 24, 40),
    **dict.fromkeys(("convergence", "fp8-convergence"), TRAINING),
    "gemm": Gemm(24, 128, 64),
    "beside-nccl": beside_nccl.Workload(Gemm(24, 128, 64)),
    "fp8-gemm": Gemm(256, 128, 384),
    "fp8-moe": MIXTURE._replace(width=128, inner_width=128),
    "nvfp4": nvfp4.Workload(32, 64, tokens=(3,), copies=2),
    "small": small.Workload(dataclasses.replace(LLAMA, batch=1), prompt_tokens=4, new_tokens=3),
    "decode": decode.Workload(LLAMA, 2, cached=64, steps=2, read_bytes=1 << 12),
    "throughput": throughput.Workload(LLAMA, 2, 5, 4, (("num_blocks", 4), ("max_batch_tokens", 16))),
    "tiles": [dataclasses.replace(LLAMA, batch=1, sequence=13)],
    "latency": latency.WORKLOADS["residual_norm"]._replace(calls=1),
}


@dataclasses.dataclass(frozen=True)
class CpuHarness(Harness):
    device: str = "cpu"
    rounds: int = 1
    window_ms: float = 0.01
    fake_liger: object = None
    fake_torchao: object = None
    fake_recurrences: object = None
    attention = (SDPBackend.FLASH_ATTENTION,)

    def card(self):
        return "no card"

    def milliseconds(self, work, calls):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) * 1e3

    def sm_cycles_per_ms(self, work):
        return 1e6

    def peak_gib(self, work):
        work()
        return 1.0

    def compile(self, function, mode=None, backend=None):
        return function

    def replayed(self, work):
        return work

    def liger(self):
        return self.fake_liger

    def recurrences(self, module):
        return self.fake_recurrences

    def torchao(self):
        return self.fake_torchao

    def scaled_gemm(self, a, a_scales, b, b_scales):
        def values(codes, scales):
            by_row = scales.repeat_interleave(len(codes) // len(scales), 0)
            return codes.view(torch.float8_e4m3fn).float() * by_row.repeat_interleave(128, 1)

        return lambda: (values(a, a_scales) @ values(b, b_scales).T).bfloat16()

    def holding_sms(self, count):
        return contextlib.nullcontext()

    def keep_busy(self): ...

    def release_memory(self): ...

    def compile_ahead(self, kernels): ...
