"""`linear`, `mlp` and `moe` with a `precision`, against an fp64 emulation that rounds the same operands."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import stretto
from bench.ops.moe.virtual_ranks import InTurns, virtual_contexts
from tests.support import moe_cases
from tests.support.accuracy import DRAWS, randn, weight
from tests.support.devices import cases
from tests.support.formats import FORMATS, TRAINING, Emulating, assert_errors_alike, error_of
from tests.support.moe_cases import assert_equal, problem, vectors_for, with_gradients
from tests.support.moe_ranks import joined, plan_for, shares_of, whole_problem
from tests.support.precision_cases import mlp_problem, our_mlp, our_moe, plain_mlp

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# The tensor cores sum FP8 products with fewer bits than fp32 has. Wrong blocks or scales give 2e-2 or more.
TIGHT = {"cpu": 1e-5, "cuda": 1e-3}


def emulated(reference, precision):
    def call(*arguments):
        with Emulating(precision):
            return reference(*arguments)

    return call


def in_fp64(function, arguments, dy):
    def widened(tensor):
        wide = tensor.detach().double() if tensor.is_floating_point() else tensor
        return wide.requires_grad_(tensor.requires_grad)

    return with_gradients(function, tree_map_only(torch.Tensor, widened, arguments), dy.double())


def linear_problem(device, dtype, tokens, rows=136, k=200):
    """Tokens differ greatly in magnitude, so that a scale that is shared by the wrong ones shows."""
    sizes = 2 ** torch.randint(-3, 4, (tokens, 1)) * (1 + torch.rand(tokens, 1))
    x, dy = ((torch.randn(tokens, width) * sizes).to(device, dtype) for width in (k, rows))
    return [x.requires_grad_(), weight(rows, k, dtype, device)], dy


def assert_as_emulated(found, wanted):
    for position, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        tolerance = TIGHT[ours.device.type] + torch.finfo(ours.dtype).eps / 2
        assert error_of(ours, theirs) <= tolerance, f"tensor {position} by norm"
        assert (ours - theirs).abs().max() <= 2 * tolerance * theirs.abs().max(), (
            f"tensor {position} at worst"
        )


def assert_linear_is_as_emulated(precision, arguments, dy):
    found = with_gradients(lambda x, w: stretto.linear(x, w, precision=precision), arguments, dy)
    assert_as_emulated(found, in_fp64(emulated(F.linear, precision), arguments, dy))
    return found


@pytest.mark.parametrize("precision", TRAINING)
@pytest.mark.parametrize("tokens", [1, 15, 17, 256, 5743])
def test_any_number_of_tokens(device, precision, tokens):
    (x, w), dy = linear_problem(device, BF16, tokens + 1, rows=128, k=128)
    x.data[-1] = dy[-1] = float("nan")  # What lies beyond the last token must reach no scale and no sum.
    assert_linear_is_as_emulated(precision, [x.detach()[:-1].requires_grad_(), w], dy[:-1])


@cases("precision", both=["fp8"], cpu=["mxfp8"])
@pytest.mark.parametrize(("rows", "k"), [(384, 256), (136, 200), (33, 75), (1, 1)])
def test_any_widths(device, precision, rows, k):
    assert_linear_is_as_emulated(precision, *linear_problem(device, BF16, 150, rows, k))


@cases("precision", slow_on_gpu=["fp8"], cpu=["mxfp8"])
@pytest.mark.parametrize("dtype", [FP16, FP32], ids=str)
def test_other_dtypes(device, precision, dtype):
    (x, w), dy = linear_problem(device, dtype, 150)
    assert_linear_is_as_emulated(precision, [x, w], dy.to(BF16).to(dtype))


@cases("precision", slow_on_gpu=["fp8"], cpu=["mxfp8"])
def test_strides_and_the_general_path(device, precision):
    (x, w), dy = linear_problem(device, BF16, 150)
    arguments = [each.detach().T.contiguous().T.requires_grad_() for each in (x, w)]
    assert_linear_is_as_emulated(precision, arguments, dy.T.contiguous().T)
    with stretto.general_path():
        assert_linear_is_as_emulated(precision, [x, w], dy)


def test_no_tokens(device):
    arguments, dy = linear_problem(device, BF16, 0)
    y, dx, dw = with_gradients(lambda x, w: stretto.linear(x, w, precision="fp8"), arguments, dy)
    assert (y.shape, dx.shape) == ((0, 136), (0, 200)) and not dw.any()


@pytest.mark.parametrize("precision", FORMATS)
@pytest.mark.parametrize("tokens", [3, 150])
def test_inference_with_an_epilogue(device, precision, tokens):
    (x, w), bias = linear_problem(device, BF16, tokens)[0], randn(136, dtype=BF16, device=device)

    def epilogue(z, bias):
        return (z + bias).relu(), z.square().mean(-1)

    with torch.no_grad():
        found = stretto.linear(x, w, epilogue, bias, precision=precision, out_dtype=torch.float32)
        wanted = epilogue(emulated(F.linear, precision)(x.double(), w.double()), bias)
    # NVFP4 may be decoded to bf16 with its outer scale applied.
    assert max(map(error_of, found, wanted)) < (4e-3 if precision == "nvfp4" else TIGHT[device])


def test_autocast_frozen_weights_and_changes_of_precision(device):
    (x, w), dy = linear_problem(device, BF16, 40)
    for precision in ("fp8", None, "mxfp8", "fp8"):
        wanted = with_gradients(lambda x, w, p=precision: stretto.linear(x, w, precision=p), [x, w], dy)
        assert (error_of(wanted[0], x.double() @ w.double().T) > 0.01) == (precision is not None)
        with torch.autocast(device, BF16):
            y = stretto.linear(x.float(), w.detach().float(), precision=precision)
        assert_equal([y, *torch.autograd.grad(y, x, dy)], wanted[:2])


def assert_as_accurate_as_emulated(ours, reference, precision, build):
    runs = []
    for _ in range(DRAWS):
        arguments = build()
        dy = torch.randn_like(arguments[0])
        others = (in_fp64(each, arguments, dy) for each in (emulated(reference, precision), reference))
        runs.append([with_gradients(ours, arguments, dy), *others])
    sides = zip(*runs, strict=True)
    assert_errors_alike(*(dict(enumerate(map(torch.stack, zip(*draws, strict=True)))) for draws in sides))


@cases(
    "precision, dtype, sizes",
    both=[("fp8", BF16, (150, 128, 256)), ("fp8", BF16, (17, 72, 200)), ("mxfp8", BF16, (17, 72, 200))],
    cpu=[(precision, dtype, (65, 75, 33)) for precision in TRAINING for dtype in (FP16, FP32)],
)
def test_mlp(device, precision, dtype, sizes):
    assert_as_accurate_as_emulated(
        our_mlp(precision), plain_mlp, precision, lambda: mlp_problem(device, dtype, *sizes)
    )


@cases(
    "precision, width, inner, vectors",
    both=[(precision, 256, 128, 0) for precision in TRAINING],
    slow_on_gpu=[("fp8", 72, 40, 2)],
    cpu=[("mxfp8", 72, 40, 2)],
)
def test_moe(device, precision, width, inner, vectors):
    def build():
        arguments = problem(device, BF16, 200, width, inner)
        arguments[1][arguments[1] == 2] = -1  # An expert without rows.
        return [*arguments, *vectors_for(arguments[4])[:vectors]]

    assert_as_accurate_as_emulated(our_moe(precision), moe_cases.reference, precision, build)


@cases("precision", slow_on_gpu=["fp8"], cpu=["mxfp8"])
def test_moe_with_an_activation_a_norm_and_transposed_weights(device, precision):
    options = {"activation": lambda gate, up: F.gelu(gate) * up, "norm_eps": 1e-5}

    def build():
        *routed, w13, w2 = problem(device, BF16, 200, 128, 128)
        return [*routed, *(each.detach().mT.contiguous().mT.requires_grad_() for each in (w13, w2))]

    assert_as_accurate_as_emulated(
        our_moe(precision, **options), functools.partial(moe_cases.reference, **options), precision, build
    )


@pytest.mark.parametrize(("gate_layout", "rows"), [("interleaved", 256), ("none", 128)])
def test_moe_in_other_gate_layouts(device, gate_layout, rows):
    options = {"gate_layout": gate_layout, "activation": lambda *parts: F.silu(parts[0]) * parts[-1]}

    def build():
        *routed, w13, w2 = problem(device, BF16, 200, 128, 128)
        return [*routed, w13[:, :rows].detach().contiguous().requires_grad_(), w2]

    assert_as_accurate_as_emulated(
        our_moe("fp8", **options), functools.partial(moe_cases.reference, **options), "fp8", build
    )


@pytest.mark.parametrize("tokens", [0, 1, 15, 17, 5743])
def test_moe_with_any_number_of_tokens(device, tokens):
    """Each expert's rows are padded, in memory that starts as NaN, and the last expert has none."""
    x, ids, *_ = arguments = problem(device, BF16, tokens, 256, 128, experts=3)
    ids.copy_(torch.randint(2, ids.shape))
    dy = torch.randn_like(x)
    found = with_gradients(our_moe("fp8"), arguments, dy)
    assert not found[3][2].any() and not found[4][2].any()
    if tokens == 0:
        assert not found[3].any() and not found[4].any()
        return
    for position, exact in enumerate(in_fp64(moe_cases.reference, arguments, dy)):
        if exact.numel() > 2:  # One token's two scores may have a gradient near zero.
            assert 0.02 < error_of(found[position], exact) < 0.13, position


def test_nvfp4_in_mlp_and_moe(device):
    calls = [
        (our_mlp("nvfp4"), plain_mlp, mlp_problem(device, BF16)),
        (our_moe("nvfp4"), moe_cases.reference, problem(device, BF16, 200, 128, 128)),
    ]
    for ours, reference, arguments in calls:
        wide = [each.double() if each.is_floating_point() else each for each in arguments]
        with torch.no_grad():
            found, theirs, exact = ours(*arguments), emulated(reference, "nvfp4")(*wide), reference(*wide)
        assert 0.75 < error_of(found, exact) / error_of(theirs, exact) < 1.25
        with pytest.raises(ValueError, match=r"'nvfp4', which is for inference.*torch\.no_grad"):
            ours(*arguments)


@cases("precision", both=["fp8"], cpu=["mxfp8"])
@pytest.mark.parametrize("activation_bytes", [0, 2**20], ids=["recomputed", "kept"])
def test_moe_on_a_stack_gives_the_same_bits(device, operations, precision, activation_bytes):
    arguments = problem(device, BF16, 150, 128, 128)
    dy = torch.randn_like(arguments[0])
    plan = stretto.plan_moe(
        tokens=150, hidden=128, intermediate=128, experts=4, top_k=2, activation_bytes=activation_bytes
    )
    found = with_gradients(our_moe(precision, context=stretto.MoEContext(plan, device=device)), arguments, dy)
    assert operations == [f"moe:{precision}", f"moe_backward:{precision}"]
    assert_equal(found, with_gradients(our_moe(precision), arguments, dy))


def test_moe_adds_gradients_to_buffers(device):
    arguments = problem(device, BF16, 150, 128, 128)
    dy, buffers = torch.randn_like(arguments[0]), [torch.ones(w.shape, device=device) for w in arguments[3:]]
    our_moe("fp8", add_gradients_to=buffers)(*arguments).backward(dy)
    for buffer, wanted in zip(buffers, with_gradients(our_moe("fp8"), arguments, dy)[3:], strict=True):
        assert error_of(buffer - 1, wanted) < 4e-3


@cases("precision", slow_on_gpu=["fp8"], cpu=["mxfp8"])
def test_moe_over_ranks(device, precision):
    arguments, dy = whole_problem(device, BF16, 3)
    shares, upstream = shares_of(arguments, dy, 3)
    contexts = virtual_contexts(plan_for(3, BF16, pass_load=3), device)
    call = InTurns(contexts, shares, precision=precision)
    results = call.forward()
    found = joined([[y, *gradients] for y, gradients in zip(results, call.backward(upstream), strict=True)])
    assert max(map(error_of, found, with_gradients(our_moe(precision), arguments, dy))) < 4e-3


def test_torch_compile(device):
    torch.compiler.reset()
    for function, arguments in (
        (our_mlp("fp8"), mlp_problem(device, BF16)),
        (our_moe("mxfp8"), problem(device, BF16)),
    ):
        compiled, dy = (
            torch.compile(function, fullgraph=True, backend="aot_eager"),
            torch.randn_like(arguments[0]),
        )
        assert_equal(with_gradients(compiled, arguments, dy), with_gradients(function, arguments, dy))


@pytest.mark.parametrize("precision", ["fp16", "FP8", BF16, 8, ["fp8"]], ids=str)
def test_an_unknown_precision(precision):
    for function, arguments in ((our_mlp, mlp_problem("cpu", BF16)), (our_moe, problem("cpu", BF16))):
        with pytest.raises(
            ValueError, match=r'`precision` is .*, but must be "fp8", "mxfp8", "nvfp4" or None'
        ):
            function(precision)(*arguments)
