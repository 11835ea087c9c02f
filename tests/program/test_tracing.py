"""How an epilogue is traced: what it may capture, what it may not do, and what is kept for backward."""

import itertools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stretto
from stretto import fn
from stretto._ops.linear import linear
from stretto._tracing.epilogue import trace_epilogue
from stretto._tracing.trace import Input
from tests.support.accuracy import randn, weight
from tests.support.epilogue_cases import CASES

BF16 = torch.bfloat16
SCALE = 2.0


@pytest.fixture
def xw():
    return randn(16, 8, dtype=torch.float32, device="cpu"), weight(16, 8, torch.float32, "cpu")


def scaled(z):
    return z * SCALE


def test_a_changed_global_or_closure_is_seen(xw, monkeypatch):
    x, w = xw
    activation = torch.relu

    def epilogue(z):
        return activation(scaled(z))

    torch.testing.assert_close(stretto.linear(x, w, epilogue), torch.relu(x @ w.T * 2))
    monkeypatch.setitem(globals(), "SCALE", -3.0)
    torch.testing.assert_close(stretto.linear(x, w, epilogue), torch.relu(x @ w.T * -3))
    activation = torch.tanh
    torch.testing.assert_close(stretto.linear(x, w, epilogue), torch.tanh(x @ w.T * -3))


class Settings:
    scale = 2.0


def test_state_that_is_reached_in_any_way_is_seen(xw):
    x, w = xw
    held, table, module = [2.0], {"scale": 2.0}, types.ModuleType("settings")
    module.scale = scale = 2.0
    tensor = torch.tensor(2.0)

    def with_default(z, scale=2.0):
        return z * scale

    def with_attribute(z):
        alias = with_attribute
        return z * alias.scale

    with_attribute.scale = 2.0
    epilogues = [
        lambda z: z * scale,
        lambda z: sum([z * scale for _ in range(1)]),
        lambda z: (lambda: z * scale)(),
        lambda z: z * held[0],
        lambda z: z * table["scale"],
        lambda z: z * module.scale,
        lambda z: z * (module if z.ndim else None).scale,
        lambda z: z * Settings.scale,
        lambda z: z * tensor,
        lambda z: z * tensor.item(),
        lambda z: z * (2 if torch.is_grad_enabled() else 5),
        lambda z: with_default(z),
        with_attribute,
    ]
    for epilogue in 2 * epilogues:
        torch.testing.assert_close(stretto.linear(x, w, epilogue), x @ w.T * 2)
    held[0] = table["scale"] = module.scale = Settings.scale = with_attribute.scale = scale = 5.0
    with_default.__defaults__ = (5.0,)
    tensor.fill_(5)
    with torch.no_grad():
        for epilogue in epilogues:
            torch.testing.assert_close(stretto.linear(x, w, epilogue), x @ w.T * 5)
    Settings.scale = 2.0


def test_an_unchanged_epilogue_is_not_traced_again(xw, monkeypatch):
    x, w = xw
    same, other = torch.randn(16), torch.randn(16)

    def call(a, b, number):
        found = stretto.linear(
            x, w, lambda z, a, b, n: F.gelu(scaled(z) + a) * b * math.sqrt(n), a, b, number
        )
        torch.testing.assert_close(found, F.gelu(x @ w.T * 2 + a) * b * number**0.5, rtol=1e-4, atol=1e-5)

    call(same, same, 3)
    call(same, same[:, None], 3)
    call(same, same, 4)
    monkeypatch.setattr(linear, "trace_epilogue", None)
    call(same, other, 3)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.randn(16)), 0.5

    def epilogue(self, bias, other):
        return lambda z: z * self.gain + self.shift + bias * z - other * z.tanh()


def test_captured_tensors_are_looked_up_without_tracing_again(xw, monkeypatch):
    (x, w), first, second = xw, torch.randn(16), torch.randn(16)

    def check(module, *captured):
        epilogue = module.epilogue(*captured)
        found, wanted = stretto.linear(x, w, epilogue), epilogue(x @ w.T)
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(
            *[torch.autograd.grad(each.sum(), module.gain) for each in (found, wanted)]
        )

    for _ in range(2):
        check(Scaled(), first, first)
        check(Scaled(), first, second)
        first += 1
    monkeypatch.setattr(linear, "trace_epilogue", None)
    check(Scaled(), second, second)
    check(Scaled(), second, first)


@pytest.mark.parametrize(
    "read",
    [
        float,
        lambda t: t.item(),
        lambda t: 2 if t > 3 else 1,
        lambda t: t.tolist(),
        lambda t: t.exp(),
        lambda t: -t,
    ],
)
def test_a_captured_tensor_whose_value_python_reads_is_read_every_time(xw, read):
    (x, w), tensor, gain = xw, torch.tensor(2.0), torch.ones(16)
    for value in (2.0, 2.0, 5.0):
        tensor.fill_(value)
        found = stretto.linear(x, w, lambda z: z * gain * read(tensor))
        torch.testing.assert_close(found, x @ w.T * read(tensor), rtol=1e-4, atol=1e-3)


def test_a_pytorch_module_is_traced_again_only_when_it_changes(xw, monkeypatch):
    x, w = xw

    def check(norm):
        torch.testing.assert_close(stretto.linear(x, w, norm), norm(x @ w.T), rtol=1e-4, atol=1e-5)

    def made(**options):
        norm = nn.LayerNorm(16, **options)
        nn.init.normal_(norm.weight)
        return norm

    hooked, replaced = made(), made()
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    replaced.forward = torch.tanh
    for norm in 2 * [made(), made(eps=0.5), made(bias=False), hooked, replaced]:
        check(norm)
    monkeypatch.setattr(linear, "trace_epilogue", None)
    check(made(eps=0.5))


def test_a_remembered_call_follows_autocast_grad_mode_strides_and_frozen_tensors():
    def epilogue(z, tile):
        return z.tanh() * tile

    for autocast, grad, trained, transposed in 2 * list(
        itertools.product([False, True], [False, True], range(3), [False, True])
    ):
        tensors = [torch.randn(3, 3, 8), torch.randn(8, 8) / 3, torch.randn(3, 3, 8)]
        x, w, tile = [each.transpose(0, 1) if transposed else each for each in tensors]
        leaf = (x, w, tile)[trained].requires_grad_()
        with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(grad):
            found, wanted = stretto.linear(x, w, epilogue, tile), epilogue(x @ w.T, tile)
        assert found.requires_grad == grad and found.dtype == wanted.dtype
        if grad:
            found, wanted = (torch.autograd.grad(each.sum(), leaf)[0] for each in (found, wanted))
        assert (found - wanted).norm() < (2e-2 if autocast else 1e-5) * wanted.norm()


def test_numbers_and_token_counts_compile_nothing():
    def sources(tokens, number):
        x, w = torch.empty(tokens, 64, dtype=BF16, requires_grad=True), torch.empty(128, 64, dtype=BF16)
        found = stretto.kernels(
            stretto.linear, x, w, lambda z, p: (z.abs() ** p * z.pow(3) * number).softmax(-1).sum(0), number
        )
        return [kernel.source for kernel in found.forward + found.backward]

    assert sources(1000, 2) == sources(8999, 0.37) == sources(1, 3.0)


def test_captured_tensors_and_modules_get_gradients(xw):
    x, w = xw
    norm, bias = nn.LayerNorm(16), torch.randn(16, requires_grad=True)

    def epilogue(z):
        return nn.GELU()(norm(bias + z)) * bias.sigmoid()

    leaves = [x, w, bias, *norm.parameters()]
    found, wanted = (
        torch.autograd.grad(y.sum(), leaves) for y in (stretto.linear(x, w, epilogue), epilogue(x @ w.T))
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_tensor_on_the_left_of_an_operator(xw):
    x, w = xw
    t = torch.rand(16) + 1

    def epilogue(z):
        return t - z, t / (z * z + 1), t**z, t > z, t.where(z > 0, z), t.mul(z), 2 - z, (t > 1.5) & ~(z > 0)

    torch.testing.assert_close(stretto.linear(x, w, epilogue), epilogue(x @ w.T))


def test_result_dtypes():
    x, w = torch.randn(4, 8).to(BF16), torch.randn(8, 8).to(BF16)
    wide, number = torch.randn(8), torch.tensor(2.0, dtype=torch.float64)

    def epilogue(z):
        return (
            z * 2.5,
            z * number,
            z + wide,
            z.float(),
            (z + wide).half(),
            z > 0,
            (z > 0) * 2.0,
            (z > 0) * 2,
            z.sum(-1),
        )

    expected = [each.dtype for each in epilogue(x @ w.T)[:-1]] + [torch.float32]
    assert [each.dtype for each in stretto.linear(x, w, epilogue)] == expected
    chosen = stretto.linear(x, w, lambda z: (z, z, z.sum(-1)), out_dtype=(torch.float32, None, BF16))
    assert [each.dtype for each in chosen] == [torch.float32, BF16, BF16]


def test_a_cast_rounds():
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    lost = stretto.linear(x, w, lambda z: z - z.bfloat16().float())
    assert 0 < lost.abs().max() < 2**-4


def saved_tiles(call, tile):
    """How many tensors of the full result's shape a call keeps, besides its own inputs and results."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    ):
        results = call()
    own = {each.data_ptr() for each in (tile, *(results if isinstance(results, tuple) else [results]))}
    return sum(each.shape == tile.shape and each.data_ptr() not in own for each in saved)


@pytest.mark.parametrize(
    ("epilogue", "count"),
    [
        (lambda z, tile, column: z + tile + column, 0),
        (lambda z, tile, column: F.relu(z + column), 0),
        (lambda z, tile, column: torch.sigmoid(z + tile), 0),
        (CASES["residual_norm"], 0),
        (lambda z, tile, column: F.gelu(z * column + tile).tanh() * tile, 1),
    ],
)
def test_little_is_saved(epilogue, count):
    place = {"dtype": BF16, "device": "cpu"}
    x, w, tile, column = (
        randn(24, 8, **place),
        randn(40, 8, **place),
        randn(24, 40, **place),
        randn(40, **place),
    )
    assert saved_tiles(lambda: stretto.linear(x, w, epilogue, tile, column), tile) == count


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(xw, reentrant):
    def block(x, w):
        return stretto.mlp(x, w, F.gelu, w.T)

    gradients = []
    for call in (block, lambda x, w: checkpoint(block, x, w, use_reentrant=reentrant)):
        x, w = (each.detach().requires_grad_() for each in xw)
        call(x, w).square().sum().backward()
        gradients.append((x.grad, w.grad))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_no_grad_and_double_backward(xw):
    x, w = xw
    with torch.no_grad():
        assert not stretto.linear(x, w, F.gelu).requires_grad
    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.autograd.grad(stretto.linear(x, w, F.gelu).sum(), x, create_graph=True)


def branches(z):
    if z.sum() > 0:
        return z
    return -z


def changes_an_operand(z, operand):
    operand += z
    return operand


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (branches, "(?s)cannot branch.*torch.where.*test_tracing.py.*if z.sum"),
        (lambda z: torch.cumsum(z, -1), "(?s)`cumsum` cannot run.*the call's result.*test_tracing.py"),
        (lambda z: z.view(-1), "(?s)`view` cannot run.*test_tracing.py"),
        (lambda z: z @ z, "`@` cannot run"),
        (lambda z: z[:8], "index `x` before the call"),
        (lambda z: torch.cat((z, z), -1), "`cat` cannot run.*join the call's results"),
        (lambda z: z.T, "`T` cannot run.*makes a view"),
        (lambda z: z.argmax(-1), "`argmax` cannot run.*use `amax`"),
        (lambda z: z + torch.randn_like(z), "`randn_like` cannot run.*pass them as an operand"),
        (lambda z: z.tril(), "`tril` cannot run.*row_index"),
        (lambda z: z.atan(), "`atan` cannot run.*stretto.fn.custom"),
        (lambda z: torch.tanh(z, out=z), "cannot write to `out`"),
        (lambda z: z.norm(p=3, dim=-1), "order 1, 2 and infinity, but not 3. Write it with"),
        (lambda z: z.std(), "over all the others.*Write it with `mean`"),
        (lambda z: F.dropout(z.sum(-1)), "`dropout` needs a floating value of the full shape"),
        (lambda z: math.exp(z), "`float` cannot run"),
        (lambda z: z * z.sum(-1), "keepdim=True"),
        (lambda z: z.sum(-1) * torch.ones(16), "keepdim=True"),
        (lambda z: z + torch.ones(4), "repeat_heads"),
        (lambda z: z + torch.ones(5), r"shape \[5\], which does not broadcast to \[16, 16\]"),
        (lambda z: z + torch.ones(2, 16, 16), "does not broadcast"),
        (lambda z: z + torch.ones(16, dtype=torch.float64), "Cast it to float32"),
        (lambda z: z.double(), "cannot cast to torch.float64"),
        (lambda z: z.max(-1), "Use `amax`"),
        (lambda z: z.sum(2), "out of range"),
        (lambda z: z + "a", "was given a str"),
        (lambda z: changes_an_operand(z, z.detach()), "in place"),
        (lambda z: z // 2, "integers only"),
        (lambda z: (z > 0) * torch.ones(16, dtype=torch.uint8), "cannot return torch.uint8"),
        (lambda z: None, "returned a NoneType"),
        (lambda z: (z, torch.ones(16)), "does not come from its arguments"),
        (lambda z: fn.head_sum(z, 5), "head size of 5 does not fit"),
        (lambda z: fn.head_sum(fn.rotate_half(z, 8), 4), "already uses heads of 8"),
    ],
)
def test_errors_name_the_way_out(xw, epilogue, message):
    with pytest.raises(stretto.EpilogueError, match=message):
        stretto.linear(*xw, epilogue)


def test_a_reduction_over_some_leading_dimensions_is_refused():
    with pytest.raises(stretto.EpilogueError, match="over all the others"):
        stretto.linear(torch.ones(2, 3, 8), torch.ones(8, 8), lambda z: z.sum(1))
    with pytest.raises(stretto.EpilogueError, match=r"some leading dimensions.*matrix product"):
        stretto.linear(
            torch.ones(2, 3, 8), torch.ones(8, 8), lambda z, t: z + t.sum((0, 1)), torch.ones(1, 3, 8)
        )


@pytest.mark.parametrize(
    "expression", ["x; y", "x) + (y", "x // y", '"x"', "x /* y */", "[&] { x }", "x\\", "", "x %: y"]
)
def test_only_an_expression_reaches_generated_code(expression):
    with pytest.raises(ValueError, match="not a single CUDA expression"):
        stretto.kernels(stretto.linear, torch.ones(8, 8), torch.ones(8, 8), fn.custom(expression))


def test_a_custom_operation_says_what_it_lacks(xw):
    with pytest.raises(ValueError, match="has no derivative"):
        stretto.kernels(stretto.linear, *xw, fn.custom("cbrtf(x)"))
    with pytest.raises(ValueError, match="`cpu` function"), torch.no_grad():
        stretto.linear(*xw, fn.custom("cbrtf(x)"))
    with pytest.raises(RuntimeError, match='"cbrtt" is undefined'), torch.no_grad():
        str(stretto.kernels(stretto.linear, *xw, fn.custom("cbrtt(x)")))


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x, w: stretto.linear(x, w[:, :7]),
            ValueError,
            r"`weight` has shape \[16, 7\], but must be \[any, 8\]",
        ),
        (lambda x, w: stretto.linear(x, (w, w[:, :4])), ValueError, r"`weight\[1\]` has shape \[16, 4\]"),
        (lambda x, w: stretto.linear(x, (w, w[:0])), ValueError, "may differ, if none is zero"),
        (lambda x, w: stretto.linear(x, w.half()), TypeError, "`weight` is torch.float16"),
        (lambda x, w: stretto.linear(x.double(), w), TypeError, "`x` is torch.float64"),
        (lambda x, w: stretto.linear(x, w.to("meta")), ValueError, "`weight` is on meta"),
        (
            lambda x, w: stretto.linear(x, w, torch.add, w.to("meta")),
            ValueError,
            r"`operands\[0\]` is on meta",
        ),
        (lambda x, w: stretto.linear(x, w, lambda z: sum(range(200), z)), ValueError, "but may have 128"),
        (
            lambda x, w: stretto.linear(x, w, nn.Sequential(*[nn.Tanh()] * 3000)),
            ValueError,
            "more than 2048 operations",
        ),
        (lambda x, w: stretto.linear(x, ()), ValueError, "`weight` is empty"),
        (lambda x, w: stretto.linear([1.0], w), TypeError, "`x` must be a tensor"),
        (lambda x, w: stretto.linear(x, w, None, 2), TypeError, "no epilogue"),
        (lambda x, w: stretto.linear(x, w, w), TypeError, "`epilogue` must be a function"),
        (lambda x, w: stretto.linear(x, w, F.relu, out_dtype=(BF16, BF16)), ValueError, "`out_dtype`"),
        (lambda x, w: stretto.linear(x, freed(torch.ones(20, 8)[4:])), ValueError, "no memory of its own"),
        (
            lambda x, w: stretto.mlp(x, w, lambda z: z.sum(-1), w.T),
            stretto.EpilogueError,
            "must return one tensor",
        ),
        (lambda x, w: stretto.mlp(x, w, F.relu, w), ValueError, "`w_out` has shape"),
    ],
)
def test_bad_arguments(xw, call, error, message):
    with pytest.raises(error, match=message):
        call(*xw)


def test_a_trace_starts_from_shapes_alone():
    """No GEMM is needed, so attention can trace a function of its scores."""
    inputs = [Input((2, 3, 5, 8), torch.bfloat16, True), Input((2, 3, 5, 8), torch.float32, False)]
    gain, like = torch.ones(8, dtype=torch.bfloat16), torch.empty(0)
    traced = trace_epilogue(lambda a, b, gain: (a * gain, a + b, b.sum(-1)), inputs, [like], [gain])
    assert [(each.shape, each.dtype) for each in traced.results] == [
        ((2, 3, 5, 8), torch.bfloat16),
        ((2, 3, 5, 8), torch.float32),
        ((2, 3, 5), torch.float32),
    ]
    assert traced.program.split("\n")[:3] == ["accumulator", "accumulator", "per_column"]
    with pytest.raises(ValueError, match="must have one shape"):
        trace_epilogue(torch.add, [inputs[0], inputs[1]._replace(shape=(5, 8))], [like], [])
