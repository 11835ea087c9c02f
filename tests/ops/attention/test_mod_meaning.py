"""A mod means what PyTorch makes of it when it is called on one score at a time."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import stretto

Mod = Callable[..., Any]

GENERATOR = torch.Generator().manual_seed(0)
ROWS, WEIGHTS, COLUMN, ONE = (
    torch.randn(shape, generator=GENERATOR, requires_grad=True) for shape in ((4, 3), (3,), (4, 1), (1,))
)
TIED = torch.tensor([[0.0, 0, 0], [1, 1, 0], [2, 2, 2], [0, 1, 2]], requires_grad=True)
HEAT = torch.tensor(0.7, requires_grad=True)
NEIGHBOURS, OFFSET = torch.tensor([[0, 1], [3, 1], [2, 2], [1, 0]]), torch.tensor([-2])
QUERY, KEY, VALUE = torch.randn(3, 1, 1, 4, 8, generator=GENERATOR).unbind()


def one_at_a_time(mod: Mod) -> Tensor:
    scores, zero = (QUERY @ KEY.mT)[0, 0] / 8**0.5, torch.tensor(0)
    pairs = itertools.product(torch.arange(4), repeat=2)
    modified = [mod(scores[i, j].clone(), zero, zero, i, j).reshape(()) for i, j in pairs]
    return torch.stack(modified).view(4, 4).softmax(-1) @ VALUE


def with_gradients(out: Tensor) -> list[Tensor]:
    trained = ROWS, WEIGHTS, COLUMN, ONE, TIED, HEAT
    return [out, *torch.autograd.grad(out.square().sum() + 0 * ONE, trained, materialize_grads=True)]


def through_another_name(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    doubled = same = ROWS[j] * 2
    doubled += ROWS[i]
    doubled[1:].mul_(doubled[0].clone().detach())
    return s + same.sum() * j


def through_a_view(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    view = s.unsqueeze(0)
    view += j
    total = view.sum()
    total *= 3
    return s


def read_without_gradients(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    with torch.no_grad():
        row = ROWS[j]
    return s * row.sum()


def read_first_without_gradients(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    with torch.no_grad():
        fixed = j * HEAT
    return fixed + s * HEAT


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, y: Any) -> Any:
        ctx.factors = x, y
        return x * y

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient * ctx.factors[1], gradient * ctx.factors[0]


MODS = {
    "a function of a captured number": lambda s, b, h, i, j: Product.apply(s, HEAT),
    "a function of an entry": lambda s, b, h, i, j: Product.apply(s, ROWS[j, 0]),
    "a number first without gradients": read_first_without_gradients,
    "max": lambda s, b, h, i, j: s + (ROWS[j] - ROWS[j].max()).exp().sum(),
    "min": lambda s, b, h, i, j: s + (ROWS[j] - torch.min(ROWS[j])).sum(),
    "ties": lambda s, b, h, i, j: s * TIED[j].amax(),
    "where of a vector": lambda s, b, h, i, j: s + ROWS[j].where(ROWS[i] > 0, 0.5).sum(),
    "where of a tensor": lambda s, b, h, i, j: s + WEIGHTS.where(ROWS[j] > 0, ROWS[i]).sum(),
    "where of a value": lambda s, b, h, i, j: s.where(ROWS[j] > 0, ROWS[i]).sum(),
    "where of aten": lambda s, b, h, i, j: torch.ops.aten.where(i > j, s, s * 2),
    "sizes": lambda s, b, h, i, j: (ROWS[j] / ROWS[j].numel()).sum() * ROWS[j].size(0) * ROWS[j].ndim,
    "attributes": lambda s, b, h, i, j: s * (2 if ROWS[j].is_cuda or hasattr(ROWS[j], "nothing") else 1),
    "squeeze": lambda s, b, h, i, j: s + COLUMN[j].squeeze(-1),
    "keywords": lambda s, b, h, i, j: s + torch.dot(input=ROWS[j], tensor=WEIGHTS),
    "an offset with a dimension": lambda s, b, h, i, j: s + ROWS[j + OFFSET, 1],
    "a vector of indices": lambda s, b, h, i, j: s + ROWS[NEIGHBOURS[j], h].sum(),
    **{each.__name__: each for each in (through_another_name, through_a_view, read_without_gradients)},
}


@pytest.mark.parametrize("name", MODS)
def test_a_mod_agrees_with_pytorch(name: str) -> None:
    found, wanted = stretto.attention(QUERY, KEY, VALUE, MODS[name]), one_at_a_time(MODS[name])
    torch.testing.assert_close(with_gradients(found), with_gradients(wanted), atol=1e-4, rtol=1e-4)


def test_work_in_place_on_a_row_leaves_its_tensor_alone() -> None:
    def mod(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        step = same = ROWS[j]
        step -= ROWS[i]
        return s + same.square().sum() + ROWS[j, 0]

    wanted = one_at_a_time(lambda s, b, h, i, j: s + (ROWS[j] - ROWS[i]).square().sum() + ROWS[j, 0])
    torch.testing.assert_close(stretto.attention(QUERY, KEY, VALUE, mod), wanted)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def into_a_tensor(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    total = same = torch.zeros(3)
    total += ROWS[j]
    return s * same.sum()


@pytest.mark.parametrize(
    ("mod", "message"),
    [
        (lambda s, b, h, i, j: Product.apply(ROWS[j], 2.0).sum(), "cannot take or return a vector"),
        (lambda s, b, h, i, j: Reversed.apply(ROWS[j]).sum(), "cannot take or return a vector"),
        (lambda s, b, h, i, j: Product.apply(s, ONE), "cannot take or return a vector"),
        (lambda s, b, h, i, j: torch.cat([ROWS[i], ROWS[j]]).sum(), "`cat` cannot run"),
        (lambda s, b, h, i, j: ROWS[NEIGHBOURS[j]].sum(), "gives a matrix"),
        (into_a_tensor, "cannot write a value into a tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_what_would_lose_a_value_or_a_gradient_is_refused(mod: Mod, message: str) -> None:
    with pytest.raises(stretto.EpilogueError, match=message):
        stretto.attention(QUERY, KEY, VALUE, mod)


def test_inference_mode_notices_a_tensor_that_changes_after_its_use() -> None:
    def mod(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        table = torch.arange(4.0)
        before = table[j]
        table *= 2
        return s + before + table[j]

    with torch.inference_mode(), pytest.raises(stretto.EpilogueError, match="changes a tensor in place"):
        stretto.attention(QUERY, KEY, VALUE, mod)


def test_a_vector_reads_a_number_from_inference_mode_once() -> None:
    with torch.inference_mode():
        rows, factor = torch.randn(4, 20), torch.tensor(0.5)

        def mod(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return s + (rows[j] * factor).sum()

        torch.testing.assert_close(stretto.attention(QUERY, KEY, VALUE, mod), one_at_a_time(mod))
