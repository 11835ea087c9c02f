// A loader whose A is the rows that an index names. Hopper's TMA cannot gather, so two warps use cp.async.
//
// In either major the tile is 128 swizzled rows of 128 bytes. Eight lanes take one of those, and every eighth
// after it. They fetch the indices together: those of a tile's rows, or those of two K blocks.
#pragma once

#include "kernels/gemm/loader.cuh"

namespace stretto::device {

template <class P>
class GatheringLoader {
 public:
  static constexpr int kThreads = abi::kGatherWarps * abi::kWarpLanes;
  static constexpr int kArrivals = TmaLoader<P>::kArrivals + kThreads;

  STRETTO_DEVICE GatheringLoader(const typename Layout<P>::Maps& maps, const abi::GemmShape& shape, Tile tile,
                                 int first_depth)
      : b_loader_(maps, shape, tile, first_depth),
        shape_(shape),
        column_((kKMajor ? 0 : tile.row) + own_chunk() * kChunkBytes / kElementBytes) {
    fetch_indices(kKMajor ? tile.row : first_depth);
    if constexpr (kKMajor) {
      share_indices(fetched_[0], rows_[0]);
      share_indices(fetched_[1], rows_[1]);
    }
  }

  /// Along K, the blocks must follow each other from a multiple of 128.
  STRETTO_DEVICE void load(int term, int depth, int stage) {
    if (threadIdx.x < abi::kWarpLanes && cute::elect_one_sync()) b_loader_.load(term, depth, stage);
    __syncwarp();
    if constexpr (!kKMajor) {
      share_indices(depth % abi::kTileRows == 0 ? fetched_[0] : second_block_, rows_[0]);
      if (depth % abi::kTileRows == 0) {
        second_block_ = fetched_[1];
        // Loads return in order, so these go ahead of this block's copies.
        fetch_indices(depth + abi::kTileRows);
      }
    }
    const uint32_t target = cute::cast_smem_ptr_to_uint(Layout<P>::a_tile(stage)) +
                            own_row() * abi::kSwizzleBytes + (own_chunk() ^ own_row()) * kChunkBytes;
    const int column = column_ + (kKMajor ? depth : 0);
    const char* source = shape_.gather.data + column * kElementBytes;
#pragma unroll
    for (int step = 0; step < kLanesInRow; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const unsigned row = rows_[kKMajor ? half : 0][step];
        const int across = kKMajor ? 0 : half * abi::kBlockRows;
        // One comparison then finds both padding, whose index is -1, and columns past the edge.
        const unsigned rows_end = column + across < shape_.gather.columns ? ~0U : 0;
        copy(target + (half * abi::kBlockRows + step * kRowsAtOnce) * abi::kSwizzleBytes,
             row_of(source, row) + across * kElementBytes, row, rows_end);
      }
    }
    Layout<P>::stage_full(stage).arrive_after_copies();
  }

 private:
  static constexpr bool kKMajor = P::kGemm.a_k_major;
  static constexpr int kElementBytes = size_of(P::kGemm.dtype);
  static constexpr int kChunkBytes = 16;
  static constexpr int kLanesInRow = abi::kSwizzleBytes / kChunkBytes;
  static constexpr int kRowsAtOnce = kThreads / kLanesInRow;
  static_assert(kRowsAtOnce * kLanesInRow == abi::kBlockRows,
                "a thread's swizzle is the same in all its rows");

  static STRETTO_DEVICE unsigned own_row() { return threadIdx.x / kLanesInRow; }
  static STRETTO_DEVICE unsigned own_chunk() { return threadIdx.x % kLanesInRow; }

  /// Written as a product and a sum, the compiler would hold all 16 products of a tile, and spill them.
  [[nodiscard]] STRETTO_DEVICE const char* row_of(const char* first, unsigned row) const {
    const char* address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(shape_.gather.pitch), "l"(first));
    return address;
  }

  STRETTO_DEVICE void fetch_indices(int first) {
    const unsigned end = kKMajor ? shape_.rows : shape_.depth[0];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned place = first + half * abi::kBlockRows + own_chunk() * kRowsAtOnce + own_row();
      fetched_[half] = place < end ? *reinterpret_cast<const int*>(shape_.gather.sources + place) : -1;
    }
  }

  static STRETTO_DEVICE void share_indices(int own, int (&rows)[kLanesInRow]) {
#pragma unroll
    for (int step = 0; step < kLanesInRow; ++step)
      rows[step] = __shfl_sync(kAllLanes, own, step, kLanesInRow);
  }

  /// Gives zeros instead unless `row` is below `rows_end`.
  static STRETTO_DEVICE void copy(uint32_t target, const char* source, unsigned row, unsigned rows_end) {
    asm volatile(
        "{\n.reg .pred zeros;\nsetp.ge.u32 zeros, %2, %3;\n"
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, zeros;\n}" ::"r"(target),
        "l"(source), "r"(row), "r"(rows_end)
        : "memory");
  }

  TmaLoader<P> b_loader_;
  const abi::GemmShape& shape_;
  int column_;
  int fetched_[2];
  int second_block_ = 0;
  int rows_[kKMajor ? 2 : 1][kLanesInRow];
};

template <class P>
using LoaderOf = cute::conditional_t<P::kGemm.transport.gathers, GatheringLoader<P>, TmaLoader<P>>;

}  // namespace stretto::device
