"""Tables as the compiler sees them, and on a GPU."""

import dataclasses
import re

import pytest
import torch

import stretto
from stretto import _native
from stretto._schedule.compiling import OPTIONS, planned, using_tables, written_out
from stretto._schedule.kernels import COSTS, HEAD_SIZES, KERNELS, Kernel
from tests.support import machine_code
from tests.support.attention_cases import boundaries, operands

OTHERS = _native.SCHEDULE_NAMES[1:]
# In bytes, the larger under NVRTC 13.0 and 13.2. All tables but the solved ones are there only for the race.
KNOWN_SPILLS = {
    "forward:64:heavy": {"hand": 40, "fa3": 40},
    "backward:64:none": {"hand": 72},
    "backward:64:light": {"fa3": 8},
    "backward:64:heavy": {"hand": 28, "fa3": 12},
    "backward:128:none": {"fa3": 20},
    "backward:128:light": {"solved": 4, "hand": 12, "fa3": 4},
    "backward:256:heavy": {"hand": 16, "fa3": 16},
}


def waits_in(compiled):
    """The count of every wait for wgmmas, in the order of the machine code."""
    return [int(each) for each in re.findall(r"WARPGROUP\.DEPBAR.*0x(\d)", machine_code.listing(compiled))]


def test_changing_only_the_table_changes_the_compiled_loop():
    kernel = Kernel("forward", "128")
    hand, serial = (planned(kernel, written_out(kernel, kernel.tables(name))) for name in ("hand", "serial"))
    assert (hand.source, serial.source) == (planned(kernel, "hand").source, planned(kernel, "serial").source)
    assert sorted(waits_in(hand)) == [0, 0, 0, 0, 1, 1] and waits_in(serial) == [0] * 6
    assert "BAR.ARV" in machine_code.listing(hand) and "BAR.ARV" not in machine_code.listing(serial)


@pytest.mark.slow
def test_a_fence_keeps_the_exponentials_before_the_wait():
    listing = machine_code.listing(planned(Kernel("forward", "128"), "fa3"))
    between = re.findall(r"DEPBAR[^\n]*0x1(.*?)DEPBAR[^\n]*0x0", listing, re.DOTALL)
    assert len(between) == 2 and all(each.count("MUFU.EX2") >= 64 for each in between)


def test_a_broken_table_does_not_compile():
    kernel = Kernel("forward", "64")
    (table,) = kernel.tables("hand")
    broken = table._replace(body=table.body.replace("wait(scores) maxima", "maxima wait(scores)"))
    with pytest.raises(ValueError, match="The table is refused"):
        planned(kernel, written_out(kernel, [broken]))
    legal = planned(kernel, "hand")
    with pytest.raises(RuntimeError, match="the table does not compute what its loop means"):
        _ = dataclasses.replace(legal, source=legal.source.replace(table.body, broken.body)).compiler_log


@pytest.mark.parametrize(
    ("kernel", "name"),
    [
        pytest.param(
            each,
            name,
            marks=[] if (str(each), name) == ("backward:128:none", "solved") else pytest.mark.slow,
        )
        for each in KERNELS
        for name in _native.SCHEDULE_NAMES
    ],
    ids=str,
)
def test_no_table_is_serialized_or_gains_a_spill(kernel, name):
    compiled = planned(kernel, name)
    assert "serialized" not in compiled.compiler_log and "warning" not in compiled.compiler_log
    assert compiled.spill_bytes <= KNOWN_SPILLS.get(str(kernel), {}).get(name, 0)


def test_a_call_names_an_unknown_schedule():
    with using_tables("fast"), pytest.raises(ValueError, match="no schedule named 'fast'"):
        stretto.kernels(stretto.attention, *operands("meta", torch.bfloat16), enable_gqa=True)


def test_a_kernel_with_two_roles_needs_two_tables():
    kernel = Kernel("backward", "256")
    with pytest.raises(ValueError, match="takes 2 tables, not 1"):
        planned(kernel, written_out(kernel, kernel.tables("hand")[:1]))


@pytest.mark.hopper
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize(
    "cost", [COSTS[0], *(pytest.param(each, marks=pytest.mark.slow) for each in COSTS[1:])]
)
@pytest.mark.parametrize("heads", HEAD_SIZES)
def test_every_table_gives_the_same_bits(heads, cost, name):
    """The sequences give tiles and work items of none, one, two and many iterations, more than one an SM."""
    size, value_size = HEAD_SIZES[heads]
    lengths = [1, 64, 130, 0, 200, 300, 1500, 65, 700] * 3
    tensors = operands("cuda", torch.bfloat16, 1, 8, 8, sum(lengths), size=size, value_size=value_size)
    upstream = torch.randn(1, 8, sum(lengths), value_size, dtype=torch.bfloat16, device="cuda")
    upstream[:, :, -400:] = 0

    def results(tables, **options):
        torch.manual_seed(0)
        with using_tables(tables):
            out, lse = stretto.attention(*tensors, return_lse=True, **options, **OPTIONS[cost])
            return out, lse, *torch.autograd.grad(out, tensors, upstream)

    for options in ({"is_causal": True, "cu_seqlens": boundaries(lengths, "cuda")}, {"window": (200, 30)}):
        expected = results("", **options)
        assert all(each.isfinite().all() for each in expected)
        assert all(map(torch.equal, results(name, **options), expected))
