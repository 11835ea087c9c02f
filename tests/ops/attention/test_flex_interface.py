"""Mods as users reach them: in place of FlexAttention, under torch.compile, and with mistakes."""

import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import checkpoint

import stretto
from stretto import flex_attention as our_flex
from stretto.flex_attention import AuxRequest, and_masks, create_block_mask
from tests.support.attention_cases import assert_close, operands

BF16, FP32 = torch.bfloat16, torch.float32


def causal(b, h, i, j):
    return i >= j


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
def test_a_program_changes_only_its_import(device):
    tensors = [each.detach() for each in operands(device, FP32, queries=150, size=16)]
    slopes, lengths = torch.rand(4, device=device), torch.tensor([150, 90], device=device)

    def program(flex):
        mask_mod = flex.and_masks(causal, lambda b, h, i, j: j < lengths[b])
        mask = flex.create_block_mask(mask_mod, B=2, H=None, Q_LEN=150, KV_LEN=150, device=device)
        score_mod = lambda s, b, h, i, j: s - slopes[h] * (i - j) / 10  # noqa: E731
        out, aux = flex.flex_attention(
            *tensors,
            score_mod,
            mask,
            0.3,
            True,
            kernel_options={"BLOCK_M": 64},
            return_aux=flex.AuxRequest(lse=True),
        )
        return out, aux.lse, *flex.flex_attention(*tensors, enable_gqa=True, return_lse=True)

    for found, wanted in zip(program(our_flex), program(torch_flex), strict=True):
        assert_close("a result", found, wanted.double(), FP32)
    assert our_flex.__all__ == sorted(torch_flex.__all__)
    assert our_flex._mask_mod_signature is torch_flex._mask_mod_signature


def test_attention_takes_flexs_places_too():
    tensors = operands("cpu", FP32, kv_heads=4, queries=20, size=8)
    mod, mask = lambda s, b, h, i, j: s * 2, create_block_mask(lambda b, h, i, j: i != j, 1, 1, 20, 20, "cpu")
    wanted = stretto.attention(*tensors, score_mod=mod, block_mask=mask, scale=0.5)
    assert torch.equal(stretto.attention(*tensors, mod, mask, 0.5), wanted)
    assert torch.equal(stretto.attention(*tensors, None, None, 1.0, mask_mod=mask.mask_mod), wanted)


def sources_of(**options):
    tensors = operands("meta", BF16, kv_heads=4, queries=options.pop("length", 512), size=128)
    found = stretto.kernels(lambda *each: stretto.attention(*each, **options), *tensors)
    return [(kernel.name, kernel.source) for kernel in found.forward + found.backward]


def test_a_changed_number_or_tensor_compiles_nothing():
    def mods(window, slope, size):
        table = torch.randn(4, size, requires_grad=True)
        return {
            "score_mod": lambda s, b, h, i, j: s * slope + table[h, (i - j).clamp(0, size - 1)],
            "mask_mod": lambda b, h, i, j: (i - j < window) & (i // window >= j // window),
        }

    assert sources_of(**mods(5, 1.0, 7)) == sources_of(**mods(4096, 0.37, 300), length=8000)


def test_another_mask_compiles_only_the_small_kernel_that_evaluates_it():
    first, second = sources_of(mask_mod=causal), sources_of(mask_mod=lambda b, h, i, j: (i + h) % 3 != j % 5)
    differing = {one[0] for one, other in zip(first, second, strict=True) if one != other}
    assert differing == {"stretto_attention_mask_cells"}


@pytest.mark.parametrize("size", [128, *[pytest.param(each, marks=pytest.mark.slow) for each in (64, 256)]])
def test_the_tuned_kernels_take_mods_at_full_speed(size):
    tensors = operands("meta", BF16, kv_heads=4, size=size)
    found = stretto.kernels(
        stretto.attention, *tensors, lambda s, b, h, i, j: s + (j - i) * 0.5, mask_mod=causal
    )
    tuned = [each for each in found.forward + found.backward if each.kind == "attention"]
    assert len(tuned) == 2
    for kernel in tuned:
        assert "serialized" not in kernel.compiler_log and "warning" not in kernel.compiler_log
        assert kernel.spill_bytes < 128


def test_a_costly_mod_takes_the_general_path_which_compiles_for_an_older_card():
    rows = torch.randn(200, 32, requires_grad=True)
    tensors = operands("meta", BF16, kv_heads=4)
    found = stretto.kernels(stretto.attention, *tensors, lambda s, b, h, i, j: s + rows[i] @ rows[j])
    assert "`score_mod` takes 256 operations for each score" in found.forward[0].obstacle
    older = stretto.kernels(
        stretto.attention, *tensors, lambda s, b, h, i, j: s + rows[i] @ rows[j], architecture=80
    )
    (of_tables,) = [each for each in older.backward if each.name.endswith("grad_tables")]
    assert "warning" not in of_tables.compiler_log


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.buckets = nn.Parameter(torch.randn(4, 9)), nn.Embedding(3, 4)
        self.register_buffer("spans", torch.tensor([[0, 30], [5, 1000]]))

    def forward(self, query, key, value, mask=None):
        def score_mod(score, b, h, i, j):
            return score + self.bias[h, (i - j).clamp(-4, 4) + 4] * self.buckets(j % 3)[h].tanh()

        def in_span(b, h, i, j):
            span = self.spans[b]
            return (j >= span[0]) & (j < span[1]) & (self.spans[b] != i.unsqueeze(-1)).all(-1)

        length = query.shape[2]
        if mask is None:
            mask = create_block_mask(and_masks(causal, in_span), 2, None, length, length, query.device, 16)
        out, aux = our_flex.flex_attention(
            query, key, value, score_mod, mask, return_aux=AuxRequest(True, True)
        )
        return out.transpose(1, 2).flatten(2), aux.lse.clamp(min=-10), aux.max_scores


def results_of(function, module, tensors, *more):
    out, lse, maxima = function(*tensors, *more)
    trained = [each for each in (*tensors, *module.parameters()) if each.requires_grad]
    return out, lse, maxima, *torch.autograd.grad(out.square().sum() + lse.sum(), trained)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_under_torch_compile(device, backend):
    torch.compiler.reset()
    module = Biased().to(device)
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    for length, is_trained, has_mask in ((40, True, False), (56, True, False), (56, False, True)):
        tensors = [
            each.detach().requires_grad_(is_trained)
            for each in operands(device, FP32, kv_heads=4, queries=length, size=8)
        ]
        masks = [create_block_mask(and_masks(causal), 1, 1, length, length, device)] * has_mask
        for found, wanted in zip(
            *[results_of(each, module, tensors, *masks) for each in (compiled, module)], strict=True
        ):
            torch.testing.assert_close(found, wanted)


def test_a_compiled_mod_may_start_with_a_number():
    torch.compiler.reset()
    tensors, rows = operands("cpu", FP32, kv_heads=4, queries=6, size=8), torch.randn(6, 3)

    def mod(s, b, h, i, j):
        return (
            (1 - s) * (2 - rows[j]).sum()
            + 2 / (j + 1)
            + 7 // (j + 1)
            + 7 % (j + 1)
            + 2**s
            + (3 & j) * (j > 2)
        )

    compiled = torch.compile(our_flex.flex_attention, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*tensors, mod), our_flex.flex_attention(*tensors, mod))


def test_a_compiled_mod_names_what_it_cannot_do_to_a_vector():
    torch.compiler.reset()
    compiled = torch.compile(our_flex.flex_attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="`prod` cannot run in a mod"):
        compiled(
            *operands("cpu", FP32, kv_heads=4, queries=6, size=8), lambda s, b, h, i, j: TABLE[h, i].prod()
        )


def test_a_new_length_does_not_compile_create_block_mask_again():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(create_block_mask, backend=counter, fullgraph=True)
    for length in (40, 50, 70):
        found, wanted = (
            each(causal, 1, 1, length, length, "cpu", 16) for each in (compiled, create_block_mask)
        )
        assert torch.equal(found.to_dense(), wanted.to_dense()) and found.shape == wanted.shape
    assert counter.frame_count == 2


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
def test_under_torch_export(strict):
    module = Biased()
    example, tensors = (
        [each.detach() for each in operands("cpu", FP32, kv_heads=4, queries=20, size=8)] for _ in range(2)
    )
    exported = torch.export.export(module, tuple(example), strict=strict).module()
    torch.testing.assert_close(exported(*tensors), module(*tensors))


def test_under_checkpointing_autocast_and_inference_mode(device):
    module, tensors = Biased().to(device), operands(device, FP32, kv_heads=4, queries=40, size=8)
    wanted = results_of(module, module, tensors)
    found = results_of(lambda *each: checkpoint(module, *each, use_reentrant=False), module, tensors)
    assert all(map(torch.equal, found, wanted))
    with torch.autocast(device, BF16):
        assert_close("out", results_of(module, module, tensors)[0], wanted[0].double(), BF16, 4)
    with torch.inference_mode():
        assert torch.equal(module(*tensors)[0], wanted[0])
        mask = create_block_mask(causal, 1, 1, 40, 40, device)
    assert results_of(module, module, tensors, mask)[-1].isfinite().all()


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_masks_tensors_at_each_replay():
    tensors, end = (
        [each.detach() for each in operands("cuda", BF16, kv_heads=4)],
        torch.tensor(150, device="cuda"),
    )

    def run():
        return stretto.attention(*tensors, mask_mod=lambda b, h, i, j: j < end)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    end.fill_(20)
    graph.replay()
    assert torch.equal(out, run())


@torch.library.custom_op("stretto_tests::tanh", mutates_args=())
def not_a_tanh(x: torch.Tensor) -> torch.Tensor:
    return x + 1


TABLE = torch.randn(4, 6, 6)
UNTRACEABLE = [
    (lambda s, b, h, i, j: s if i > j else -math.inf, "torch.where for `if`"),
    (lambda s, b, h, i, j: s + [1, 2, 3, 4][h], "index tensors, not lists"),
    (lambda s, b, h, i, j: s + math.log(i + 1), "Use PyTorch's functions"),
    (lambda s, b, h, i, j: s - s.amax(), "`amax` cannot run in a mod. Compute a table"),
    (lambda s, b, h, i, j: s + torch.lgamma(s), "`lgamma` cannot run in a mod"),
    (lambda s, b, h, i, j: torch.ops.stretto_tests.tanh(s), "`stretto_tests::tanh` cannot run"),
    (lambda s, b, h, i, j: s + TABLE[h], r"shape \[6, 6\].* Give an index for each dimension"),
    (lambda s, b, h, i, j: s + TABLE[h, i, j, b], "is given 4 indices"),
    (lambda s, b, h, i, j: s + TABLE[h, i, s], r"Cast the index with `.long\(\)`"),
    (lambda s, b, h, i, j: s + TABLE[h, i, : j + 1].sum(), "fixed slices"),
    (lambda s, b, h, i, j: s + TABLE.double()[h, i, j], "Cast it to float32"),
    (lambda s, b, h, i, j: s + TABLE[None, None][0, 0, h, i, j], "Flatten two of them"),
]


@pytest.mark.parametrize(("mod", "way_out"), UNTRACEABLE)
def test_an_untraceable_mod_gets_its_line_and_the_way_out(mod, way_out):
    with pytest.raises(stretto.EpilogueError, match=f"`score_mod` cannot be traced.*{way_out}") as raised:
        stretto.attention(*operands("cpu", FP32, kv_heads=4, queries=6, size=8), mod)
    assert f"{__file__}:{mod.__code__.co_firstlineno}:" in str(raised.value)


def test_an_epilogue_does_not_take_another_librarys_operator_for_pytorchs():
    with pytest.raises(stretto.EpilogueError, match="`stretto_tests::tanh` cannot run in an epilogue"):
        stretto.linear(torch.randn(4, 8), torch.randn(8, 8), lambda acc: torch.ops.stretto_tests.tanh(acc))


def mask_for(queries, keys, batch=None):
    return create_block_mask(causal, batch, None, queries, keys, "cpu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            lambda: {"block_mask": mask_for(128, 256)},
            ValueError,
            "made for 128 queries and 256 keys, but the call has 2 and 2",
        ),
        (lambda: {"block_mask": mask_for(2, 2, 3)}, ValueError, "needs a batch of 1 or 2"),
        (
            lambda: {"block_mask": mask_for(2, 2), "q_offset": 1},
            ValueError,
            "Pass its function as `mask_mod`",
        ),
        (lambda: {"block_mask": mask_for(2, 2), "mask_mod": causal}, ValueError, "`and_masks`"),
        (lambda: {"block_mask": causal}, TypeError, "must be a BlockMask"),
        (lambda: {"mask_mod": torch.ones(2, 2)}, TypeError, "`mask_mod` must be a function"),
        (lambda: {"mask_mod": lambda b, h, i, j: i - j}, TypeError, "must return a comparison"),
        (lambda: {"score_mod": lambda s, b, h, i, j: s + TABLE[h]}, TypeError, "Give an index"),
        (
            lambda: {"score_mod": lambda s, *_: sum(s * (n / 7) for n in range(70))},
            ValueError,
            "uses 71 floats, but may use 64",
        ),
        (lambda: {"return_aux": AuxRequest(), "return_lse": True}, ValueError, "Pass only one"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        stretto.attention(*operands("cpu", FP32, kv_heads=4, queries=2, size=8), **options())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 1, -1, 5, "cpu"), "`Q_LEN` is -1"),
        ((1, 1, 5, 5, "cpu", 0), r"`BLOCK_SIZE` is \(0, 0\)"),
        ((1, 1, 5, 5, "cpu", (1, 2, 3)), "one size or"),
        ((1, 1, 2**27, 2**27, "cpu"), "Raise `BLOCK_SIZE`"),
    ],
)
def test_bad_arguments_of_create_block_mask(arguments, message):
    with pytest.raises(ValueError, match=message):
        create_block_mask(causal, *arguments)
