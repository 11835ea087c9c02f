// The narrow GEMM's shared-memory layout, and the part of the result that each block takes.
#pragma once

#include "kernels/common/point.cuh"
#include "kernels/narrow/abi.hpp"
#include "kernels/sm90/barriers.cuh"
#include "kernels/sm90/warp_group.cuh"

namespace stretto::device::narrow {

using namespace abi::narrow;

STRETTO_DEVICE Barrier& barrier(int index) {
  return reinterpret_cast<Barrier*>(dynamic_shared_memory())[index];
}
STRETTO_DEVICE Barrier& operands_ready() { return barrier(2 * kMaxStages); }
STRETTO_DEVICE Barrier& inbox_full(int inbox) { return barrier(2 * kMaxStages + 1 + inbox); }

template <class P>
struct Layout {
  static constexpr Config kConfig = P::kNarrow;
  static constexpr int kWidth = kConfig.width();
  static constexpr int kBoxes = kConfig.boxes();
  static constexpr int kBlockScales = kConfig.block_scales();
  using Accumulators = float[kWidth / 2];

  /// Each term has one for A, and then one for each B by accumulator and segment.
  static constexpr int kMapsPerTerm = 1 + P::kAccumulators * kConfig.segments;
  struct Maps {
    abi::TensorMap at[kConfig.terms * kMapsPerTerm];
  };
  struct Fp8Operands {
    abi::Fp8Operand at[kConfig.is_scaled() ? kConfig.terms * kMapsPerTerm : 1];
  };

  /// A stage of the pipeline, and the parity of its barriers' phase. The number of stages is a run-time
  /// value.
  struct Stage {
    int index = 0;
    int parity = 0;

    STRETTO_DEVICE void step(const Shape& shape) {
      if (++index < shape.stages) return;
      index = 0;
      parity ^= 1;
    }

    [[nodiscard]] STRETTO_DEVICE Barrier& full() const { return barrier(index); }
    [[nodiscard]] STRETTO_DEVICE Barrier& empty() const { return barrier(kMaxStages + index); }
    [[nodiscard]] STRETTO_DEVICE char* tokens() const {
      return dynamic_shared_memory() + kStagesOffset + index * kStageBytes;
    }
    [[nodiscard]] STRETTO_DEVICE char* weights() const { return tokens() + kWeightsOffset; }
    [[nodiscard]] STRETTO_DEVICE float* scales() const {
      return reinterpret_cast<float*>(tokens() + kScalesOffset);
    }
  };

  /// Clusters with the same weights are neighbours in the grid, so that they find them in L2.
  STRETTO_DEVICE explicit Layout(const Shape& shape)
      : column_tile(static_cast<int>(blockIdx.x / kConfig.cluster) / shape.row_tiles),
        first_row(static_cast<int>(blockIdx.x / kConfig.cluster) % shape.row_tiles * kConfig.rows),
        rows(min(kConfig.rows, shape.rows - first_row)) {}

  static STRETTO_DEVICE int rank() { return static_cast<int>(blockIdx.x % kConfig.cluster); }

  /// The column of one side of the block's position number `own`.
  [[nodiscard]] STRETTO_DEVICE int column_of(int own, int side) const {
    const unsigned position = (column_tile * kConfig.cluster + rank()) * kConfig.positions + own;
    if constexpr (P::kSides == 1) {
      return static_cast<int>(position);
    } else {
      constexpr unsigned kHalf = P::kHeadSize / 2;
      return position / kHalf * P::kHeadSize + position % kHalf + side_offset<P>(position % kHalf, side);
    }
  }

  int column_tile;  // Of the whole cluster.
  int first_row;
  int rows;  // Of the block's, those that exist.

 private:
  static constexpr int kStagesOffset = kConfig.stages_offset();
  static constexpr int kStageBytes = kConfig.stage_bytes();
  static constexpr int kWeightsOffset = kConfig.weights_offset();
  static constexpr int kScalesOffset = kConfig.scales_offset();
};

}  // namespace stretto::device::narrow
