// Fills a mainloop stage with one K block of A and B, by TMA.
//
// A K-major tile is rows of 64 K values. An M/N-major tile is groups of 64 columns, each 64 rows of K.
// Either way a row is 128 swizzled bytes. Each block of a cluster loads a share of B for all of them.
// The members of a batch follow each other along a tensor map's outer axis.
#pragma once

#include "kernels/gemm/schedule.cuh"

namespace stretto::device {

template <class P>
class TmaLoader {
 public:
  using Maps = typename Layout<P>::Maps;

  STRETTO_DEVICE TmaLoader(const Maps& maps, const abi::GemmShape& shape, Tile tile)
      : maps_(maps),
        shape_(shape),
        member_(kConfig.tiling == abi::Tiling::Dense ? 0 : tile.row / shape.member_rows),
        row_(kConfig.a_k_major ? tile.row : tile.row - member_ * shape.member_rows) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = tile.column + column_in_tile(box) % Layout<P>::kColumns;
      int segment = 0;
#pragma unroll
      for (int next = 1; next < kConfig.segments; ++next)
        segment += column >= shape.segment_start[next] ? 1 : 0;
      const int accumulator = P::kAccumulators > 1 ? column_in_tile(box) / Layout<P>::kColumns : 0;
      box_map_[box] = 1 + accumulator * kConfig.segments + segment;
      box_column_[box] = kConfig.segments > 1 ? column - shape.segment_start[segment] : column;
      if constexpr (kConfig.b_k_major) box_column_[box] += member_ * shape.b_spacing;
    }
  }

  STRETTO_DEVICE void load(int term, int depth, int stage) const {
    Barrier& full = Layout<P>::stage_full(stage);
    full.arrive_expecting(Layout<P>::kStageBytes);
    const abi::TensorMap* maps = &maps_.at[term * Layout<P>::kMapsPerTerm];

    const int outer_depth = member_ * shape_.depth[term] + depth;

    char* a_tile = Layout<P>::a_tile(stage);
    if constexpr (kConfig.a_k_major) {
      copy<1>(maps, full, a_tile, depth, row_);
    } else {
#pragma unroll
      for (int row = 0; row < abi::kTileRows; row += abi::kBlockRows) {
        copy<1>(maps, full, a_tile + row * abi::kSwizzleBytes, row_ + row, outer_depth);
      }
    }

#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      char* target = Layout<P>::b_tile(stage) + column_in_tile(box) * abi::kSwizzleBytes;
      if constexpr (kConfig.b_k_major) {
        copy<kCluster>(maps + box_map_[box], full, target, depth, box_column_[box]);
      } else {
        const int share = rank() * (abi::kTileDepth / kCluster);
        copy<kCluster>(maps + box_map_[box], full, target + share * abi::kSwizzleBytes, box_column_[box],
                       outer_depth + share);
      }
    }
  }

 private:
  static constexpr abi::GemmConfig kConfig = P::kGemm;
  static constexpr int kCluster = kConfig.cluster;
  // The cluster divides a K-major B by columns. It divides an N-major B by K, since half of a
  // 192-column tile is no whole number of 64-column groups.
  static constexpr int kBoxes = kConfig.tile_width / kConfig.box_width / (kConfig.b_k_major ? kCluster : 1);

  static STRETTO_DEVICE int rank() { return static_cast<int>(blockIdx.x % kCluster); }
  static STRETTO_DEVICE int column_in_tile(int box) {
    return ((kConfig.b_k_major ? rank() * kBoxes : 0) + box) * kConfig.box_width;
  }

  template <int kReceivers>
  static STRETTO_DEVICE void copy(const abi::TensorMap* map, Barrier& full, char* target, int inner,
                                  int outer) {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    if constexpr (kReceivers == 1) {
      cute::SM90_TMA_LOAD_2D::copy(map, full.for_tma(), kHint, target, inner, outer);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(map, full.for_tma(), (1U << kReceivers) - 1, kHint, target,
                                             inner, outer);
    }
  }

  const Maps& maps_;
  const abi::GemmShape& shape_;
  int member_;
  int row_;
  int box_map_[kBoxes];
  int box_column_[kBoxes];
};

}  // namespace stretto::device
