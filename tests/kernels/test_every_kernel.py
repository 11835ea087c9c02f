"""Runs every schedule, loader, multiply, store and hand-written kernel once, for `make sanitize-gpu`.

So nothing here captures a graph or needs two kernels to run at once.
"""

import re
from pathlib import Path

import pytest

from stretto._core import kernel_listing
from tests.support import machine_code
from tests.support.accuracy import TILES, tuning
from tests.support.serving import planned_sampling
from tests.support.workloads import (
    FORCED_TILES,
    SEVERAL_WAVES,
    WORKLOADS,
    build,
    planned,
    planned_in_forced_tiles,
)

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_ragged_size(device, name):
    build(name, device).assert_right()


@pytest.mark.hopper
@pytest.mark.parametrize("name", WORKLOADS)
def test_several_waves(name):
    build(name, "cuda", SEVERAL_WAVES).assert_right()


@pytest.fixture(scope="module")
def compiled_tiles():
    kernel_listing.compile_all(planned_in_forced_tiles())


@pytest.mark.hopper
@pytest.mark.parametrize(("name", "tile"), FORCED_TILES)
def test_a_forced_tile(compiled_tiles, name, tile):
    workload = build(name, "cuda", SEVERAL_WAVES)
    with tuning(**TILES[tile]):
        workload.assert_right()


def test_a_block_without_a_cluster_makes_no_store_that_needs_one():
    kernels = [each for each in planned_in_forced_tiles() if "GemmKernel" in each.source]
    alone, paired = (
        next(each for each in kernels if f".cluster = {blocks}" in each.source) for blocks in (1, 2)
    )
    assert "STAS" in machine_code.listing(paired) and "STAS" not in machine_code.listing(alone)


def enumerators(name):
    listed = re.search(rf"enum class {name} {{(.*?)}}", (ROOT / "kernels/gemm/abi.hpp").read_text())[1]
    return [f"{name}::{each.strip()}" for each in listed.split(",")]


def truths(*fields):
    return [[f".{field} = {value}"] for field in fields for value in ("true", "false")]


GEMM, MAP, GEMV = "GemmKernel", "MapKernel", "gemv::Kernel"
DENSE, BY_ROWS, BY_K = (f"Tiling::{each}" for each in ("Dense", "GroupedRows", "GroupedK"))
FP8, GATHERS, COMBINES = ".dtype = DType::Fp8", ".gathers = true", ".combines = true"
TURNS = [".ping_pong = true", ".ping_pong = false"]
# For each entry, one kernel's source must match all of its patterns.
FEATURES = [
    *([each] for each in enumerators("Tiling") + enumerators("DispatchMode")),
    *truths("starts_at_diagonal", "is_precise", "transposes_results", "is_grouped", "is_all_tma"),
    *([DENSE, turn, f".tile_width = {width}"] for turn in TURNS for width in (128, 192)),
    [DENSE, ".tile_width = 256"],
    *([kernel, f".cluster = {blocks}"] for kernel in (GEMM, GEMV) for blocks in (1, 2)),
    *([f".subtile_width = {width}"] for width in (16, 32, 64)),
    *([DENSE, *a, *b] for a in truths("a_k_major") for b in truths("b_k_major")),
    *([GEMM, f".dtype = DType::{dtype}"] for dtype in ("BFloat16", "Float16")),
    [GEMM, "kAccumulators = 2"],
    [".segments = [2-8]"],
    [".terms = [2-8]"],
    # The loss has its M on the device in the first of these, and its K in the second.
    ["stretto_gemm_loss_dx"],
    ["stretto_gemm_loss_dw"],
    *([turn, GATHERS, tiling] for turn in TURNS for tiling in (BY_ROWS, BY_K)),
    *([turn, way] for turn in TURNS for way in ("DispatchMode::ForA", COMBINES)),
    *([FP8, tiling] for tiling in (DENSE, BY_ROWS, BY_K)),
    [FP8, ".scale_columns = 1}"],
    [FP8, r".scale_columns = \d\d"],
    # The ends of an abi::Access with a quantized copy that is rowwise, and with one that is columnwise.
    [GEMM, r"\d, true, \w+, \w+}"],
    [GEMM, r"\d, \w+, true, \w+}"],
    [GEMM, "Store::Add"],
    [GEMM, "kSides = 2"],
    *([GEMM, f"Over::{axis}"] for axis in ("Row", "Column", "Head")),
    *([MAP, f".vector = {width}"] for width in (1, 8)),
    *truths("rows_adjacent"),
    [MAP, ".row_passes = [2-9]"],
    [MAP, ".column_lanes = [1-9]"],
    *(
        [kernel, f"Rule::{rule}\\b"]
        for kernel in ("Prepare<", "Pass::Outputs", "Pass::States", "Pass::Reverse", "Gradients<")
        for rule in ("Plain", "Delta", "DeltaByChannel")
    ),
    *([f"stretto_recurrent_rotating_{name}"] for name in ("outputs", "states", "gradients", "step")),
    ["stretto_recurrent_gated_norm_backward"],
    ["stretto_recurrent_step"],
    ["stretto_recurrent_update_state"],
    ["RouteSorter::count"],
    ["RouteSorter::place"],
    *([f"move_rows<{unit}>"] for unit in ("uint4", "unsigned", "unsigned short")),
    *([f"QuantizeTilesKernel<.*, {squares}, true, .*>"] for squares in ("true", "false")),
    *([f"QuantizeTilesKernel<.*, {squares}, .*, true>"] for squares in ("true", "false")),
    ["device::quantize<"],
    *([f"device::dequantize<.*, {width}>"] for width in (1, 8)),
]


@pytest.fixture(scope="module")
def sources():
    kernels = [kernel for name in WORKLOADS for kernel in planned(name)] + planned_in_forced_tiles()
    kernels += planned_sampling()
    return {kernel.source for kernel in kernels}


def test_the_workloads_reach_every_feature(sources):
    def is_reached(patterns):
        return any(all(re.search(pattern, source) for pattern in patterns) for source in sources)

    assert [patterns for patterns in FEATURES if not is_reached(patterns)] == []


def test_the_workloads_reach_every_device_header(sources):
    """So a new hand-written kernel fails here until it has a workload."""
    reached, unread = set(), list(sources)
    while unread:
        for header in set(re.findall(r'#include [<"](kernels/.*)[>"]', unread.pop())) - reached:
            reached.add(header)
            unread.append((ROOT / header).read_text())
    assert {str(path.relative_to(ROOT)) for path in ROOT.glob("kernels/**/*.cuh")} - reached == set()
