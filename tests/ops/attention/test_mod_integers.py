"""Random integer expressions against PyTorch. A wrong range would cut an integer short or skip a check."""

import operator
import random
from collections.abc import Callable

import pytest
import torch
from torch import Tensor

import stretto
from stretto.flex_attention import AuxRequest
from tests.support.attention_cases import boundaries, mod_positions, visible

Expression = Callable[..., Tensor]

EDGES = [0, 1, 2, 3, 7, 2**15, 2**22, 2**24, 2**30, 2**31, 2**32, 2**52, 2**62]
OF_TWO = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.and_,
    operator.or_,
    operator.xor,
    torch.minimum,
    torch.maximum,
    lambda x, y: x // torch.where(y.abs() < 2, 3, y),
    lambda x, y: x % (y.abs().clamp(1, 2**30) + 1),
    lambda x, y: torch.where(x < y, y, x - 1),
    lambda x, y: torch.where(x >= y, x, y),
    lambda x, y: torch.where(~(x > y), x, -y),
    lambda x, y: torch.where(x == y, x, y),
    lambda x, y: x * (x <= y) + (x != y),
]
WITH_A_NUMBER = [
    operator.add,
    operator.mul,
    operator.and_,
    operator.or_,
    operator.xor,
    lambda x, n: n - x,
    lambda x, n: x // (n if abs(n) > 1 else 2),
    lambda x, n: x % (n if abs(n) > 1 else 5),
    lambda x, n: x.clamp(min=n),
    lambda x, n: x.clamp(max=n),
    lambda x, n: x.clamp(-abs(n), abs(n)),
    lambda x, n: x << n % 33,
    lambda x, n: x >> n % 33,
    lambda x, n: torch.where(x > n, n, x),
]
OF_ONE = [
    operator.neg,
    operator.abs,
    operator.invert,
    torch.sign,
    lambda x: x**2,
    lambda x: (x.int() * 3 + 1).long(),
    lambda x: x.to(torch.uint8).long(),
    lambda x: (x.clamp(-(2**40), 2**40) / 4).long(),
]


def number(rng: random.Random) -> int:
    return rng.choice([1, 1, -1]) * rng.choice(EDGES[: rng.choice([5, len(EDGES)])]) + rng.randint(-2, 2)


def expression(rng: random.Random, depth: int) -> Expression:
    """A function of a list of int64 tensors."""
    if depth == 0:
        return operator.itemgetter(rng.choice([0, 1, 2, 2, 2, 3, 3, 3, 4, 5]))
    first, second, n = expression(rng, depth - 1), expression(rng, rng.randrange(depth)), number(rng)
    of_two, with_a_number, of_one = map(rng.choice, (OF_TWO, WITH_A_NUMBER, OF_ONE))
    return rng.choice(
        [
            lambda leaves: of_two(first(leaves), second(leaves)),
            lambda leaves: with_a_number(first(leaves), n),
            lambda leaves: with_a_number(first(leaves), n),
            lambda leaves: of_one(first(leaves)),
        ]
    )


def check_expression(seed: int) -> None:
    rng = random.Random(seed)
    is_packed = rng.random() < 0.25
    batch, heads = 1 if is_packed else rng.randint(1, 3), rng.randint(1, 3)
    lengths = [[rng.randint(1, 6) for _ in range(1 + is_packed)] for _ in range(2)]
    query, key = (torch.zeros(batch, heads, sum(each), 8) for each in lengths)
    options = {"q_offset": rng.choice([0, "end", max(min(number(rng), 2**33), -(2**33))])}
    if is_packed:
        options |= {
            "cu_seqlens": boundaries(lengths[0], "cpu"),
            "cu_seqlens_k": boundaries(lengths[1], "cpu"),
        }
    wide = torch.tensor([number(rng) for _ in range(6)])
    narrow, function = wide.int(), expression(rng, rng.randint(1, 4))

    def integer(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return function([b, h, i, j, wide[j], narrow[j].long()])

    def row_maxima(mod: Expression) -> Tensor:
        request = AuxRequest(max_scores=True)
        return stretto.attention(query, key, key, mod, return_aux=request, **options)[1].max_scores

    exact = integer(*torch.broadcast_tensors(*mod_positions(query, key, **options)))
    seen = visible(query.shape[2], key.shape[2], **options)

    def assert_maxima(mod: Expression, scores: Tensor) -> None:
        assert torch.equal(row_maxima(mod), scores.where(seen, -torch.inf).amax(-1)), f"seed {seed}"

    # The digits of one column are exact in fp32.
    column, keys = rng.randrange(min(lengths[1])), mod_positions(query, key, **options)[3]
    for shift in (0, 22, 44):
        assert_maxima(
            lambda s, b, h, i, j: torch.where(j == column, integer(b, h, i, j) >> shift & 2**22 - 1, -1),  # noqa: B023
            torch.where(keys == column, exact >> shift & 2**22 - 1, -1).float(),
        )
    assert_maxima(lambda s, *at: integer(*at).float(), exact.float())

    low, high = exact[..., seen].min().item(), exact[..., seen].max().item()
    needed = max(high + 1, -low)
    table = torch.arange(max(min(needed, 1000) - rng.randint(0, 1), 0)).float()
    if len(table) >= needed:
        assert_maxima(lambda s, *at: table[integer(*at)], table[exact.where(seen, 0)])
    else:
        with pytest.raises(IndexError, match="reads index"):
            row_maxima(lambda s, *at: table[integer(*at)])


def test_random_integer_expressions() -> None:
    for seed in range(200):
        check_expression(seed)


def test_division_by_a_number_is_exact_for_every_int(device):
    """A GPU divides by a product with the reciprocal, which would err first beside large multiples."""
    rng, query = random.Random(0), torch.zeros(1, 1, 64, 8, device=device)
    edges = [each + step for each in EDGES[1:-4] for step in (0, 1)]
    for divisor in [*edges, 2**31 - 1, -3, *[rng.randrange(1, 2 ** rng.randint(2, 31)) for _ in range(20)]]:
        largest = (2**31 - 1) // abs(divisor) * abs(divisor)
        dividends = [-(2**31), 2**31 - 1, largest, largest - 1, -largest, -largest - 1, 0, -1]
        dividends += [rng.randrange(-(2**31), 2**31) for _ in range(56)]
        x = torch.tensor(dividends, dtype=torch.int32, device=device)
        wanted = torch.tensor([each // divisor for each in dividends], device=device)

        def is_right(b, h, i, j):
            return x[i].long() // divisor == wanted[i]  # noqa: B023

        _, lse = stretto.attention(query, query, query, mask_mod=is_right, return_lse=True)
        assert lse.isfinite().all(), divisor
