"""An epilogue means what the same function means on tensors, eagerly and compiled, or it is refused."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

import stretto
from stretto import fn
from tests.support.accuracy import compare, randn, weight
from tests.support.moe_cases import problem, reference

BF16 = torch.bfloat16


class Reversed(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.strength * gradient, None


class Sign(Function):
    """A straight-through sign function, as in binary networks."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        passed = gradient.clone()
        passed[x.abs() > 1] = 0
        return passed


class Clipped(Function):
    """Its backward pass is not linear, so it must see the sum of its result's gradients."""

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.5, 0.5)


class Stepped(Function):
    """A learned step size, whose gradient has another shape than the result."""

    @staticmethod
    def forward(ctx, x, step):
        y = torch.tanh(x / step)
        ctx.save_for_backward(y)
        return y * step

    @staticmethod
    def backward(ctx, gradient):
        (y,) = ctx.saved_tensors
        return gradient, (gradient * y).sum(0) if ctx.needs_input_grad[1] else None


class Normalised(Function):
    @staticmethod
    def forward(ctx, x):
        is_positive = x > 0
        return x.relu(), is_positive

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * gradient.square().mean(-1, keepdim=True).add(1e-3).rsqrt()


class KeepsOnContext(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask, ctx.x = x.abs() < 1, x
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask * ctx.x


class Twice(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, x * 3

    @staticmethod
    def backward(ctx, first, second):
        return first - second


def clipped_and_used_twice(z, _):
    y = Clipped.apply(z)
    return y * 2 + y.tanh(), z.sin()


reverse = Reversed.apply


def input_changed_later(z, column):
    y = z * column
    reversed_ = reverse(y * 1, 1.0) + Clipped.apply(y)
    y += z.tanh()
    return reversed_ * y


def in_place(z, column):
    scale = torch.ones(z.shape[-1], device=z.device, dtype=z.dtype)
    scale *= column
    return z.clone().mul_(scale).clamp_(min=-0.5)


def first_used_without_gradients(z, column):
    with torch.no_grad():
        shift = column * z
    return z * column + shift


EPILOGUES = {
    "reversed": lambda z, c: Reversed.apply(z, 0.5) * c + z,
    "straight through": lambda z, c: Sign.apply(z) * c,
    "clipped": clipped_and_used_twice,
    "learned step": lambda z, c: Stepped.apply(z, c),
    "reduction in backward": lambda z, c: Normalised.apply(z * c)[0],
    "of a reduction": lambda z, c: z * Reversed.apply(z.mean(-1, keepdim=True), 2.0) * c,
    "of an operand": lambda z, c: z * Reversed.apply(c, 3.0),
    "nested": lambda z, c: Reversed.apply(Clipped.apply(z * c), 1.0).tanh(),
    "input changed later": input_changed_later,
    "one of two results": lambda z, c: Twice.apply(z * c)[1],
    "kept on ctx": lambda z, c: KeepsOnContext.apply(z) * c,
    "isinstance": lambda z, c: z + c if isinstance(c, torch.Tensor) and torch.is_tensor(z) else z,
    "requires_grad": lambda z, c: z * c if z.requires_grad and not z.detach().requires_grad else z,
    "device": lambda z, c: z * c if z.is_cuda == c.is_cuda and z.is_floating_point() else z,
    "numel": lambda z, c: z * c / z.numel(),
    "numpy": lambda z, c: np.sqrt(2) * z + c * np.float32(0.5) - np.int64(3),
    "in place": in_place,
    "no_grad": first_used_without_gradients,
}


def arguments_for(device, dtype):
    place = {"dtype": dtype, "device": device}
    return [randn(200, 72, **place), weight(136, 72, **place), randn(136, scale=0.2, shift=1, **place)]


@pytest.mark.parametrize("name", EPILOGUES)
def test_it_is_as_on_tensors(device, name):
    epilogue, dtype = EPILOGUES[name], torch.float32 if device == "cpu" else BF16
    compare(
        lambda x, w, c: stretto.linear(x, w, epilogue, c),
        lambda x, w, c: epilogue(x @ w.T, c),
        arguments_for(device, dtype),
        dtype,
    )


@pytest.mark.parametrize("name", EPILOGUES)
def test_it_is_as_on_tensors_when_compiled(name):
    epilogue = EPILOGUES[name]
    torch.compiler.reset()
    compare(
        torch.compile(lambda x, w, c: stretto.linear(x, w, epilogue, c), backend="aot_eager", fullgraph=True),
        lambda x, w, c: epilogue(x @ w.T, c),
        arguments_for("cpu", torch.float32),
        torch.float32,
    )


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_function_in_mlp_and_moe(is_compiled):
    def activation(gate, up):
        return Reversed.apply(F.silu(gate), 1.0) * up / gate.shape[-1]

    def made(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True) if is_compiled else function

    compare(
        made(lambda *given: stretto.moe(*given, activation=activation)),
        lambda *given: reference(*given, activation=activation),
        problem("cpu", torch.float32),
        torch.float32,
    )
    compare(
        made(lambda x, w, _: stretto.mlp(x, (w, w * 2), activation, w.T)),
        lambda x, w, _: activation(x @ w.T, x @ w.T * 2) @ w,
        arguments_for("cpu", torch.float32),
        torch.float32,
    )


@pytest.mark.parametrize("around", ["checkpoint", "offloading", "nothing"])
def test_a_function_of_a_captured_tensor_under_saving_hooks(around):
    def call(linear, x, w, c):
        step = c.exp()
        return linear(x, w, lambda z: Stepped.apply(z, step) + Sign.apply(z)).sin()

    def ours(*given):
        if around == "checkpoint":
            return checkpoint(call, stretto.linear, *given, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if around == "offloading" else contextlib.nullcontext():
            return call(stretto.linear, *given)

    eager = functools.partial(call, lambda x, w, epilogue: epilogue(x @ w.T))
    compare(ours, eager, arguments_for("cpu", torch.float32), torch.float32)


def test_rounding_to_decimals_names_the_way_out():
    with pytest.raises(stretto.EpilogueError, match=r"no `decimals`.*10\*\*decimals"):
        stretto.linear(torch.ones(2, 8), torch.ones(8, 8), lambda z: z.round(decimals=1))


def test_rounding(device):
    x = torch.tensor([-2.5, -1.5, -0.5, -0.25, 0, 0.5, 1.5, 2.75], device=device, dtype=BF16).diag()

    def epilogue(z):
        return z.round(), z.floor(), z.ceil(), z.trunc(), z.sign(), z.int()

    found = stretto.linear(x, torch.eye(8, device=device, dtype=BF16), epilogue)
    torch.testing.assert_close(found, epilogue(x), rtol=0, atol=0)


def test_gradients_at_kinks_and_exact_powers_of_two(device):
    def epilogue(z):
        ends = torch.lerp(z, z * 1e-9, 1.0), torch.log2((z * 8).exp2())
        return F.elu(z, 0.5), F.logsigmoid(z), z.norm(dim=-1), z.std(-1), F.normalize(z, eps=0.5), *ends

    x = torch.tensor([[0.0] * 8, [2.0] * 8, [-3, 0, 1, 2, 5, 7, 11, 0]], device=device, requires_grad=True)
    found, wanted = stretto.linear(x, torch.eye(8, device=device), epilogue), epilogue(x)
    assert torch.equal(found[-1], x * 8)
    for ours, theirs in zip(found, wanted, strict=True):
        ours, theirs = ([y, *torch.autograd.grad(y.sum(), x, retain_graph=True)] for y in (ours, theirs))
        torch.testing.assert_close(ours[0], theirs[0], rtol=1e-5, atol=0)
        torch.testing.assert_close(ours[1], theirs[1])


def changed_after_use(z):
    scale = torch.ones(8)
    scaled = z * scale
    scale *= 2
    return scaled + scale


TOTAL = torch.zeros(8)


def accumulates(z):
    total = TOTAL
    total += z.sum(0)
    return z


def averages(z):
    TOTAL.data.mul_(0.9).add_(z.detach().mean(0), alpha=0.1)
    return z


def written_then_read(z):
    total = torch.zeros(8)
    total.add_(z.sum(0))
    return z + total


def hooked(z):
    z.register_hook(torch.neg)
    return z


REFUSED = [
    (changed_after_use, "changes a tensor in place"),
    (accumulates, "cannot write a value into a tensor"),
    (averages, "cannot write a value into a tensor"),
    (written_then_read, "cannot write a value into a tensor"),
    (hooked, "`register_hook` cannot run"),
    (lambda z: sum(Twice.apply(z)), "several results of"),
    (lambda z: z * (z.grad_fn is None), "`grad_fn` cannot run"),
    (lambda z: z * z.stride(0), "`stride` cannot run"),
    (lambda z: z * torch.tensor(z.sum()), "cannot run"),
    (lambda z: np.exp(z), "cannot run"),
    (lambda z: stretto.linear(z, torch.eye(8)), "cannot run"),
]


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(("epilogue", "message"), REFUSED)
def test_what_cannot_be_right_is_refused(epilogue, message):
    with pytest.raises(stretto.EpilogueError, match=message):
        stretto.linear(torch.randn(4, 8, requires_grad=True), torch.randn(8, 8), epilogue)
    assert not TOTAL.any()


@pytest.mark.parametrize(("epilogue", "message"), [*REFUSED[:4], REFUSED[5]])
def test_it_is_refused_when_compiled(epilogue, message):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: stretto.linear(x, w, epilogue), backend="aot_eager")
    with pytest.raises(Exception, match=message):
        compiled(torch.randn(4, 8, requires_grad=True), torch.randn(8, 8))
    assert not TOTAL.any()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_what_python_can_tell_of_operands(is_compiled):
    def call(*operands):
        same = stretto.linear(x, w, lambda z, a, b: z if a is b else -z, *operands)
        return same, stretto.linear(
            x, w, lambda z, a, b: z if isinstance(b, torch.nn.Parameter) else -z, *operands
        )

    x, w, tensor, parameter = torch.ones(1, 8), torch.eye(8), torch.ones(8), torch.nn.Parameter(torch.ones(8))
    call = torch.compile(call, backend="aot_eager", fullgraph=True) if is_compiled else call
    for operands, signs in 2 * [
        ((tensor, tensor), [1, -1]),
        ((tensor, tensor + 1), [-1, -1]),
        ((tensor, parameter), [-1, 1]),
    ]:
        assert [each[0, 0] for each in call(*operands)] == signs
    tensor.scale = 2
    with pytest.raises(stretto.EpilogueError, match="the attribute `scale`"):
        stretto.linear(x, w, lambda z, a: z * getattr(a, "scale", 1), tensor)


def test_a_change_through_data_is_followed():
    def epilogue(z):
        scale = torch.ones(8)
        scaled = z * scale
        scale.data.mul_(2)
        return scaled + scale

    x, w = torch.randn(4, 8), torch.randn(8, 8)
    torch.testing.assert_close(stretto.linear(x, w, epilogue), epilogue(x @ w.T))


def test_a_copied_tensor_keeps_its_gradient_through_nested_functions():
    def call(linear, x, w, step):
        return linear(x, w, lambda z: Clipped.apply(Stepped.apply(z, step)) * z.data)

    eager = functools.partial(call, lambda x, w, epilogue: epilogue(x @ w.T))
    compare(
        functools.partial(call, stretto.linear), eager, arguments_for("cpu", torch.float32), torch.float32
    )


def test_a_change_in_inference_mode_is_followed():
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    with torch.inference_mode():
        torch.testing.assert_close(stretto.linear(x, w, changed_after_use), changed_after_use(x @ w.T))


def test_a_value_that_is_kept_cannot_be_used():
    kept = []
    stretto.linear(torch.randn(4, 8), torch.randn(8, 8), lambda z: kept.append(z) or z)
    with pytest.raises(stretto.EpilogueError, match="kept from an epilogue"):
        kept[0] + 1


def test_an_epilogue_that_breaks_the_graph_runs_eagerly(capsys):
    def epilogue(z):
        print("traced")
        return z.tanh()

    x, w = torch.randn(4, 8), torch.randn(8, 8)
    compiled = torch.compile(lambda x: stretto.linear(x + 1, w, epilogue) * 2, backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), torch.tanh((x + 1) @ w.T) * 2)
    assert capsys.readouterr().out == "traced\n" * 2


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "activation",
    [
        lambda gate, up: gate * up / gate.shape[0],
        lambda gate, up: gate * up if len(gate) > 64 else gate,
        lambda gate, up: gate * up / gate.numel(),
        lambda gate, up: gate * up - gate.mean(0),
        lambda gate, up: gate * up * fn.row_index(gate),
    ],
)
def test_an_activation_of_experts_cannot_see_its_rows(activation, is_compiled):
    def call(*given):
        return stretto.moe(*given, activation=activation)

    torch.compiler.reset()
    with pytest.raises(Exception, match=r"each expert has its own rows|looks across tokens"):
        (torch.compile(call, backend="aot_eager") if is_compiled else call)(*problem("cpu", torch.float32))


def is_plain(value):
    return type(value) is torch.Tensor and not isinstance(value, type)


class Typed(torch.nn.Module):
    def forward(self, z, bias, scale):
        return z + bias * is_plain(z) * (type(scale) is float)


def by_type(z, bias, scale):
    kinds = [type(each).__name__ for each in (z, bias, scale)]
    return z + bias * (kinds == ["Tensor", "Parameter", "float"])


def through(helper):
    return lambda z, bias, scale: z + bias * helper(z)


@pytest.mark.parametrize(
    "epilogue",
    [
        by_type,
        Typed(),
        Typed().forward,
        functools.partial(by_type),
        through(is_plain),
        lambda z, bias, _: z + bias * (z.__class__ is torch.Tensor) * (bias.__class__ is torch.nn.Parameter),
    ],
)
def test_a_value_has_the_type_of_its_tensor(epilogue):
    x, w, bias = torch.randn(4, 8), torch.randn(8, 8), torch.nn.Parameter(torch.randn(8))
    for _ in range(2):
        torch.testing.assert_close(stretto.linear(x, w, epilogue, bias, 2.0), x @ w.T + bias)


@pytest.mark.parametrize("is_in_tensor", [False, True])
def test_a_compiled_activation_of_experts_has_its_effects_once(is_in_tensor):
    calls, count = [], torch.zeros(())

    def activation(gate, up):
        if is_in_tensor:
            count.add_(1)
        else:
            calls.append(None)
        return F.silu(gate) * up

    torch.compiler.reset()
    given = problem("cpu", torch.float32)
    compiled = torch.compile(lambda *given: stretto.moe(*given, activation=activation), backend="aot_eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(*given), stretto.moe(*given))
    assert len(calls) + count == 2


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = torch.nn.Parameter(torch.randn(8, 8) / 3), torch.nn.LayerNorm(8)
        self.cube = fn.custom("x * x * x", "3 * x * x", cpu=lambda x: x**3)

    def epilogue(self, z):
        return self.norm(Reversed.apply(z, 2.0)) + self.cube(z.tanh()) * (fn.row_index(z) > 1)

    def forward(self, x):
        return stretto.linear(x, self.weight, self.epilogue)


WAYS = {
    "no back end": lambda block: torch.compile(block, backend="eager", fullgraph=True),
    "dynamic": lambda block: torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True),
    "checkpointed": lambda block: torch.compile(
        lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_ways_of_compiling(way):
    torch.compiler.reset()
    block = Block()
    compiled = WAYS[way](block)
    for rows in (5, 7):
        x = torch.randn(rows, 8, requires_grad=True)
        leaves, dy = [x, *block.parameters()], torch.randn(rows, 8)
        found, wanted = compiled(x), block.epilogue(x @ block.weight.T)
        found, wanted = ([y, *torch.autograd.grad(y, leaves, dy)] for y in (found, wanted))
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, x = Block(), torch.randn(5, 8)
    with torch.no_grad():
        exported = torch.export.export(block, (torch.randn(5, 8),), strict=strict).module()
        torch.testing.assert_close(exported(x), block(x))
