"""The operation that turns Mamba-3's queries and keys, against its formula in fp64."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from stretto._core.autograd import call
from stretto._ops.recurrent.operation import ROTATION
from tests.support import recurrences
from tests.support.recurrent_cases import compare, normal


def definition(query, key, query_bias, key_bias, rates, steps, initial_state, starts, is_adjacent):
    heads, rank, _ = query_bias.shape
    turns, angles, last = math.pi * rates.tanh() * steps.unsqueeze(-1), [], []
    for first, (start, end) in zip(initial_state, itertools.pairwise(starts), strict=True):
        angles.append(first + turns[:, start:end].cumsum(1))
        last.append((first + turns[0, start:end].sum(0)) % (2 * math.pi))

    def turned(x, bias):
        x = x.unflatten(1, (-1, rank))[:, starts[0] : starts[-1]]
        x = recurrences.each_head(x, heads) + bias.transpose(0, 1)
        x = recurrences.rotate(x, torch.cat(angles, 1).unsqueeze(2), is_adjacent)
        return F.pad(x, (0, 0, 0, 0, 0, 0, starts[0], rates.shape[1] - starts[-1])).flatten(1, 2)

    return turned(query, query_bias), turned(key, key_bias), torch.stack(last)


@pytest.mark.parametrize("seed", range(8))
def test_random_packs(device, seed):
    """Pairs and angles need not fill the bundles of four that a thread takes."""
    draw = random.Random(seed)
    groups, group, rank, pairs = draw.randint(1, 2), draw.randint(1, 3), 1 + seed % 3, draw.randint(1, 9)
    heads, angles, is_adjacent = groups * group, draw.randint(1, pairs), seed % 2 == 0
    starts = list(itertools.accumulate([draw.randint(0, 2), *draw.sample([0, 1, 63, 64, 65, 200], 4)]))
    tokens = starts[-1] + draw.randint(0, 2)
    shapes = {
        **dict.fromkeys(("query", "key"), (1, tokens * rank, groups, 2 * pairs)),
        **dict.fromkeys(("query_bias", "key_bias"), (heads, rank, 2 * pairs)),
        "rates": (1, tokens, heads, angles),
        "steps": (1, tokens, heads),
        "initial_state": (len(starts) - 1, heads, angles),
    }
    tensors = {name: normal(device, torch.float32, *shape, times=0.3) for name, shape in shapes.items()}
    tensors["initial_state"].data.abs_()
    options = {"pairs_are_adjacent": is_adjacent, "out_dtype": "float32", "returns_final_state": True}

    def ours(**given):
        return call(ROTATION, given | {"cu_seqlens": torch.tensor(starts, device=device)}, options)

    compare(ours, lambda **given: definition(**given, starts=starts, is_adjacent=is_adjacent), tensors)
