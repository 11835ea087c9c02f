// Tiles of 16-bit values in shared memory, and the TMA loads that fill them.
#pragma once

#include "kernels/attention/layouts.hpp"
#include "kernels/attention/row_math.cuh"
#include "kernels/sm90/sequence_map.hpp"
#include "kernels/sm90/tma.cuh"
#include "kernels/sm90/warp_group.cuh"

namespace stretto::device::attention {

constexpr int kGroupWarps = 4;

STRETTO_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % abi::kWarpLanes); }
STRETTO_DEVICE int thread_in_group() { return static_cast<int>(threadIdx.x % kWarpGroupThreads); }
STRETTO_DEVICE unsigned shared_address(const void* pointer) { return cute::cast_smem_ptr_to_uint(pointer); }

template <int kCluster>
STRETTO_DEVICE int rank_in_cluster() {
  return static_cast<int>(blockIdx.x % kCluster);
}

/// Tells the compiler that a value is the same across the warp, so that it can use uniform registers.
STRETTO_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

template <class Storage>
STRETTO_DEVICE Storage& shared_storage() {
  return *reinterpret_cast<Storage*>(dynamic_shared_memory());
}

/// Where a sequence's rows lie in a tensor map. See kernels/sm90/sequence_map.hpp.
struct MapOrigin {
  int row;
  int outer;

  static STRETTO_DEVICE MapOrigin of_queries(const Problem& problem, const Sequence& sequence) {
    if (problem.table == nullptr) return {0, sequence.batch};
    return {abi::kPackedRows - sequence.queries, sequence.query_start + sequence.queries};
  }
  static STRETTO_DEVICE MapOrigin of_keys(const Problem& problem, const Sequence& sequence) {
    if (problem.table == nullptr) return {0, sequence.batch};
    return {abi::kPackedRows - sequence.keys, sequence.key_start + sequence.keys};
  }
};

template <int kRows, int kColumns>
struct Tile {
  using Layout = TileLayout<kRows, kColumns>;
  static constexpr int kBytes = 2 * kRows * kColumns;

  /// The byte offset of an element before the swizzle, which is how TMA and wgmma are given addresses.
  static constexpr STRETTO_DEVICE int offset(int row, int column) { return 2 * Layout{}(row, column); }

  /// Reads past the end of the sequence or of a head give zeros. Each of the `kCluster` blocks of a cluster
  /// loads its share of the panels into all of them.
  template <int kCluster = 1>
  STRETTO_DEVICE void load(const abi::TensorMap& map, MapOrigin origin, int head, int row, Barrier& barrier) {
    static_assert(kColumns % (kCluster * kPanelColumns) == 0);
#pragma unroll
    for (int first = 0; first < kColumns; first += kCluster * kPanelColumns) {
      const int column = first + rank_in_cluster<kCluster>() * kPanelColumns;
      tma_load<kCluster>(map, barrier, bytes + offset(0, column), column, origin.row + row, head,
                         origin.outer, abi::kPackedRows);
    }
  }

  /// This thread's address for an ldmatrix or stmatrix of the 64 x 16 values from (`row`, `column`) on.
  STRETTO_DEVICE unsigned matrix_address(int row, int column) const {
    const unsigned place = MatrixRowLayout{}(static_cast<unsigned>(thread_in_group()));
    const unsigned first = TileSwizzle{}(Layout{}(row + place % kGroupRows, place / kGroupRows));
    // The swizzle is linear over XOR, so each further 16 columns of a panel cost one instruction.
    const int in_panel = column % kPanelColumns;
    return ((shared_address(this) + 2 * first) ^ offset(0, in_panel)) + offset(0, column - in_panel);
  }

  char bytes[kBytes];
};

}  // namespace stretto::device::attention
